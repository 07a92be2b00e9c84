"""What `pack(method="fit")` and `bucket` share: both plan from the lengths of many rows."""

from __future__ import annotations

from ...core.indexed import Indexed
from ...core.node import Node
from ..rules import check_finite, check_known_lengths, check_rows, check_same_every_epoch, unsharded

STREAM_RUN = 10_000
"""A stream is planned this many rows at a time. The order depends on it."""


def plannable(node: Node, step: str) -> Node:
    check_rows(node, step)
    check_same_every_epoch(node, step)
    node = unsharded(node, step)
    if isinstance(node, Indexed):
        check_finite(node, step)
        check_known_lengths(node, step)
    return node
