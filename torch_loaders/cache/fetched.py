"""Segments that lie in a bucket: fetched one by one, and ahead of the rows that need them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..core.columns import Columns, Reader
from ..core.ragged import Array, Ragged, groups, offsets_of
from ..io.source_file import SourceFile
from .downloads import PieceFolder
from .folder import run_all
from .layout import Record
from .segments import Memo, Piece, Segments

_MOST_AHEAD = 256
_OFFSET_THREADS, _OFFSETS_AT_ONCE = 16, 128


class _Unkept(Memo):
    def __missing__(self, key: int) -> object:
        return self.make(key)


class FetchedSegments(Segments):
    """Keeps no segment mapped between reads. Row offsets are fetched apart from the values, which are far larger."""

    def __init__(self, records: Sequence[Record], root: Path, budget: int, remote: Callable[[int], SourceFile]) -> None:
        super().__init__(records, _never_whole)
        self._pieces = PieceFolder(root, budget, remote)
        self._latest_plan: list[int] = []
        self._wanted: list[int] = []
        self._warned = False

    @property
    def pieces(self) -> PieceFolder:
        if (old := self._pieces).pid != os.getpid():  # a fork has its parent's locks, but not its threads
            self._pieces, self._wanted = PieceFolder(old.root, old.budget, old.remote), []
        return self._pieces

    def data(self, segment: int) -> pa.Buffer:
        return self.pieces.get(self.piece(segment))

    def views(self, name: str) -> Memo:
        return _Unkept(lambda segment: self.view(segment, name), self.unmap)

    def index(self, name: str, asked: int) -> None:
        return None

    def offsets(self, segments: Array, name: str) -> Iterator[tuple[Array, Array]]:
        found = [(self._offsets_piece(segment, name), where) for segment, where in groups(segments)]
        at_once = self.pieces.budget // (8 * max((piece.size for piece, _ in found), default=1))
        at_once = min(max(at_once, 1), _OFFSETS_AT_ONCE)
        for first in range(0, len(found), at_once):
            some = found[first : first + at_once]
            absent = [(piece,) for piece, _ in some if not self.pieces.touch(piece)]
            run_all(lambda piece: self.pieces.get(piece).size, absent, _OFFSET_THREADS)
            for piece, where in some:
                yield np.frombuffer(self.pieces.get(piece), np.int64), where

    def _offsets_piece(self, segment: int, name: str) -> Piece:
        part, number = self.place(segment)
        record = self.records[part]
        start, checksum = (record["sequences"][name][field][number] for field in ("starts", "checksums"))
        return Piece(part, start, start + 8 * (record["rows"][number] + 1), checksum)

    def join(
        self, name: str, segments: Array, starts: Array, stops: Array, bounds: Array
    ) -> Callable[[int, int], Ragged]:
        places = offsets_of(stops - starts)

        def read(start: int, stop: int) -> Ragged:
            first, last = bounds[start], bounds[stop]
            ends = places[first : last + 1] - places[first]
            values = np.empty((ends[-1], *self.no_values(name).shape[1:]), self.dtypes[name])
            for segment, where in sorted(groups(segments[first:last]), key=lambda group: int(group[1][0])):
                source = self.view(segment, name).values
                for at, low, high in np.stack([ends[where], starts[first + where], stops[first + where]], 1).tolist():
                    values[at : at + high - low] = source[low:high]
            return Ragged(values, places[bounds[start : stop + 1]] - places[first])

        return read

    def fetching(self, read: Reader, segments: Array, bounds: Array) -> Reader:
        """`read`, whose row i needs `segments[bounds[i]:bounds[i + 1]]`, with what it needs next fetched meanwhile.

        After that comes what the latest plan needs, if it is another: planning is how a shuffle tells what follows.
        """
        order = self._latest_plan = _distinct(segments)
        in_order = bool((segments[1:] >= segments[:-1]).all())
        following = [order[-1] + 1] if order and in_order and order[-1] + 1 < len(self.part_of) else []
        downloads = self.pieces.downloads

        def fetch_and_read(start: int, stop: int) -> Columns:
            later = following if self._latest_plan is order else self._latest_plan
            self.want([*_distinct(segments[bounds[start] :]), *later])
            columns = read(start, stop)
            if self.pieces.wasted >= downloads and not self._warned:
                self._warned = True
                warnings.warn(
                    "load() is fetching the same data again and again, because the rows being read are spread over "
                    f"more than its disk_budget of {self.pieces.budget:,} bytes: "
                    "raise that, or use shuffle(window=...), with a smaller window if you do already",
                    stacklevel=2,
                )
            return columns

        return fetch_and_read

    def want(self, segments: list[int]) -> None:
        folder, segments = self.pieces, list(dict.fromkeys(segments))[:_MOST_AHEAD]
        if segments != self._wanted:
            self._wanted, pieces = segments, list(map(self.piece, segments))
            sizes = accumulate(piece.size for piece in pieces)
            folder.want(pieces[: len(list(takewhile(lambda size: size <= folder.budget * 3 // 4, sizes)))])


def _distinct(segments: Array) -> list[int]:
    """In the order of their first use."""
    return list(dict.fromkeys(segments.tolist()))


def _never_whole(part: int) -> pa.Buffer:
    raise AssertionError("a remote part is read segment by segment")
