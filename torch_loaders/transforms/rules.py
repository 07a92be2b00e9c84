"""Compositions that would break a promise are refused when they are built, with the remedy."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ..core.mapped import as_stream
from ..core.node import Node
from ..core.role import is_shifted


def checked_inputs(nodes: Sequence[Node], step: str) -> list[Node]:
    inputs = [unsharded(node, step) for node in nodes]
    if len({node.traits.tail is None for node in inputs}) > 1:
        raise ValueError(f"only some pipes of {step} are sharded, so the ranks would repeat the others: shard after it")
    if len({node.traits.batched for node in inputs}) > 1:
        raise ValueError(f"some pipes of {step} hold rows and others batches: move batch() after it")
    if step != "zip()" and len({is_shifted(node.declared("labels", False)) for node in inputs}) > 1:
        raise ValueError(f"only some pipes of {step} have shifted labels: move with_labels(shift=True) after it")
    return inputs


def unsharded(node: Node, step: str) -> Node:
    """The node to build `step` on, if `step` may follow the `shard` upstream."""
    traits = node.traits
    if traits.tail in (None, "uneven"):
        return node
    if traits.endless:
        return as_stream(node)  # its order will depend on the world size, as only a stream's may
    raise ValueError(
        f"{step} after shard() could leave the ranks with unequal steps, or make the order depend on their number: "
        f'move {step} before shard(), or pass tail="uneven" to shard()'
    )


def check_same_every_epoch(node: Node, step: str) -> None:
    if any(each.replaces_rows for each in node.running()):
        raise ValueError(
            f'{step} after on_error="replace" would keep the stand-ins of one epoch for good: '
            f'move {step} before it, or use on_error="skip" and then cache()'
        )
    if node.traits.random:
        raise ValueError(
            f"{step} after a shuffle or a random map would change with the epoch, or freeze one epoch for good: "
            f"move {step} before shuffle(), reorder(), random_map() and crop()"
        )


def warn_of_stand_ins(node: Node, step: str) -> None:
    """For a step by which rows are often held out."""
    if not (node.traits.tail or node.traits.endless) and any(each.replaces_rows for each in node.running()):
        warnings.warn(
            f'after on_error="replace", rows that {step} leaves out may still come as stand-ins: '
            f"to hold them out, move {step} before it",
            stacklevel=5,
        )


def check_finite(node: Node, step: str) -> None:
    if node.traits.endless:
        raise ValueError(f"{step} of an endless pipe would never end: move it before repeat() or mix(), or use take(n)")


def check_known_lengths(node: Node, step: str) -> None:
    if not node.traits.known_lengths:
        raise ValueError(
            f"{step} plans from row lengths, which are unknown after tokenize() or a map: add .cache() before {step}"
        )


def check_rows(node: Node, step: str) -> None:
    if node.traits.batched:
        raise ValueError(f"{step} works on rows, not batches: move it before batch(), or unbatch() first")
