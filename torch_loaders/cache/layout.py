"""How rows are stored.

A *part* is one Arrow file, a *segment* one of its record batches, and a *layout* the way that one column is stored.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..core.column import MISSING, Column, cast, take_column, to_ragged, to_values, values_of
from ..core.columns import ITEM, Columns
from ..core.errors import DataError
from ..core.ragged import Array, Ragged, offsets_of
from .values import dump_value, load_value

CACHE_FORMAT = 1
SAVED_FORMAT = 2  # format 1 had the same parts, and no roles in its manifest
LINE, FILE = "<line>", "<file>"
"""Columns that say where each row came from: its line, and an index into the part's list of files."""

Record = dict[str, Any]
"""What is known of a part without opening it: its columns, counts, byte ranges and checksums."""

_NARROW = [(np.dtype(code), np.iinfo(code).min, np.iinfo(code).max) for code in ("u1", "i1", "u2", "i2", "u4", "i4")]


class Layout(NamedTuple):
    """`kind` is "number", "sequence", "text", "bytes" or "value" (see values.py). The rest describes numbers."""

    kind: str
    dtype: str = ""  # as the rows have it; empty for a sequence column that holds no value yet
    stored: str = ""
    shape: tuple[int, ...] = ()  # of one step of a sequence

    def arrow_type(self) -> pa.DataType:
        if not self.stored:
            return pa.large_binary() if self.kind == "bytes" else pa.large_string()
        number = pa.from_numpy_dtype(np.dtype("uint8" if self.stored == "bool" else self.stored))
        if self.kind == "number":
            return number
        return pa.large_list(pa.list_(number, math.prod(self.shape)) if self.shape else number)


_VALUE = Layout("value")


def narrowed(columns: Columns) -> Columns:
    """With integers in the narrowest type that holds the values that are there."""
    changed: dict[str, Column] = {}
    dtypes = {}
    for name, column in columns.stored.items():
        dtype = columns.dtype(name)
        if isinstance(column, list) or dtype is None or dtype.kind not in "iu":
            continue
        values = values_of(column)
        low, high = int(values.min(initial=0)), int(values.max(initial=0))
        fitting = (each for each, least, most in _NARROW if least <= low and high <= most)
        narrow = next((each for each in fitting if each.itemsize < dtype.itemsize), dtype)
        changed[name], dtypes[name] = cast(column, narrow), dtype
    return columns.updated(changed, dtypes)


def layout_of(columns: Columns, name: str) -> Layout:
    column, dtype = columns.stored[name], columns.dtype(name)
    if isinstance(column, list):
        kinds = set(map(type, column))
        is_text = kinds == {str} and _is_utf8(column)
        return Layout("text" if is_text else "bytes" if kinds == {bytes} else "value")
    assert dtype is not None
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative:
        return _VALUE
    values = values_of(column)
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return Layout("number", dtype.name, values.dtype.name)
    shape = values.shape[1 if isinstance(column, Ragged) else 2 :]
    if 0 in shape:
        return _VALUE
    untyped = not values.size and not shape and dtype == np.int64
    return Layout("sequence", "" if untyped else dtype.name, values.dtype.name, shape)


def _is_utf8(texts: list[str]) -> bool:
    try:
        for text in texts:
            _ = text.isascii() or text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _common_layout(layouts: Iterable[Layout | None]) -> Layout:
    """A layout that holds all of these exactly. None stands for rows that lack the column."""
    distinct = {layout or _VALUE for layout in layouts}
    if any(layout.kind == "sequence" and layout.dtype and not layout.shape for layout in distinct):
        distinct = {layout for layout in distinct if layout.kind != "sequence" or layout.dtype}
    if len({layout._replace(stored="") for layout in distinct}) > 1:
        return _VALUE
    first = next(iter(distinct))
    return first._replace(stored=np.result_type(*(each.stored for each in distinct)).name) if first.stored else first


class Schema:
    """The layouts of a segment's columns. A segment is given as `data`: the bytes of its Arrow message."""

    def __init__(self, layouts: dict[str, Layout]) -> None:
        self.layouts, self.names = layouts, list(layouts)
        self.arrow = pa.schema({name: layout.arrow_type() for name, layout in layouts.items()})

    def encode(self, rows: Columns) -> pa.RecordBatch:
        if ITEM in self.layouts and ITEM not in rows:  # other segments hold rows that are not dicts
            rows = rows.updated({ITEM: rows.keep(name for name in rows if name not in (LINE, FILE)).rows()})
        return pa.RecordBatch.from_arrays([_encode(rows, *pair) for pair in self.layouts.items()], self.names)

    def convert(self, data: bytes, old: Schema) -> pa.RecordBatch:
        """In this schema, a segment that was encoded in `old`."""
        batch = pa.ipc.read_record_batch(buffer := pa.py_buffer(data), old.arrow)
        if (old.names, old.layouts) == (self.names, self.layouts):
            return batch
        return self.encode(old.decode(buffer, np.arange(len(batch)), old.names))

    def view(self, data: pa.Buffer, name: str) -> Any:
        """A column of numbers or sequences, read-only, in the memory of `data`."""
        return _view(pa.ipc.read_record_batch(data, self.arrow).column(self.names.index(name)), self.layouts[name])

    def decode(self, data: pa.Buffer, rows: Array, names: Iterable[str]) -> Columns:
        """A copy of some rows and columns, whatever their layout."""
        batch, stored, dtypes = pa.ipc.read_record_batch(data, self.arrow), {}, {}
        for name in names:
            if (layout := self.layouts.get(name)) and layout.stored:
                stored[name] = take_column(_view(batch.column(self.names.index(name)), layout), rows)
                dtypes[name] = np.dtype(layout.dtype or np.int64)
            elif layout:
                array = batch.column(self.names.index(name))
                values = [array[row].as_py() for row in rows.tolist()]
                stored[name] = list(map(load_value, values)) if layout.kind == "value" else values
            elif ITEM not in self.layouts and name != ITEM:
                stored[name] = [MISSING] * len(rows)
        return Columns(stored, len(rows), dtypes)


def common_schema(schemas: list[Schema]) -> Schema:
    names = [name for schema in schemas for name in schema.names]
    kept = dict.fromkeys([ITEM, LINE, FILE] if ITEM in names else names)
    return Schema({name: _common_layout(schema.layouts.get(name) for schema in schemas) for name in kept})


def _encode(columns: Columns, name: str, layout: Layout) -> pa.Array:
    if layout.kind in ("text", "bytes"):
        return _strings_to_arrow(to_values(columns[name]), layout)
    if layout.kind == "value":
        texts: list[str] = []
        try:
            texts.extend(map(dump_value, to_values(columns[name]) if name in columns else [MISSING] * len(columns)))
        except TypeError as error:
            assert columns.origin, "a segment that was encoded once can be encoded again"
            raise DataError(f"{columns.origin.describe(len(texts))}: column {name!r}: {error}") from None
        return _strings_to_arrow(texts, layout)
    column = cast(columns.stored[name], np.dtype(layout.stored))
    if isinstance(column, np.ndarray) and layout.kind == "number":
        return _to_arrow(column)
    ragged = to_ragged(column, name)
    values, offsets = _to_arrow(ragged.values.reshape(-1)), pa.py_buffer(np.ascontiguousarray(ragged.offsets))
    if layout.shape:
        values = pa.FixedSizeListArray.from_arrays(values, math.prod(layout.shape))
    return pa.Array.from_buffers(pa.large_list(values.type), len(ragged), [None, offsets], children=[values])


def _strings_to_arrow(values: list[Any], layout: Layout) -> pa.Array:
    encoded = values if layout.kind == "bytes" else [text.encode() for text in values]
    buffers = [None, pa.py_buffer(offsets_of(list(map(len, encoded)))), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(layout.arrow_type(), len(encoded), buffers)


def _to_arrow(values: Array) -> pa.Array:
    """From buffers, as `pa.array` on numpy input imports pandas. Booleans take a byte, so they can be mapped."""
    values = np.ascontiguousarray(values.view(np.uint8) if values.dtype == bool else values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _view(array: pa.Array, layout: Layout) -> Array | Ragged:
    buffers = [buffer or b"" for buffer in array.buffers()]  # an empty one may be missing
    if layout.kind == "number":
        return np.frombuffer(buffers[-1], layout.stored, len(array))
    offsets = np.frombuffer(buffers[1], np.int64, len(array) + 1)
    values = np.frombuffer(buffers[-1], layout.stored, int(offsets[-1]) * math.prod(layout.shape))
    return Ragged(values.reshape(int(offsets[-1]), *layout.shape), offsets)
