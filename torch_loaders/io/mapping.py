"""Reading a local file in place."""

from __future__ import annotations

import os

import numpy as np
import pyarrow as pa

from ..core.errors import DataError
from ..core.ragged import Array
from .source_file import SourceFile, unreadable


def map_file(path: str | os.PathLike[str]) -> pa.Buffer:
    """Unlike Python's `mmap`, this holds no descriptor, so thousands can be open."""
    with pa.memory_map(os.fsencode(path)) as file:
        return file.read_buffer()


def map_bytes(file: SourceFile) -> Array:
    """The file as read-only uint8."""
    try:
        data = np.frombuffer(map_file(file.path), np.uint8)
    except OSError as error:
        raise unreadable(file.path, error) from error
    if len(data) != file.size:
        raise DataError(f"{file.path}: the file has {len(data)} bytes, but had {file.size} when it was listed")
    return data
