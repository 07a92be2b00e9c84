"""`resample`: rows drawn by weight, with replacement. Users' orders rest on these exact values.

Place p of an epoch hashes to a fraction of 53 bits, and gets the first row at which the running sum of the weights
exceeds that fraction of their total. The sums are of float64, in order, each weight divided by the largest.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash

from ..core.errors import DataError, RowError, check_int
from ..core.indexed import Indexed, Route, Routed
from ..core.mapped import blaming
from ..core.node import Node, lazy
from ..core.once import Once
from ..core.permutation import derive, hash_rows
from ..core.ragged import Array
from ..core.stage import Stage
from .amounts import amounts
from .rules import check_finite, check_rows, unsharded
from .steady import steady

_SORTED_FROM = 1 << 12  # so many draws are quicker to look up in order


def resample(node: Node, weights: Any, size: int | None, seed: int) -> Node:
    size, seed = None if size is None else check_int("size", size), check_int("seed", seed, None)
    check_rows(node, "resample()")
    check_finite(node, "resample()")
    if not isinstance(node := unsharded(node, "resample()"), Indexed):
        raise TypeError("resample() needs an indexed pipe: add .cache() before it")
    if node.traits.shuffled:
        raise ValueError(
            "resample() after a shuffle would give the weights to other rows in each epoch, and its draws are in "
            "random order anyway: remove shuffle(), or move resample() before reorder()"
        )
    return _beneath_random_stages(node, weights if isinstance(weights, str) else _given(weights), size, seed)


def _beneath_random_stages(node: Indexed, weights: str | Array, size: int | None, seed: int) -> Indexed:
    """A random stage draws by the place of a row, so it must come after the step that gives a row two places."""
    if not node.traits.random:
        return Resample(node, weights, size, seed)
    if node.replaces_rows:
        raise ValueError(f"{node.label()} would draw stand-ins with no regard to the weights: move it after resample()")
    if not isinstance(stage := getattr(node, "stage", None), Stage):
        raise ValueError(
            f"resample() after {node.label()} of random rows would give a row that is drawn twice the same "
            "augmentation: move the random steps after resample()"
        )
    source = stage.source_of(weights) if isinstance(weights, str) else weights
    if source is None and stage.keeps_columns:  # `crop` cuts sequences, and a weight is none
        source = weights
    if source is None:
        raise ValueError(
            f"resample() reads column {weights!r} once for all epochs, but {node.label()} could change it in each: "
            "move the random steps after resample()"
        )
    child = _beneath_random_stages(node.child, source, size, seed)
    return node.over(child).replaced(traits=node.traits.but(shuffled=True, same_rows=False))


def _given(weights: Any) -> Array:
    values = np.asarray(weights if hasattr(weights, "__getitem__") or not hasattr(weights, "__iter__") else [*weights])
    if values.ndim != 1:
        raise TypeError(f"resample() needs one weight for each row, or the name of a column, not {weights!r:.80}")
    try:
        return _table_of(amounts(values, "a weight"))
    except RowError as error:
        raise ValueError(f"resample(), row {error.index}: {error}") from None


def _table_of(weights: Array) -> Array:
    """Words, as `Once` keeps them: a digest, then the running sums."""
    if not weights.any():
        raise DataError(f"resample() needs a weight above 0, and finds none among {len(weights):,}")
    words = np.empty(1 + len(weights), np.int64)
    words[0] = xxhash.xxh32_intdigest(weights.astype("<f8", copy=False).data)
    weights /= weights.max()  # so that no sum overflows
    np.cumsum(weights, out=words[1:].view(np.float64))
    return words


class Resample(Routed, stored_as="Resample"):
    child: Indexed
    state_advice = "if resample() has other weights now, use those that the run began with, or begin a new epoch"

    def __init__(self, child: Indexed, weights: str | Array, size: int | None, seed: int) -> None:
        self.child, self.weights, self.size, self.seed, self.once = child, weights, size, seed, Once()
        self.picks_by_number = not isinstance(weights, str)
        self.traits = child.traits.but(shuffled=True, random=True, same_rows=False)

    @lazy
    def table(self) -> Array:
        if isinstance(self.weights, str):
            return self.once.get(steady(self.child, None, "resample()").identity(), self._read_table)
        if len(self.weights) - 1 != self.child.length:
            raise DataError(
                f"resample() has {len(self.weights) - 1} weights, but the pipe has {self.child.length} rows"
            )
        return self.weights

    def _read_table(self) -> Array:
        self.child.prepare()
        name, source, weights = str(self.weights), steady(self.child, None, "resample()"), np.empty(self.child.length)

        def read(rows: Array) -> int:
            with blaming(self, lambda index: self.child.describe(int(rows[index]), 0)):
                columns = source.columns(rows, [name])
                weights[rows] = amounts(columns.require(name), f"the weight in column {name!r}")
            return columns.nbytes

        source.read_all(read, "resample()")
        return _table_of(weights)

    @property
    def is_prepared(self) -> bool:
        return not isinstance(self.weights, str) or bool(self.once.known)

    def prepare(self) -> None:
        super().prepare()
        self.table  # noqa: B018

    @property
    def length(self) -> int:
        return len(self.table) - 1 if self.size is None else self.size

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        sums = self.table[1:].view(np.float64)
        points = (hash_rows(derive("resample", self.seed, epoch), rows) >> np.uint64(11)) * 2.0**-53 * sums[-1]
        order = np.argsort(points) if len(rows) >= _SORTED_FROM else slice(None)
        drawn = np.empty(len(rows), np.int64)
        drawn[order] = sums.searchsorted(points[order], "right")
        return [Route(self.child, epoch, drawn)]

    def label(self) -> str:
        weights = repr(self.weights) if isinstance(self.weights, str) else "..."
        return f"resample({weights}{'' if self.size is None else f', size={self.size}'}, seed={self.seed})"

    def spec(self) -> str:
        return f"resample({self.length} of {self.child.length} rows, seed={self.seed}, digest {self.table[0]:08x})"
