"""Giving workers to a pipe's functions: to one by `map(fn, workers=N)`, or to all by `prefetch(workers=N)`."""

from __future__ import annotations

import contextlib
from typing import Any

from ..core.columns import Columns
from ..core.errors import check_int
from ..core.indexed import Indexed
from ..core.mapped import with_stage
from ..core.node import Node
from ..core.ragged import Array
from ..core.stage import Stage
from .executor import Executor
from .parallel_indexed import ParallelMapped
from .parallel_step import ParallelStep
from .parallel_stream import ParallelMappedStream


def parallel_map(node: Node, stage: Stage, workers: int = 0, processes: bool = False) -> Node:
    """The same rows, order, state and cache key as `with_stage(node, stage)`."""
    if not (workers := check_int("workers", workers)):
        return with_stage(node, stage)
    if processes and node.traits.on_device:
        raise ValueError(
            "worker processes cannot use arrays on a device or in JAX: move this map before to_torch() or to_jax()"
        )
    stage = _naming_workers(stage.bind(node), workers, processes).replaced(spreadable=False)
    kind = ParallelMapped if isinstance(node, Indexed) else ParallelMappedStream
    return kind(node, stage).replaced(workers=workers, processes=bool(processes))


def in_workers(node: Any, workers: int, processes: bool) -> Node:
    """An indexed map, which workers run together with the steps before it."""
    return parallel_map(
        node.replaced(stage=_naming_workers(node.stage, workers, processes)), Unchanged(), workers, processes
    )


def _naming_workers(stage: Stage, workers: int, processes: bool) -> Stage:
    options = f", workers={workers}" + (", processes=True" if processes else "")
    return stage.replaced(options=getattr(stage, "options", "") + options)


def spread(node: Node, executor: Executor, resources: contextlib.ExitStack) -> Node:
    """`node.for_pass(resources)`, in which `executor` runs all of the user's functions that have no workers yet."""
    node = _spread(node.for_pass(resources), executor)
    resources.callback(executor.close)
    return node


def _spread(node: Any, executor: Executor, taken: int = 0) -> Node:
    """`taken` steps, from `node` up the stream, are in the executor's hands already."""
    if taken:
        return node.with_children(lambda child: _spread(child, executor, taken - 1))
    if isinstance(node, ParallelStep) and (isinstance(node, Indexed) or isinstance(node.stage, Unchanged)):
        return node
    if not (executor.options and node.traits.on_device):
        if isinstance(node, Indexed):
            return ParallelMapped(node, Unchanged()).run_by(executor) if node.traits.user_code else node
        if node.spreadable:  # with the maps just before it, so that a row crosses only once
            spans, below = 1, node.child
            while below.spreadable and below.keeps_positions:
                spans, below = spans + 1, below.child
            parallel = ParallelMappedStream(_spread(node, executor, spans), Unchanged())
            return parallel.replaced(spans=spans).run_by(executor)
    return node.with_children(lambda child: _spread(child, executor))


class Unchanged(Stage):
    """The stage of a parallel node that only runs the steps before it."""

    sees_batches = True
    keeps_columns = True

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        return columns

    def label(self) -> str:
        return ""

    def source_of(self, name: str) -> str:
        return name
