"""How much of each source of a mix a run will use. All of it is arithmetic: no row is read."""

from __future__ import annotations

from typing import Any

from ...core.errors import check_int
from ...core.indexed import Indexed
from ...core.node import Node
from ...core.state.feed import Start
from .indexed import Mix


def mix_report(node: Node, start: Start, steps: int | None) -> dict[str, dict[str, Any]]:
    """By source, its `rows`, `share` and `epochs` in a run that ends `steps` items after `start`."""
    if not any(step.mixture for step in node.walk()):
        raise ValueError("mix_report() needs a pipe made by mix()")
    if not isinstance(node, Indexed):
        raise TypeError("mix_report() needs an indexed pipe: add .cache() to each source, and filter before it")
    if steps is None and node.traits.endless:
        raise TypeError("this pipe is endless: give mix_report() the number of steps")
    node.prepare()
    left = node.resumed(start.position, start.epoch).length
    count = left if steps is None else min(check_int("steps", steps), left)
    mix, position = node, node.advance(start.position, count, start.epoch)
    while not isinstance(mix, Mix):
        if (position := mix.child_position(position, start.epoch)) is None:
            raise ValueError(f"mix_report() cannot look through {mix.label()}: call it on the pipe before that step")
        mix = mix.child
    report = {}
    for name in mix.sources:
        rows, source = position["sources"][name]["rows"], mix.inputs[mix.names.index(name)]
        epochs = None if source.traits.endless else rows / max(source.length, 1)
        report[name] = {"rows": rows, "share": rows / max(position["rows"], 1), "epochs": epochs}
    return report
