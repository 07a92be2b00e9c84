"""A pipe among torch's datapipes, whose `sharding_filter()` would divide its rows a second time.

The filter tells its source nothing, so a pass that begins looks for one up the call stack.
"""

from __future__ import annotations

import inspect
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes import iter as datapipes
from torch.utils.data.datapipes.iter.selecting import FilterIterDataPipe

from ..core.state.cursor import Worker
from ..core.state.feed import Feed, Items, Start
from ..core.stream import Lane
from ..transforms.shard import shards_of
from .dataloader import PipeDataPipe

# Each reads one datapipe, and is its only reader.
_IN_A_ROW = (datapipes.Mapper, FilterIterDataPipe, datapipes.Batcher, datapipes.UnBatcher, datapipes.Shuffler)


def under_sharding_filter(feed: Feed, worker: Worker | None) -> tuple[Feed, bool]:
    """The feed for a pass that begins now, and whether a `sharding_filter()` divides its rows among the ranks.

    Only one of the two divides: the pipe where it can, as it then reads only its own rows, and else the filter.
    """
    readers = _reading_datapipes()
    found: Any = next((each for each in readers if isinstance(each, datapipes.ShardingFilter)), None)
    if found is None or found.num_of_instances == 1:
        return feed, False
    among_ranks = found.num_of_instances > (worker.lane.total if worker else 1)
    shards = shards_of(feed.node)
    sharded = any(not step.given or step.given.total > 1 for step in shards) or (feed.node.traits.tail and not shards)
    if (sharded or not among_ranks) and _reads_only(found, readers[0]):
        found.num_of_instances, found.instance_id = 1, 0
        return feed, False
    if sharded and among_ranks:
        raise ValueError(
            "this pipe is sharded, and sharding_filter() would divide its rows among the ranks again, which loses "
            "rows: remove shard(), or put sharding_filter() only on the other datapipes, before they are joined"
        )
    return _Undivided(feed), among_ranks


def _reading_datapipes() -> list[Any]:
    """The datapipes whose `__iter__` is calling us, nearest first."""
    found, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__iter__" and isinstance(reader := frame.f_locals.get("self"), IterDataPipe):
            found.append(reader)
    return found


def _reads_only(sharding_filter: Any, reader: Any) -> bool:
    """Whether all that reaches the filter comes from the pipe that `reader` wraps, and goes nowhere else."""
    source = sharding_filter.source_datapipe
    while isinstance(source, _IN_A_ROW):
        source = source.datapipe
    wraps_pipe = isinstance(source, datapipes.IterableWrapper) and hasattr(source.iterable, "_feed")
    return source is reader and (wraps_pipe or isinstance(source, PipeDataPipe))


class _Undivided(Feed):
    """Gives each of a DataLoader's workers all the items."""

    inner: Feed

    def __init__(self, inner: Feed) -> None:
        self.inner, self.node = inner, inner.node

    def open(self, start: Start, lane: Lane) -> Items:
        return self.inner.open(start, Lane())
