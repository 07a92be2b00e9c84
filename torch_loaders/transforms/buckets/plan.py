"""From the kind of each row to batches. Users' orders rest on these exact values.

1. Rows are sorted by kind, and keep their order within one. A place in that order is a *slot*.
2. Each key's slots are cut into batches, each as large as the room of its first. So only a key's last can be short,
   and the cuts depend on nothing but how many rows each kind has.
3. A batch stands where its first row stood. After a shuffle, it stands where a random one of its rows stood.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...core.permutation import hash_rows
from ...core.ragged import Array, Ragged, offsets_of, spread
from .rule import Kinds

_BLOCK = 1 << 18


class Cuts(NamedTuple):
    """Batches, as runs of slots."""

    starts: Array
    sizes: Array
    is_short: Array

    def take(self, batches: Array) -> Cuts:
        return Cuts(*(field[batches] for field in self))


def counts_of(numbers: Array, kinds: int) -> Array:
    """How many rows each kind has."""
    blocks = (numbers[start : start + _BLOCK] for start in range(0, len(numbers), _BLOCK))
    return sum((np.bincount(block, minlength=kinds) for block in blocks), np.zeros(kinds, np.int64))


def cut(kinds: Kinds, counts: Array) -> Cuts:
    bounds = offsets_of(counts)
    is_last = np.append(kinds.key[1:] != kinds.key[:-1], True)[: len(counts)]
    key_ends = bounds[1:][is_last][offsets_of(is_last)[:-1]]
    firsts, numbers, slot = [], [], 0
    for end, room, key_end in zip(bounds[1:].tolist(), kinds.room.tolist(), key_ends.tolist(), strict=True):
        firsts.append(slot)
        numbers.append(number := max(-((slot - end) // room), 0))
        slot = min(slot + number * room, key_end)
    kind = np.repeat(np.arange(len(counts)), numbers)
    rooms = kinds.room[kind]
    starts = np.array(firsts, np.int64)[kind] + (np.arange(len(kind)) - offsets_of(numbers)[kind]) * rooms
    sizes = np.minimum(rooms, key_ends[kind] - starts)
    return Cuts(starts, sizes, sizes < rooms)


class Slots:
    """The row in each slot. With a `key`, each kind begins at a random one of its rows and wraps around.

    That puts the rows of a short batch anywhere in a shuffled epoch, where else they would be its last.
    """

    def __init__(self, numbers: Array, counts: Array, key: int | None = None) -> None:
        self.counts, self.bounds = counts, offsets_of(counts)
        self.rows = np.empty(len(numbers), np.uint32 if len(numbers) < 2**32 else np.int64)
        free = self.bounds[:-1].copy()
        for start in range(0, len(numbers), _BLOCK):  # one sort of all would take 16 bytes a row
            block = numbers[start : start + _BLOCK]
            some = np.bincount(block, minlength=len(counts))
            self.rows[spread(free, some)] = start + np.argsort(block, kind="stable")
            free += some
        self.turns = np.zeros(len(counts), np.int64)
        if key is not None:
            used = counts > 0
            self.turns[used] = _below(counts[used], key, self.rows[self.bounds[:-1][used]])

    def kind_at(self, slots: Array) -> Array:
        return self.bounds.searchsorted(slots, "right") - 1

    def __getitem__(self, slots: Array) -> Array:
        kinds = self.kind_at(slots)
        firsts = self.bounds[kinds]
        return self.rows[firsts + (slots - firsts + self.turns[kinds]) % self.counts[kinds]].astype(np.int64)

    def of_rows(self, rows: Array) -> Array:
        """The slots that hold `rows`, in any order."""
        blocks = range(0, len(self.rows), _BLOCK)
        found = [start + np.flatnonzero(np.isin(self.rows[start : start + _BLOCK], rows)) for start in blocks]
        kinds = self.kind_at(places := np.concatenate(found))
        firsts = self.bounds[kinds]
        return firsts + (places - firsts - self.turns[kinds]) % self.counts[kinds]

    def members(self, cuts: Cuts) -> Ragged:
        return Ragged(self[spread(cuts.starts, cuts.sizes)], offsets_of(cuts.sizes))

    def halved_until(self, cuts: Cuts, count: int, key: int) -> Cuts:
        """At least `count` batches, for which some of the largest are cut in two."""
        while (missing := count - len(cuts.sizes)) > 0:
            chosen = np.lexsort((hash_rows(key, self[cuts.starts]), -cuts.sizes))[:missing]
            chosen = chosen[cuts.sizes[chosen] > 1]
            sizes, halves = cuts.sizes.copy(), cuts.sizes[chosen] // 2
            sizes[chosen] -= halves
            starts = np.append(cuts.starts, cuts.starts[chosen] + sizes[chosen])
            cuts = Cuts(starts, np.append(sizes, halves), np.zeros(len(starts), bool))
        return cuts

    def in_order(self, cuts: Cuts, key: int | None) -> Cuts:
        places = self[cuts.starts]
        if key is not None:
            places = self[cuts.starts + _below(cuts.sizes, key ^ 1, places)]
        return cuts.take(np.argsort(places))


def _below(limits: Array, key: int, rows: Array) -> Array:
    return (hash_rows(key, rows) % limits.astype(np.uint64)).astype(np.int64)
