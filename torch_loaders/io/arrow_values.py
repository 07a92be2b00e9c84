"""Arrow arrays as Python values, with JSON decoded and no time rounded, wrapped around or refused.

A time is what pyarrow makes of it if that is exact. Any other is a `numpy.datetime64` in UTC or a `numpy.timedelta64`.
"""

from __future__ import annotations

import contextlib
import datetime
import json
from collections.abc import Callable
from itertools import islice, repeat
from typing import Any

import numpy as np
import pyarrow as pa

_NANOS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_DAY = 86_400 * 10**9
_JULIAN_EPOCH = 2_440_588 * _DAY
_DECODER = json.JSONDecoder(strict=False)


class BadJson(ValueError):
    """A value of the JSON type is not JSON."""


def is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def holds(kind: Any, wanted: Callable[[Any], bool]) -> bool:
    """Whether this type, or one at any depth within it, is `wanted`."""
    if pa.types.is_dictionary(kind):
        return holds(kind.value_type, wanted)
    return wanted(kind) or any(holds(kind.field(index).type, wanted) for index in range(kind.num_fields))


def python_values(array: Any, decode_json: bool = False, in_millis: Any = None) -> list[Any]:
    """One value a row. `in_millis` is the same column of a Parquet file, with its INT96 timestamps read coarsely."""
    kind = array.type
    if not holds(kind, lambda each: pa.types.is_temporal(each) or (decode_json and is_json(each))):
        return array.to_pylist()
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in python_values(chunk, decode_json)]
    if pa.types.is_dictionary(kind):
        return python_values(array.dictionary_decode(), decode_json)
    if is_json(kind):
        return [text if text is None else _decoded(text) for text in array.storage.to_pylist()]
    if not kind.num_fields:
        return _times(array) if in_millis is None or in_millis.type == kind else _int96(array, in_millis)
    inner = _children(array)
    coarse = [None] * len(inner) if in_millis is None else _children(in_millis)
    fields = [python_values(child, decode_json, other) for child, other in zip(inner, coarse, strict=True)]
    if pa.types.is_struct(kind):
        names, valid = [field.name for field in kind], array.is_valid().to_pylist()
        rows = zip(valid, zip(*fields, strict=True), strict=True)
        return [dict(zip(names, row, strict=True)) if is_there else None for is_there, row in rows]
    items = zip(*fields, strict=True) if pa.types.is_map(kind) else iter(fields[0])
    return [size if size is None else list(islice(items, size)) for size in _as_lists(array).value_lengths().tolist()]


def fits_python(array: Any, in_millis: Any = None) -> bool:
    """Whether pyarrow's own values of the times of day and INT96 timestamps in this column are right."""
    if pa.types.is_time(array.type):
        return not any(isinstance(value, np.timedelta64) for value in _times(array))
    if in_millis is not None and pa.types.is_timestamp(array.type) and in_millis.type != array.type:
        return not _wrapped(array, in_millis)
    inner = _children(array) if array.type.num_fields else []
    return all(map(fits_python, inner, _children(in_millis) if inner and in_millis is not None else repeat(None)))


def _as_lists(array: Any) -> Any:
    kind = array.type
    return array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))) if pa.types.is_map(kind) else array


def _children(array: Any) -> list[Any]:
    """A struct's fields, a map's keys and values, or a list's items."""
    lists = _as_lists(array)
    if pa.types.is_struct(array.type) or len(lists) > lists.null_count:
        flat = lists.flatten()
    else:  # Arrow cannot make an empty array of an extension type, such as JSON
        flat = lists.values.slice(0, 0)
    return flat if pa.types.is_struct(array.type) else flat.flatten() if pa.types.is_map(array.type) else [flat]


def _decoded(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise BadJson(f"invalid JSON {text!r:.60}: {error}") from None


def _counts(array: Any) -> list[int | None]:
    return array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()).to_pylist()


def _times(array: Any) -> list[Any]:
    if not pa.types.is_time(array.type):  # of these, pyarrow cuts nanoseconds off and wraps 24:00 around
        with contextlib.suppress(OverflowError, ValueError):
            return array.to_pylist()
    return [count if count is None else _time(count, array.type) for count in _counts(array)]


def _time(count: int, kind: Any) -> Any:
    unit: Any = "D" if pa.types.is_date32(kind) else getattr(kind, "unit", "ms")
    if not pa.types.is_time(kind):
        with contextlib.suppress(OverflowError, ValueError):
            return pa.scalar(count, kind).as_py()
    elif 0 <= (nanos := count * _NANOS[unit]) < _DAY and nanos % 1000 == 0:
        return (datetime.datetime.min + datetime.timedelta(microseconds=nanos // 1000)).time()
    is_span = pa.types.is_time(kind) or pa.types.is_duration(kind)
    return np.timedelta64(count, unit) if is_span else np.datetime64(count, unit)


def _int96(array: Any, in_millis: Any) -> list[Any]:
    values = _times(array)
    for row, nanos in _wrapped(array, in_millis).items():
        values[row] = _far_time(nanos)
    return values


def _wrapped(array: Any, in_millis: Any) -> dict[int, int]:
    """By row, the true nanoseconds outside the years 1677 to 2262, which pyarrow wraps around 64 bits."""
    pairs = enumerate(zip(_counts(array), _counts(in_millis), strict=True))
    return {
        row: millis * 10**6 + (nanos - millis * 10**6) % 2**64
        for row, (nanos, millis) in pairs
        if nanos is not None and millis is not None and not 0 <= nanos - millis * 10**6 < 10**6
    }


def _far_time(nanos: int) -> Any:
    if nanos + _JULIAN_EPOCH >= 2**31 * _DAY:  # Spark's own sum overflowed, and pyarrow reads it without its signs
        signed = nanos - 2**32 * _DAY
        signed -= 2**64 if signed % 1000 else 0
        nanos = (signed // 1000 + 2**63) % 2**64 * 1000 - 2**63 * 1000
    for unit in ("us", "ms"):
        count, rest = divmod(nanos, _NANOS[unit])
        if not rest and abs(count) < 2**63:
            return _time(count, pa.timestamp(unit))
    return f"{np.datetime64(nanos // 10**9, 's')}.{nanos % 10**9:09}"  # no type holds both the year and the digits
