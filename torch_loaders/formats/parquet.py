"""Parquet files, a row group at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.errors import DataError
from ..core.pace import Pacer
from ..io import compression
from ..io.arrow_columns import columns_from_arrow
from ..io.file_format import Block, FileFormat, check_columns
from ..io.read_ahead import PlannedFile
from ..io.source_file import SourceFile, unreadable

_PROBE_ROWS = 16
_MAX_ROWS = 1 << 16


class Parquet(FileFormat):
    name = "read_parquet"

    def __init__(self, columns: Any = None, on_error: str = "raise") -> None:
        super().__init__(on_error)
        self.columns = check_columns(columns)

    def read(self, file: SourceFile, mark: Any = None) -> Iterator[Block]:
        """A mark is the number of rows before the block."""
        import pyarrow.parquet as pq

        if not file.size:
            return
        done = mark or 0
        raw: Any = file.open() if file.is_local else PlannedFile(file.read_range, file.size)
        with raw:
            try:
                # With a buffer, a row group of any size is read page by page.
                reader = pq.ParquetFile(
                    raw, buffer_size=compression.PIECE_BYTES, pre_buffer=False, page_checksum_verification=True
                )
                names = self._names(file.path, reader.schema_arrow.names)
                groups = dict(_groups_from(reader.metadata, done))
                if not file.is_local:
                    raw.plan(_byte_ranges(reader, groups, names))
                for batch in _batches(reader, names, groups):
                    numbers = np.arange(done + 1, done + 1 + batch.num_rows)
                    yield Block(columns_from_arrow(batch.select(names)), numbers, done)
                    done += batch.num_rows
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                if isinstance(error, MemoryError):
                    raise
                if getattr(error, "errno", None):  # the disk's fault, not the data's, so it is never skipped
                    raise unreadable(file.path, error) from error
                cause = f"not a Parquet file, or a damaged one ({str(error).strip()!r})"
                self.bad_file(file.path, cause, f", after row {done}" if done else "")

    def _names(self, path: str, present: list[str]) -> list[str]:
        for name in self.columns or present:
            if name not in present:
                raise DataError(f"{path}: no column {name!r} (it has {present})")
            if present.count(name) > 1:
                raise DataError(f"{path}: two columns are named {name!r}")
        return self.columns or present


def _groups_from(metadata: Any, skip: int) -> Iterator[tuple[int, int]]:
    """The row groups that hold the rows after the first `skip`, each with the rows to drop from it."""
    for group in range(metadata.num_row_groups):
        rows = metadata.row_group(group).num_rows
        if skip < rows:
            yield group, skip
        skip = max(skip - rows, 0)


def _byte_ranges(reader: Any, groups: Iterable[int], names: list[str]) -> Iterator[tuple[int, int]]:
    """Where the wanted columns of these row groups lie in the file."""
    leaves = [leaf for leaf, path in enumerate(reader.reader.column_paths) if path[0] in names]
    for group in map(reader.metadata.row_group, groups):
        for chunk in map(group.column, leaves):
            start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
            yield start, start + chunk.total_compressed_size


def _batches(reader: Any, names: list[str], groups: dict[int, int]) -> Iterator[Any]:
    """About a megabyte each. The stored size says little of the decoded one, so each batch sizes the next."""
    for group, skip in groups.items():
        pacer = Pacer(_MAX_ROWS, growth=16, first=_PROBE_ROWS)
        for batch in reader.iter_batches(pacer.rows, [group], names, use_threads=False):
            if skip < batch.num_rows:
                yield batch.slice(skip)
            skip = max(skip - batch.num_rows, 0)
            pacer.note(batch.num_rows, batch.nbytes)
            reader.reader.set_batch_size(pacer.rows)
