"""Which rows of a global batch this JAX process must read, and whether a pipe reads just those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from ...core.node import Node
from ...core.stream import Lane
from ...distributed.topology import Topology
from ...transforms.shard import shards_of


class Layout(NamedTuple):
    """A sharding cuts the batch axis into blocks. Processes whose devices hold the same blocks share a data rank."""

    topology: Topology
    blocks: tuple[int, ...]  # this process's, ascending

    @property
    def lane(self) -> Lane:
        return Lane(self.topology.data_rank, self.topology.data_size)


def with_axes(sharding: Any, count: int) -> Any:
    """The sharding for an array of `count` axes, so that one for `[batch, length]` also serves `[batch]`."""
    spec = getattr(sharding, "spec", ())
    if len(spec) <= count:
        return sharding
    return jax.sharding.NamedSharding(
        sharding.mesh, jax.sharding.PartitionSpec(*tuple(spec)[:count]), memory_kind=sharding.memory_kind
    )


def layout_of(sharding: Any) -> Layout:
    rows = len(sharding.device_set)
    held: dict[int, set[int]] = defaultdict(set)
    for device, (block,) in with_axes(sharding, 1).devices_indices_map((rows,)).items():
        start, stop, _ = block.indices(rows)
        held[device.process_index].add(start // (stop - start))
    groups = sorted({tuple(sorted(blocks)) for blocks in held.values()})
    if len(set(map(len, groups))) > 1 or sum(map(len, groups)) != len(set().union(*groups)):
        raise ValueError(
            f"{sharding} gives the processes unequal or overlapping parts of the batch ({dict(held)}): "
            "order the mesh so that each process holds a part of its own, or the same part as another"
        )
    if (process := jax.process_index(next(iter(sharding.device_set)).client)) not in held:
        raise ValueError(f"JAX process {process} has no device in {sharding}")
    own = tuple(sorted(held[process]))
    topology = Topology(
        data_rank=groups.index(own), data_size=len(groups), rank=process, world_size=jax.process_count()
    )
    return Layout(topology, own)


def required_lane(shardings: Iterable[Any]) -> Lane | None:
    """The shard that this process must read. None if the arrays are its own, and any shard will do."""
    lanes = {
        layout_of(sharding).lane
        for sharding in shardings
        if isinstance(sharding, jax.sharding.NamedSharding)
        and (not sharding.is_fully_addressable or jax.process_count() == 1)
    }
    if len(lanes) > 1:
        raise ValueError("the columns' shardings divide the batch among the processes in different ways")
    return next(iter(lanes), None)


def check_shard(node: Node, lane: Lane | None) -> None:
    """Refuse a pipe that would fill the global array with repeated rows, or leave rows out of it."""
    if lane is None:
        return
    shards = shards_of(node)
    if not shards and lane.total > 1:
        raise ValueError(
            f"the sharding divides each batch among {lane.total} processes, but this pipe is not sharded: "
            "add .shard() before batch(), whose size is for one process"
        )
    for shard in shards:
        if shard.lane != lane:
            remedy = (
                "call shard() with no arguments"
                if shard.given
                else "call jax.distributed.initialize() first, or to_jax() with no sharding"
            )
            raise ValueError(
                f"{shard.label()} reads part {shard.lane.number} of {shard.lane.total}, but the sharding needs part "
                f"{lane.number} of {lane.total} from this process: {remedy}"
            )
    if lane.total > 1:
        _check_same_shapes(node)


def _check_same_shapes(node: Node) -> None:
    """Processes build a global array without a word to each other, so only the pipe can keep them in step."""
    if node.traits.tail == "uneven" and not node.traits.endless:
        raise ValueError('with tail="uneven" one process would wait for the others for ever: use "drop" or "mask"')
    evened = sharded = False  # a step further downstream may give all batches one shape, or deals them out
    while node is not None:
        if not evened and node.traits.batched and {"joined", "padded"} <= set(node.reshapes):
            raise ValueError(
                f"after {node.label()} the processes' batches differ in shape, so they make no global array: "
                "use pad(length) or pack(length), then batch(size)"
            )
        if node.rows_in_batch and sharded and not (node.drops_short_batch or node.traits.endless or evened):
            raise ValueError(
                f"after {node.label()}.shard() one process alone would get the short last batch: "
                "put shard() before batch(), or pass drop_last=True"
            )
        if node.rows_in_batch:
            return
        evened = evened or node.runs_user_code or bool(node.reshapes)
        sharded = sharded or bool(node.shard_lane() and node.traits.tail != "mask")
        node = node.child
