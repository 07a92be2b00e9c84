"""What `pack(method="fit")` and `bucket` share: both plan from the lengths of many rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...core.columns import Columns
from ...core.indexed import Indexed
from ...core.node import Node
from ...core.ragged import Array
from ...core.stream import Context, Position, Stream, in_multiples
from ..rules import check_finite, check_known_lengths, check_rows, check_same_every_epoch, unsharded

STREAM_RUN = 10_000
"""A stream is planned this many rows at a time. The order depends on it."""

_MEASURED_ROWS = 1 << 18


def plannable(node: Node, step: str) -> Node:
    check_rows(node, step)
    check_same_every_epoch(node, step)
    node = unsharded(node, step)
    if isinstance(node, Indexed):
        check_finite(node, step)
        check_known_lengths(node, step)
    return node


def all_lengths(node: Indexed, names: Sequence[str]) -> Array:
    """For every row, the length of the longest of the columns `names`."""
    lengths = np.zeros(node.length, np.int64)
    for start in range(0, len(lengths), _MEASURED_ROWS):
        some = lengths[start : start + _MEASURED_ROWS]
        for name in names:
            np.maximum(some, node.lengths(np.arange(start, start + len(some)), 0, name), out=some)
    return lengths


def runs_of(node: Stream, context: Context, position: Position) -> Iterator[tuple[Columns, Position]]:
    """Runs of `STREAM_RUN` rows, each with its position."""
    for chunk in in_multiples(node.read(context, position), STREAM_RUN):
        for first in range(0, len(chunk.columns), STREAM_RUN):
            yield chunk.columns.slice(first, first + STREAM_RUN), chunk.position(first)
