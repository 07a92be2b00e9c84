"""`from_iterable`: sequences, generator functions, and other libraries' datapipes and nodes."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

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


class IterableRows(Stream, stored_as="IterableRows"):
    traits = Traits(user_code=True)
    reads_once = True

    def __init__(self, source: Any) -> None:
        self.source = source

    @lazy
    def generators(self) -> weakref.WeakSet[Any]:
        return weakref.WeakSet()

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

    def _start(self) -> Iterator[Any]:
        if isinstance(self.source, Iterator):  # one of torchdata's nodes
            self.source.reset()  # type: ignore[attr-defined]
            return self.source
        iterator = iter(self.source if isinstance(self.source, Iterable) else self.source())
        if inspect.isgenerator(iterator):
            if iterator in self.generators:
                raise DataError(f"{self.label()} gave the same generator again, which is used up: make a new one")
            self.generators.add(iterator)
        return iterator

    def _rows(self, first: int) -> Iterator[Any]:
        count = 0
        try:
            for row in self._start():
                if count >= first:
                    yield copy_row(row)
                count += 1
        except Exception as error:
            if not isinstance(error, LoaderError):
                annotate(error, f"in {self.label()}, at row {count}")
            raise

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        done = mark or 0
        lists = in_lists(self._rows(done), Pacer(ROWS_AT_ONCE))
        while True:
            with outside_worker():
                rows = next(lists, None)
            if rows is None:
                return
            origin = make_origin(None, derive("iterable"), np.arange(done, done + len(rows)))
            yield Chunk(keep_lane(Columns.from_rows(rows, origin), done, context.reader), done)
            done += len(rows)
