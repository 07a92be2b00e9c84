"""Best-fit decreasing, planned by runs of equal length, so that Python never loops over documents."""

from __future__ import annotations

import bisect

import numpy as np

from ...core.ragged import Array, offsets_of, spread
from ...core.tape import Pieces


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
