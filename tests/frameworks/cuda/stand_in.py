"""A stand-in that records the few CUDA calls that we make. As in CUDA, a thread has its own device and stream."""

import contextlib
import threading
from typing import Any, NamedTuple

import torch

from torch_loaders.frameworks.cuda.streams import side_stream


class Call(NamedTuple):
    name: str
    thread: threading.Thread
    stream: Any
    what: Any = None


class Pinned(torch.Tensor):
    pass


class OnGpu(torch.Tensor):
    is_cpu, is_cuda, device = False, True, torch.device("cuda", 3)


class Stream:
    def __init__(self, cuda, device):
        self.cuda, self.device = cuda, torch.device(device)

    def wait_event(self, event):
        self.cuda.note("wait_event", self, event)

    def wait_stream(self, stream):
        self.cuda.note("wait_stream", self, stream)


class Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream):
        self.cuda.note("record", stream, self)

    def synchronize(self):
        self.cuda.note("synchronize", None, self)


class PerThread(threading.local):
    def __init__(self):
        self.index, self.streams = 0, {}


class Cuda:
    def __init__(self, monkeypatch):
        self.calls, self.changed, self.here = [], threading.Condition(), PerThread()
        self.defaults = [Stream(self, f"cuda:{index}") for index in range(8)]
        for name in ("current_device", "set_device", "device", "stream", "current_stream", "default_stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(self, device))
        monkeypatch.setattr(torch.cuda, "Event", lambda blocking: Event(self))
        monkeypatch.setattr("torch_loaders.frameworks.loader._has_accelerator", lambda: True)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self.pin(tensor))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, on: self.note("record_stream", on, tensor))
        monkeypatch.setattr(
            torch.Tensor, "to", lambda tensor, device, non_blocking: self.to(tensor, device, non_blocking)
        )
        side_stream.cache_clear()

    def note(self, name, stream, what=None):
        with self.changed:
            self.calls.append(Call(name, threading.current_thread(), stream, what))
            self.changed.notify_all()

    def named(self, name):
        return [call for call in self.calls if call.name == name]

    def wait_for(self, name, count):
        with self.changed:
            return self.changed.wait_for(lambda: len(self.named(name)) >= count, 20)

    def current_device(self):
        return self.here.index

    def set_device(self, index):
        self.here.index = index

    def default_stream(self, device):
        return self.defaults[device.index]

    def current_stream(self, device):
        return self.here.streams.get(device.index) or self.default_stream(device)

    @contextlib.contextmanager
    def device(self, device):
        before, self.here.index = self.here.index, device.index
        yield
        self.here.index = before

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.here.streams = self.here.streams, self.here.streams | {stream.device.index: stream}
        yield
        self.here.streams = before

    def pin(self, tensor):
        if tensor.is_cuda:
            raise RuntimeError("cannot pin")
        self.note("pin", None, self.here.index)
        return tensor.clone().as_subclass(Pinned)

    def to(self, tensor, device, non_blocking):
        if tensor.is_cuda:
            return tensor
        assert isinstance(tensor, Pinned) and non_blocking
        copy = tensor.clone().as_subclass(OnGpu)
        self.note("copy", self.current_stream(device), copy)
        return copy
