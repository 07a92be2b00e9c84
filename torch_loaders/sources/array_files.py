"""Arrays that live in files, and reach a worker as a path."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from ..core.errors import DataError
from ..core.node import Recipe, lazy
from ..core.ragged import Array
from ..io.mapping import map_bytes
from ..io.paths import check_paths, is_url
from ..io.source_file import SourceFile, unreadable


class NpyFile(Recipe):
    """A `.npy` file, mapped on first use."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        (self.path,) = check_paths(path)
        if is_url(self.path):
            raise ValueError(f"from_arrays() maps local files, not {self.path}: download it first")

    @lazy
    def file(self) -> SourceFile:
        return SourceFile.local(self.path)

    @lazy
    def array(self) -> Array:
        data = map_bytes(self.file)
        if data[:2].tobytes() == b"PK":
            raise DataError(f"{self.path}: an .npz archive cannot be mapped: pass dict(np.load(path)) to from_arrays()")
        try:
            layout = np.lib.format.open_memmap(self.path, "r")  # refuses arrays of objects, which are pickles
        except OSError as error:
            raise unreadable(self.path, error) from error
        except Exception as error:  # a damaged header fails in numpy's parser, in many ways
            raise DataError(f"{self.path}: not a whole .npy file of plain values: {error}") from None
        if not layout.ndim:
            raise DataError(f"{self.path}: the file holds a single value, not rows")
        return np.ndarray(layout.shape, layout.dtype, data, layout.offset, layout.strides)


class MappedArray:
    """A view of the user's `np.memmap`. It is pickled as its place in the file, for as long as the file is there."""

    def __init__(self, array: Array, path: str, offset: int) -> None:
        self.array, self.path, self.offset, self.inode = array, path, offset, _inode(path)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.inode is None or self.inode != _inode(self.path):
            return np.asarray, (self.array,)
        return _map_again, (self.path, self.offset, self.array.shape, self.array.dtype, self.array.strides)


def by_reference(array: Array) -> Array | MappedArray:
    """A `MappedArray` if the array's memory is a file's."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    # What is written to a copy-on-write map never reaches the file.
    if isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename and root.mode != "c":
        offset = root.offset + array.ctypes.data - root.ctypes.data
        return MappedArray(array, os.fspath(root.filename), offset) if array.size else array
    return array


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _map_again(path: str, offset: int, shape: Any, dtype: Any, strides: Any) -> MappedArray:
    return MappedArray(np.ndarray(shape, dtype, map_bytes(SourceFile.local(path)), offset, strides), path, offset)
