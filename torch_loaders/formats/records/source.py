"""`read_records` and `write_records`: codewithgpu's record folders."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from ...core.columns import Columns, Span
from ...core.errors import DataError
from ...core.indexed import Indexed
from ...core.node import Node, lazy
from ...core.ragged import Array
from ...io.identity import describe_files
from ...io.paths import check_paths
from ...sources.files import FileSource
from .codec import Decoder, record_decoder
from .folder import RecordFolder


def one_folder(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be one record folder, not {path!r:.80}; join several with concat()")
    return check_paths(path)[0]


class Records(FileSource, Indexed, stored_as="Records"):
    """With `plain`, a row is what codewithgpu's own reader gives: Python's lists and floats in place of arrays."""

    def __init__(
        self, path: Any, columns: list[str] | None = None, storage_options: Any = None, plain: bool = False
    ) -> None:
        super().__init__(one_folder(path), storage_options)
        self.columns, self.plain = columns, plain

    @lazy
    def folder(self) -> RecordFolder:
        return RecordFolder(self.paths[0], self.files)

    @lazy
    def decode(self) -> Decoder:
        features = self.folder.features
        if missing := [name for name in self.columns or () if name not in features]:
            raise DataError(f"{self.paths[0]}: no column {missing[0]!r} (it has {list(features)})")
        wanted = {name: features[name] for name in self.columns or features}
        return record_decoder(wanted, not self.plain)

    def prepare(self) -> None:
        _ = self.decode

    def close(self) -> None:
        if "folder" in vars(self):
            self.folder.unmap()

    @property
    def length(self) -> int:
        return len(self.folder.extents)

    def take(self, rows: Array, epoch: int) -> Columns:
        decode = self.decode
        records: list[Any] = []
        for data in self.folder.read(rows):
            try:
                records.append(decode(data))
            except ValueError as error:
                where = self.describe(int(rows[len(records)]), epoch)
                raise DataError(f"{where}: the record is damaged: {error}") from None
        return Columns.of_items(records) if self.plain else Columns.from_rows(records)

    def trace(self, row: int, epoch: int) -> list[Span]:
        number = int(self.folder.files_of(np.array(row)))
        return [Span(self.folder.data[number].path, None, row - int(self.folder.firsts[number]))]

    def label(self) -> str:
        return f"read_records({self.shown_paths()}{f', columns={self.columns}' if self.columns else ''})"

    @lazy
    def identity(self) -> str:
        return describe_files(self.folder.data)

    def order(self) -> str:
        return f"read_records({self.identity})"

    def key(self) -> Any:
        return "read_records", self.columns, self.plain, self.files

    partitions = Node.partitions  # cached as a whole, not file by file
