"""Which rows may stand in for a failed one, and the item that they then make.

Ranks, batch sizes and resumes only regroup rows, so stand-ins are drawn from beneath all that: from a `Pool`, or from
a bucket. The steps between are then run again on the row that was drawn.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.column import to_values
from ..core.columns import Columns, Reader
from ..core.fillers import without_loss
from ..core.indexed import ENDLESS, Indexed, Link, Route, Routed, View
from ..core.mapped import Mapped, blaming
from ..core.node import Node
from ..core.permutation import permute
from ..core.ragged import Array
from ..core.role import Role
from ..core.roles import Roles
from ..core.search import Search
from ..core.stage import Stage

_FIRST_DRAWS, _MOST_DRAWS = 32, 1 << 14


class Pool(View):
    """Rows that may stand in for one another. It adds nothing to a state, and remembers all of them in a resume."""

    child: Indexed
    keeps_positions = True
    whole: Indexed | None = None

    def __init__(self, child: Indexed) -> None:
        self.child, self.traits = child, child.traits

    def spec(self) -> str:
        return ""

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        return [Route(self.child, epoch, rows)]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        return search.within(self.child, rows, epoch)

    def resumed(self, position: Any, epoch: int) -> Indexed:
        return self.replaced(child=self.child.resumed(position, epoch), whole=self.whole or self.child)

    def advance(self, position: Any, count: int, epoch: int) -> Any:
        return self.child.advance(position, count, epoch)

    def stand_ins(self, row: int, epoch: int, key: int, alike: Collection[str]) -> Iterator[Link]:
        """Its rows in the order of `key`: those with the same values as `row` in the columns `alike`, then any."""
        whole = Pool(self.whole or self.child)
        count = max(whole.lap_rows(), 1) if whole.traits.endless else whole.length
        wanted = self.take_columns(np.array([row]), epoch, list(alike)) if alike else Columns({}, 1)
        for names in [list(wanted)] * bool(wanted.stored) + [[]]:
            for rows in _drawn(count, key):
                if names:
                    rows = rows[_equal(whole.take_columns(rows, epoch, names), wanted)]
                yield from (Link(whole, other, epoch) for other in rows.tolist())


def _drawn(count: int, key: int) -> Iterator[Array]:
    """A permutation of `range(count)`, a little at a time: the first draw mostly does."""
    done, size = 0, _FIRST_DRAWS
    while done < count:
        yield permute(np.arange(done, min(done + size, count)), count, key)
        done, size = done + size, min(4 * size, _MOST_DRAWS)


def _equal(found: Columns, wanted: Columns) -> Array:
    flags = np.ones(len(found), bool)
    for name in wanted:
        column, (value,) = found.stored.get(name, [None] * len(found)), to_values(wanted[name])
        if isinstance(column, np.ndarray) and column.shape[1:] == np.shape(value):
            flags &= (column == value).reshape(len(found), -1).all(axis=1)
        else:
            flags &= [np.array_equal(each, value) for each in to_values(column)]
    return flags


def makes_batches(node: Node) -> bool:
    return hasattr(node, "batch_of")


def with_pools(node: Any) -> Indexed:
    """The same rows, with a `Pool` at the last step whose rows are finite, and the same whatever the layout.

    It is no earlier, because a split or a filter must hold for stand-ins too.
    """
    if isinstance(node, Pool) or hasattr(node, "peers"):
        return node
    if makes_batches(node):
        if node.child.traits.batched:
            raise ValueError('on_error="replace" cannot follow batches of batches: move it before the last batch()')
        return node.with_children(with_pools)
    endless = any(each.traits.endless for each in (node, *node.children))
    repeats = node.child and node.traits.epochs > node.child.traits.epochs
    if node.can_remake and (endless or repeats or node.traits.tail or node.traits.batched):
        if node.picks_by_number and node.item_limit == ENDLESS and not (endless or node.traits.tail):
            raise ValueError(
                f'on_error="replace" would draw stand-ins also from the batches that {node.label()} leaves out: '
                "hold rows out before batch() and bucket(), and pass over steps with advance()"
            )
        return node.with_children(with_pools)
    return Pool(node)


class Chosen(Routed):
    """The rows `taken`, in the places of the rows `due`, whose random draws they get."""

    def __init__(self, taken: Sequence[Link], due: Sequence[Link]) -> None:
        self.taken, self.due = taken, due
        self.child, self.traits = taken[0].node, taken[0].node.traits

    @property
    def length(self) -> int:
        return len(self.taken)

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        places: dict[tuple[Indexed, int], list[int]] = {}
        links = [self.taken[row] for row in rows]
        for place, link in enumerate(links):
            places.setdefault((link.node, link.epoch), []).append(place)
        return [
            Route(node, when, np.array([links[place].row for place in where]), np.array(where))
            for (node, when), where in places.items()
        ]

    def links(self, row: int, epoch: int) -> list[Link]:
        due = self.due[row]
        return [self.taken[row]._replace(slot=0, source=due.source, filler=due.filler, replaces=due.replaces)]

    def row_keys(self, rows: Array, epoch: int, seed: int) -> Array:
        due = (self.due[row] for row in rows)
        return np.concatenate([link.node.row_keys(np.array([link.row]), link.epoch, seed) for link in due])


class _OneBatch(Indexed):
    """The batch that the step of `original` makes of all its child's rows."""

    child: Indexed
    step: Any
    length = 1

    def __init__(self, original: Link, rows: Indexed) -> None:
        self.original, self.child, self.traits = original, rows, original.node.traits
        self.step, self.reshapes = original.node, original.node.reshapes

    def batch_of(self, rows: Columns) -> Any:
        return self.step.batch_of(rows)

    def label(self) -> str:
        return str(self.step.label())

    def declared(self, name: str, guess: bool) -> Any:
        return self.step.declared(name, guess)

    def plan(self, rows: Array, epoch: int) -> Reader:
        def read(start: int, stop: int) -> Columns:
            members = self.child.take(np.arange(self.child.length), epoch)
            with blaming(self, lambda index: self.child.describe(index, epoch)):
                return Columns.of_items([self.batch_of(members) for _ in rows[start:stop]])

        return read

    def links(self, row: int, epoch: int) -> list[Link]:
        return [self.child.links(slot, epoch)[0]._replace(slot=slot) for slot in range(self.child.length)]


class _NotValid(Stage):
    """After `shard(tail="mask")` each row is to count once, so a stand-in does not. No `slots` means all."""

    keeps_columns = True

    def __init__(self, shard: Node, slots: Sequence[int] | None) -> None:
        self.roles, self.slots = Roles(shard), slots

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        flags = np.ones(len(columns), bool) if self.slots is None else np.isin(np.arange(len(columns)), self.slots)
        return without_loss(columns.updated({"valid": np.asarray(columns["valid"]) & ~flags}), flags, self.roles)

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        return upstream.declared(name, guess)


class Makeup:
    """How an item comes from its `members`: the rows of a batch, or the item's one row in its pool."""

    def __init__(self, item: Link) -> None:
        self.path = [item]  # each link leads to a step that reads the next
        while not (isinstance(self.base.node, Pool) or makes_batches(self.base.node)):
            self.path += self.base.node.links_as_read(self.base.row, self.base.epoch)
        self.is_batch = makes_batches(self.base.node)
        self.members = self.base.node.links(self.base.row, self.base.epoch) if self.is_batch else [self.base]

    @property
    def base(self) -> Link:
        return self.path[-1]

    @property
    def bucket(self) -> Link | None:
        """The batch of a bucket that the item is, or was before a stand-in came into it."""
        link = self.base
        while isinstance(link.node, _OneBatch):
            link = link.node.original
        return link if hasattr(link.node, "peers") else None

    def stand_ins(self, slot: int, seed: int, alike: Collection[str], used: Iterable[Link] = ()) -> Iterator[Link]:
        """The rows that could take the place of member `slot`, in an order drawn from the seed, epoch and row.

        A bucket's batch is the same on any layout, so there the rows that it has `used` can come last.
        """
        member = self.members[slot]
        key = int(member.node.row_keys(np.array([member.row]), member.epoch, seed)[0])
        if isinstance(member.node, Pool) and not self.is_batch:
            yield from member.node.stand_ins(member.row, member.epoch, key, alike)
        elif bucket := self.bucket:
            peers = bucket.node.peers(bucket.row, bucket.epoch)  # type: ignore[attr-defined]
            source = bucket.node.links(bucket.row, bucket.epoch)[0]
            is_used = np.isin(peers, [each.row for each in used])
            for some in (peers[~is_used], peers[is_used]):
                for places in _drawn(len(some), key):
                    yield from (source._replace(row=row) for row in some[places].tolist())
        else:
            inner = Makeup(member)
            yield from (inner.item_of({0: each}) for each in inner.stand_ins(0, seed, alike))

    def other_batches(self, seed: int) -> Iterator[Makeup]:
        """For a bucket without one good row: this item, made of another batch."""
        if bucket := self.bucket:
            key = int(bucket.node.row_keys(np.array([bucket.row]), bucket.epoch, seed)[0])
            for rows in _drawn(bucket.node.length, key):
                yield from (Makeup(self._through(bucket._replace(row=row), None)) for row in rows.tolist())

    def item_of(self, members: dict[int, Link]) -> Link:
        """The item that has just these members, each in the place of the one with that slot."""
        if not self.is_batch:
            return self._through(members[0], [0])
        rows = Chosen(list(members.values()), [self.members[slot] for slot in members])
        others = [place for place, slot in enumerate(members) if members[slot] is not self.members[slot]]
        return self._through(Link(_OneBatch(self.base, rows), 0, self.base.epoch), others)

    def _through(self, link: Link, stand_ins: Sequence[int] | None) -> Link:
        """What the steps above the base make of `link` in its place. `stand_ins` are slots, or None for all."""
        for step, due in zip(self.path[-2::-1], self.path[:0:-1], strict=True):
            node = step.node.remade(step.row, Chosen([link], [due]))
            if step.node.traits.tail == "mask" and step.node.shard_lane():
                node = Mapped(node, _NotValid(step.node, stand_ins))
            link = Link(node, 0, step.epoch)
        return Link(Chosen([link], self.path[:1]), 0, link.epoch)
