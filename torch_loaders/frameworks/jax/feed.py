"""`to_jax`: items as `jax.Array`s, transferred one step ahead."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from typing_extensions import Self

from ...core.errors import DataError
from ...core.fillers import without_loss
from ...core.indexed import Indexed
from ...core.mapped import Mapped, MappedStream
from ...core.node import lazy
from ...core.roles import Roles
from ...core.state.feed import Feed, Items, Start
from ...core.state.shared_position import spawning
from ...core.stream import Lane
from ...transforms.map import Map, name_of
from ...transforms.shard import on_lane
from ...workers.info import current_worker
from ..arrays import map_arrays
from .arrays import is_numeric, narrowed, on_host, placer
from .layout import check_shard, required_lane

_IN_WORKER = "to_jax() cannot run in a DataLoader's workers: use pipe.prefetch(processes=True).to_jax()"


def to_jax(feed: Feed, sharding: Any = None) -> Feed:
    """`sharding` is a `Sharding`, a device, a dict of those by column, or None for JAX's default device."""
    if any(isinstance(step, ToJax) for step in feed.steps()):
        raise ValueError("this pipe yields JAX arrays already: remove one to_jax()")
    if isinstance(sharding, Mapping):
        sharding = {name: _as_sharding(each) for name, each in sharding.items()}
    elif sharding is not None:
        sharding = _as_sharding(sharding)
    lane = required_lane(sharding.values() if isinstance(sharding, dict) else [sharding])
    if lane and jax.process_count() > 1:
        feed = feed.over(on_lane(feed.node, lane))
    return ToJax(feed, sharding, lane)


def _as_sharding(sharding: Any) -> Any:
    if isinstance(sharding, jax.Device):
        return jax.sharding.SingleDeviceSharding(sharding)
    if not isinstance(sharding, jax.sharding.Sharding):
        raise TypeError(
            'to_jax() needs a device or a sharding, such as NamedSharding(mesh, PartitionSpec("data")), '
            f"not {sharding!r:.80}"
        )
    return sharding


class ToJax(Feed):
    """Runs in the consumer's thread: transfers are asynchronous anyway, and JAX's settings belong to a thread."""

    inner: Feed
    maps: tuple[Callable[[Any], Any], ...] = ()  # those that followed `to_jax`, and so see its arrays

    def __init__(self, inner: Feed, sharding: Any, lane: Lane | None) -> None:
        self.inner, self.node, self.sharding, self.lane = inner, inner.node, sharding, lane
        self.checks_shard = lane is not None and jax.process_count() > 1
        check_shard(self.node, lane)

    def label(self) -> str:
        own = "to_jax()" if self.sharding is None else "to_jax(sharding)"
        return own + "".join(f".map({name_of(fn)})" for fn in self.maps)

    def __getstate__(self) -> dict[str, Any]:
        if spawning():
            raise ValueError(_IN_WORKER)
        return super().__getstate__()

    def replaced(self, **attributes: Any) -> Self:
        """A later transform goes in below the transfer, but for a `map`, which must see JAX arrays."""
        node = attributes.get("node", self.node)
        if node is not self.node and any(each is self.node for each in node.walk()):
            if isinstance(node, Mapped | MappedStream) and type(node.stage) is Map:
                inner = attributes["inner"].over(node.child)
                return super().replaced(inner=inner, node=node.child, maps=(*self.maps, node.stage.fn))
            if self.maps and not node.keeps_items:
                raise ValueError(f"{node.label()} cannot follow to_jax().map(): move it before to_jax()")
        clone = super().replaced(**attributes)
        check_shard(clone.node, self.lane)
        return clone

    def open(self, start: Start, lane: Lane) -> Items:
        if current_worker():
            raise ValueError(_IN_WORKER)
        check_shard(self.node, self.lane)
        return self._one_ahead(self.inner.open(start, lane), start, lane)

    def _one_ahead(self, items: Items, start: Start, lane: Lane) -> Items:
        held = None
        with contextlib.closing(items):
            try:
                for step, (item, receipt) in enumerate(items):
                    try:
                        pair = self._transferred(item), receipt
                    except DataError as error:
                        where = self._describe(lane.number + step * lane.total, start)
                        raise DataError(f"{where}: {error}") from None
                    if held:
                        yield held
                    held = pair
            except Exception:
                if held:  # the consumer gets the same items before a fault as it would without look-ahead
                    yield held
                raise
        if held:
            yield held

    def _describe(self, step: int, start: Start) -> str:
        if not isinstance(self.node, Indexed):
            return f"step {step}"
        return f"step {step} ({self.node.resumed(start.position, start.epoch).describe(step, start.epoch)})"

    def converted(self, item: Any) -> Any:
        return self._transferred(self.inner.converted(item))

    def _transferred(self, item: Any) -> Any:
        if isinstance(item, Mapping):  # a plain dict results, which `jax.jit` takes
            if self._full_size:
                item = _filled_up(item, self._full_size, Roles(self.node))
            item = {name: map_arrays(functools.partial(self._put, name), value) for name, value in item.items()}
        else:
            item = map_arrays(functools.partial(self._put, None), item)
        for fn in self.maps:
            item = fn(item)
        return item

    @lazy
    def _full_size(self) -> int:
        """The batch size, if a short batch is to be filled up with masked rows; else 0."""
        node = self.node
        while node.child and not node.rows_in_batch:
            node = node.child
        return node.rows_in_batch if self.node.traits.tail == "mask" else 0

    def _put(self, column: Any, value: Any) -> Any:
        array = on_host(value)
        if not is_numeric(array):
            return value
        name = "the item" if column is None else f"column {column!r}"
        place = placer(self._sharding_of(column, name), array.shape, name)
        # JAX may keep the very buffer, and a user's function may fill its own again.
        return place(narrowed(array, name, copy=self.node.traits.user_code))

    def _sharding_of(self, column: Any, name: str) -> Any:
        if not isinstance(self.sharding, dict):
            return self.sharding
        if column not in self.sharding:
            raise DataError(f"to_jax() has shardings for {list(self.sharding)}, but none for {name}")
        return self.sharding[column]


def _filled_up(batch: Mapping[str, Any], size: int, roles: Roles) -> Mapping[str, Any]:
    """A short batch with its rows repeated up to `size`. The copies are not `valid`, and count for no loss."""
    if getattr(batch.get("valid"), "ndim", 0) != 1 or not 0 < (count := len(batch["valid"])) < size:
        return batch
    rows = np.arange(size) % count

    def fill(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: fill(inner) for name, inner in value.items()}
        if isinstance(value, list) and len(value) == count:
            return [value[row] for row in rows]
        return on_host(value)[rows] if getattr(value, "shape", ())[:1] == (count,) else value

    filled = fill(batch)
    filled["valid"][count:] = False
    return without_loss(filled, np.arange(size) >= count, roles)
