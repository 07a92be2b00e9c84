"""Segments that lie in a bucket: fetched one by one, and ahead of the rows that need them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ..core.columns import Columns, Reader
from ..core.ragged import Array, Ragged, groups, offsets_of
from .build import run_all
from .downloads import Downloads
from .layout import Record
from .segments import ByteRange, LazyDict, RaggedReader, Segments

_MOST_AHEAD = 256
_OFFSET_THREADS, _OFFSETS_AT_ONCE = 16, 128


class FetchedSegments(Segments):
    """Keeps no segment mapped between reads. Row offsets are fetched apart from the values, which are far larger."""

    def __init__(self, records: Sequence[Record], downloads: Downloads) -> None:
        super().__init__(records, lambda part: None)  # no part is ever here whole
        self._downloads = downloads
        self._latest_plan: list[int] = []
        self._wanted: list[int] = []

    @property
    def downloads(self) -> Downloads:
        if (old := self._downloads).pid != os.getpid():  # a fork has its parent's locks, but not its threads
            self._downloads, self._wanted = Downloads(old.root, old.budget, old.remote), []
        return self._downloads

    def data(self, segment: int) -> pa.Buffer:
        return self.downloads.get(self.byte_range(segment))

    def views(self, name: str) -> LazyDict:
        return LazyDict(lambda segment: self.view(segment, name), self.unmap)  # new each time, so that none is kept

    def index(self, name: str, asked: int) -> None:
        return None

    def offsets(self, segments: Array, name: str) -> Iterator[tuple[Array, Array]]:
        found = [(self._offsets_range(segment, name), places) for segment, places in groups(segments)]
        at_once = self.downloads.budget // (8 * max((where.size for where, _ in found), default=1))
        at_once = min(max(at_once, 1), _OFFSETS_AT_ONCE)
        for first in range(0, len(found), at_once):
            some = found[first : first + at_once]
            absent = [where for where, _ in some if not self.downloads.touch(where)]
            run_all(lambda where: self.downloads.get(where).size, absent, _OFFSET_THREADS)
            for where, places in some:
                yield np.frombuffer(self.downloads.get(where), np.int64), places

    def _offsets_range(self, segment: int, name: str) -> ByteRange:
        part, number = self.place(segment)
        column, rows = self.records[part]["sequences"][name], self.records[part]["rows"][number]
        return ByteRange(part, column["starts"][number], 8 * (rows + 1), column["checksums"][number])

    def join(self, name: str, segments: Array, starts: Array, stops: Array, bounds: Array) -> RaggedReader:
        """Copies from one segment after another, so that only one is mapped at a time."""
        places = offsets_of(stops - starts)

        def read(start: int, stop: int) -> Ragged:
            first, last = bounds[start], bounds[stop]
            ends = places[first : last + 1] - places[first]
            values = np.empty((ends[-1], *self.empty[name].shape[1:]), self.dtypes[name])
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
        order = self._latest_plan = list(dict.fromkeys(segments.tolist()))
        in_order = bool((segments[1:] >= segments[:-1]).all())
        following = [order[-1] + 1] if order and in_order and order[-1] + 1 < len(self.part_of) else []
        self.downloads.times.clear()  # another plan may well need the same segments again

        def fetch_and_read(start: int, stop: int) -> Columns:
            later = following if self._latest_plan is order else self._latest_plan
            self.want(segments[bounds[start] :].tolist() + later)
            return read(start, stop)

        return fetch_and_read

    def want(self, segments: list[int]) -> None:
        downloads, segments = self.downloads, list(dict.fromkeys(segments))[:_MOST_AHEAD]
        if segments != self._wanted:
            self._wanted = segments
            downloads.want(list(map(self.byte_range, segments)))
