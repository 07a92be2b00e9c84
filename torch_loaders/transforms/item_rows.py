"""How many rows an item holds, which differs from batch to batch after `bucket` and at the end of `batch`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.column import is_sequence
from ..core.indexed import Indexed
from ..core.node import Node


def rows_behind(node: Indexed, item: int, epoch: int) -> int:
    """By arithmetic. Only a batch that is stored as one is read."""
    if not node.traits.batched:
        return 1
    if node.stores_rows:
        return rows_in(node.take(np.array([item]), epoch).rows()[0], node)
    links = node.links(item, epoch)
    links = links[:1] if node.children[1:] else links  # the inputs of `zip` stand side by side
    return sum(rows_behind(link.node, link.row, link.epoch) for link in links) or node.traits.rows_per_item


def rows_in(item: Any, node: Node) -> int:
    """Of an item that `node` gave. One that a function has made into something else counts as a full batch."""
    nested = (step.rows_in_batch and step.child.traits.batched for step in node.walk())
    if not node.traits.batched or not isinstance(item, Mapping) or any(nested):
        return node.traits.rows_per_item
    if "cu_seq_lens_q" in item:
        return len(item["cu_seq_lens_q"]) - 1
    lengths = {len(value) for value in item.values() if is_sequence(value) or isinstance(value, list)}
    return lengths.pop() if len(lengths) == 1 else node.traits.rows_per_item
