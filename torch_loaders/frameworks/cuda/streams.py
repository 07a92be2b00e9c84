"""Copying an item on a side stream, and handing it to the consumer's stream.

Three things could overlap that must not, and torch has a call against each:

- A kernel reads a tensor before its copy has ended. The consumer's stream waits for an event behind the copy.
- A later copy is given device memory that a queued kernel has yet to read. torch's allocator knows only the stream that
  a block was made on, until `record_stream` names another: then a freed block waits for that stream's work.
- Pinned memory is filled again during its copy. Its allocator holds a block back from a non-blocking copy's stream.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from ..arrays import ToDevice, map_arrays, to_tensors


class Sent(NamedTuple):
    """An item whose `copies` may be read once `done` has happened."""

    item: Any
    copies: list[torch.Tensor]
    done: Any
    partly: bool  # some of its tensors were not for the side stream


@functools.cache
def side_stream(device: torch.device) -> Any:
    """One for all passes, as the allocator keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)


def send(item: Any, device: torch.device) -> Sent:
    """Pin the item's arrays and start their copies, in any thread. `device` has an index."""
    copies, others = [], []

    def start(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
            others.append(tensor)  # another stream may be writing it, or will run its backward pass
            return tensor
        copies.append(tensor.pin_memory().to(device, non_blocking=True))
        return copies[-1]

    stream = side_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        item = map_arrays(start, to_tensors(item))
        done = torch.cuda.Event(blocking=True)  # a thread that waits for it sleeps, and does not spin
        done.record(stream)
    return Sent(item, copies, done, bool(others))


def receive(sent: Sent, device: torch.device) -> Any:
    """The item, safe to use and to drop on the calling thread's current stream. The host waits for nothing."""
    stream = torch.cuda.current_stream(device)
    stream.wait_event(sent.done)
    for tensor in sent.copies:
        tensor.record_stream(stream)
    return ToDevice(device)(from_default_stream(sent.item)) if sent.partly else sent.item


def from_default_stream(item: Any) -> Any:
    """Like `receive`, for tensors that another thread may have made: a new thread works on the default stream."""
    return map_arrays(_from_default_stream, item)


def _from_default_stream(tensor: Any) -> Any:
    if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
        stream, default = torch.cuda.current_stream(tensor.device), torch.cuda.default_stream(tensor.device)
        if stream != default:
            stream.wait_stream(default)
            if tensor.layout == torch.strided:  # the others have no `record_stream`
                tensor.record_stream(stream)
    return tensor
