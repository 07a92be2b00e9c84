"""A plain DataLoader tells its dataset neither that it starts workers nor what its consumer has received.

So whenever this process forks or spawns, we look up the call stack for a DataLoader's iterator that is being built.
"""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

from torch.utils.data import DataLoader

from ..core.state.cursor import Cursor, share_all

_ALL = 2**32  # with drop_last=True, some items are never delivered


def before_workers_start() -> None:
    """If a DataLoader is starting workers, share the pipes' positions with them, and count what it delivers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__" and isinstance(loader := frame.f_locals.get("loader"), DataLoader):
            iterator: Any = frame.f_locals.get("self")
            cursor = getattr(loader.dataset, "_cursor", None) if hasattr(iterator, "__next__") else None
            share_all(cursor)
            if isinstance(cursor, Cursor) and not hasattr(iterator, "note_received"):
                iterator.__class__ = _counting(iterator.__class__)
                iterator.note_received = functools.partial(cursor.note_received, loader.batch_size or 1)


@functools.cache
def _counting(kind: Any) -> type:
    def counted_next(iterator: Any) -> Any:
        try:
            item = kind.__next__(iterator)
        except StopIteration:
            iterator.note_received(_ALL)
            raise
        iterator.note_received(1)
        return item

    return type(kind.__name__, (kind,), {"__next__": counted_next})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=before_workers_start)
