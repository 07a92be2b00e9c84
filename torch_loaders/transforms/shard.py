"""`shard`: after c rows, rank r of W takes rows c + r, c + r + W, ..."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from typing_extensions import Self

from ..core.batches import batch_to_columns
from ..core.columns import ITEM, Columns, Reader
from ..core.counts import Counts
from ..core.errors import DataError, check_choice, check_int
from ..core.fillers import without_loss
from ..core.indexed import Indexed, Link, Route, View
from ..core.node import Node, lazy
from ..core.ragged import Array
from ..core.resumable import Change
from ..core.roles import Roles
from ..core.search import Search, all_of
from ..core.stream import Chunk, Context, Lane, Position, Stream, in_multiples
from ..distributed.topology import Topology
from .item_rows import rows_behind, rows_in

TAILS = ("drop", "wrap", "mask", "uneven")
_OF_A_STREAM = re.compile(r"shard\(world_size=(\d+), tail='(\w+)'\)")


def shard(node: Node, rank: int | None, world_size: int | None, tail: str, by: str, topology: Topology | None) -> Node:
    check_choice("tail", tail, TAILS)
    check_choice("by", by, ("row", "file"))
    if node.traits.tail is not None:
        raise ValueError("this pipe is sharded already, and sharding it twice would lose rows: remove one shard()")
    if node.traits.batched and any(step.ramp for step in node.running()):
        raise ValueError("shard() after a ramp would give the ranks batches of unequal sizes: move it before batch()")
    if tail == "mask" and any(step.replaces_rows for step in node.running()):
        raise ValueError(
            'shard(tail="mask") after on_error="replace" would take stand-ins for valid rows, and count them twice: '
            "move shard() before that step"
        )
    lane = _given_lane(rank, world_size, topology)
    if by == "row":
        return Shard(node, lane, tail) if isinstance(node, Indexed) else StreamShard(node, lane, tail)
    if isinstance(node, Indexed):
        raise ValueError('shard(by="file") is for streams; an indexed pipe reads only its own rows: use shard()')
    if tail != "uneven" and not node.traits.endless:
        raise ValueError(
            'shard(by="file") on a finite stream would end the ranks at different steps: '
            'put repeat() before it, pass tail="uneven", or shard by row'
        )
    return FileShard(node, lane, tail)


def _given_lane(rank: int | None, world_size: int | None, topology: Topology | None) -> Lane | None:
    if topology is not None:
        if rank is not None or world_size is not None:
            raise ValueError("shard() takes rank and world_size, or topology, not both")
        if not isinstance(topology, Topology):
            raise TypeError(f"topology must be a torch_loaders.Topology, not {topology!r}")
        return _lane_of(topology)
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError("shard() needs both rank and world_size, or neither")
    if check_int("rank", rank) >= check_int("world_size", world_size):
        raise ValueError(
            f"rank must be less than world_size, not {rank} of {world_size}: write shard(rank, world_size)"
        )
    return Lane(int(rank), int(world_size))


def _lane_of(topology: Topology) -> Lane:
    return Lane(topology.data_rank, topology.data_size)


class Sharded(Node):
    def __init__(self, child: Any, given: Lane | None, tail: str) -> None:
        self.child, self.given, self.tail = child, given, tail
        self.found: Lane | None = None  # from the topology, for one pass
        self.counts = Counts()
        self.traits = child.traits.but(tail=tail, same_rows=child.traits.same_rows and not child.traits.shuffled)

    @property
    def lane(self) -> Lane:
        return self.given or self.found or _lane_of(Topology.current())

    def current(self, relist: bool) -> Self:
        """The process group may start after the pipe is built, or measured."""
        node = super().current(relist)
        return node if self.given or self.found == (lane := _lane_of(Topology.current())) else node.replaced(found=lane)

    def shard_lane(self) -> Lane:
        return self.lane

    def label(self) -> str:
        arguments = [f"rank={self.given.number}, world_size={self.given.total}"] if self.given else []
        arguments += ["by='file'"] * isinstance(self, FileShard) + [f"tail={self.tail!r}"] * (self.tail != "drop")
        return f"shard({', '.join(arguments)})"

    def order(self) -> str:
        return f"shard(rank={self.lane.number}, world_size={self.lane.total}, tail={self.tail!r})"

    def key(self) -> Any:
        return self.order()

    def for_sample(self) -> Node:
        return self.replaced(child=self.child.for_sample(), given=Lane())

    def with_valid(self, columns: Columns, valid: Array) -> Columns:
        """With the column `valid`, and no loss where it is false."""
        if not self.traits.batched:
            return without_loss(columns.updated(_valid_column(columns, valid)), ~valid, Roles(self.child))
        batches = []
        for batch, flag in zip(columns.rows(), valid.tolist(), strict=True):
            if not isinstance(batch, Mapping):
                raise DataError('shard(tail="mask") adds a column, so it needs batches that are dicts')
            flags = np.full(len(rows := batch_to_columns(batch)), flag)
            batches.append(without_loss({**batch, **_valid_column(rows, flags)}, ~flags, Roles(self.child)))
        return Columns.of_items(batches, columns.origin)

    def warn_if_shuffled_later(self, context: Context) -> None:
        """A later shuffle permutes the files before this step divides their rows."""
        if context.file_order is None or self.lane.total == 1 or self.child.traits.shuffled:
            return
        if any(
            isinstance(step, Stream) and not step.children and step.partitions()[1:] for step in self.child.running()
        ):
            warnings.warn(
                "a stream's shard().shuffle() loses and repeats rows unless all ranks give shuffle() the same seed: "
                "write shuffle(seed).shard(), with one seed for all ranks",
                stacklevel=2,
            )


def _valid_column(columns: Columns, valid: Array) -> dict[str, Array]:
    if ITEM in columns:
        raise DataError('shard(tail="mask") adds a column, so it needs rows that are dicts')
    if "valid" in columns:
        raise DataError('shard(tail="mask") adds the column "valid", which the rows have already: rename() it')
    return {"valid": valid}


class Shard(Sharded, View, stored_as="Shard"):
    keeps_positions = True
    child: Indexed
    whole: Indexed | None = None  # once resumed: the child from its start, where a wrapped tail comes from

    @property
    def length(self) -> int:
        (rank, ranks), rows = self.lane, self.child.length
        if self.tail == "uneven":
            return len(range(rank, rows, ranks))
        return rows // ranks if self.tail == "drop" else -(-rows // ranks)

    def _global_rows(self, rows: Array) -> Array:
        rank, ranks = self.lane
        return rows * ranks + rank

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        rows = self._global_rows(rows)
        wrapped = rows >= self.child.length
        if not wrapped.any():
            return [Route(self.child, epoch, rows)]
        whole = self.whole or self.child
        routes = [
            Route(self.child, epoch, rows[~wrapped], np.flatnonzero(~wrapped)),
            Route(whole, epoch, (rows[wrapped] - self.child.length) % whole.length, np.flatnonzero(wrapped)),
        ]
        return [route for route in routes if len(route.rows)]

    def links(self, row: int, epoch: int) -> list[Link]:
        filler = bool(self._global_rows(np.array(row)) >= self.child.length)
        return [link._replace(filler=filler) for link in super().links(row, epoch)]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        rank, ranks = self.lane  # all ranks ask the child the same, so it is searched once
        found = search.within(self.child, range(rows.start * ranks, rows.stop * ranks), epoch)
        fillers = rows[-1:] if rows[-1] * ranks + rank >= self.child.length else range(0)
        return all_of([found[found % ranks == rank] // ranks, super().holding(fillers, epoch, search)])

    @lazy
    def _dropped(self) -> dict[int, int]:
        return {}

    def _dropped_rows(self, epoch: int) -> int:
        if (count := self._dropped.get(epoch)) is None:
            items = range(self.length * self.lane.total, self.child.length)
            count = sum(rows_behind(self.child, item, epoch) for item in items)
            self._dropped = {epoch: count}
        return count

    def plan(self, rows: Array, epoch: int) -> Reader:
        read = super().plan(rows, epoch)
        if self.tail == "drop" and not self.traits.endless:
            self.counts.add("dropped_rows", self._dropped_rows(epoch), ("epoch", epoch))
        if self.tail != "mask":
            return read
        valid = self._global_rows(rows) < self.child.length
        return lambda start, stop: self.with_valid(read(start, stop), valid[start:stop].copy())

    def remade(self, row: int, rows: Indexed) -> Indexed:
        if self.tail != "mask":
            return rows
        # Rank 1 of 2 fills its only step with the only row.
        is_filler = bool(self._global_rows(np.array(row)) >= self.child.length)
        return self.replaced(child=rows, whole=None, given=Lane(1, 2) if is_filler else Lane())

    def resumed(self, position: Any, epoch: int) -> Indexed:
        return self.replaced(
            child=self.child.resumed(position, epoch), whole=self.child.resumed(None, epoch), given=self.lane
        )

    def advance(self, position: Any, count: int, epoch: int) -> Any:
        if self.tail == "drop":
            count = min(count, self.resumed(position, epoch).length)
        return self.child.advance(position, count * self.lane.total, epoch)


class StreamShard(Sharded, Stream, stored_as="StreamShard"):
    """Every rank reads the whole stream, which is what lets them agree on its end."""

    child: Stream

    def order(self) -> str:
        return f"shard(world_size={self.lane.total}, tail={self.tail!r})"

    def key(self) -> Any:
        return super().order()

    def signature(self) -> list[Any]:
        return [*self.child.signature(), super().order()]  # a position downstream may count this rank's own rows

    def resume_signature(self) -> list[Any]:
        return [*self.child.resume_signature(), self.order()]

    def as_saved(self, saved: list[Any]) -> Any:
        if not (found := _OF_A_STREAM.fullmatch(str(saved[-1] if saved else ""))):
            return self.child.as_saved(saved)  # it had no shard
        old, ranks, tail = self.over_saved(saved), int(found[1]), found[2]
        if (ranks, tail) == (self.lane.total, self.tail):
            return old
        lane = self.lane if ranks == self.lane.total else Lane(0, ranks)
        return old.replaced(given=lane, tail=tail, traits=old.traits.but(tail=tail), counts=Counts())

    def carried(self, old: Any, position: Any, change: Change) -> Any:
        return self.child.carried(old.child if isinstance(old, StreamShard) else old, position, change)

    def common_end(self) -> Position:
        is_uneven = self.tail == "uneven" and self.lane.total > 1 and not self.traits.endless
        return self.child.end() if is_uneven else None

    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        rank, ranks = self.lane
        self.warn_if_shuffled_later(context)
        context = dataclasses.replace(context, shared=context.shared or ranks > 1)
        for chunk in in_multiples(self.child.read(context, position), ranks):
            count = len(chunk.columns)
            if count < ranks and self.tail == "drop":
                place = f"reader {context.lane}", context.epoch
                self.counts.add("dropped_rows", sum(rows_in(item, self) for item in chunk.columns.rows()), place)
            if count < ranks and (self.tail == "drop" or (self.tail == "uneven" and rank >= count)):
                return
            if rank >= count:
                rows = self._row_from_start(context, rank - count)
            else:
                rows = chunk.columns if ranks == 1 else chunk.columns.take(np.arange(rank, count, ranks))
            if self.tail == "mask":
                rows = self.with_valid(rows, np.full(len(rows), rank < count))
            chunk = chunk._replace(columns=rows, stride=chunk.stride * min(ranks, count))
            yield chunk.ending_at(end) if count < ranks and (end := context.end_of(self)) else chunk

    def _row_from_start(self, context: Context, row: int) -> Columns:
        first = next(in_multiples(self.child.read(context), row + 1)).columns
        return first.take(np.array([row % len(first)]))


class FileShard(Sharded, Stream, stored_as="FileShard"):
    child: Stream

    def order(self) -> str:
        return f"shard(rank={self.lane.number}, world_size={self.lane.total}, by='file')"

    def resume_signature(self) -> list[Any]:
        return [*self.child.resume_signature(), self.order()]

    def as_saved(self, saved: list[Any]) -> Any:
        return self.over_saved(saved)

    def carried(self, old: Any, position: Any, change: Change) -> Any:
        context = dataclasses.replace(change.context, rank=self.lane)
        return self.child.carried(old.child, position, change._replace(context=context))

    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        self.warn_if_shuffled_later(context)
        for chunk in self.child.read(dataclasses.replace(context, rank=self.lane), position):
            if self.tail == "mask":
                chunk = chunk._replace(columns=self.with_valid(chunk.columns, np.ones(len(chunk.columns), bool)))
            yield chunk


def on_lane(node: Any, lane: Lane, override: bool = False) -> Any:
    """The tree in which each bare `shard()`, or with `override` every one, takes `lane`."""
    if isinstance(node, Sharded):
        return node.replaced(given=lane) if not node.given or (override and node.given != lane) else node
    return node.with_children(lambda child: on_lane(child, lane, override)) if node.traits.tail else node


def shards_of(node: Node) -> list[Sharded]:
    return [step for step in node.walk() if isinstance(step, Sharded)]
