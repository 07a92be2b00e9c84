"""`from_iterable`: sequences, generator functions, and other libraries' datapipes and nodes."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.graph_settings import apply_random_seed

from ..core.column import copy_row
from ..core.columns import Columns
from ..core.errors import DataError, LoaderError, annotate
from ..core.node import Node, Traits, lazy
from ..core.pace import ROWS_AT_ONCE, Pacer
from ..core.permutation import derive
from ..core.stream import Chunk, Context, Stream, in_lists, keep_lane, make_origin
from ..core.user_code import detached
from ..transforms.map import name_of
from ..workers.info import outside_worker
from .repeatable import check_repeatable


class IterableRows(Stream, stored_as="IterableRows"):
    traits = Traits(user_code=True)
    reads_once = True

    def __init__(self, source: Any) -> None:
        self.source = source

    @lazy
    def generators(self) -> weakref.WeakSet[Any]:
        return weakref.WeakSet()

    @lazy
    def checked(self) -> set[bool]:
        """Holds True once the source has passed the check with a seed, and False once it has without."""
        return set()

    def label(self) -> str:
        return f"from_iterable({name_of(self.source)})"

    def order(self) -> str:
        return "from_iterable"

    def key(self) -> Any:
        return "from_iterable", self.source

    def for_sample(self) -> Node:
        return (
            self.replaced(source=detached(self.source), generators=self.generators) if callable(self.source) else self
        )

    def _check(self, seed: int | None, ranks_only: bool) -> None:
        """Before rows are skipped on the word of another reader, or of a state."""
        source = detached(self.source) if callable(self.source) else self.source
        with outside_worker():
            if isinstance(source, Iterable) or not _is_one_iterator(source):
                check_repeatable(lambda: _started(source, seed), self.label(), ranks_only)
        self.checked.add(seed is not None)

    def _start(self, seed: int | None) -> Iterator[Any]:
        iterator = _started(self.source, seed)
        if inspect.isgenerator(iterator):
            if iterator in self.generators:
                raise DataError(f"{self.label()} gave the same generator again, which is used up: make a new one")
            self.generators.add(iterator)
        return iterator

    def _rows(self, first: int, seed: int | None) -> Iterator[Any]:
        count = 0
        try:
            for row in self._start(seed):
                if count >= first:
                    yield copy_row(row)
                count += 1
        except Exception as error:
            if not isinstance(error, LoaderError):
                annotate(error, f"in {self.label()}, at row {count}")
            raise

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        done, shared = mark or 0, context.shared or context.reader.total > 1
        seed = derive("datapipe", context.epoch) if shared else None
        if (shared or context.resumed) and shared not in self.checked:
            self._check(seed, not context.resumed and context.lane.total == 1 and get_worker_info() is None)
        lists = in_lists(self._rows(done, seed), Pacer(ROWS_AT_ONCE))
        while True:
            with outside_worker():
                rows = next(lists, None)
            if rows is None:
                return
            origin = make_origin(None, derive("iterable"), np.arange(done, done + len(rows)))
            yield Chunk(keep_lane(Columns.from_rows(rows, origin), done, context.reader), done)
            done += len(rows)


def _is_one_iterator(function: Any) -> bool:
    """If so, it would lose the rows that are looked at."""
    with contextlib.suppress(Exception):  # the pass itself will raise it
        return isinstance(first := function(), Iterator) and first is function()
    return False


def _started(source: Any, seed: int | None) -> Iterator[Any]:
    """With a `seed`, a datapipe's random stages draw from it, as a DataLoader makes them do in all its workers."""
    if not isinstance(source, Iterable):
        source = source()
    elif isinstance(source, Iterator):  # one of torchdata's nodes
        source.reset()  # type: ignore[attr-defined]
        return source
    if seed is not None and isinstance(source, IterDataPipe):
        apply_random_seed(source, torch.Generator().manual_seed(seed))
    return iter(source)
