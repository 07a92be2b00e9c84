"""What `where` and `split_by` share: rows are kept or not by the values of a few columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.bitmap import Bitmap, to_words
from ..core.columns import Columns
from ..core.errors import MissingColumn, RowError, UserFailure
from ..core.indexed import Indexed, Route, View
from ..core.mapped import blaming
from ..core.node import Node, lazy
from ..core.once import Once
from ..core.pace import Pacer
from ..core.ragged import Array
from ..core.search import Search
from ..core.tape import SparseTape, Tape, sparse_starts
from .flat_map import Filter
from .rules import check_finite, check_rows, check_same_every_epoch, unsharded

_FIRST_ROWS, _MOST_ROWS, _MOST_BYTES = 1 << 8, 1 << 20, 32 << 20
_DENSE_UP_TO = 1 << 22  # rows


def to_judge(node: Node, step: str) -> Node:
    check_rows(node, step)
    node = unsharded(node, step)
    if isinstance(node, Indexed):  # each row is judged once, for all epochs
        check_finite(node, step)
        check_same_every_epoch(node, step)
    return node


class Judged(Node):
    """The rows of one of `parts`."""

    names: Sequence[str]
    part, parts = 0, 1

    def judge(self, columns: Columns) -> Array:
        """The part of each row. `columns` holds `names`, without gaps."""
        raise NotImplementedError

    def note_left_out(self, rows: int, place: tuple[str, int] | None) -> None:
        """Hears how many rows are in other parts, or in none."""

    def parts_of(self, columns: Columns) -> Array:
        for name in self.names:
            columns.require(name)
        return self.judge(columns.keep(self.names))


class Kept(Judged, View):
    """All rows are judged on first use. Parts of one split share `once`, and so one reading."""

    child: Indexed
    once: Once

    @lazy
    def _rows_key(self) -> Any:
        """Copies share `once` although they may read another rank's rows, or files that have changed."""
        return self.child.signature(), [file.stamp for step in self.child.running() for file in step.source_files()]

    @lazy
    def kept(self) -> Bitmap:
        words = self.once.get(self._rows_key, self._judge_all)
        kept = Bitmap(words.reshape(self.parts, len(words) // self.parts)[self.part])
        self.note_left_out(self.child.length - kept.count, (kept.digest, 0))
        return kept

    def _judge_all(self) -> Array:
        self.child.prepare()
        total, done, size = self.child.length, 0, _FIRST_ROWS
        words = np.zeros((self.parts, -(-total // 64)), np.int64)
        while done < total:
            parts, nbytes = self._judge_some(np.arange(done, min(done + size, total)))
            for part, own in enumerate(words):
                own[done // 64 : (done + size) // 64] = to_words(parts == part)
            fitting = max(size * _MOST_BYTES // max(nbytes, 1) // 64, 1) * 64
            done, size = done + size, min(16 * size, _MOST_ROWS, fitting)
        return words.ravel()

    def _judge_some(self, rows: Array) -> tuple[Array, int]:
        columns = self.child.take_columns(rows, 0, self.names)
        with blaming(self, lambda index: self.child.describe(int(rows[index]), 0)):
            if absent := [name for name in self.names if name not in columns]:
                raise MissingColumn(absent[0], 0, self.child.take(rows[:1], 0).stored)
            return self.parts_of(columns), columns.nbytes

    @property
    def is_prepared(self) -> bool:
        return bool(self.once.known)

    def for_sample(self) -> Node:
        """A sample's rows may differ, and must not be judged in place of these."""
        return super().for_sample().replaced(once=Once()) if self.traits.tail else self

    def prepare(self) -> None:
        super().prepare()
        _ = self.kept

    @property
    def length(self) -> int:
        return self.kept.count

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        return [Route(self.child, epoch, self.kept.rows(rows))]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        return self.kept.numbers(search.within(self.child, range(self.child.length), epoch))

    def described_rows(self) -> str:
        return f"{self.length} of {self.child.length} rows, digest {self.kept.digest}"

    def make_tape(self, epoch: int, names: Sequence[str]) -> Tape:
        """An offset for every row is quicker, but takes 8 bytes where the sparse ones take half of one."""
        if self.length <= _DENSE_UP_TO or not all(getattr(step, "stores_lengths", False) for step in self.running()):
            return super().make_tape(epoch, names)
        key = self._rows_key, self.part, names[0]
        return SparseTape(self, epoch, names, self.once.get(key, lambda: sparse_starts(self, epoch, names[0])))


class StreamKept(Judged, Filter):
    def expand(self, columns: Columns, pacer: Pacer) -> Iterator[Columns]:
        try:
            rows = np.flatnonzero(self.parts_of(columns) == self.part)
        except (RowError, UserFailure) as error:
            if error.index:
                yield from self.expand(columns.slice(0, error.index), pacer)
            raise
        self.note_left_out(len(columns) - len(rows), None)
        yield columns.take(rows)


def share_with_workers(node: Node) -> None:
    """For workers that start from a tree which nobody has prepared."""
    for step in node.walk():
        if isinstance(once := vars(step).get("once"), Once):
            once.share()
