"""Writing one part: an Arrow IPC file, and the record that describes it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ..core.column import to_column
from ..core.columns import ITEM, Columns
from ..core.errors import DataError, RowError
from .layout import FILE, LINE, Layout, Record, common_layout, decode, encode, layout_of, narrowed

SEGMENT_BYTES = 24 << 20
"""Rows are held in memory until they reach this size, and then become one record batch: a segment."""

_MAGIC_BYTES = 8

Layouts = dict[str, Layout]


def write_part(chunks: Iterable[Columns], path: Path) -> Record:
    """Write the rows, which carry their origin, to `path`, and return the part's record.

    An Arrow file has one schema, but any row may bring a wider integer or a new column. So all segments but the
    last wait in a scratch file, each with a schema of its own, until the common one is known.
    """
    files: dict[Any, int] = {}
    spilled: list[tuple[Layouts, int]] = []
    last = None
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        for segment, is_last in _segments(chunks, files):
            layouts = {name: layout_of(segment, name) for name in segment}
            if is_last:
                last = segment, layouts
            else:
                start, batch = scratch.tell(), _to_batch(segment, layouts)
                with pa.ipc.new_stream(scratch, batch.schema) as writer:
                    writer.write_batch(batch)
                spilled.append((layouts, scratch.tell() - start))
                del segment, batch
        every = [layouts for layouts, _ in spilled] + ([last[1]] if last else [])
        names = {name: None for layouts in every for name in layouts}
        if any(ITEM in layouts for layouts in every):
            names = dict.fromkeys([ITEM, LINE, FILE])
        common = {name: common_layout(layouts.get(name) for layouts in every) for name in names}

        def segments() -> Iterator[Columns]:
            scratch.seek(0)
            for layouts, size in spilled:
                yield _from_batch(pa.ipc.open_stream(scratch.read(size)).read_next_batch(), layouts)
            if last:
                yield last[0]

        record = _write_file(segments(), common, path)
    return record | {"files": list(files)}


def _segments(chunks: Iterable[Columns], files: dict[Any, int]) -> Iterator[tuple[Columns, bool]]:
    held: list[Columns] = []
    size = 0
    for chunk in chunks:
        if size >= SEGMENT_BYTES:
            yield _joined(held, files), False
            size = 0
        held.append(narrowed(chunk))
        size += _size(held[-1])
    if held:
        yield _joined(held, files), True


def _size(columns: Columns) -> int:
    """Text is measured, not estimated: its first row says little about the others."""
    lists = [column for column in columns.stored.values() if isinstance(column, list)]
    text = sum(len(value) for column in lists for value in column if type(value) in (str, bytes))
    return max(columns.nbytes, text) + 32 * len(columns) + 1024


def _joined(held: list[Columns], files: dict[Any, int]) -> Columns:
    """The held chunks as one, with their origin in columns. Empties `held`, so that they are freed."""
    rows = Columns.concat(held)
    held.clear()
    lists = {
        name: to_column(column) for name, column in rows.stored.items() if isinstance(column, list) and name != ITEM
    }
    assert rows.origin
    if LINE in rows or FILE in rows:
        raise DataError(f"the column names {LINE} and {FILE} are taken by the cache: rename() yours")
    paths = rows.origin.files.tolist()
    numbers = {
        path: files.setdefault(path if isinstance(path, str) else None, len(files)) for path in dict.fromkeys(paths)
    }
    added = {**lists, LINE: rows.origin.lines, FILE: np.fromiter(map(numbers.__getitem__, paths), np.int64, len(paths))}
    narrow = narrowed(Columns(added, len(rows)))
    return rows.updated(narrow.stored, narrow.dtypes)


def _to_batch(segment: Columns, layouts: Layouts) -> pa.RecordBatch:
    if ITEM in layouts and ITEM not in segment:  # other segments hold rows that are not dicts
        segment = segment.updated({ITEM: segment.keep(name for name in segment if name not in (LINE, FILE)).rows()})
    try:
        arrays = [encode(segment, name, layout) for name, layout in layouts.items()]
    except RowError as error:
        assert segment.origin, "a segment that was written once can be written again"
        raise DataError(f"{segment.origin.describe(error.index)}: {error}") from None
    return pa.RecordBatch.from_arrays(arrays, list(layouts))


def _from_batch(batch: pa.RecordBatch, layouts: Layouts) -> Columns:
    segment, rows = Columns({}, len(batch)), np.arange(len(batch))
    for name, layout in layouts.items():
        column = decode(batch.column(name), layout, name, rows)
        segment = segment.updated(column.stored, column.dtypes)
    return segment


def _write_file(segments: Iterator[Columns], layouts: Layouts, path: Path) -> Record:
    schema = pa.schema({name: layout.arrow_type() for name, layout in layouts.items()})
    count = 0
    with open(path, "wb") as file:
        writer = pa.ipc.new_file(file, schema)
        for segment in segments:
            writer.write_batch(_to_batch(segment, layouts))
            count += 1
        writer.close()
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave a finished part full of zeros
    return _describe(map_file(path), count, schema, layouts)


def _describe(data: pa.Buffer, segments: int, schema: pa.Schema, layouts: Layouts) -> Record:
    """Each segment, and each array of row offsets in it, has a byte range and a checksum, to be read by itself."""
    reader = pa.BufferReader(data)
    reader.seek(_MAGIC_BYTES)
    pa.ipc.read_message(reader)  # the schema
    names = [name for name, layout in layouts.items() if layout.kind == "sequence"]
    rows, starts, checksums = [], [reader.tell()], []
    sequences: dict[str, Record] = {name: {"tokens": [], "starts": [], "checksums": []} for name in names}
    for _ in range(segments):
        batch = pa.ipc.read_record_batch(pa.ipc.read_message(reader), schema)
        rows.append(len(batch))
        starts.append(reader.tell())
        checksums.append(range_checksum(data[starts[-2] : starts[-1]]))
        for name, sequence in sequences.items():
            offsets = batch.column(name).buffers()[1][: 8 * (len(batch) + 1)]
            sequence["tokens"].append(int(np.frombuffer(offsets, "<i8")[-1]))
            sequence["starts"].append(offsets.address - data.address)
            sequence["checksums"].append(range_checksum(offsets))
    return {
        "bytes": data.size,
        "checksum": xxhash.xxh3_128_hexdigest(data),
        "columns": {name: [*layout[:3], list(layout.shape)] for name, layout in layouts.items()},
        "rows": rows,
        "starts": starts,
        "checksums": checksums,
        "sequences": sequences,
    }


def map_file(path: str | Path) -> pa.Buffer:
    with pa.memory_map(os.fsencode(path)) as file:  # the map outlives the descriptor
        return file.read_buffer()


def range_checksum(data: pa.Buffer) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def digest_of(file: Any) -> str:
    hasher = xxhash.xxh3_128()
    while block := file.read(1 << 20):
        hasher.update(block)
    return hasher.hexdigest()
