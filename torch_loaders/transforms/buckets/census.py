"""`Census`: the kind of every row of an indexed pipe, in a byte or two each."""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash

from ...core.ragged import Array
from .keys import distinct
from .rule import Kinds, Rule


def _narrowest(kinds: int) -> np.dtype[Any]:
    return np.min_scalar_type(max(kinds - 1, 0))


class Census:
    """A view of flat words, as `Once` keeps them: the digest, the two counts, the sorted kinds, and the rows'."""

    def __init__(self, words: Array) -> None:
        digest, kinds, rows = words[:3].tolist()
        key, room, cheapness = words[3 : 3 + 3 * kinds].reshape(3, kinds)
        self.digest, self.kinds = f"{digest:08x}", Kinds(key.view(np.uint64), room, cheapness)
        self.numbers = words[3 + 3 * kinds :].view(_narrowest(kinds))[:rows]


class CensusTaker:
    """Takes a census, a block of rows at a time."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.of_keys, self.of_costs = rule, xxhash.xxh3_64(), xxhash.xxh3_64()
        self.known: dict[tuple[int, ...], int] = {}
        self.blocks: list[Array] = []

    def add(self, keys: Array, costs: Array) -> None:
        kinds = self.rule.kinds(keys, costs)
        self.of_keys.update(keys.astype("<u8", copy=False).data)
        self.of_costs.update(costs.astype("<f8", copy=False).data)
        rows, numbers = distinct(*kinds)
        found = zip(*(field.tolist() for field in kinds.take(rows)), strict=True)
        known = [self.known.setdefault(kind, len(self.known)) for kind in found]
        self.blocks.append(np.array(known, _narrowest(len(self.known)))[numbers])

    def words(self) -> Array:
        kinds, rows, narrow = sorted(self.known), sum(map(len, self.blocks)), _narrowest(len(self.known))
        words = np.zeros(3 + 3 * len(kinds) + -(-rows * narrow.itemsize // 8), np.int64)
        words[:3] = xxhash.xxh32_intdigest(self.of_keys.digest() + self.of_costs.digest()), len(kinds), rows
        census, done = Census(words), 0
        for field, values in zip(census.kinds, zip(*kinds, strict=True), strict=False):
            field[:] = np.array(values, field.dtype)
        ranks = np.argsort([self.known[kind] for kind in kinds]).astype(narrow)
        for block in self.blocks:
            census.numbers[done : (done := done + len(block))] = ranks[block]
        return words
