"""`Rule`: which rows may share a batch, and how many."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ...core.columns import Columns
from ...core.errors import RowError, check_int
from ...core.ragged import Array
from ..amounts import amounts

_MOST_ROWS = 2**31 - 1  # in a batch, if they cost nothing
_STEPS_IN_DOUBLING = 16  # costs within one step count as equal, so that a shuffle can mix those rows


class Kinds(NamedTuple):
    """What decides the batch of some rows. Rows of one kind can trade places. Sorted, a key's costly kinds lead."""

    key: Array
    room: Array  # how many rows a batch holds if this is its first
    cheapness: Array

    def take(self, rows: Array) -> Kinds:
        return Kinds(*(field[rows] for field in self))


class Rule(NamedTuple):
    budget: float | None
    size: int | None
    by: tuple[str, ...]
    cost: str | None
    drop_last: bool

    @property
    def counts_tokens(self) -> bool:
        """Whether a row's cost is its length."""
        return self.cost is None and (self.budget is not None or not self.by)

    @property
    def has_costs(self) -> bool:
        return self.cost is not None or self.counts_tokens

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.by, *([] if self.cost is None else [self.cost])]))

    def spec(self) -> str:
        options = {"size": self.size, "by": list(self.by) if self.by[1:] else next(iter(self.by), None)}
        options |= {"cost": self.cost, "drop_last": self.drop_last or None}
        given = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        return f"bucket({', '.join([*([] if self.budget is None else [repr(self.budget)]), *given])})"

    def costs(self, columns: Columns) -> Array:
        """Those in the column `cost`, or zeros."""
        if self.cost is None:
            return np.zeros(len(columns))
        return amounts(columns.require(self.cost), f"the cost in column {self.cost!r}")

    def kinds(self, keys: Array, costs: Array) -> Kinds:
        room = np.full(len(keys), self.size or _MOST_ROWS)
        if not self.has_costs:
            return Kinds(keys, room, np.zeros(len(keys), np.int64))
        if self.budget is not None:
            room = np.minimum(room, self._fitting(costs, self.budget))
        fractions, exponents = np.frexp(np.maximum(costs, np.finfo(np.float32).tiny))  # exact, unlike a logarithm
        steps = exponents * _STEPS_IN_DOUBLING + (fractions * 2 * _STEPS_IN_DOUBLING).astype(np.int64)
        return Kinds(keys, room, -steps)

    def _fitting(self, costs: Array, budget: float) -> Array:
        if (over := np.flatnonzero(costs > budget)).size:
            cost = np.format_float_positional(costs[over[0]], trim="-")
            found = f"has {cost} tokens" if self.counts_tokens else f"costs {cost} in column {self.cost!r}"
            raise RowError(
                f"this row {found}, more than the budget of {budget}: raise it, or leave the row out with where()",
                int(over[0]),
            )
        costs = np.maximum(costs, 1 if self.counts_tokens else budget / _MOST_ROWS)
        rows = np.floor(budget / costs)
        return (rows - (rows * costs > budget) + ((rows + 1) * costs <= budget)).astype(np.int64)  # as it multiplies


def checked_rule(budget: Any, size: Any, by: Any, cost: Any, drop_last: bool) -> Rule:
    if budget is None and size is None:
        raise TypeError(
            'bucket() needs a budget or size=: bucket(max_tokens), bucket(size=32, by="column") '
            'or bucket(600, cost="duration")'
        )
    names = () if by is None else tuple(by) if isinstance(by, Iterable) and not isinstance(by, str) else (by,)
    if (by is not None and not names) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"by must be the name of a column, or a list of names, not {by!r:.80}")
    if cost is not None and not isinstance(cost, str):
        raise TypeError(f"cost must be the name of a column, not {cost!r:.80}: make one with map()")
    if budget is not None:
        budget = check_int("max_tokens", budget, 1) if cost is None else _checked_budget(budget)
    size = None if size is None else check_int("size", size, 1)
    return Rule(budget, size, tuple(sorted(set(names))), cost, bool(drop_last))


def _checked_budget(budget: Any) -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real):
        raise TypeError(f"the budget must be a number, not {budget!r}")
    if not 0 < (number := float(budget)) < math.inf:
        raise ValueError(f"the budget must be finite and more than 0, not {budget}")
    return int(number) if number.is_integer() and number < 2**53 else number
