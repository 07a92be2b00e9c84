"""`map(fn, workers=N)`: the rows go to threads or processes in pieces, and come back in order."""

from __future__ import annotations

from ..core.columns import Columns
from ..core.errors import check_int
from ..core.indexed import Indexed
from ..core.mapped import MappedStream, with_stage
from ..core.node import Node
from ..core.ragged import Array
from ..core.stage import Stage
from ..transforms.flat_map import Filter, FlatMap, Unbatch
from ..transforms.map import Map
from .parallel_indexed import ParallelMapped
from .parallel_pieces import Workers
from .parallel_stream import ParallelMappedStream, ParallelSteps


def parallel_map(node: Node, stage: Stage, workers: int = 0, processes: bool = False) -> Node:
    """The same rows, order and state as `with_stage(node, stage)`."""
    if not check_int("workers", workers):
        return with_stage(node, stage)
    if processes and node.traits.on_device:
        raise ValueError(
            "worker processes cannot use arrays on a device or in JAX: move this map before to_torch() or to_jax()"
        )
    kind = ParallelMapped if isinstance(node, Indexed) else ParallelMappedStream
    return kind(node, stage.bind(node), Workers(int(workers), bool(processes)))


def with_workers(node: Node, workers: Workers) -> Node:
    """A node with the same rows and positions, whose user functions run in `workers`; `node` itself if it has none."""
    movable = not (workers.processes and node.traits.on_device)
    if isinstance(node, ParallelMapped):
        return node
    if isinstance(node, Indexed) and movable:
        return ParallelMapped(node, _Unchanged(), workers) if node.traits.user_code else node
    steps: list[Node] = []
    below = node
    if movable and isinstance(node, Filter | FlatMap) and not isinstance(node, Unbatch):
        steps, below = [node], node.child
    while movable and type(below) is MappedStream and isinstance(below.stage, Map):
        steps, below = [below, *steps], below.child
    if steps:
        return ParallelSteps(with_workers(below, workers), steps, workers)
    if node.child is None or (child := with_workers(node.child, workers)) is node.child:
        return node
    return node.replaced(child=child)


class _Unchanged(Stage):
    sees_batches = True

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        return columns

    def label(self) -> str:
        return "prefetch()"
