"""A user's function or transform as a step, with its workers and its way with bad rows."""

from __future__ import annotations

import functools

from ..core.errors import check_choice
from ..core.node import Node
from ..transforms.batch import with_row_stage
from ..transforms.custom import CustomStage, Transform
from .parallel_map import parallel_map


def user_transform(
    node: Node, transform: Transform, on_error: str, max_failed: float, workers: int, processes: bool
) -> Node:
    check_choice("on_error", on_error, ("raise",))
    stage, add = CustomStage(transform), functools.partial(parallel_map, workers=workers, processes=processes)
    return add(node, stage) if stage.seed is None or stage.writes is None else with_row_stage(node, stage, add)
