"""Deals row numbers out to named parts by weight, with no table. `mix` and `split` rest on its exact values.

The parts are the leaves of a balanced tree. At a fork whose lighter side has the share p, the rows are cut into runs
of 1 / p, and one row of each run, picked by a hash, goes to that side. So each fork is off by at most one row at any
point, and no pattern repeats that could line up with the ranks.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ...core.permutation import derive, hash_rows
from ...core.ragged import Array

Weights = dict[str, Fraction]

_HALF, _LOW = np.uint64(32), np.uint64(2**32 - 1)


def exact(what: str, weight: Any) -> Fraction:
    """A float counts as the decimal that it prints as, so that 0.7 : 0.3 is 7 : 3."""
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
        raise TypeError(f"{what} must be a number, not {weight!r}")
    if not math.isfinite(weight) or weight < 0:
        raise ValueError(f"{what} must be finite and not negative, not {weight}")
    return Fraction(str(weight))


def shares(weights: Mapping[str, Fraction]) -> Weights:
    """The weights above zero, by name, scaled to sum to one."""
    total = sum(weights.values())
    return {name: weights[name] / total for name in sorted(weights) if weights[name]}


class _Fork(NamedTuple):
    light: _Fork | str
    heavy: _Fork | str
    share: int  # of the light side, in units of 2**-64
    key: int

    def deal(self, rows: Array) -> tuple[Array, Array]:
        """Whether each row goes to the light side, and how many rows before it did."""
        rows, share = rows.astype(np.uint64), np.uint64(self.share)
        runs = _high_product(rows, share)
        places, first = np.divmod(rows * share, share)
        picked = hash_rows(self.key, runs) % (~first // share + np.uint64(1))
        return places == picked, runs.astype(np.int64) + (places > picked)


def _high_product(x: Array, y: np.uint64) -> Array:
    """The upper 64 bits of x * y."""
    x_low, x_high, y_low, y_high = x & _LOW, x >> _HALF, y & _LOW, y >> _HALF
    middle = x_high * y_low + ((x_low * y_low) >> _HALF)
    return x_high * y_high + (middle >> _HALF) + ((x_low * y_high + (middle & _LOW)) >> _HALF)


def _tree(weights: list[tuple[str, Fraction]], key: int) -> _Fork | str:
    if len(weights) == 1:
        return weights[0][0]
    halves = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    totals = [sum(weight for _, weight in half) for half in halves]
    light = int(totals[1] < totals[0])
    share = math.ceil(Fraction(totals[light] * 2**64) / sum(totals))  # upwards, or a third would start with a run of 4
    return _Fork(_tree(halves[light], derive(key, 0)), _tree(halves[1 - light], derive(key, 1)), share, key)


class Interleaving:
    """Among the first n rows, each of k parts has n times its share, give or take `slack` = ceil(log2 k)."""

    def __init__(self, weights: Weights, key: int) -> None:
        self.weights = weights
        self.slack = (len(weights) - 1).bit_length()
        self.root = _tree(list(weights.items()), key)

    def locate(self, rows: Array) -> Iterator[tuple[str, Array, Array]]:
        """Each part that owns some of `rows`, with their ascending places in `rows` and their numbers in the part."""
        pending = [(self.root, np.arange(len(rows)), rows)]
        while pending:
            fork, where, rows = pending.pop()
            if not len(rows):
                continue
            if isinstance(fork, str):
                yield fork, where, rows
                continue
            light, before = fork.deal(rows)
            pending += [(fork.light, where[light], before[light]), (fork.heavy, where[~light], (rows - before)[~light])]

    def counts(self, rows: Array) -> dict[str, Array]:
        """How many of the first `rows[i]` rows each part owns."""
        counts, pending = {}, [(self.root, rows)]
        while pending:
            fork, rows = pending.pop()
            if isinstance(fork, str):
                counts[fork] = rows
            else:
                before = fork.deal(rows)[1]
                pending += [(fork.light, before), (fork.heavy, rows - before)]
        return counts

    def rows_of(self, name: str, numbers: Array, total: int) -> Array:
        """Where the given rows of one part lie among `total` rows: the inverse of `locate`."""
        step, margin = float(1 / self.weights[name]), self.slack + 2 + numbers * 1e-15
        low = np.clip((numbers - margin) * step, 0, total).astype(np.int64)
        high = np.clip((numbers + margin + 1) * step, 0, total).astype(np.int64)
        while (high - low > 1).any():
            middle = (low + high) // 2
            passed = self.counts(middle)[name] > numbers
            low, high = np.where(passed, low, middle), np.where(passed, middle, high)
        return low
