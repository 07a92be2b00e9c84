"""How much of each source of a mix a run will use. All of it is arithmetic: no row is read."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.errors import check_int
from ...core.indexed import Indexed
from ...core.node import Node
from ...core.state.feed import Start
from ..limit import Skip, Take
from ..shuffle import Shuffle
from ..tokens.packed_rows import IndexedPacked
from .indexed import Mix, Mixed


def mix_report(node: Node, start: Start, steps: int | None) -> dict[str, dict[str, Any]]:
    """By source, its `rows`, `share` and `epochs` in a run that ends `steps` items after `start`."""
    if not any(isinstance(step, Mixed) for step in node.walk()):
        raise ValueError("mix_report() needs a pipe made by mix()")
    if not isinstance(node, Indexed):
        raise TypeError("mix_report() needs an indexed pipe: add .cache() to each source, and filter before it")
    if steps is None and node.traits.endless:
        raise TypeError("this pipe is endless: give mix_report() the number of steps")
    node.prepare()
    left = node.resumed(start.position, start.epoch).length
    count = left if steps is None else min(check_int("steps", steps), left)
    mix, position = _down_to_mix(node, node.advance(start.position, count, start.epoch), start.epoch)
    report = {}
    for name in mix.sources:
        rows, source = position["sources"][name]["rows"], mix.inputs[mix.names.index(name)]
        epochs = None if source.traits.endless else rows / max(source.length, 1)
        report[name] = {"rows": rows, "share": rows / max(position["rows"], 1), "epochs": epochs}
    return report


def _down_to_mix(node: Any, position: Any, epoch: int) -> tuple[Mix, Any]:
    while not isinstance(node, Mix):
        if isinstance(node, Take):
            position = position["of"]
        elif isinstance(node, Shuffle):
            position = node.child.advance(None, position["rows"], epoch)  # exact at the end of each window
        elif isinstance(node, IndexedPacked) and node.traits.endless:
            last = position["rows"] and node.pieces(np.array([position["rows"] - 1]), epoch).rows[-1] + 1
            position = node.child.advance(None, int(last), epoch)
        elif not node.keeps_positions and not isinstance(node, Skip):
            raise ValueError(f"mix_report() cannot look through {node.label()}: call it on the pipe before that step")
        node = node.child
    return node, position
