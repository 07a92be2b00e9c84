"""HDF5 files, read by row number."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.columns import Columns, Span
from ...core.indexed import Indexed
from ...core.node import lazy
from ...core.ragged import Array, groups, offsets_of
from ...io.file_format import check_columns
from ...io.paths import PathsLike
from ...io.source_file import SourceFile
from ...sources.files import FileSource
from .file import Hdf5File


class Hdf5Source(FileSource, Indexed, stored_as="Hdf5Source"):
    stores_lengths = True

    def __init__(self, paths: PathsLike, columns: Any = None, storage_options: dict[str, Any] | None = None) -> None:
        super().__init__(paths, storage_options)
        self.columns = check_columns(columns)

    def open_file(self, file: SourceFile) -> Hdf5File:
        return Hdf5File(file, self.columns, in_order=self.is_partition)

    def read_file(self, table: Hdf5File, rows: Array) -> Columns:
        return table.take(rows)

    @lazy
    def tables(self) -> list[Hdf5File]:
        return [self.open_file(file) for file in self.files]

    @lazy
    def firsts(self) -> Array:
        """The number of each file's first row, and last the total."""
        return offsets_of([table.count for table in self.tables])

    def prepare(self) -> None:
        _ = self.firsts

    @property
    def length(self) -> int:
        return int(self.firsts[-1])

    def _files_of(self, rows: Array) -> Array:
        return np.searchsorted(self.firsts, rows, "right") - 1

    def take(self, rows: Array, epoch: int) -> Columns:
        by_file = groups(self._files_of(rows))
        parts = [self.read_file(self.tables[file], rows[where] - self.firsts[file]) for file, where in by_file]
        return Columns.merge(parts, np.concatenate([rows[:0], *(where for _, where in by_file)]))

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        fields = [table.fields.get(name) for table in self.tables]
        widths = [field.shape[1] for field in fields if field and len(field.shape) > 1]
        if len(widths) < len(fields):
            return super().lengths(rows, epoch, name)
        return np.array(widths, np.int64)[self._files_of(rows)]

    def trace(self, row: int, epoch: int) -> list[Span]:
        file = int(self._files_of(np.array(row)))
        return [Span(self.files[file].path, None, row - int(self.firsts[file]))]

    def label(self) -> str:
        return f"read_hdf5({self.shown_paths()}{f', columns={self.columns}' if self.columns else ''})"

    def order(self) -> str:
        return f"read_hdf5({self.identity})"

    def key(self) -> Any:
        return "read_hdf5", self.columns, self.files
