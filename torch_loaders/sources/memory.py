"""Indexed sources that the user holds already: arrays, sequences and map-style datasets."""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash

from ..cache.values import dump_value
from ..core.column import copy_row
from ..core.columns import Columns
from ..core.errors import DataError, annotate
from ..core.indexed import Indexed
from ..core.node import Traits, lazy
from ..core.ragged import Array
from ..io.identity import evenly

_SAMPLED_ROWS = 256


class InMemory(Indexed):
    """Rows that a saved state recognises by a sample of them."""

    name: str

    def label(self) -> str:
        return f"{self.name}({self.length} rows)"

    @lazy
    def identity(self) -> str:
        hasher = xxhash.xxh3_64()
        for row in evenly(self.length, _SAMPLED_ROWS):
            try:
                hasher.update(dump_value(self.take(np.array([row]), 0).rows()).encode())
            except TypeError:
                continue  # an object that cannot be compared across processes
        return hasher.hexdigest()[:8]

    def order(self) -> str:
        return f"{self.name}({self.length} rows, content {self.identity})"


class SequenceRows(InMemory, stored_as="SequenceRows"):
    name = "from_iterable"

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    @property
    def length(self) -> int:
        return len(self.rows)

    def take(self, rows: Array, epoch: int) -> Columns:
        return Columns.from_rows([copy_row(self.rows[row]) for row in rows.tolist()])

    def key(self) -> Any:
        return self.name, self.rows


class DatasetRows(SequenceRows, stored_as="DatasetRows"):
    """`rows` is a map-style dataset, so reading one runs the user's code."""

    name = "from_dataset"
    traits = Traits(user_code=True)

    def label(self) -> str:
        return f"from_dataset({type(self.rows).__name__})"

    def order(self) -> str:
        return f"from_dataset({self.length} rows)"  # not its rows: a dataset may augment them at random

    def take(self, rows: Array, epoch: int) -> Columns:
        numbers = rows.tolist()
        found: list[Any] = []
        read_many = getattr(self.rows, "__getitems__", None)
        try:
            if read_many:
                found = list(map(copy_row, read_many(numbers)))
            else:
                for row in numbers:
                    found.append(copy_row(self.rows[row]))
        except Exception as error:
            where = f"one of rows {numbers}" if read_many and len(numbers) > 1 else f"row {numbers[len(found)]}"
            annotate(error, f"in {self.label()}, at {where}")
            raise
        if len(found) != len(numbers):
            raise DataError(f"{self.label()}: __getitems__ returned {len(found)} rows for {len(numbers)}")
        return Columns.from_rows(found)
