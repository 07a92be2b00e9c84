"""`bucket` by key or cost of an indexed pipe: the columns are read once, and each epoch's plan is arithmetic."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...core.columns import Columns, Reader
from ...core.errors import DataError, RowError
from ...core.indexed import Indexed, Link
from ...core.mapped import blaming
from ...core.node import Recipe, lazy
from ...core.once import Once
from ...core.permutation import derive
from ...core.ragged import Array
from ...core.search import Search, in_blocks
from ..batch import make_batches
from ..rules import check_finite, check_known_lengths
from ..steady import Steady, steady
from ..tokens.bucket import PEERS
from .base import Keyed
from .census import Census, CensusTaker
from .keys import keys_of
from .plan import Cuts, Slots, counts_of, cut
from .rule import Rule


class _Plan(NamedTuple):
    slots: Slots
    batches: Cuts  # in the epoch's order
    dropped: int  # rows


class _Plans(Recipe):
    """Shared by the copies of a node in one process, so that a new pass or a look at the pipe plans nothing again."""

    @lazy
    def latest(self) -> dict[Any, _Plan]:
        return {}


class KeyedBucket(Keyed, Indexed, stored_as="KeyedBucket"):
    child: Indexed
    state_advice = "bucket() now finds other keys or costs: use the data that the run began with, or begin a new epoch"

    def __init__(self, child: Any, rule: Rule, columns: Any) -> None:
        check_finite(child, "bucket()")
        super().__init__(child, rule, columns)
        self.once, self.plans = Once(), _Plans()
        self.steady  # noqa: B018
        if rule.counts_tokens:
            check_known_lengths(child, "bucket()")
        if rule.budget is not None and not child.traits.same_rows:
            raise ValueError(
                "bucket() under a budget would make another number of batches in each epoch, since each holds other "
                "rows, as after resample() or shuffle().take(): give it size= in place of the budget, "
                "as in bucket(size=16, cost=...), or move take() and skip() before shuffle()"
            )

    @lazy
    def steady(self) -> Steady:
        return steady(self.child, None if self.rule.counts_tokens else self.rule.names, "bucket()")

    @lazy
    def census(self) -> Census:
        return Census(self.once.get(self.steady.identity(), self._take_census))

    def _take_census(self) -> Array:
        self.steady.table.prepare()
        taker = CensusTaker(self.rule)

        def read(rows: Array) -> int:
            with blaming(self, lambda index: self.steady.table.describe(int(rows[index]), 0)):
                columns = self._columns(rows)
                taker.add(keys_of(columns, self.rule.by), self._costs(rows, columns))
            return columns.nbytes

        self.steady.read_all(read, "bucket()")
        return taker.words()

    def _columns(self, rows: Array) -> Columns:
        return self.steady.columns(rows, self.rule.names) if self.rule.names else Columns({}, len(rows))

    def _costs(self, rows: Array, columns: Columns) -> Array:
        """Of those rows of the table."""
        if not self.rule.counts_tokens:
            return self.rule.costs(columns)
        table = self.steady.table
        names = self.token_names(table.take(np.arange(1), 0))
        return np.max([table.lengths(rows, 0, name) for name in names], axis=0).astype(np.float64)

    @property
    def is_prepared(self) -> bool:
        return bool(self.once.known)

    def prepare(self) -> None:
        super().prepare()
        self.length  # noqa: B018

    def order(self) -> str:
        return f"{self.spec()} (digest {self.census.digest})"

    def _numbers(self, epoch: int) -> Array:
        """The kind of each of the child's rows."""
        known = self.census.numbers
        numbers = np.empty(self.child.length, known.dtype)
        for rows in in_blocks(range(len(numbers))):
            numbers[rows[0] : rows[-1] + 1] = known[self.steady.locate(rows, epoch)]
        return numbers

    def _cut(self, counts: Array) -> Cuts:
        cuts = cut(self.census.kinds, counts)
        return cuts.take(~cuts.is_short) if self.rule.drop_last else cuts

    @lazy
    def length(self) -> int:
        def count() -> Array:
            numbers = self.census.numbers if self.steady.is_permuted else self._numbers(0)
            return np.array([len(self._cut(counts_of(numbers, len(self.census.kinds.key))).sizes)])

        if not self.child.traits.same_rows:
            return self._length_of_any_rows()
        return int(self.once.get(self._rows_key, count)[0])

    def _length_of_any_rows(self) -> int:
        """A number of batches that can be made however the rows fall to the keys: the most, or the fewest full ones."""
        rows, size = self.child.length, self.traits.rows_per_item
        keys = min(len(np.unique(self.census.kinds.key)), rows)
        if not self.rule.drop_last:
            return keys + (rows - keys) // size
        if rows and rows <= keys * (size - 1):
            raise DataError(
                f"{self.label()} has other rows in each epoch, and {rows:,} of them in {keys:,} buckets might fill no "
                "batch: leave out drop_last=True, or give it more rows"
            )
        return -((keys * (size - 1) - rows) // size)

    @lazy
    def _rows_key(self) -> str:
        return repr((self.census.digest, self.child.signature()))

    def _plan_in(self, epoch: int) -> _Plan:
        key, plans = (self._rows_key, epoch if self.traits.random else 0), self.plans.latest
        if (plan := plans.get(key)) is None:
            plan = self._make_plan(key[1])
            self.plans.latest = dict([*plans.items(), (key, plan)][-2:])  # two, for a read across an epoch's end
        return plan

    def _make_plan(self, epoch: int) -> _Plan:
        numbers, key = self._numbers(epoch), derive("bucket", epoch) if self.traits.shuffled else None
        slots = Slots(numbers, counts := counts_of(numbers, len(self.census.kinds.key)), key)
        batches = self._cut(counts)
        if self.child.traits.same_rows and len(batches.sizes) != self.length:
            raise DataError(f"{self.label()} has {len(batches.sizes)} batches in epoch {epoch}, not {self.length}")
        batches = slots.halved_until(batches, self.length, derive("halves", epoch))
        batches = slots.in_order(batches, key).take(np.arange(self.length))
        return _Plan(slots, batches, len(numbers) - int(batches.sizes.sum()))

    def resumed(self, position: Any, epoch: int) -> Indexed:
        if not self.length:  # so no batch will be planned
            self.counts.add("dropped_rows", self.child.length, ("epoch", epoch))
        return super().resumed(position, epoch)

    def plan(self, rows: Array, epoch: int) -> Reader:
        slots, batches, dropped = self._plan_in(epoch)
        self.counts.add("dropped_rows", dropped, ("epoch", epoch))
        batches = batches.take(rows)
        members, keys = slots.members(batches), self.census.kinds.key[slots.kind_at(batches.starts)]
        read_rows = self.child.plan(members.values, epoch)

        def read(start: int, stop: int) -> Columns:
            bounds = members.offsets[start : stop + 1]
            columns = read_rows(int(bounds[0]), int(bounds[-1]))
            with blaming(self, lambda index: self.child.describe(int(members.values[bounds[0] + index]), epoch)):
                if len(columns) and (self.child.traits.user_code or self.child.traits.random_stages):
                    self._check_as_planned(columns, keys[start:stop], batches.sizes[start:stop])
                return Columns.of_items(make_batches(columns, (bounds - bounds[0]).tolist(), self.padding))

        return read

    def _check_as_planned(self, rows: Columns, keys: Array, sizes: Array) -> None:
        """A function that gives other values each time would else put a row in the wrong batch."""
        found = self.rule.kinds(keys_of(rows, self.rule.by), self.costs_of(rows))
        if (wrong := np.flatnonzero((found.key != keys.repeat(sizes)) | (found.room < sizes.repeat(sizes)))).size:
            raise RowError(
                "this row's key or cost has changed since the batches were planned: "
                "move the step that changes it after bucket(), or add .cache() before",
                int(wrong[0]),
            )

    def links(self, row: int, epoch: int) -> list[Link]:
        slots, batches, _ = self._plan_in(epoch)
        members = slots.members(batches.take(np.array([row]))).values.tolist()
        return [Link(self.child, member, epoch, slot=slot) for slot, member in enumerate(members)]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        if not len(found := search.within(self.child, range(self.child.length), epoch)):
            return found
        slots, batches, _ = self._plan_in(epoch)
        held = np.sort(slots.of_rows(found))
        return np.flatnonzero(held.searchsorted(batches.starts) < held.searchsorted(batches.starts + batches.sizes))

    def peers(self, row: int, epoch: int) -> Array:
        """The child's rows that could take the place of any member of batch `row`, ascending.

        They are all rows of its key or, with costs, some hundreds of those that cost no more than its costliest.
        """
        (slots, batches, _), keys = self._plan_in(epoch), self.census.kinds.key
        start, stop = int(batches.starts[row]), int(batches.starts[row] + batches.sizes[row])
        kind = slots.kind_at(np.array(start))
        first, last = slots.bounds[kind : kind + 2].tolist()
        if not self.rule.has_costs:
            return slots.rows[first:last].astype(np.int64)
        end = int(slots.bounds[keys.searchsorted(keys[kind], "right")])
        near = np.arange(max(start - PEERS, first), min(stop + PEERS, end))
        near = np.union1d(near, np.arange(last, min(last + PEERS, end)))
        places = self.steady.locate(rows := slots[near], epoch)
        costs = self._costs(places, self._columns(places))
        return np.sort(rows[costs <= costs[(start <= near) & (near < stop)].max()])
