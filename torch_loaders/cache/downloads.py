"""Byte ranges of remote parts, kept in a local folder within a budget that all processes of a host share."""

from __future__ import annotations

import bisect
import contextlib
import os
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import filelock
import pyarrow as pa
import xxhash

from ..io.mapping import map_file
from ..io.source_file import SourceFile
from .disk import drafting, writing
from .segments import ByteRange

_REQUEST_BYTES = 4 << 20
_THREADS = 4
_MOST_TIMES = 3
_LOCKS = 251  # ranges share them, so that lock files do not pile up
_ABANDONED_SECONDS = 600
_REMEDY = "Make room, lower disk_budget, or choose another folder with $TORCH_LOADERS_CACHE"


class Downloads:
    """Each range is fetched by one process and checked by each. The least recently used make room for new ones.

    An object of this class serves one process. A removed file frees its space only when it is unmapped, so callers
    let go of what `get` returns as soon as they have copied from it.
    """

    def __init__(self, root: Path, budget: int, remote: Callable[[int], SourceFile]) -> None:
        self.root, self.budget, self.remote, self.pid = root, budget, remote, os.getpid()
        self.times: Counter[ByteRange] = Counter()  # how often each was fetched, since the caller cleared this
        self._warned = False
        self._checked: dict[ByteRange, int] = {}  # the inode that was found whole
        self._wanted: deque[ByteRange] = deque()
        self._free_threads = threading.Semaphore(_THREADS)

    def _path(self, where: ByteRange, suffix: str = "piece") -> str:
        return f"{self.root}{os.sep}{where.checksum}{where.size:016x}.{suffix}"

    def touch(self, where: ByteRange) -> bool:
        """Count a use of the range, and say whether it is there."""
        try:
            os.utime(self._path(where))
        except OSError:  # it is missing, or another user fetched it
            return os.path.exists(self._path(where))
        return True

    def get(self, where: ByteRange) -> pa.Buffer:
        if data := self._local(where):
            return data
        with writing(f"fetched parts to {self.root}", _REMEDY), self._lock(where):
            return self._local(where) or self._download(where)

    def _local(self, where: ByteRange) -> pa.Buffer | None:
        try:
            inode, data = os.stat(self._path(where)).st_ino, map_file(self._path(where))
        except OSError:
            return None
        is_new = self._checked.get(where) != inode
        if data.size != where.size or (is_new and xxhash.xxh3_64_hexdigest(data) != where.checksum):
            return None
        self._checked[where] = inode
        self.touch(where)
        return data

    def want(self, ranges: list[ByteRange]) -> None:
        """Fetch as many of these as fit, in the background and in this order, in place of those wanted before."""
        fitting = bisect.bisect(list(accumulate(where.size for where in ranges)), self.budget * 3 // 4)
        self._wanted = deque(where for where in ranges[:fitting] if not self.touch(where))
        for _ in range(min(len(self._wanted), _THREADS)):
            if self._free_threads.acquire(blocking=False):
                threading.Thread(target=self._fetch_wanted, name="torch_loaders-fetch", daemon=True).start()

    def _fetch_wanted(self) -> None:
        with contextlib.suppress(Exception):  # the list is empty; or a fault, which the reader will meet and raise
            while where := self._wanted.popleft():
                if not os.path.exists(self._path(where, "tmp")):  # else another process is at it
                    with self._lock(where):
                        if not self.touch(where):
                            self._download(where)
        self._free_threads.release()

    def _lock(self, where: ByteRange | None) -> filelock.BaseFileLock:
        """The lock of a range, or for None that of the folder's total size."""
        self.root.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.root / f"{int(where.checksum, 16) % _LOCKS if where else _LOCKS:032x}.lock")

    def _download(self, where: ByteRange) -> pa.Buffer:
        """Call with the range's lock held."""
        remote, stop = self.remote(where.part), where.start + where.size
        with drafting(Path(self._path(where, "tmp"))) as draft:
            self._reserve(draft, where.size)
            with open(draft, "r+b") as file:
                for start in range(where.start, stop, _REQUEST_BYTES):
                    file.write(remote.read_range(start, min(start + _REQUEST_BYTES, stop)))
            data = map_file(draft)  # now, because another process may remove the file as soon as it is there
            where.check(xxhash.xxh3_64_hexdigest(data), remote.path)
            self._checked[where] = draft.stat().st_ino
            os.replace(draft, self._path(where))
        self.times[where] += 1
        if self.times[where] > _MOST_TIMES and not self._warned:
            self._warned = True
            warnings.warn(
                "load() is fetching the same data again and again, because the rows being read are spread over "
                f"more than its disk_budget of {self.budget:,} bytes: "
                "raise that, or use shuffle(window=...), with a smaller window if you do already",
                stacklevel=2,
            )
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
        """Remove files until at most `target` bytes are used, if that can be done. Returns the bytes used."""
        files = {}
        for stem in {name.partition(".")[0] for name in os.listdir(self.root) if name.endswith((".piece", ".tmp"))}:
            for path in (f"{self.root}{os.sep}{stem}.{end}" for end in ("tmp", "piece")):  # a draft may be renamed now
                with contextlib.suppress(FileNotFoundError):
                    files[path] = os.stat(path)
        used = sum(info.st_size for info in files.values())
        for path, info in sorted(files.items(), key=lambda pair: pair[1].st_mtime_ns):
            if used > target and (path.endswith(".piece") or time.time() - info.st_mtime > _ABANDONED_SECONDS):
                Path(path).unlink(missing_ok=True)
                used -= info.st_size
        return used
