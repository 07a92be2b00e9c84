"""`from_huggingface`, and the indexed source that reads a `datasets.Dataset` from its Arrow memory."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ...core.columns import Columns, Reader
from ...core.errors import DataError, annotate
from ...core.indexed import Indexed
from ...core.node import Traits, lazy
from ...core.ragged import Array, Ragged, groups, offsets_of
from ...io.identity import evenly
from .rows import columns_from_batch, columns_from_table, needs_decoding

_SAMPLED_ROWS = 64


class HuggingFaceRows(Indexed, stored_as="HuggingFaceRows"):
    stores_lengths = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = copy.copy(dataset)  # set_format() and set_transform() change a dataset in place
        form = dataset.format
        self.transform = form["format_kwargs"]["transform"] if form["type"] == "custom" else None
        self.names = [name for name in dataset.column_names if form["output_all_columns"] or name in form["columns"]]
        self.decoded = needs_decoding(dataset.features, self.names)
        self.traits = Traits(user_code=True, known_lengths=False) if self.transform else Traits(sized=True)

    def label(self) -> str:
        return f"from_huggingface({self.length} rows)"

    @property
    def length(self) -> int:
        return len(self.dataset)

    def column_names(self) -> list[str] | None:
        return None if self.transform else self.names

    @lazy
    def batches(self) -> list[pa.RecordBatch]:
        return [batch for batch in self.dataset.data.table.select(self.names).to_batches() if len(batch)]

    @lazy
    def starts(self) -> Array:
        return offsets_of(list(map(len, self.batches)))

    @lazy
    def indices(self) -> Array | None:
        """What `select`, `shuffle` and `filter` leave behind: the table's row for each of the dataset's."""
        table = self.dataset._indices
        return None if table is None else table.column(0).to_numpy()

    def _stored_rows(self, rows: Array) -> Array:
        return rows if self.indices is None else self.indices[rows].astype(np.int64)

    def _locate(self, stored: Array) -> tuple[Array, Array]:
        """Each row's record batch, and its number there."""
        batches = self.starts.searchsorted(stored, "right") - 1
        return batches, stored - self.starts[batches]

    def _gather(self, rows: Array) -> tuple[pa.Table, Array]:
        """A table of the rows, and where each lies in it. Arrow's own `take` would first join all the batches."""
        stored, places = np.unique(self._stored_rows(rows), return_inverse=True)
        batches, inside = self._locate(stored)
        firsts = np.flatnonzero(np.diff(batches, prepend=-1)).tolist()
        parts = []
        for first, stop in zip(firsts, [*firsts[1:], len(stored)], strict=True):
            batch, start = self.batches[batches[first]], int(inside[first])
            adjacent = inside[stop - 1] - start == stop - 1 - first
            parts.append(batch.slice(start, stop - first) if adjacent else batch.take(inside[first:stop]))
        return pa.Table.from_batches(parts), places

    def take(self, rows: Array, epoch: int) -> Columns:
        if not len(rows) or not self.names:
            return Columns({}, len(rows))
        try:
            if self.transform:
                return self._transformed(rows.tolist())
            table, places = self._gather(rows)
            return columns_from_table(table, self.dataset.features, self.decoded).take(places)
        except Exception as error:
            where = f"row {rows[0]}" if len(rows) == 1 else f"one of {len(rows)} rows from row {rows[0]} on"
            annotate(error, f"in {self.label()}, at {where}")
            raise

    def _transformed(self, rows: list[int]) -> Columns:
        batch = self.dataset[rows]
        if not isinstance(batch, Mapping) or any(len(values) != len(rows) for values in batch.values()):
            raise DataError("the dataset's transform must return a dict with one value a row in each column")
        return columns_from_batch(batch)

    # `pack` plans from Arrow's offsets, and copies only the tokens that it needs.

    @lazy
    def sequences(self) -> dict[str, list[Ragged]]:
        """The columns of lists of numbers without nulls, a record batch at a time and not copied."""
        views = {}
        for field in self.batches[0].schema if self.batches and not self.transform else ():
            kind, arrays = field.type, [batch.column(field.name) for batch in self.batches]
            is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
            of_numbers = is_list and (pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type))
            if of_numbers and not any(array.null_count or array.values.null_count for array in arrays):
                views[field.name] = [Ragged(array.values.to_numpy(), array.offsets.to_numpy()) for array in arrays]
        return views

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        if name not in self.sequences:
            return super().lengths(rows, epoch, name)
        batches, inside = self._locate(self._stored_rows(rows))
        lengths = np.empty(len(rows), np.int64)
        for batch, group in groups(batches):
            offsets = self.sequences[name][batch].offsets
            lengths[group] = offsets[inside[group] + 1] - offsets[inside[group]]
        return lengths

    def row_bytes(self, rows: Array, epoch: int) -> Array | None:
        lengths = [self.lengths(rows, epoch, name) for name in self.sequences]
        return 8 * np.sum(lengths, axis=0) if lengths else None

    def plan_spans(self, rows: Array, starts: Array, stops: Array, epoch: int, names: Sequence[str]) -> Reader:
        columns = {name: self.sequences[name] for name in names if name in self.sequences}
        lengths = [self.lengths(rows, epoch, name) for name in columns] if len(columns) > 1 else []
        if len(columns) < len(names) or any((each != lengths[0]).any() for each in lengths):
            return super().plan_spans(rows, starts, stops, epoch, names)  # which also names the row at fault
        batches, inside = self._locate(self._stored_rows(rows))
        spans = np.stack([batches, inside, starts, stops], axis=1)
        dtypes = columns_from_table(self.batches[0].select(list(names)).slice(0, 0), {}, []).dtypes

        def cut(views: list[Ragged], batch: int, row: int, start: int, stop: int) -> Array:
            first = int(views[batch].offsets[row])
            return views[batch].values[first + start : first + stop]

        def read(start: int, stop: int) -> Columns:
            some = spans[start:stop].tolist()
            parts = {name: Ragged.from_arrays([cut(views, *span) for span in some]) for name, views in columns.items()}
            return Columns(dict(parts), stop - start, dtypes)

        return read

    @lazy
    def identity(self) -> str:
        """From a sample of the stored rows. The dataset's own fingerprint changes with paths, formats and versions."""
        if not self.length or not self.names:
            return "none"
        table, places = self._gather(np.array(evenly(self.length, _SAMPLED_ROWS)))
        rows = table.to_pylist()
        for row in rows:
            for name in self.decoded:  # images and audio may be stored as paths
                row.pop(name)
        return xxhash.xxh3_64_hexdigest(repr([rows[place] for place in places]).encode())[:8]

    def order(self) -> str:
        return f"from_huggingface({self.length} rows, content {self.identity})"

    @lazy
    def content(self) -> Any:
        if files := self.dataset.cache_files:
            stats = [os.stat(file["filename"]) for file in files]
            return self.dataset._fingerprint, self.identity, [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        hasher = xxhash.xxh3_128()
        for batch in self.batches:
            for start in range(0, len(batch), 1024):
                hasher.update(batch.take(np.arange(start, min(start + 1024, len(batch)))).serialize())
        return hasher.hexdigest(), self.indices

    def key(self) -> Any:
        return "from_huggingface", self.names, repr(self.dataset.features), self.content, self.transform
