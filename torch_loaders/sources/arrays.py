"""`from_arrays`: columns that are arrays, tensors, lists or `.npy` files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ..core.column import NUMERIC_KINDS, Column, copy_row, is_tensor, to_column
from ..core.columns import Columns, Span
from ..core.errors import DataError
from ..core.node import lazy
from ..core.ragged import Array
from ..io.source_file import SourceFile
from .array_files import MappedArray, NpyFile, by_reference
from .memory import InMemory


def as_column(name: str, array: Any) -> Any:
    if isinstance(array, os.PathLike) or (isinstance(array, str) and array.lower().endswith((".npy", ".npz"))):
        return NpyFile(array)
    if is_tensor(array) and array.ndim:
        try:
            return array.detach().cpu().numpy()
        except TypeError:  # bfloat16 and the like, which numpy lacks
            return list(array)
    if isinstance(array, list | tuple | range):
        return array
    if isinstance(array, str | bytes) or not getattr(array, "shape", ()):
        raise TypeError(
            f"column {name!r} must be an array, a list or a .npy file, with one value a row, not {array!r:.60}"
        )
    return by_reference(np.asarray(array))


class ArrayRows(InMemory, stored_as="ArrayRows"):
    name = "from_arrays"

    def __init__(self, columns: dict[str, Any]) -> None:
        self.columns = columns
        self.npy_files = {name: column for name, column in columns.items() if isinstance(column, NpyFile)}
        self.npy_paths = [file.path for file in self.npy_files.values()]
        if not self.npy_files:
            self.prepare()

    @lazy
    def arrays(self) -> dict[str, Any]:
        arrays = {
            name: column.array if isinstance(column, NpyFile | MappedArray) else column
            for name, column in self.columns.items()
        }
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            message = f"the columns of from_arrays() must have one length, not {counts}"
            raise DataError(f"{', '.join(self.npy_paths)}: {message}") if self.npy_paths else ValueError(message)
        return arrays

    def prepare(self) -> None:
        _ = self.arrays

    def label(self) -> str:
        return f"from_arrays({self.npy_paths})" if self.npy_paths else super().label()

    @property
    def length(self) -> int:
        return len(next(iter(self.arrays.values())))

    def column_names(self) -> list[str]:
        return list(self.columns)

    def take(self, rows: Array, epoch: int) -> Columns:
        return Columns({name: _take(array, rows) for name, array in self.arrays.items()}, len(rows))

    def trace(self, row: int, epoch: int) -> list[Span]:
        return [Span(next(iter(self.npy_paths), None), None, row)]

    def source_files(self) -> Sequence[SourceFile]:
        return [npy.file for npy in self.npy_files.values()]

    def current(self, relist: bool) -> Self:
        if not relist or all(file == file.refreshed() for file in self.source_files()):
            return self
        reopened = {name: npy.replaced() for name, npy in self.npy_files.items()}
        return self.replaced(columns=self.columns | reopened, npy_files=reopened)

    def key(self) -> Any:
        return self.name, self.arrays | {name: npy.file for name, npy in self.npy_files.items()}


def _take(array: Any, rows: Array) -> Column:
    if not isinstance(array, np.ndarray):
        return to_column([copy_row(array[row]) for row in rows.tolist()])
    taken = array[rows]
    if taken.dtype.kind in NUMERIC_KINDS:
        return taken if taken.dtype.isnative else taken.astype(taken.dtype.newbyteorder("="))
    return to_column(list(map(copy_row, list(taken) if taken.dtype.kind in "mMV" else taken.tolist())))
