"""`bucket` by key or cost of a stream, a run of rows at a time. Rows that fill no batch wait for the next runs.

A mark is a run's number, the position of the oldest run with waiting rows, the length of each run since, which of
their rows wait, whether the stream ends in this run, and a digest of the keys and costs. So a state holds no rows.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...core.columns import Columns
from ...core.errors import RowError, StateError
from ...core.mapped import blaming
from ...core.permutation import derive
from ...core.ragged import Array, Ragged, offsets_of
from ...core.stream import Chunk, Context, Position, Stream
from ..tokens.by_length import STREAM_RUN
from .base import Keyed
from .bulk import bulk_of
from .keys import distinct, keys_of
from .plan import Cuts, Slots, cut

# The order depends on these.
RUN_BYTES = 128 << 20
_FEWEST_BATCHES, _FEWEST_SORTED_BATCHES = 4, 16  # in a run, however large they are
_LONGEST_WAIT = 8  # in runs, which a resume reads again
_MOST_WAITING = 4  # in runs' worth of rows
_FULL = 1 << 20  # a batch, in whole numbers


class _Rows(NamedTuple):
    columns: Columns
    keys: Array
    costs: Array

    def take(self, rows: Array) -> _Rows:
        return _Rows(self.columns.take(rows), self.keys[rows], self.costs[rows])

    def slice(self, start: int, stop: int) -> _Rows:
        return _Rows(self.columns.slice(start, stop), self.keys[start:stop], self.costs[start:stop])


def _joined(parts: list[_Rows]) -> _Rows:
    columns, keys, costs = zip(_Rows(Columns({}, 0), np.zeros(0, np.uint64), np.zeros(0)), *parts, strict=True)
    return _Rows(Columns.concat(columns), np.concatenate(keys), np.concatenate(costs))


class _Run(NamedTuple):
    parts: list[_Rows]
    position: Position
    length: int
    is_last: bool


class StreamKeyedBucket(Keyed, Stream, stored_as="StreamKeyedBucket"):
    child: Stream
    rows_before_first = STREAM_RUN

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        number, position, saved_lengths, packed, is_last, digest = mark or (0, None, [], "", False, None)
        runs = self._runs(context, position, saved_lengths, is_last)
        places = _unpacked(packed)  # of the waiting rows, counted from the start of the first of `recent`
        recent: list[tuple[Position, int]] = []  # the position and length of each run
        held: list[_Rows] = []
        for run in runs:
            first = sum(length for _, length in recent)
            recent.append((run.position, run.length))
            if len(recent) < len(saved_lengths) and not run.is_last:  # only its waiting rows are still to come
                held.append(_joined(run.parts).take(places[(first <= places) & (places < first + run.length)] - first))
                continue
            rows, lengths = _joined([*held, *run.parts]), [length for _, length in recent]
            found = xxhash.xxh32_hexdigest(rows.keys.astype("<u8").tobytes() + rows.costs.astype("<f8").tobytes())
            if digest not in (None, found):
                raise StateError(
                    f"{self.label()} finds other keys or costs than when the state was saved: "
                    "use the data that the run began with, or begin a new epoch"
                )
            own = [number, recent[0][0], lengths, _packed(places), run.is_last, found]
            places, bounds = np.append(places, first + np.arange(run.length)), offsets_of(lengths)
            batches, waiting, dropped = self._planned(rows, places, bounds, run.is_last, context, number)
            self.counts.add("dropped_rows", dropped, (f"reader {context.reader}, epoch {context.epoch}", number))
            run.parts.clear()
            for skip, members in enumerate(batches.tolist()):
                columns = rows.columns.take(members)
                with blaming(self, columns.source.describe):
                    batch = self.batch_of(columns)
                yield Chunk(Columns.of_items([batch], columns.slice(0, 1).origin), own, skip)
            done = int(bounds.searchsorted(places[waiting[0]], "right")) - 1 if len(waiting) else len(recent)
            held, places, recent = [rows.take(waiting)], places[waiting] - bounds[done], recent[done:]
            number, saved_lengths, digest = number + 1, [], None
            del rows  # before the next run is read

    def _planned(
        self, rows: _Rows, places: Array, bounds: Array, is_last: bool, context: Context, run: int
    ) -> tuple[Ragged, Array, int]:
        """The members of each batch, the rows that wait, ascending, and how many are dropped."""
        kinds = self.rule.kinds(rows.keys, rows.costs)
        examples, numbers = distinct(*kinds)
        slots = Slots(numbers, counts := np.bincount(numbers))
        cuts = cut(kinds.take(examples), counts)
        waits = np.zeros(len(cuts.sizes), bool)
        if not is_last:
            waits[cuts.is_short] = _may_wait(slots, cuts.take(cuts.is_short), places, bounds)
        is_dropped = cuts.is_short & ~waits & self.rule.drop_last
        key = derive("bucket", context.epoch, run) if self.traits.shuffled else None
        batches = slots.members(slots.in_order(cuts.take(~waits & ~is_dropped), key))
        return batches, np.sort(slots.members(cuts.take(waits)).values), int(cuts.sizes[is_dropped].sum())

    def _runs(self, context: Context, position: Position, lengths: list[int], ends: bool) -> Iterator[_Run]:
        """The first runs are of `lengths`, as saved. If the stream `ends` in the last of those, that is read whole."""
        fewest = _FEWEST_SORTED_BATCHES if self.rule.has_costs else _FEWEST_BATCHES
        most, forced = max(STREAM_RUN, fewest * (self.rule.size or 0)), list(lengths)
        if ends:
            forced[-1] += 1
        parts: list[_Rows] = []
        count = nbytes = fill = 0
        for chunk, rows, rooms in self._measured(context, position):
            sizes, fills, start = offsets_of(bulk_of(rows.columns)), offsets_of(-(-_FULL // rooms)), 0
            while start < len(rooms):
                position = position if parts else chunk.position(start)
                end = start + (forced[0] if forced else most) - count
                if not forced:
                    by_bytes = sizes.searchsorted(sizes[start] + RUN_BYTES - nbytes)
                    end = min(end, int(max(by_bytes, fills.searchsorted(fills[start] + fewest * _FULL - fill))))
                parts.append(rows.slice(start, stop := min(end, len(rooms))))
                count += stop - start
                nbytes, fill, start = nbytes + sizes[stop] - sizes[start], fill + fills[stop] - fills[start], stop
                if stop == end:
                    yield _Run(parts, position, count, False)
                    parts, forced, count, nbytes, fill = [], forced[1:], 0, 0, 0
        yield _Run(parts, position, count, True)

    def _measured(self, context: Context, position: Position) -> Iterator[tuple[Chunk, _Rows, Array]]:
        for chunk in self.child.read(context, position):
            with blaming(self, chunk.columns.source.describe):
                yield from self._measure(chunk)

    def _measure(self, chunk: Chunk) -> Iterator[tuple[Chunk, _Rows, Array]]:
        """The rows before a bad one come first, so that the step which fails does not depend on the chunks."""
        try:
            rows = _Rows(chunk.columns, keys_of(chunk.columns, self.rule.by), self.costs_of(chunk.columns))
            rooms = self.rule.kinds(rows.keys, rows.costs).room
        except RowError as error:
            yield from self._measure(chunk.slice(0, error.index)) if error.index else ()
            raise
        yield chunk, rows, rooms


def _may_wait(slots: Slots, short: Cuts, places: Array, bounds: Array) -> Array:
    """For each short batch, whether its rows wait for more. Those that have waited longest give way first."""
    if not len(short.sizes):
        return np.zeros(0, bool)
    members = slots.members(short)
    oldest = places[np.minimum.reduceat(members.values, members.offsets[:-1])]
    newest_first, fits = np.argsort(-oldest), np.empty(len(oldest), bool)
    fits[newest_first] = short.sizes[newest_first].cumsum() <= _MOST_WAITING * (bounds[-1] - bounds[-2])
    return fits & (oldest >= bounds[-1 - _LONGEST_WAIT :][0])


def _packed(places: Array) -> str:
    if not len(places):
        return ""
    flags = np.zeros(places[-1] + 1, bool)
    flags[places] = True
    return base64.b64encode(zlib.compress(np.packbits(flags).tobytes())).decode()


def _unpacked(text: str) -> Array:
    data = zlib.decompress(base64.b64decode(text)) if text else b""
    return np.flatnonzero(np.unpackbits(np.frombuffer(data, np.uint8)))
