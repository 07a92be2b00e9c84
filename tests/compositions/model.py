"""`Model`: what a pipe should yield, as generators of plain lists and dicts, and what is known before it is read."""

import dataclasses
from collections.abc import Callable
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from torch_loaders.core.permutation import derive, hash_rows

MOST_ITEMS = 40
"""How much of an endless pipe is compared."""


class Refused(Exception):
    """Building the pipe must raise."""


class Fails(Exception):
    """Reading the pipe must raise, if building it did not."""


class Unclear(Exception):
    """The step does not apply here, or the manual leaves its result open. Another is drawn."""


class Pass(NamedTuple):
    epoch: int = 0
    rank: int = 0
    ranks: int = 1
    start: int = 0  # the rows before `shard` that a loaded state has used
    file_order: int | None = None  # the key by which a later shuffle permutes a stream's files
    files_at_once: int | None = None  # and how many of them it reads at once


class Item(NamedTuple):
    value: Any
    key: Callable[[int], int]  # from a step's seed to this item's random number. In a stream, `key(0)` names the row


@dataclasses.dataclass(frozen=True)
class Model:
    read: Callable[[Pass], Any]
    indexed: bool
    roles: dict = dataclasses.field(default_factory=dict)  # those that a step has declared
    pad_id: int | None = None
    endless: bool = False
    tail: str | None = None
    batched: bool = False
    shuffled: bool = False  # the order changes with the epoch
    random: bool = False  # the order or the rows do
    same_rows: bool = True  # every epoch has the same rows
    known_lengths: bool = True
    repeated: bool = False
    replaces: bool = False  # failed rows give way to others
    images: bool = False  # a step has decoded some
    laps: int = 1  # the epochs that one pass uses
    random_steps: int = 0
    stride: int | None = None  # the rows of `shard` in each item, if that is fixed
    divisible: bool = True  # workers that divide a stream give the same items between them
    clean: bool = False  # a step has taken the loss off the padding that the rows came with
    shifted: bool = False  # what later steps make of shifted labels has tests of its own
    of_files: bool = False  # a stream of files, and steps that work row by row
    may_warn: frozenset = frozenset()
    # These two hold for one step only.
    packs_in_place: bool = False  # endless, and yet `pack` stays indexed
    batch: Any = None  # the model before `batch`, and its arguments

    def then(self, read, **changes):
        """The model after a step. `read` is run once for each pass."""
        changes = {"packs_in_place": False, "batch": None} | changes
        return dataclasses.replace(self, read=_once(read), **changes)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def values(self, at):
        return (item.value for item in islice(self.read(at), MOST_ITEMS if self.endless else None))

    def some_rows(self):
        """The first rows that one rank alone would see."""
        values = (item.value for item in self.read(Pass()))
        rows = (row for value in values for row in (rows_of(value) if self.batched else [value]))
        try:
            return list(islice(rows, 100))
        except Fails:  # in an endless pipe, beyond the items that are compared
            raise Unclear from None

    def unsharded(self):
        """For the steps that could leave ranks with unequal steps."""
        if self.tail in (None, "uneven"):
            return self.but(stride=None)
        refuse_if(not self.endless)
        return self.but(indexed=False, stride=None)

    def draw(self, item, seed, epoch):
        seed = derive(seed, self.random_steps)
        return item.key(seed) if self.indexed else hashed(derive("row", seed, epoch), item.key(0))


def _once(read):
    passes = {}

    def replay(at):
        if at not in passes:
            passes[at] = (item for _ in [0] for item in read(at)), []
        items, seen = passes[at]
        for number in count():
            if number == len(seen):
                try:
                    seen.append(next(items, None))
                except (Fails, Unclear) as error:
                    seen.append(error)
            if isinstance(seen[number], Exception):
                raise seen[number]
            if seen[number] is None:
                return
            yield seen[number]

    return replay


def refuse_if(condition):
    if condition:
        raise Refused


def fail_if(condition, why):
    if condition:
        raise Fails(why)


def only_if(condition):
    if not condition:
        raise Unclear


def hashed(key, number):
    return int(hash_rows(key, np.array([number], np.uint64))[0])


def numbered(values, epoch):
    """The items of an indexed step whose rows are known by their new places."""
    for row, value in enumerate(values):
        yield Item(value, lambda seed, row=row: hashed(derive("row", seed, epoch), row))


def named(value, key, number):
    return Item(value, lambda _: hashed(key, number))


def part_of(item, number, value):
    """A stream's row that was made from `item`."""
    return Item(value, lambda _: hashed(item.key(0), number))


def salted(item, salt):
    return Item(item.value, lambda seed: hashed(salt, item.key(seed)))


def runs(items, size):
    items = iter(items)
    while run := list(islice(items, size)):
        yield run


def is_list(value):
    return isinstance(value, list)


def rows_of(batch):
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def batch_of(rows):
    batch = {name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}}
    for name, values in batch.items():
        fail_if(all(map(is_list, values)) and len(set(map(len, values))) > 1, f"{name} has unequal lengths")
    return batch
