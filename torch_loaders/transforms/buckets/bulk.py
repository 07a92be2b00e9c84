"""The memory that each row of a chunk holds, the same however the rows are cut into chunks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.column import is_sequence, is_tensor
from ...core.columns import Columns
from ...core.ragged import Array, Ragged

_PAGE = 4096


def bulk_of(columns: Columns) -> Array:
    """Each value counts in whole pages, so that ranks agree although a path or a short text differs between them."""
    pages = np.zeros(len(columns), np.int64)
    for name, column in columns.stored.items():
        dtype: Any = columns.dtype(name)
        if isinstance(column, list):
            pages += np.fromiter(map(_bytes_in, column), np.int64, len(column)) // _PAGE
        elif isinstance(column, Ragged):
            pages += column.lengths * (math.prod(column.values.shape[1:]) * dtype.itemsize) // _PAGE
        else:
            pages += math.prod(column.shape[1:]) * dtype.itemsize // _PAGE
    return pages * _PAGE


def _bytes_in(value: Any) -> int:
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, Mapping) else value))
    if is_sequence(value):
        return int(value.numel() * value.element_size() if is_tensor(value) else value.nbytes)
    return 4 * value.width * value.height if hasattr(value, "getpixel") else 8  # Pillow's image
