"""`pack(method="fit")`: whole documents in rows of one length, padded."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np
from typing_extensions import Self

from ...core.columns import Columns, Reader
from ...core.counts import Listener, Place
from ...core.errors import RowError, check_choice
from ...core.indexed import Indexed
from ...core.mapped import blaming
from ...core.node import Node, lazy
from ...core.ragged import Array, Ragged, offsets_of, spread
from ...core.stream import Chunk, Context, Stream, in_runs
from ...core.tape import Pieces, plan_pieces
from .by_length import STREAM_RUN, plannable
from .packed_rows import IndexedPacked, Packed

_CHUNK_TOKENS = 1 << 18


def pack_fit(node: Node, length: int, boundaries: bool | None, overflow: str, columns: Any) -> Node:
    check_choice("overflow", overflow, ("split", "truncate", "raise", "error"))
    node = plannable(node, 'pack(method="fit")')
    kind = Fit if isinstance(node, Indexed) else StreamFit
    return kind(
        node, length, boundaries is None or bool(boundaries), "raise" if overflow == "error" else overflow, columns
    )


def _some_rows(pieces: Pieces, rows: Array) -> Pieces:
    counts = pieces.offsets[rows + 1] - pieces.offsets[rows]
    picked = spread(pieces.offsets[rows], counts)
    return Pieces(pieces.rows[picked], pieces.starts[picked], pieces.stops[picked], offsets_of(counts))


class _Fitted(Packed):
    def __init__(self, child: Node, row_length: int, boundaries: bool, overflow: str, columns: Any) -> None:
        super().__init__(child, row_length, boundaries, True, columns)
        self.overflow = overflow

    def spec(self) -> str:
        options = ", boundaries=False" * (not self.boundaries)
        options += f", overflow={self.overflow!r}" * (self.overflow != "split")
        return f"pack({self.row_length}, method='fit'{options})"

    def order(self) -> str:
        truncate = ", overflow='truncate'" * (self.overflow == "truncate")
        return f"pack({self.row_length}, method='fit'{truncate})"

    def fitted(self, lengths: Array, place: Place | None = None) -> Pieces:
        """The plan for documents of these lengths. What it cuts is counted."""
        longer = np.flatnonzero(lengths > self.row_length)
        if len(longer) and self.overflow == "raise":
            raise RowError(
                f"this document has {lengths[longer[0]]} tokens, more than a row's {self.row_length}: "
                'pass overflow="split" or "truncate", or filter it out',
                int(longer[0]),
            )
        cuts = {"split_documents": len(longer)}
        if self.overflow == "truncate":
            lost = int((lengths[longer] - self.row_length).sum())
            cuts = {"truncated_documents": len(longer), "truncated_tokens": lost}
        for kind, count in cuts.items():
            self.counts.add(kind, count, place)
        return plan_fit(lengths, self.row_length, self.overflow == "truncate")


class Fit(_Fitted, IndexedPacked, stored_as="Fit"):
    prepared_in = "whole_plan"

    @lazy
    def whole_plan(self) -> Pieces:
        lengths = self.child.all_lengths(0, self.names[:1])
        with self.child.naming_faults(np.arange(len(lengths)), 0):
            return self.fitted(lengths, ("documents", len(lengths)))

    def prepare(self) -> None:
        super().prepare()
        self.whole_plan  # noqa: B018

    def uncounted(self, listener: Listener, skip_faults: bool = False) -> Self:
        return self  # it counts once, as it makes its plan, which a copy would have to make again

    @property
    def length(self) -> int:
        return len(self.whole_plan.offsets) - 1

    def pieces(self, rows: Array, epoch: int) -> Pieces:
        return _some_rows(self.whole_plan, rows)

    def plan(self, rows: Array, epoch: int) -> Reader:
        pieces = self.pieces(rows, epoch)
        return self.finishing(plan_pieces(self.child, pieces, epoch, self.names), pieces)


class StreamFit(_Fitted, Stream, stored_as="StreamFit"):
    """Fits each run of documents by itself. A mark is the run's position, and the columns."""

    child: Stream
    rows_before_first = STREAM_RUN

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        position, names = mark or (None, None)
        step = max(_CHUNK_TOKENS // self.row_length, 1)
        for documents, start in in_runs(self.child.read(context, position), STREAM_RUN):
            names, documents = self.documents_of(documents, names)
            with blaming(self, documents.source.describe):
                pieces = self.fitted(documents.ragged(names[0]).lengths)
            count = len(pieces.offsets) - 1
            for first in range(0, count, step):
                some = _some_rows(pieces, np.arange(first, min(first + step, count)))
                yield Chunk(self._rows(documents, some), [start, names], first)

    def _rows(self, documents: Columns, pieces: Pieces) -> Columns:
        def join(ragged: Ragged) -> Ragged:
            begins = ragged.offsets[pieces.rows]
            spans = Ragged.gather(ragged.values, begins + pieces.starts, begins + pieces.stops)
            return Ragged(spans.values, spans.offsets[pieces.offsets])

        return self.joined(documents, pieces, join)


def plan_fit(lengths: Array, width: int, truncate: bool) -> Pieces:
    """Rows of up to `width` tokens. They keep the order of their longest pieces, and pieces in a row keep theirs."""
    counts = np.minimum(lengths, 1) if truncate else -(-lengths // width)
    documents = np.repeat(np.arange(len(lengths)), counts)
    starts = spread(np.zeros_like(counts), counts) * width
    sizes = np.minimum(lengths[documents] - starts, width)
    longest_first = np.argsort((width - sizes).astype(np.min_scalar_type(width)), kind="stable")
    placed = _rows_of(sizes[longest_first], width)
    opens = np.diff(np.maximum.accumulate(placed), prepend=-1) > 0
    openers = np.empty_like(placed)
    openers[longest_first] = longest_first[opens][placed]
    order = np.argsort(openers, kind="stable")
    in_row = np.bincount(openers)
    return Pieces(documents[order], starts[order], (starts + sizes)[order], offsets_of(in_row[in_row > 0]))


def _rows_of(sizes: Array, width: int) -> Array:
    """For sizes in falling order, each one's row: the fullest with room, and the oldest of those.

    A row that takes one piece is then the best for the next of that size, so it takes as many as fit. Rows opened
    together fill alike, and are kept as one range.
    """
    firsts = np.flatnonzero(np.diff(sizes, prepend=0))
    ranges: list[tuple[int, int, int]] = []  # free tokens, first row, rows; sorted
    moves: list[tuple[int, int, int]] = []  # first row, rows, pieces that each takes
    opened, smallest = 0, int(sizes.min(initial=width))
    for size, left in zip(sizes[firsts].tolist(), np.diff(firsts, append=len(sizes)).tolist(), strict=True):
        while left:
            if (best := bisect.bisect_left(ranges, (size,))) < len(ranges):
                free, first, rows = ranges.pop(best)
            else:
                free, first, rows = width, opened, max(left // (width // size), 1)
                opened += rows
            each = min(free // size, left)
            used = min(rows, left // each)
            moves.append((first, used, each))
            left -= used * each
            if used < rows:
                ranges.insert(best, (free, first + used, rows - used))
            if free - each * size >= smallest:
                bisect.insort(ranges, (free - each * size, first, used))
    first_rows, row_counts, pieces = np.array(moves, np.int64).reshape(-1, 3).T
    return np.repeat(spread(first_rows, row_counts), np.repeat(pieces, row_counts))
