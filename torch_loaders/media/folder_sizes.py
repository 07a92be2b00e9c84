"""The widths and heights of many image files, which are kept in the cache folder once their headers were read."""

from __future__ import annotations

import io
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..extend import DataError, SourceFile, stored_indexes
from .headers import image_size, readable_formats

_GROUP = 1024  # images in one index, on average
_FEW = 8  # are read on the spot, so that a look at some rows writes nothing
_HEADER_BYTES = 32 << 10
_REQUESTS_AT_ONCE = 32


class Sizes:
    """Of each image, 0 and 0 if its header cannot be read. Only the groups of the rows asked for are loaded."""

    def __init__(self, images: Sequence[SourceFile], folder: str | None, note: Callable[..., None]) -> None:
        """`folder` is what the cache lists them under. Without one, nothing is kept."""
        self.images, self.folder, self.note = images, folder, note
        self.known = np.full((len(images), 2), -1, np.int64)
        # Cut by names, so that a new image changes one group and not all after it.
        cuts = [row for row, file in enumerate(images) if not zlib.crc32(file.path.encode(errors="replace")) % _GROUP]
        self.bounds = np.unique([0, *cuts, len(images)])

    def of(self, rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        wanted = np.unique(rows[(self.known[rows] < 0).any(axis=1)])
        if self.folder is None or len(wanted) <= _FEW:
            self.known[wanted] = _read([self.images[row] for row in wanted.tolist()])["sizes"]
        else:
            self._load(np.unique(self.bounds.searchsorted(wanted, "right") - 1).tolist())
        sizes = self.known[rows]
        for row in rows[sizes[:, 0] == 0].tolist():
            path = self.images[row].path
            self.note("unreadable_headers", path, 0, f"{path}: no size can be read, so its width and height are 0")
        return sizes

    def _load(self, groups: list[int]) -> None:
        spans = [slice(*self.bounds[group : group + 2].tolist()) for group in groups]
        files = [self.images[span] for span in spans]
        version = zlib.crc32(repr(readable_formats()).encode())  # a newer Pillow may read more
        try:
            found = stored_indexes("image sizes", files, _read, version=version, folder=self.folder)
        except DataError:
            # A local image that has gone or changed since it was listed is the decoder's to report.
            if len(groups) > 1:
                for group in groups:
                    self._load([group])
                return
            if not all(file.is_local for file in files[0]):
                raise
            found = [_read(files[0])]
        for span, index in zip(spans, found, strict=True):
            self.known[span] = index["sizes"]


def _read(files: Sequence[SourceFile]) -> dict[str, np.ndarray[Any, Any]]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:  # it starts no thread until it is used
        sizes = list((map if all(file.is_local for file in files) else pool.map)(_size_of, files))
    return {"sizes": np.array([size or (0, 0) for size in sizes], np.int64).reshape(-1, 2)}


def _size_of(file: SourceFile) -> tuple[int, int] | None:
    if not file.is_local:
        return image_size(io.BufferedReader(_Ranges(file), _HEADER_BYTES))
    try:
        return image_size(file.path)
    except (PermissionError, FileNotFoundError):
        return None


class _Ranges(io.RawIOBase):
    """A remote file of which nothing is fetched ahead."""

    def __init__(self, file: SourceFile) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(offset + (0, self.position, self.file.size)[whence], 0)
        return self.position

    def readall(self) -> bytes:
        data = self.file.read_range(self.position, self.file.size)
        self.position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.file.read_range(self.position, self.position + len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
