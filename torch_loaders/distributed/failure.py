"""`Failure`: an exception on its way from a worker or a rank to the one that must raise it."""

from __future__ import annotations

import contextlib
import os
import traceback
from typing import Any

from ..core.errors import WorkerError, add_note, annotate
from .pickling import dumps, loads


class Failure:
    """Holds `error`, and always survives pickling.

    In another process the error has its own type, or is a `WorkerError` with its text if that type cannot be rebuilt.
    Its traceback has become a note, and its message names `rank` if that is given.
    """

    def __init__(self, error: BaseException, rank: int | None = None) -> None:
        self.error, self.rank = error, rank

    def __reduce__(self) -> tuple[Any, ...]:
        trace = "".join(traceback.format_exception(self.error)).rstrip()
        note = f"It was raised in {'worker ' if self.rank is None else ''}process {os.getpid()}:\n{trace}"
        return _arrived, (_pickled(self.error), f"{type(self.error).__name__}: {self.error}", note, self.rank)


def _pickled(error: BaseException) -> list[bytearray]:
    """The fullest form that comes back with the same type and text: whole, without `__init__`, or as text alone."""
    kind, notes = type(error), {"__notes__": getattr(error, "__notes__", [])}
    for form in (error, (kind, error.args, vars(error)), (kind, (str(error),), notes)):
        with contextlib.suppress(Exception):
            parts = [bytearray(part) for part in dumps(form)]
            if type(copy := _unpickled(parts)) is kind and str(copy) == str(error):
                return parts
    return []


def _unpickled(parts: list[bytearray]) -> BaseException:
    if isinstance(form := loads(parts), BaseException):
        return form
    kind, args, attributes = form
    error: BaseException = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _arrived(parts: list[bytearray], text: str, note: str, rank: int | None) -> Failure:
    try:
        error = _unpickled(parts)
    except Exception:
        error = WorkerError(text)
    if rank is not None:
        annotate(error, f"raised on rank {rank}")
    add_note(error, note)
    return Failure(error)
