"""Where T5's objective puts its spans. Rows lie end to end, and a span is a range of that."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..core.permutation import hash_rows
from ..core.ragged import Array, offsets_of, spread

_ATTEMPTS = 16


class Spans(NamedTuple):
    """Row by row, and in order within a row."""

    sizes: Array
    stops: Array


def noise_of(lengths: Array, rate: float, span: float) -> tuple[Array, Array]:
    """How many tokens are hidden in rows of these lengths, and in how many spans."""
    hidden = np.minimum(np.maximum(np.round(lengths * rate), 1), np.maximum(lengths - 1, 0)).astype(np.int64)
    spans = np.minimum(np.maximum(np.round(hidden / span), 1), np.minimum(hidden, lengths - hidden))
    return hidden, spans.astype(np.int64)


def draw_spans(offsets: Array, hidden: Array, counts: Array, keys: Array, special: Array) -> tuple[Spans, Array]:
    """Spans that hold none of the places `special`, and the rows in which no such spans were found."""
    firsts, pending = offsets_of(counts), np.flatnonzero(counts)
    sizes, stops = np.empty(firsts[-1], np.int64), np.empty(firsts[-1], np.int64)
    for attempt in range(_ATTEMPTS):
        if not len(pending):
            break
        starts, some = offsets[pending], counts[pending]
        salted = hash_rows(keys[pending], np.array([attempt]))
        drawn = _alternating(starts, offsets[pending + 1] - starts, hidden[pending], some, salted)
        moved, failed = _clear_of(special, drawn, starts, some)
        places = spread(firsts[pending], some)
        sizes[places], stops[places] = drawn.sizes, np.where(np.repeat(failed, some), drawn.stops, moved)
        pending = pending[failed]
    return Spans(sizes, stops), pending


def _alternating(starts: Array, lengths: Array, hidden: Array, counts: Array, keys: Array) -> Spans:
    """Kept and hidden stretches in turn, none empty, from a kept one to a hidden one."""
    both = np.concatenate([hash_rows(keys, np.array([side])) for side in (0, 1)])
    sizes, gaps = np.split(_parts(np.concatenate([hidden, lengths - hidden]), np.tile(counts, 2), both), 2)
    return Spans(sizes, np.cumsum(sizes + gaps) + np.repeat(starts - offsets_of(lengths)[:-1], counts))


def _parts(totals: Array, counts: Array, keys: Array) -> Array:
    """Each total as a sum of `counts` positive parts, with all such sums equally likely.

    The cuts are drawn by Floyd's way of sampling without replacement, for all totals at once.
    """
    bounds, turns = offsets_of(totals), np.arange(counts.max() - 1)[:, None]
    is_end = np.zeros(bounds[-1], bool)
    is_end[bounds[1:] - 1] = True
    tops = np.minimum(totals - counts + turns, totals - 1)
    picks = (hash_rows(keys, turns) % (tops + 1).astype(np.uint64)).astype(np.int64)
    picks = np.where(turns < counts - 1, picks, tops)  # one that has all its cuts marks its own end again
    for pick, top in zip(picks + bounds[:-1], tops + bounds[:-1], strict=True):
        is_end[np.where(is_end[pick], top, pick)] = True
    return np.diff(np.flatnonzero(is_end), prepend=-1)


def _clear_of(special: Array, spans: Spans, starts: Array, counts: Array) -> tuple[Array, Array]:
    """The stops once spans have moved left, off special tokens and each other, and the rows that had no room."""
    sizes, stops, firsts = spans.sizes, spans.stops, offsets_of(counts)
    walls, floors = np.append(special, stops[-1]), np.repeat(starts, counts)
    while True:
        begins = stops - sizes
        limits = np.append(begins[1:] - 1, 0)
        limits[firsts[1:] - 1] = walls[-1]  # a row's last span has no other to its right
        limits = np.minimum(np.minimum(limits, walls[walls[:-1].searchsorted(begins)]), stops)
        limits = np.where(begins > floors, np.maximum(limits, floors + sizes), stops)  # at the floor it has failed
        if (limits == stops).all():
            return stops, np.logical_or.reduceat(begins <= floors, firsts[:-1])
        stops = limits
