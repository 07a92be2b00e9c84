"""The cache folder, which many processes and hosts may fill at once."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

import filelock
import platformdirs
import pyarrow as pa
import xxhash

from ..core.errors import DataError, LoaderError
from ..io.paths import is_url
from ..io.source_file import SourceFile
from .checked_json import read_sealed, write_sealed
from .layout import CACHE_FORMAT, Record
from .part_writer import digest_of, map_file

T = TypeVar("T")

_CANNOT_WRITE = {
    getattr(errno, name, None)
    for name in ("ENOSPC", "EDQUOT", "EFBIG", "EROFS", "EACCES", "EPERM", "ENOTDIR", "EEXIST", "ENOLCK")
} - {None}


class CannotWrite(LoaderError):
    pass


@contextlib.contextmanager
def writing(what: str, remedy: str) -> Iterator[None]:
    """Turns a full or read-only disk into an error that says so."""
    try:
        yield
    except OSError as error:
        if error.errno not in _CANNOT_WRITE or hasattr(error, "__notes__"):  # with notes, it is from a user's function
            raise
        raise CannotWrite(f"cannot write {what}: {error.strerror}. {remedy}") from error


def cache_directory(directory: str | os.PathLike[str] | None) -> Path:
    chosen = os.fspath(
        directory or os.environ.get("TORCH_LOADERS_CACHE") or platformdirs.user_cache_dir("torch_loaders")
    )
    if is_url(chosen):
        raise ValueError(f"a cache needs a local folder, not {chosen}: for a bucket use save() and load()")
    return Path(chosen).expanduser().absolute()


def _stamp(info: os.stat_result) -> list[int]:
    """A program can set the first of these times back, but not the second."""
    return [info.st_mtime_ns, info.st_ctime_ns]


class CacheFolder:
    def __init__(self, directory: Path) -> None:
        self.root = directory / f"v{CACHE_FORMAT}"
        self._parts = os.path.join(self.root, "parts", "")  # as text: `Path` costs more than the system calls do

    def part_path(self, key: str) -> Path:
        return Path(f"{self._parts}{key}.arrow")

    def manifest_path(self, name: str) -> Path:
        return self.root / "manifests" / f"{name}.json"

    def is_present(self, record: Record) -> bool:
        try:
            return bool(os.stat(f"{self._parts}{record['key']}.arrow").st_size == record["bytes"])
        except OSError:
            return False

    def is_untouched(self, record: Record) -> bool:
        try:
            info = os.stat(f"{self._parts}{record['key']}.arrow")
        except OSError:
            return False
        if info.st_size != record["bytes"] or info.st_mtime_ns != record["stamp"][0]:
            return False
        # Making a folder read-only touches every file, and leaves no way to note that they were checked since.
        return _stamp(info) == record["stamp"] or not os.access(self._parts, os.W_OK)

    def _checked(self, record: Record) -> Record | None:
        """The record with the part's present stamp, if the part, read whole, still has its checksum."""
        try:
            with open(self.part_path(record["key"]), "rb") as file:
                info = os.fstat(file.fileno())
                whole = info.st_size == record["bytes"] and digest_of(file) == record["checksum"]
        except OSError:
            return None
        return record | {"stamp": _stamp(info)} if whole else None

    def stored_record(self, key: str) -> Record | None:
        record: Record | None = read_sealed(self.part_path(key).with_suffix(".json"))
        return record if record and record.get("key") == key else None

    def record(self, key: str) -> Record | None:
        """The record of a finished, intact part. One that was touched or copied is checked, once."""
        record = self.stored_record(key)
        if record and not self.is_untouched(record) and (record := self._checked(record)):
            with contextlib.suppress(OSError):
                write_sealed(self.part_path(key).with_suffix(".json"), record)
        return record

    def map_part(self, record: Record) -> pa.Buffer:
        path = f"{self._parts}{record['key']}.arrow"
        if self.is_untouched(record) or self._checked(record):
            with contextlib.suppress(FileNotFoundError):
                return map_file(path)
        raise DataError(f"{path}: this cache part was removed or damaged while in use; start again to rebuild it")

    def add_part(self, key: str, write: Callable[[Path], Record]) -> Record:
        """Call with the part's lock held.

        A draft is named after the host: the next build there overwrites one that was left by a kill, and hosts do not
        write into each other's even where the file system's locks do not reach across them.
        """
        path = self.part_path(key)
        draft = path.with_suffix(f".{path_key(socket.gethostname())}.tmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            record = write(draft)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        record |= {"key": key, "stamp": _stamp(path.stat())}
        write_sealed(path.with_suffix(".json"), record)
        return record

    def _hash_path(self, file: SourceFile) -> Path:
        return self.root / "sources" / f"{path_key(file.path)}.json"

    def known_hash(self, file: SourceFile) -> str | None:
        memo = read_sealed(self._hash_path(file))
        return memo["hash"] if memo and memo["stamp"] == file.stamp else None

    def hash_file(self, file: SourceFile) -> str:
        with file.open() as raw:
            digest = digest_of(raw)
        check_unchanged(file)
        with contextlib.suppress(OSError):  # a read-only cache still works, at the price of hashing again
            write_sealed(self._hash_path(file), {"path": file.path, "stamp": file.stamp, "hash": digest})
        return digest

    def content_hashes(self, files: Sequence[SourceFile], workers: int) -> list[str]:
        names = [path_key(file.path) for file in files]
        try:
            return self.each_once(
                names, lambda i: self.known_hash(files[i]), lambda i: self.hash_file(files[i]), workers
            )
        except CannotWrite:
            return [self.known_hash(file) or self.hash_file(file) for file in files]

    def generation(self, recipe: str) -> int:
        """How often the parts of a recipe were found stale although its key was the same."""
        return int(read_sealed(self.root / "generations" / f"{recipe}.json") or 0)

    def retire(self, recipe: str, generation: int) -> None:
        with self.writing(), self.lock(recipe):
            if self.generation(recipe) == generation:
                write_sealed(self.root / "generations" / f"{recipe}.json", generation + 1)

    def lock(self, name: str) -> filelock.BaseFileLock:
        """A lock of the operating system, which is released when its holder dies."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.root / "locks" / f"{name}.lock")

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return writing(
            f"the cache in {self.root.parent}",
            "Make room, or choose another folder with cache(directory) or $TORCH_LOADERS_CACHE. Finished parts stay",
        )

    def each_once(
        self, names: Sequence[str], find: Callable[[int], T | None], make: Callable[[int], T], workers: int
    ) -> list[T]:
        """`find(i)` or else `make(i)` for every name, each made by one process among all that ask.

        The first round passes over what others are making, so that they share the work; the second waits for it.
        """
        results = [find(index) for index in range(len(names))]

        def settle(index: int, patient: bool) -> None:
            with self.writing():
                lock = self.lock(names[index])
                try:
                    lock.acquire(blocking=patient)
                except filelock.Timeout:
                    return
                try:
                    results[index] = find(index) or make(index)
                finally:
                    lock.release()

        for patient in (False, True):
            run_all(settle, [(index, patient) for index, result in enumerate(results) if result is None], workers)
        return results  # type: ignore[return-value]


def run_all(fn: Callable[..., T], tasks: Sequence[tuple[Any, ...]], workers: int) -> list[T]:
    """`fn(*task)` for each task, in threads. After an error no task starts, and those under way are finished."""
    if workers == 1 or len(tasks) <= 1:
        return [fn(*task) for task in tasks]
    pool = ThreadPoolExecutor(workers, thread_name_prefix="torch_loaders-cache")
    try:
        futures = [pool.submit(fn, *task) for task in tasks]
        wait(futures, return_when=FIRST_EXCEPTION)
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a whole file
        raise
    pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures if not future.cancelled()]


def path_key(path: str) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(path))


def check_unchanged(file: SourceFile) -> None:
    if file.refreshed().stamp != file.stamp:
        raise DataError(f"{file.path}: the file changed while it was being read; try again when it is complete")
