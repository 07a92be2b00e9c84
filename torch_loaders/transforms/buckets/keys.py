"""A row's values in the columns `by`, as one 64-bit number. Saved states rest on these exact values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from ...core.column import Column, to_values
from ...core.columns import Columns
from ...core.errors import RowError
from ...core.permutation import hash_rows
from ...core.ragged import Array, Ragged

_WIDEST = 16  # rows of more values are quicker to look at one by one


def keys_of(columns: Columns, names: Sequence[str]) -> Array:
    """Equal values give equal keys, whatever their type of number. All None are alike, and so are all NaN."""
    keys = np.zeros(len(columns), np.uint64)
    for name in names:
        values, numbers = _distinct_values(columns.require(name))
        hashes = np.empty(len(values), np.uint64)
        for number, value in enumerate(values):
            try:
                hashes[number] = xxhash.xxh3_64_intdigest(_spelled(value).encode())
            except TypeError as error:
                raise RowError(f"column {name!r} {error}", int(np.argmax(numbers == number))) from None
        keys = hash_rows(keys, hashes[numbers]) if len(names) > 1 else hashes[numbers]
    return keys


def distinct(*arrays: Array) -> tuple[Array, Array]:
    """One row for each distinct combination of values, in their sorted order, and for every row its number there."""
    count, numbers = _numbered(arrays[0])
    for array in arrays[1:]:
        more, others = _numbered(array)
        count, numbers = _numbered(numbers * more + others) if more > 1 else (count, numbers)
    rows = np.empty(count, np.int64)
    rows[numbers] = np.arange(len(numbers))
    return rows, numbers


def _numbered(values: Array) -> tuple[int, Array]:
    if values.dtype.kind in "iu" and len(values):
        low = values.min()
        if (span := int(values.max()) - int(low)) <= min(len(values), np.iinfo(values.dtype).max):  # needs no sort
            used = np.zeros(span + 1, bool)
            used[shifted := (values - low).astype(np.int64, copy=False)] = True
            return int(used.sum()), (used.cumsum() - 1)[shifted]
    found, numbers = np.unique(values, return_inverse=True)
    return len(found), numbers


def _distinct_values(column: Column) -> tuple[list[Any], Array]:
    """Values, with as few repeats as is cheap, and for every row the number of its own."""
    array = column.dense() if isinstance(column, Ragged) else column
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and 0 < array.size <= _WIDEST * len(array):
        rows, numbers = distinct(*array.reshape(len(array), -1).T)
        return array[rows].tolist(), numbers
    values = to_values(column)
    if set(map(type, values)) <= {str, int, type(None)}:
        known = {value: number for number, value in enumerate(dict.fromkeys(values))}
        return list(known), np.fromiter(map(known.__getitem__, values), np.int64, len(values))
    return values, np.arange(len(values))


def _spelled(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = float(value) if isinstance(value, np.floating) else value.tolist()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, str):
        return ascii(str.__str__(value))
    if value is None or isinstance(value, float | bytes):
        return ascii(value)
    raise TypeError(f"must hold numbers, text or lists of them, not {type(value).__name__}: map() it to text")
