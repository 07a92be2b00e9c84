"""A user's function or transform as a step, with its workers and its way with bad rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.errors import check_choice, check_int
from ..core.indexed import Indexed
from ..core.node import Node
from ..core.stage import Stage
from ..transforms.batch import with_row_stage
from ..transforms.custom import CustomStage, Transform
from ..transforms.failures import Forgiving, ForgivingRandomMap, ForgivingTransform, check_share
from ..transforms.map import Map, RandomMap
from ..transforms.replace import Replace
from ..transforms.shard import shards_of
from ..transforms.skip_failed import SkipFailed
from .parallel_map import in_workers, parallel_map


class Options(NamedTuple):
    on_error: str
    max_failed: float
    workers: int
    processes: bool

    def add(self, node: Node, stage: Any) -> Node:
        check_choice("on_error", self.on_error, ("raise", "replace", "skip"))
        max_failed = check_share("max_failed", self.max_failed)
        if self.on_error == "raise":
            return parallel_map(node, stage, self.workers, self.processes)
        stage = stage.replaced(on_error=self.on_error, options=f", on_error={self.on_error!r}")
        if self.on_error == "skip":
            _check_can_skip(node, stage)
            return SkipFailed(parallel_map(node, stage, self.workers, self.processes), max_failed)
        if not isinstance(node, Indexed):
            raise ValueError(
                f"{stage.label()} draws other rows by number, which a stream has not: "
                'add .cache() before it, or use on_error="skip" before shard()'
            )
        replace = Replace(node, stage.bind(node), max_failed)
        return in_workers(replace, self.workers, self.processes) if check_int("workers", self.workers) else replace


def _check_can_skip(node: Node, stage: Stage) -> None:
    """A transform may shorten a bucket's batches, which differ in size anyway."""
    step, otherwise = stage.label(), ', or use on_error="replace"' * isinstance(node, Indexed)
    if node.traits.batched and (stage.sees_batches or any(each.rows_in_batch for each in node.running())):
        raise ValueError(f"{step} works on rows, not batches: move it before batch() or bucket(){otherwise}")
    if node.traits.tail not in (None, "uneven") and not node.traits.endless:
        raise ValueError(
            f"{step} after shard() would leave the ranks with unequal steps: "
            f"move it before shard(), or put repeat() before that{otherwise}"
        )


def user_map(node: Node, fn: Callable[..., Any], options: Options) -> Node:
    return options.add(node, (Map if options.on_error == "raise" else Forgiving)(fn))


def user_random_map(node: Node, fn: Callable[..., Any], seed: int, options: Options) -> Node:
    return options.add(node, (RandomMap if options.on_error == "raise" else ForgivingRandomMap)(fn, seed))


def user_transform(node: Node, transform: Transform, options: Options) -> Node:
    stage = (CustomStage if options.on_error == "raise" else ForgivingTransform)(transform)
    # Only after a `shard` that masks can a stand-in be marked. If that deals batches, they are alike on any ranks.
    masks_batches = node.traits.tail == "mask" and all(shard.traits.batched for shard in shards_of(node))
    stays = options.on_error == "skip" or (options.on_error == "replace" and masks_batches)
    if stage.seed is None or stage.writes is None or stays:
        return options.add(node, stage)
    return with_row_stage(node, stage, options.add)
