"""Byte ranges of remote parts, kept in a local folder within a budget that all processes of a host share."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import pyarrow as pa
import xxhash

from ..core.errors import DataError
from ..io.source_file import SourceFile
from .folder import writing
from .part_writer import map_file, range_checksum
from .segments import Piece

_REQUEST_BYTES = 4 << 20
_THREADS = 4
_LOCKS = 251  # pieces share them, so that lock files do not pile up
_ABANDONED_SECONDS = 600


class PieceFolder:
    """Each piece is fetched by one process and checked by each. The least recently used make room for new ones.

    An object of this class serves one process. A removed file frees its space only when it is unmapped, so callers
    let go of what `get` returns as soon as they have copied from it.
    """

    def __init__(self, root: Path, budget: int, remote: Callable[[int], SourceFile]) -> None:
        self.root, self.budget, self.remote = root, budget, remote
        self.pid = os.getpid()
        self.downloads = 0
        self.wasted = -1  # the number of the latest download that had to be repeated three times
        self._numbers: dict[Piece, list[int]] = {}
        self._checked: dict[Piece, int] = {}  # the inode that was found whole
        self._wanted: deque[Piece] = deque()
        self._free_threads = threading.Semaphore(_THREADS)

    def _path(self, piece: Piece) -> str:
        return f"{self.root}{os.sep}{piece.name}.piece"

    def _draft(self, piece: Piece) -> Path:
        return self.root / f"{piece.name}.tmp"

    def touch(self, piece: Piece) -> bool:
        """Count a use of the piece, and say whether it is there."""
        try:
            os.utime(self._path(piece))
        except PermissionError:  # another user fetched it
            return os.path.exists(self._path(piece))
        except OSError:
            return False
        return True

    def get(self, piece: Piece) -> pa.Buffer:
        if (data := self._local(piece)) is not None:
            return data
        with self._writing(), self._lock(piece):
            data = self._local(piece)
            return self._download(piece) if data is None else data

    def _local(self, piece: Piece) -> pa.Buffer | None:
        try:
            inode, data = os.stat(self._path(piece)).st_ino, map_file(self._path(piece))
        except OSError:
            return None
        if data.size != piece.size or (self._checked.get(piece) != inode and range_checksum(data) != piece.checksum):
            return None
        self._checked[piece] = inode
        self.touch(piece)
        return data

    def want(self, pieces: Iterable[Piece]) -> None:
        """Fetch these in the background, in this order, in place of those that were wanted before."""
        self._wanted = deque(piece for piece in pieces if not self.touch(piece))
        for _ in range(len(self._wanted)):
            if not self._free_threads.acquire(blocking=False):
                break
            threading.Thread(target=self._fetch_wanted, name="torch_loaders-fetch", daemon=True).start()

    def _fetch_wanted(self) -> None:
        with contextlib.suppress(Exception):  # the list is empty; or a fault, which the reader will meet and raise
            while True:
                piece = self._wanted.popleft()
                if self._draft(piece).exists():  # another process is at it
                    continue
                with self._lock(piece):
                    if not self.touch(piece):
                        self._download(piece)
        self._free_threads.release()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return writing(
            f"fetched parts to {self.root}",
            "Make room, lower disk_budget, or choose another folder with $TORCH_LOADERS_CACHE",
        )

    def _lock(self, piece: Piece | None) -> filelock.BaseFileLock:
        self.root.mkdir(parents=True, exist_ok=True)
        number = _LOCKS if piece is None else int(piece.checksum, 16) % _LOCKS
        return filelock.FileLock(self.root / f"{number:032x}.lock")

    def _download(self, piece: Piece) -> pa.Buffer:
        """Call with the piece's lock held."""
        remote, draft, hasher = self.remote(piece.part), self._draft(piece), xxhash.xxh3_64()
        try:
            self._reserve(draft, piece.size)
            with open(draft, "r+b") as file:
                for start in range(piece.start, piece.stop, _REQUEST_BYTES):
                    block = remote.read_range(start, min(start + _REQUEST_BYTES, piece.stop))
                    hasher.update(block)
                    file.write(block)
            if hasher.hexdigest() != piece.checksum:
                raise damaged(remote.path, piece)
            data = map_file(draft)  # now, because another process may remove the piece as soon as it is there
            self._checked[piece] = draft.stat().st_ino
            os.replace(draft, self._path(piece))
        finally:
            draft.unlink(missing_ok=True)
        oldest, *others = self._numbers.get(piece, [-1] * 3)
        self._numbers[piece], self.wasted = [*others, self.downloads], max(self.wasted, oldest)
        self.downloads += 1
        return data

    def _reserve(self, draft: Path, size: int) -> None:
        """Make the draft at its full size. A running total, never too low, spares a listing of the folder each time."""
        total = self.root / f"{0:032x}.usage"
        with self._lock(None):
            try:
                used = int(total.read_text())
            except (FileNotFoundError, ValueError):
                used = self.budget
            if used + size > self.budget:
                used = self._evict(self.budget - self.budget // 16 - size)
            total.write_text(str(used + size))
            with open(draft, "wb") as file:
                file.truncate(size)

    def _evict(self, target: int) -> int:
        """Remove pieces until at most `target` bytes are used, if that can be done. Returns the bytes used."""
        files = {}
        for name in os.listdir(self.root):
            if name.endswith((".piece", ".tmp")):
                stem = f"{self.root}{os.sep}{name.partition('.')[0]}"
                for path in (f"{self.root}{os.sep}{name}", f"{stem}.piece"):  # a draft may have been finished just now
                    with contextlib.suppress(FileNotFoundError):
                        files[path] = os.stat(path)
                        break
        used = sum(info.st_size for info in files.values())
        for path, info in sorted(files.items(), key=lambda pair: pair[1].st_mtime_ns):
            if used > target and (path.endswith(".piece") or time.time() - info.st_mtime > _ABANDONED_SECONDS):
                Path(path).unlink(missing_ok=True)
                used -= info.st_size
        return used


def damaged(path: str, piece: Piece) -> DataError:
    return DataError(f"{path}: bytes {piece.start} to {piece.stop} are damaged: copy or save the folder again")
