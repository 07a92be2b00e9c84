"""What `pack`, `pad` and `crop` share: finding the token column, and padding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.column import is_sequence
from ...core.columns import ITEM, Columns
from ...core.errors import RowError
from ...core.ragged import Array, Ragged

TOKENS = "input_ids"
IGNORED = -100
"""The label that torch's cross entropy leaves out."""


def sequence_names(columns: Columns) -> list[str]:
    """The columns that hold a sequence of numbers in their rows, the token column first."""
    if ITEM in columns:
        raise RowError(f"this step needs rows that are dicts, found {type(columns.rows()[0]).__name__}")
    names = [
        name
        for name, column in columns.stored.items()
        if isinstance(column, Ragged)
        or (column.ndim > 1 if isinstance(column, np.ndarray) else any(map(is_sequence, column)))
    ]
    return sorted(names, key=lambda name: name != TOKENS)


def token_column(columns: Columns) -> str:
    """`input_ids`, else the first column of sequences."""
    if TOKENS in columns:
        return TOKENS
    if not (names := sequence_names(columns)):
        raise RowError(f"no column {TOKENS!r}, and none of {list(columns)} holds lists of numbers: tokenize() first")
    return names[0]


def has_boundaries(columns: Columns) -> bool:
    """BERT's rows have `segment_ids` too, with another meaning, but no `position_ids`."""
    return "segment_ids" in columns and "position_ids" in columns


def fill_value(name: str, tokens: str, pad_id: int | None, values: Any = None) -> Any:
    if isinstance(values, Mapping) and name in values:
        return values[name]
    if name == tokens or name.endswith(TOKENS):
        return (pad_id or 0) if values is None or isinstance(values, Mapping) else values
    return IGNORED if name == "labels" else 0


def padded(ragged: Ragged, width: int, fill: Any, dtype: np.dtype[Any] | None, name: str) -> Array:
    """The rows as one array of `dtype`, each filled up to `width`."""
    dtype = dtype or ragged.values.dtype
    if dtype.kind in "iu" and not (fill == int(fill) and np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max):
        raise RowError(f"column {name!r} is {dtype}, which cannot hold the padding value {fill}")
    dense = np.full((len(ragged), width, *ragged.values.shape[1:]), fill, dtype)
    dense[np.arange(width) < ragged.lengths[:, None]] = ragged.values
    return dense


def pad_columns(columns: Columns, widths: Mapping[str, int], pad_id: int | None, values: Any = None) -> Columns:
    """Pad each column of `widths`. If the tokens are among them, an `attention_mask` is added."""
    tokens = next(iter(widths))
    if TOKENS in widths or (TOKENS in columns and tokens in ("labels", "loss_mask")):
        tokens = TOKENS
    dense: dict[str, Any] = {}
    for name, width in widths.items():
        ragged = columns.ragged(name)
        if (longer := np.flatnonzero(ragged.lengths > width)).size:
            raise RowError(
                f"column {name!r} has {ragged.lengths[longer[0]]} values, more than {width}: "
                "crop() the rows first, or tokenize with max_length=",
                int(longer[0]),
            )
        dense[name] = padded(ragged, width, fill_value(name, tokens, pad_id, values), columns.dtype(name), name)
    if tokens not in widths or "attention_mask" in columns or has_boundaries(columns):
        return columns.updated(dense)
    dense["attention_mask"] = (np.arange(widths[tokens]) < columns.ragged(tokens).lengths[:, None]).view(np.uint8)
    return columns.updated(dense, {"attention_mask": np.dtype(np.int64)})
