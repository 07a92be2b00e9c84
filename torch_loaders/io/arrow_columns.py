"""Arrow tables as `Columns`. A row's value and type depend on the schema and that row alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from ..core.column import Column, cast, to_values, values_of, writable
from ..core.columns import Columns
from ..core.ragged import Array, Ragged
from .arrow_values import python_values

_INT64 = np.dtype(np.int64)
# Writers narrow token ids and labels to save room, and torch wants int64. uint8 is for pixels and bytes, so it stays.
WIDENED = ("int8", "int16", "int32", "uint16", "uint32")


def columns_from_arrow(table: pa.Table | pa.RecordBatch) -> Columns:
    """Numbers and lists of numbers as arrays, which share Arrow's memory where they can and are then read-only.

    Integers other than uint8 and uint64 read as int64; floats keep their width. Nulls are None. Strings, structs,
    dates and lists of lists are Python values, but fixed-shape tensors are arrays.
    """
    stored = dict(zip(table.schema.names, map(_convert, table.columns), strict=True))
    arrays = {name: values_of(column) for name, column in stored.items() if not isinstance(column, list)}
    dtypes = {name: _INT64 for name, values in arrays.items() if values.dtype.name in WIDENED}
    return Columns(stored, table.num_rows, dtypes)


def _convert(array: Any) -> Column:
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _convert(array.cast(kind.value_type))
    if not (_is_dense(kind) or (is_list(kind) and _is_dense(kind.value_type))):
        return python_values(array)
    if isinstance(array, pa.ChunkedArray):
        if pa.types.is_list(kind) and array.num_chunks > 1:  # joined, the offsets may pass 32 bits
            array = array.cast(pa.large_list(kind.value_field))
        chunks = array.chunks or [pa.nulls(0, kind)]
        array = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    whole = _without_nulls(array)
    return _with_nulls(array) if whole is None else whole


def is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _is_dense(kind: Any) -> bool:
    """Whether every value of this type is a number, or numbers in one shape."""
    if isinstance(kind, pa.FixedSizeListType | pa.FixedShapeTensorType):
        return _is_dense(kind.value_type)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _without_nulls(array: Any) -> Any:
    """The column as an array or a `Ragged`, or None if it holds a null at any depth."""
    kind = array.type
    if array.null_count:
        return None
    if isinstance(kind, pa.FixedShapeTensorType):
        if (flat := _without_nulls(array.storage)) is None:
            return None
        axes = kind.permutation or range(len(kind.shape))
        return flat.reshape(len(array), *kind.shape).transpose(0, *(axis + 1 for axis in axes))
    if not (is_list(kind) or pa.types.is_fixed_size_list(kind)):
        return array.to_numpy(zero_copy_only=False)
    if (values := _without_nulls(array.flatten())) is None:
        return None
    if pa.types.is_fixed_size_list(kind):
        return values.reshape(len(array), kind.list_size, *values.shape[1:])
    offsets: Array = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
    return Ragged(values, offsets - offsets[0])


def _with_nulls(array: Any) -> list[Any]:
    """Rows free of nulls as they would be without these neighbours; the others as None or as Python lists."""
    if (present := _without_nulls(array.drop_null())) is not None:
        values = iter(_rows(present))
        return [next(values) if valid else None for valid in array.is_valid().to_pylist()]
    singles = [array.slice(row, 1) for row in range(len(array))]
    return [one.to_pylist()[0] if (whole := _without_nulls(one)) is None else _rows(whole)[0] for one in singles]


def _rows(column: Array | Ragged) -> list[Any]:
    """Arrays in a list column reach the user as they are, so they must not be views of Arrow's read-only memory."""
    return to_values(writable(cast(column, _INT64) if values_of(column).dtype.name in WIDENED else column))
