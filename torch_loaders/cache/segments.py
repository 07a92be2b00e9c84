"""`Segments`: the record batches of all parts of a cache or a saved folder, numbered in order."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..core.column import MISSING
from ..core.columns import ITEM, Columns
from ..core.ragged import Array, Ragged, groups, offsets_of
from .layout import FILE, LINE, Layout, Record, decode, view

_MOST_MAPPED = 16_384  # Linux allows a process 65,530 maps
_INDEXED_FROM_SEGMENTS, _INDEXED_UP_TO_ROWS = 32, 1 << 20


class Piece(NamedTuple):
    """A byte range of a part."""

    part: int
    start: int
    stop: int
    checksum: str

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def name(self) -> str:
        return f"{self.checksum}{self.size:016x}"


class Memo(dict[int, Any]):
    """Values made on first use. A plain look-up when they are there, which is what the hot path needs."""

    def __init__(self, make: Callable[[int], Any], when_full: Callable[[], None]) -> None:
        self.make, self.when_full = make, when_full

    def __missing__(self, key: int) -> Any:
        if len(self) >= _MOST_MAPPED:
            self.when_full()
        value = self[key] = self.make(key)
        return value


class Schema:
    """The columns of a part."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self.layouts = {name: Layout.from_json(fields) for name, fields in columns.items()}
        self.places = {name: place for place, name in enumerate(columns)}
        self.arrow = pa.schema({name: layout.arrow_type() for name, layout in self.layouts.items()})


class Segments:
    """A part is mapped when it is first read, and holds no descriptor."""

    def __init__(self, records: Sequence[Record], map_part: Callable[[int], pa.Buffer]) -> None:
        self.records = records
        counts = [len(record["rows"]) for record in records]
        self.first_of_part = offsets_of(counts)
        self.part_of = np.repeat(np.arange(len(records)), counts)
        self.rows = offsets_of([rows for record in records for rows in record["rows"]])
        sizes = [stop - start for record in records for start, stop in pairwise(record["starts"])]
        self.mean_row_bytes = np.array(sizes, np.int64) // np.maximum(np.diff(self.rows), 1)
        texts = [repr(record["columns"]) for record in records]
        distinct = {text: record["columns"] for text, record in zip(texts, records, strict=True)}
        by_text = {text: Schema(columns) for text, columns in distinct.items()}
        self.schemas = [by_text[text] for text in texts]
        filled = [schema.layouts for schema in by_text.values() if schema.layouts]
        self.names = list({name: None for layouts in filled for name in layouts if name not in (LINE, FILE)})
        self.dtypes = {name: dtype for name in self.names if (dtype := _shared_dtype(filled, name)) is not None}
        self.sequences = {name for name in self.dtypes if filled[0][name].kind == "sequence"}
        self._stored_alike = {
            name: np.dtype(filled[0][name].stored)
            for name in self.sequences
            if not filled[0][name].shape and len({layouts[name].stored for layouts in filled}) == 1
        }
        self._parts = Memo(map_part, self.unmap)
        self._views: dict[str, Memo] = {}
        self._tokens: dict[str, Array] = {}
        self._indexes: dict[str, Array] = {}

    def unmap(self) -> None:
        for memo in (self._parts, *list(self._views.values())):
            memo.clear()

    def locate(self, rows: Array) -> tuple[Array, Array]:
        segments = np.searchsorted(self.rows, rows, "right") - 1
        return segments, rows - self.rows[segments]

    def place(self, segment: int) -> tuple[int, int]:
        """A segment's part, and its number there."""
        part = self.part_of.item(segment)
        return part, segment - self.first_of_part.item(part)

    def piece(self, segment: int) -> Piece:
        part, number = self.place(segment)
        record = self.records[part]
        return Piece(part, record["starts"][number], record["starts"][number + 1], record["checksums"][number])

    def data(self, segment: int) -> pa.Buffer:
        part, start, stop, _ = self.piece(segment)
        return self._parts[part].slice(start, stop - start)

    def batch(self, segment: int) -> tuple[pa.RecordBatch, Schema]:
        schema = self.schemas[self.part_of.item(segment)]
        return pa.ipc.read_record_batch(self.data(segment), schema.arrow), schema

    def view(self, segment: int, name: str) -> Any:
        """A column of numbers or sequences in the file's own memory."""
        batch, schema = self.batch(segment)
        return view(batch.column(schema.places[name]), schema.layouts[name])

    def views(self, name: str) -> Memo:
        if name not in self._views:
            self._views[name] = Memo(lambda segment: self.view(segment, name), self.unmap)
        return self._views[name]

    def tokens(self, name: str) -> Array:
        """The number of each segment's first token, and the total."""
        if name not in self._tokens:
            filled = (record["sequences"][name] for record in self.records if record["rows"])
            self._tokens[name] = offsets_of([count for sequence in filled for count in sequence["tokens"]])
        return self._tokens[name]

    def offsets(self, segments: Array, name: str) -> Iterator[tuple[Array, Array]]:
        """For each distinct segment, its row offsets and the places where it stands in `segments`."""
        views = self.views(name)
        return ((views[segment].offsets, where) for segment, where in groups(segments))

    def index(self, name: str, asked: int) -> Array | None:
        """Each row's first token, if segments are so many and so small that `asked` look-ups in them would be slow."""
        count = len(self.part_of)
        if (
            name not in self._indexes
            and _INDEXED_FROM_SEGMENTS <= count <= asked
            and self.rows[-1] <= _INDEXED_UP_TO_ROWS
        ):
            lengths = [offsets[1:] - offsets[:-1] for offsets, _ in self.offsets(np.arange(count), name)]
            self._indexes[name] = offsets_of(np.concatenate(lengths))
        return self._indexes.get(name)

    def read(self, segment: int, rows: Array, names: Sequence[str]) -> Columns:
        """A copy of rows of one segment, whatever its layout."""
        columns, (batch, schema) = Columns({}, len(rows)), self.batch(segment)
        for name in names:
            if name in schema.layouts:
                one = decode(batch.column(schema.places[name]), schema.layouts[name], name, rows)
                columns = columns.updated(one.stored, one.dtypes)
            elif ITEM not in schema.layouts and name != ITEM:
                columns = columns.updated({name: [MISSING] * len(rows)})
        return columns

    def join(
        self, name: str, segments: Array, starts: Array, stops: Array, bounds: Array
    ) -> Callable[[int, int], Ragged]:
        """A reader whose row i is pieces `bounds[i]:bounds[i + 1]`, each a range of one segment's values."""
        offsets, firsts = offsets_of(stops - starts)[bounds], bounds.tolist()
        numbers, lows, highs = segments.tolist(), starts.tolist(), stops.tolist()  # no tuples to collect
        stored = self._stored_alike.get(name)
        views = self.views(name) if stored is None else self._memories(name)

        def read(start: int, stop: int) -> Ragged:
            some = slice(firsts[start], firsts[stop])
            pieces = zip(numbers[some], lows[some], highs[some], strict=True)
            if stored is None:
                slices = [views[segment].values[low:high] for segment, low, high in pieces]
                values = np.concatenate(slices or [self.no_values(name)])
            else:  # the same, at a third of the cost for each piece
                slices = [views[segment][low:high] for segment, low, high in pieces]
                values = np.frombuffer(bytearray().join(slices), stored)
            return Ragged(values, offsets[start : stop + 1] - offsets[start])

        return read

    def _memories(self, name: str) -> Memo:
        if (key := f"<memory>{name}") not in self._views:
            self._views[key] = Memo(lambda segment: self.views(name)[segment].values.data, self.unmap)
        return self._views[key]

    def no_values(self, name: str) -> Array:
        layout = self.schemas[self.part_of.item(0)].layouts[name]
        return np.zeros((0, *layout.shape), layout.stored)

    def step_bytes(self, name: str) -> int:
        """The memory that one step of a sequence takes in a row."""
        return self.dtypes[name].itemsize * math.prod(self.no_values(name).shape[1:])


def _shared_dtype(schemas: list[dict[str, Layout]], name: str) -> np.dtype[Any] | None:
    """The dtype of a column of numbers or sequences that has one kind, dtype and shape in every part."""
    if not all(name in layouts and layouts[name].stored for layouts in schemas):
        return None
    kinds = {(layouts[name].kind, layouts[name].dtype or "int64", layouts[name].shape) for layouts in schemas}
    return np.dtype(next(iter(kinds))[1]) if len(kinds) == 1 else None
