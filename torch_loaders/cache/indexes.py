"""Indexes of source files, kept in the cache folder: a few arrays that take a long read to compute.

An index is a line of checked JSON, then its arrays. Those of one kind for one folder of sources lie together, and are
listed, leased and pruned as one cache.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import xxhash

from ..core.ragged import Array
from ..io.source_file import SourceFile, map_file
from .build import run_all
from .disk import dump_checked, load_checked, read_checked, write_atomically, write_if_possible
from .folder import CacheFolder, check_unchanged
from .keys import hash_texts
from .leases import Lease

_ALIGNMENT = 8
_MAPPED_FROM = 1 << 16  # bytes
_MOST_MAPPED = 1 << 14  # of one call: a process may have some 65,000 maps
_MOST_LEASES = 64  # each is a descriptor
_LEASES: weakref.WeakValueDictionary[Path, Lease] = weakref.WeakValueDictionary()


class Index(dict[str, Array]):
    """Read-only arrays by name."""

    lease: Lease | None = None
    fault: OSError | None = None  # why it could not be stored


def stored_indexes(
    kind: str,
    groups: Sequence[Sequence[SourceFile]],
    build: Callable[[Sequence[SourceFile]], Mapping[str, Array]],
    *,
    version: int = 1,
    threads: int = 1,
    folder: str | None = None,
) -> list[Mapping[str, Array]]:
    """`build(files)` for each group of files: arrays of numbers, which are kept in the cache folder until one changes.

    `kind` names them in listings, and with `version` must stand for all else that they depend on. The first array
    should have an entry for each row. Processes that ask at once divide the groups. No array may be written to.
    Listings show them under `folder`, or else under the folder that the files of each group share.
    """
    shelves = _Shelves(kind, version)
    slots = [_Slot(shelves, files, number < _MOST_MAPPED, folder) for number, files in enumerate(groups)]
    found: list[Any] = [slot.read() for slot in slots]
    for wait in (False, True):  # first those that no other process is at
        missing = [number for number, index in enumerate(found) if index is None]
        made = run_all(lambda task: slots[task[0]].make(build, task[1]), [(at, wait) for at in missing], threads)
        for number, index in zip(missing, made, strict=True):
            found[number] = index
    if fault := next((index.fault for index in found if index.fault), None):
        logging.getLogger("torch_loaders").warning(
            "%s cannot be kept in %s (%s), so every process makes its own: choose a folder with $TORCH_LOADERS_CACHE",
            *(kind, shelves.folder.root.parent, fault.strerror),
        )
    return found


def rows_in(path: Path) -> int:
    """The length of a stored index's first array."""
    with contextlib.suppress(OSError, IndexError), open(path, "rb") as file:
        return head["arrays"][0]["shape"][0] if (head := load_checked(file.readline(1 << 16))) else 0
    return 0


class _Shelves:
    """The folders that hold the indexes of one kind, one for each folder of sources."""

    def __init__(self, kind: str, version: int) -> None:
        self.kind, self.version, self.folder = kind, version, CacheFolder(None)
        self._opened: dict[str, tuple[Path, Lease | None]] = {}

    def of(self, sources: str) -> tuple[Path, Lease | None]:
        if sources not in self._opened:
            key = hash_texts("indexes", self.kind, sources)
            shelf = self.folder.root / "indexes" / key
            lease = _LEASES.get(shelf)
            if lease is None and len(_LEASES) < _MOST_LEASES:
                lease = _LEASES[shelf] = Lease(self.folder.root, [key])
            self._list(key, sources)
            self._opened[sources] = shelf, lease
        return self._opened[sources]

    def _list(self, key: str, sources: str) -> None:
        """Like what `load` has fetched, the files go by one key and are no parts."""
        path = self.folder.json_path("manifests", key)
        if not read_checked(path):
            about = {"steps": [f"{self.kind} of {sources}"], "sources": [[sources]], "created": time.time()}
            write_if_possible(path, about | {"parts": [], "fetched": key})
        with contextlib.suppress(OSError):
            os.utime(path)  # the time of last use


class _Slot:
    """The place of one group's index. It goes by the paths alone, so a new index takes the place of a stale one."""

    def __init__(self, shelves: _Shelves, files: Sequence[SourceFile], may_map: bool, folder: str | None) -> None:
        self.files, self.may_map = files, may_map
        paths = [file.path for file in files]
        shelf, self.lease = shelves.of(folder or shared_folder(paths))
        self.path = shelf / f"{hash_texts(*paths)}.index"
        self.stamp = hash_texts(str(shelves.version), *(file.stamp for file in files))

    def read(self) -> Index | None:
        try:
            is_large = self.may_map and self.path.stat().st_size >= _MAPPED_FROM
            return self._parsed(map_file(self.path) if is_large else self.path.read_bytes())
        except OSError:
            return None

    def make(self, build: Callable[[Sequence[SourceFile]], Mapping[str, Array]], wait: bool) -> Index | None:
        """Without `wait`, None if another process is at it."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock")).acquire(blocking=wait))
            except filelock.Timeout:
                return None
            except OSError:  # the lock only spares work
                pass
            if (index := self.read()) is not None:
                return index
            try:
                data = self._packed(build(self.files))
            finally:  # a file that is being written is the better explanation of a fault
                for file in self.files:
                    check_unchanged(file)
            fault = None
            try:
                write_atomically(self.path, data)
            except OSError as error:
                fault = error.with_traceback(None)
            index = self.read() or self._parsed(data)
            assert index is not None
            index.fault = fault
            return index

    def _packed(self, arrays: Mapping[str, Array]) -> bytes:
        body, layout = bytearray(), []
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise TypeError(f"an index holds arrays of numbers, but {name!r} is of {array.dtype}")
            layout.append({"name": name, "dtype": array.dtype.str, "shape": array.shape, "start": len(body)})
            body += array.tobytes() + bytes(-array.nbytes % _ALIGNMENT)
        head = dump_checked({"stamp": self.stamp, "arrays": layout, "checksum": xxhash.xxh3_64_hexdigest(body)})
        return head + b" " * (-(len(head) + 1) % _ALIGNMENT) + b"\n" + body

    def _parsed(self, data: Any) -> Index | None:
        """None if it is stale or damaged."""
        whole = np.frombuffer(data, np.uint8)
        line = whole[: 1 << 16].tobytes().partition(b"\n")[0]
        head, body = load_checked(line), whole[len(line) + 1 :]
        if not head or head["stamp"] != self.stamp or head["checksum"] != xxhash.xxh3_64_hexdigest(body.data):
            return None
        index = Index({a["name"]: np.ndarray(a["shape"], a["dtype"], body, a["start"]) for a in head["arrays"]})
        index.lease = self.lease
        return index


def shared_folder(paths: Sequence[str]) -> str:
    """The innermost folder that holds all these paths or URLs, with its last slash."""
    return "".join(os.path.commonprefix(paths).rpartition("/")[:2])  # noqa: RUF071
