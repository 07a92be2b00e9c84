"""Objects behind fsspec URLs: listing, and ranged reads that survive faults."""

from __future__ import annotations

import dataclasses
import errno
import glob
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from threading import Event
from typing import Any, BinaryIO, TypeVar

import fsspec

from ..core.errors import DataError, import_extra
from .file_format import logger
from .read_ahead import REQUEST_BYTES, SequentialFile
from .source_file import SourceFile, is_data, unreadable

T = TypeVar("T")

ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.25  # doubles with each attempt
PATIENCE_SECONDS = 120  # no new attempt starts after this long

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "CRC", "mtime", "LastModified", "last_modified", "created")
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError)
_BUGS = (ValueError, TypeError, KeyError, AttributeError, ImportError, MemoryError)
# fsspec lets go of its file systems in a forked child. Collecting one there closes its connections, which removes
# them from the epoll set that the parent shares, and the parent's next request hangs.
_KEPT_ALIVE: dict[tuple[int, Any], Any] = {}


@dataclasses.dataclass(frozen=True, slots=True)
class RemoteFile(SourceFile):
    """An object behind a URL. Its file system is looked up at each use, so that forks share no connection."""

    options: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)  # may hold secrets
    is_local = False

    def refreshed(self) -> SourceFile:
        fs, name = filesystem(self.path, self.options)
        return _from_info(self.path, retrying(self.path, lambda: _info(fs, name)), self.options)

    def open(self) -> BinaryIO:
        return io.BufferedReader(SequentialFile(self.read_range, self.size))

    def read_range(self, start: int, stop: int, cancelled: Event | None = None) -> bytes:
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        fs, name = filesystem(self.path, self.options)
        return retrying(self.path, lambda: self._fetch(fs, name, start, stop), cancelled)

    def _fetch(self, fs: Any, name: str, start: int, stop: int) -> bytes:
        try:
            data = fs.cat_file(name, start=start, end=stop)
        finally:  # checked afterwards, so that no byte of a newer object passes
            if _stamp(_info(fs, name)) != self.stamp:
                raise DataError(f"{self.path}: the object has changed since it was listed")
        if len(data) > stop - start:
            if self.size > REQUEST_BYTES:
                raise DataError(f"{self.path}: the server does not serve byte ranges; download the file first")
            data = data[start:stop]
        if len(data) < stop - start:
            raise ConnectionError(f"the reply ended at byte {start + len(data)}, not {stop}")
        return data


def filesystem(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the name in it."""
    if url.startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3")
    fs, name = fsspec.core.url_to_fs(url, **options)
    if fs.async_impl:
        _KEPT_ALIVE[os.getpid(), fs] = fs
    return fs, name


def retrying(url: str, action: Callable[[], T], cancelled: Event | None = None) -> T:
    """`action()`, tried again after faults that may pass, until `cancelled` is set."""
    attempts, deadline = 0, time.monotonic() + PATIENCE_SECONDS
    while True:
        attempts += 1
        try:
            return action()
        except DataError:
            raise
        except Exception as error:
            if _is_permanent(error):
                raise unreadable(url, error) from error
            if attempts >= ATTEMPTS or time.monotonic() > deadline:
                raise DataError(f"{url}: gave up after {attempts} attempts: {error!r}") from error
            logger.warning("%s: trying again after %r", url, error)
            if (cancelled or Event()).wait(FIRST_PAUSE_SECONDS * 2 ** (attempts - 1)):
                raise


def _is_permanent(error: BaseException) -> bool:
    cause = error.__cause__
    if cause and (type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)):
        error = cause  # fsspec's HTTP file system reports every fault as a missing file
    status = getattr(error, "status", None)
    if isinstance(status, int):
        return 400 <= status < 500 and status not in (408, 429)
    refused = getattr(error, "errno", None) == errno.EINVAL or "Credential" in type(error).__name__
    return refused or isinstance(error, _PERMANENT + _BUGS)


def list_remote(url: str, options: dict[str, Any]) -> list[SourceFile]:
    """The object at `url`, or those under it, or those that it matches, in no order."""
    fs, name = filesystem(url, options)
    _, chained, outer = url.partition("::")
    found = retrying(url, lambda: _list(fs, name))
    return [
        _from_info(url if path == name else fs.unstrip_protocol(path) + chained + outer, info, options)
        for path, info in found.items()
    ]


def _list(fs: Any, name: str) -> dict[str, Any]:
    fs.invalidate_cache()
    is_pattern = glob.has_magic(name.partition("?")[0] if "http" in fs.protocol else name)
    try:
        info = _info(fs, name)
    except FileNotFoundError as error:
        if not is_pattern or not _is_permanent(error):
            raise
    else:
        return dict(_walk(fs, name)) if info["type"] == "directory" else {name: info}
    root, pattern = name, ""
    while glob.has_magic(root) and not (pattern and fs.isdir(root)):  # folders that exist are never patterns
        root = root.rpartition("/")[0]
        pattern = name[len(root) :].lstrip("/")
    return dict(_walk(fs, root, pattern))


def _walk(fs: Any, root: str, pattern: str = "") -> Iterator[tuple[str, Any]]:
    """The files under `root` that match `pattern`, or that lie in a folder that does."""
    if pattern and not glob.has_magic(root):
        matches = fs.glob(f"{root}/{pattern}" if root else pattern, detail=True)
    elif pattern:  # fsspec has no way to escape a glob
        regex = re.compile(fsspec.utils.glob_translate(pattern))
        below = fs.find(root, withdirs=True, detail=True)
        matches = {path: info for path, info in below.items() if regex.match(path[len(root) :].lstrip("/"))}
    else:
        matches = fs.find(root, detail=True)
    for path, info in matches.items():
        relative = path[len(root) :].strip("/")
        if relative and not path.endswith("/") and is_data(relative, pattern):
            if info["type"] != "directory":
                yield path, info
            elif pattern and not pattern.endswith("**"):
                yield from _walk(fs, path)


def _info(fs: Any, name: str) -> dict[str, Any]:
    fs.invalidate_cache(name)
    return fs.info(name)


def _from_info(url: str, info: dict[str, Any], options: dict[str, Any]) -> RemoteFile:
    if info.get("size") is None:
        raise DataError(f"{url}: the server does not give the file's size; download the file first")
    return RemoteFile(url, int(info["size"]), _stamp(info), options)


def _stamp(info: dict[str, Any]) -> str:
    version = next((info[key] for key in (*_VERSION_KEYS, "Last-Modified") if info.get(key)), "")
    if hasattr(version, "timestamp"):  # one file system gives a date when asked for a file, and a number in listings
        version = version.timestamp()
    return f"{info['size']}-" + str(version).strip('"')
