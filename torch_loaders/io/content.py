"""Reading listed files: one from start to end, decompressed, or many byte ranges at once."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from ..core.errors import DataError
from .compression import MAGIC_BYTES, Damaged, decompressed_pieces, detect_codec, skip_bytes
from .source_file import SourceFile, unreadable

_REQUESTS_AT_ONCE = 32
_MOST_BETWEEN = 1 << 12  # bytes between two ranges that one request fetches
_MOST_JOINED = 1 << 20


class DamagedFile(DataError):
    """The rest of a file cannot be read because of its content, and not because of the disk or the network."""


def compression_of(file: SourceFile) -> str | None:
    """What the file's first bytes show: "gzip", "zstd", "bzip2", "xz" or None."""
    return detect_codec(file.read_range(0, MAGIC_BYTES))


@contextlib.contextmanager
def open_content(file: SourceFile, start: int = 0) -> Iterator[BinaryIO]:
    """The file's content from byte `start` on, decompressed if it is compressed, and else seekable.

    Compressed data that is damaged or cut off raises `DamagedFile` when reading reaches it.
    """
    codec = compression_of(file)
    with file.open() as raw:
        if codec:
            yield io.BufferedReader(_Pieces(file.path, skip_bytes(decompressed_pieces(raw, codec), start)))
        else:
            raw.seek(start)
            yield raw


class _Pieces(io.RawIOBase):
    def __init__(self, path: str, pieces: Iterator[bytes]) -> None:
        self.path, self.pieces, self.rest = path, pieces, memoryview(b"")
        self.fault: Damaged | None = None  # kept, or the next read would look like the end

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self.rest = self.rest or memoryview(next(self.pieces, b""))
        except Damaged as error:
            self.fault = error
        if self.fault:
            raise DamagedFile(f"{self.path}: {self.fault}") from self.fault
        count = min(len(buffer), len(self.rest))
        buffer[:count], self.rest = self.rest[:count], self.rest[count:]
        return count


def read_ranges(ranges: Sequence[tuple[SourceFile, int, int]]) -> list[bytes]:
    """The bytes of each `(file, start, stop)`. Requests to a bucket run side by side, and no file stays open.

    A file that has changed since it was listed raises `DataError`.
    """
    found = [b""] * len(ranges)
    by_file: dict[str, list[int]] = {}
    requests: list[int] = []
    for number, (file, _, _) in enumerate(ranges):
        (by_file.setdefault(file.path, []) if file.is_local else requests).append(number)
    for numbers in by_file.values():
        file = ranges[numbers[0]][0]
        try:
            with open(file.path, "rb", buffering=0) as raw:
                for number in numbers:
                    _, start, stop = ranges[number]
                    raw.seek(start)
                    data = raw.read(max(min(stop, file.size) - start, 0))
                    # A read is short past 2 GiB, or if the file has shrunk.
                    found[number] = data if len(data) == stop - start else file.read_range(start, stop)
        except OSError as error:
            raise unreadable(file.path, error) from error
        file.check_unchanged()  # afterwards, so that no byte of a newer file passes

    def fetch(run: list[int]) -> None:
        file, first, _ = ranges[run[0]]
        data = file.read_range(first, ranges[run[-1]][2])
        for number in run:
            found[number] = data[ranges[number][1] - first : ranges[number][2] - first]

    if requests:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "torch_loaders-ranges") as pool:
            list(pool.map(fetch, _runs(ranges, requests)))
    return found


def _runs(ranges: Sequence[tuple[SourceFile, int, int]], numbers: list[int]) -> Iterator[list[int]]:
    """The ranges that follow one another closely enough to share a request."""
    run = numbers[:1]
    for number in numbers[1:]:
        (file, start, stop), (before, _, end) = ranges[number], ranges[run[-1]]
        if file is not before or not 0 <= start - end <= _MOST_BETWEEN or stop - ranges[run[0]][1] > _MOST_JOINED:
            yield run
            run = []
        run.append(number)
    yield run
