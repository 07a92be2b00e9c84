"""Hugging Face's tables and batches as `Columns`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...core.column import Column, copy_row, to_column
from ...core.columns import Columns
from ...io.arrow_columns import columns_from_arrow


def needs_decoding(features: Any, names: Iterable[str]) -> list[str]:
    """The columns, such as images and audio, that are stored otherwise than they are read."""
    from datasets.features.features import require_decoding

    return [name for name in names if require_decoding(features[name])]


def columns_from_table(table: Any, features: Mapping[str, Any], decoded: list[str]) -> Columns:
    """The arrays may share the table's memory."""
    special: dict[str, Column] = {}
    for name, feature in features.items():
        if name in decoded:
            special[name] = to_column(features.decode_column(table[name].to_pylist(), name))  # type: ignore[attr-defined]
        elif hasattr(feature, "shape") and name in table.column_names:  # Array2D and its kin
            rows = table[name].to_pylist()
            special[name] = to_column([row if row is None else np.array(row, feature.dtype) for row in rows])
    if not special:
        return columns_from_arrow(table)
    columns = columns_from_arrow(table.drop_columns(list(special)))
    return Columns(columns.stored | special, len(table), columns.dtypes).keep(table.column_names)


def columns_from_batch(batch: Mapping[str, Any]) -> Columns:
    """A dict of lists, arrays or tensors, which its maker may keep."""
    stored = {name: to_column([copy_row(value) for value in values]) for name, values in batch.items()}
    return Columns(stored, len(next(iter(stored.values()), ())))
