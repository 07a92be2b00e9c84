"""Pickling what a worker and its parent say to each other: items, with their arrays apart, and exceptions."""

from __future__ import annotations

import contextlib
import copyreg
import io
import os
import pickle
import traceback
import types
from collections import ChainMap
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch

from ..core.errors import WorkerError

_APART_BYTES = 4096


def dumps(value: Any) -> list[memoryview]:
    """The pickle, and then the memory of each large array in it, not yet copied."""
    try:
        return _dump(_Pickler, value)
    except (pickle.PicklingError, AttributeError):  # a lambda, or a class that no module holds
        return _dump(_ByValuePickler, value)


def loads(parts: list[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def dumps_for_spawn(value: Any) -> bytes:
    """With lambdas and a notebook's functions, and with multiprocessing's shared values, queues and pipes."""
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    # Not torch's, which would move tensors to /dev/shm, nor those of methods, which go by name.
    shared = {kind: reduce for kind, reduce in reducers.items() if not reduce.__module__.startswith("torch")}
    shared.pop(types.MethodType, None)

    class Pickler(cloudpickle.Pickler):
        dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(shared)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _dump(kind: Any, value: Any) -> list[memoryview]:
    file, apart = io.BytesIO(), []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (memory := buffer.raw()).nbytes < _APART_BYTES:
            return True
        apart.append(memory)
        return False

    kind(file, 5, buffer_callback=is_small).dump(value)
    return [file.getbuffer(), *apart]


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """As an array. torch's own pickle is slow, and holds the whole storage of a view."""
    with contextlib.suppress(TypeError, RuntimeError):  # sparse, on a device, in need of a gradient ...
        if tensor.dtype == torch.bfloat16 and not tensor.requires_grad:
            return _bfloat16, (tensor.view(torch.int16).numpy(),)
        return _tensor, (tensor.numpy(),)
    return tensor.__reduce_ex__(5)


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def _bfloat16(array: Any) -> torch.Tensor:
    return torch.from_numpy(array).view(torch.bfloat16)


def _reducers_before(others: Any) -> Any:
    return ChainMap({torch.Tensor: _reduce_tensor}, others)


class _Pickler(pickle.Pickler):
    dispatch_table = _reducers_before(copyreg.dispatch_table)


class _ByValuePickler(cloudpickle.Pickler):
    dispatch_table = _reducers_before(cloudpickle.Pickler.dispatch_table)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            name = (value.__module__, value.__qualname__)
            return _own_class, (value.__base__, name, id(value), cloudpickle.dumps(value))
        return super().reducer_override(value)


def _own_class(base: type, name: tuple[str, str], address: int, copy: bytes) -> Any:
    """This process's class of that name, so that `except` and `isinstance` know it; else the sender's copy."""
    kinds: list[type] = type.__subclasses__(base)
    namesakes = [kind for kind in kinds if (kind.__module__, kind.__qualname__) == name]
    if len(namesakes) > 1:
        namesakes = [kind for kind in namesakes if id(kind) == address]  # a fork keeps addresses
    return namesakes[0] if namesakes else pickle.loads(copy)


class Failure:
    """An exception on its way to the consumer. Pickled, it keeps its type, and its traceback becomes a note."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self.error
        trace = "".join(traceback.format_exception(error)).rstrip()
        note = f"It was raised in worker process {os.getpid()}:\n{trace}"
        notes = {"__notes__": getattr(error, "__notes__", [])}
        for form in (error, _Bare(type(error), error.args, vars(error)), _Bare(type(error), (str(error),), notes)):
            with contextlib.suppress(Exception):
                copy = loads([memoryview(bytearray(part)) for part in dumps(form)])
                if type(copy) is type(error) and str(copy) == str(error):
                    return _arrived, (form, note)
        return _arrived, (_Bare(WorkerError, (f"{type(error).__name__}: {error}",), notes), note)


class _Bare:
    """Unpickles as an exception whose `__init__` is not called: that may want other arguments than `args`."""

    def __init__(self, kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self.fields = kind, args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare, self.fields


def _bare(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _arrived(error: BaseException, note: str) -> Failure:
    error.add_note(note)
    return Failure(error)
