"""Which records a feature loader reads, and in what order."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from ..api import concat
from ..core.columns import Columns
from ..core.errors import DataError, annotate
from ..core.indexed import Indexed
from ..core.node import Traits, lazy
from ..core.permutation import derive
from ..core.ragged import Array
from ..extend import node_of
from ..pipe import Pipe


def endless_order(records: Pipe, number: int, total: int, stick: bool, seed: int | None, window: int | None) -> Pipe:
    """Part `number` of `total` again and again, or each part in turn. A `seed` shuffles each pass over a part."""
    if number >= total:
        raise ValueError(f"shard_id must be less than num_shards, not {number} of {total}")
    if len(records) < total:
        raise DataError(f"{node_of(records).label()} has {len(records)} records, too few for {total} shards")
    if stick or total == 1:
        part = _part(records, number, total)
        return (part if seed is None else part.shuffle(seed, window=window)).repeat()
    # codewithgpu's reader moves on before its first pass too.
    parts = [_part(records, (number + 1 + turn) % total, total) for turn in range(total)]
    if seed is not None:
        parts = [part.shuffle(derive("part", seed, turn), window=window) for turn, part in enumerate(parts)]
    return concat(parts).repeat()


def _part(records: Pipe, number: int, total: int) -> Pipe:
    """Parts have ceil(n / total) records, as codewithgpu's do, unless that would leave the last one empty."""
    count = len(records)
    size = -(-count // total)
    if size * (total - 1) < count:
        return records.skip(number * size).take(size)
    start = number * count // total
    return records.skip(start).take((number + 1) * count // total - start)


class ForeignRecords(Indexed, stored_as="ForeignRecords"):
    """The records of `getter(path=path)`, which has `size`, `seek(number)` and `read()`, as in codewithgpu."""

    traits = Traits(user_code=True)

    def __init__(self, getter: Callable[..., Any], path: Any) -> None:
        self.getter, self.path = getter, os.fspath(path)
        self.size = int(getter(path=self.path).size)

    @lazy
    def opened(self) -> dict[tuple[int, int], Any]:
        """A dataset has a cursor, so each thread of each process has its own."""
        return {}

    @property
    def length(self) -> int:
        return self.size

    def spec(self) -> str:
        return f"dataset_getter({self.size} records)"

    def key(self) -> Any:
        return self.spec(), self.getter, self.path

    def close(self) -> None:
        self.opened.clear()

    def take(self, rows: Array, epoch: int) -> Columns:
        if (dataset := self.opened.get(reader := (os.getpid(), threading.get_ident()))) is None:
            dataset = self.opened[reader] = self.getter(path=self.path)
        records = []
        for row in rows.tolist():
            try:
                dataset.seek(row)
                records.append(dataset.read())
            except StopIteration:
                raise DataError(f"{self.path}: there is no record {row}, though its size is {self.size}") from None
            except Exception as error:
                annotate(error, f"in {self.path}, at record {row}")
                raise
        return Columns.of_items(records)
