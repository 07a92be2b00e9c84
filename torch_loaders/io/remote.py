"""Objects behind fsspec URLs: listing, and ranged reads that survive faults."""

from __future__ import annotations

import contextlib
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
from fsspec.asyn import sync

from ..core.errors import DataError, import_extra
from .file_format import logger
from .paths import is_data
from .read_ahead import REQUEST_BYTES, SequentialFile
from .source_file import SourceFile, unreadable

T = TypeVar("T")

ATTEMPTS = 8  # in a row that bring no byte
FIRST_PAUSE_SECONDS = 0.25  # doubles with each attempt
PATIENCE_SECONDS = 120  # no new attempt starts once this long has brought no byte

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "CRC", "mtime", "LastModified", "last_modified", "created")
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError)
_BUGS = (ValueError, TypeError, KeyError, AttributeError, ImportError, MemoryError)
# fsspec lets go of its file systems in a forked child. Collecting one there closes its connections, which removes
# them from the epoll set that the parent shares, and the parent's next request hangs.
_KEPT_ALIVE: dict[tuple[int, str], Any] = {}


@dataclasses.dataclass(frozen=True, slots=True)
class RemoteFile(SourceFile):
    """It looks its file system up at each use: fsspec keeps one for each process, so forks share no connection."""

    options: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)  # may hold secrets

    @property
    def is_local(self) -> bool:
        return False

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
        received = io.BytesIO()

        def fetch_rest() -> None:
            if "s3" in fs.protocol and hasattr(fs, "_call_s3"):
                sync(fs.loop, self._stream_s3, fs, name, start + received.tell(), stop, received)
            else:
                self._fetch(fs, name, start + received.tell(), stop, received)
            if start + received.tell() != stop:
                raise ConnectionError(f"the reply ended at byte {start + received.tell()}, not {stop}")

        retrying(self.path, fetch_rest, received.tell, cancelled)
        return received.getvalue()

    async def _stream_s3(self, fs: Any, name: str, start: int, stop: int, received: io.BytesIO) -> None:
        """Unlike `cat_file`, this keeps the bytes of a reply that breaks off, and sees its ETag at no extra request."""
        if start == stop:
            return
        bucket, key, version = fs.split_path(name)
        extra = {**fs.req_kw, **({"VersionId": version} if version else {})}
        reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **extra)
        with contextlib.closing(reply["Body"]) as body:
            if _stamp({**reply, "size": self.size}) != self.stamp:
                raise self._changed()
            while data := await body.read(REQUEST_BYTES):
                received.write(data)

    def _fetch(self, fs: Any, name: str, start: int, stop: int, received: io.BytesIO) -> None:
        try:
            data = fs.cat_file(name, start=start, end=stop)
        finally:  # asked afterwards, so that no byte of a newer object passes
            if _stamp(_info(fs, name)) != self.stamp:
                raise self._changed()
        if len(data) > stop - start:
            if self.size > REQUEST_BYTES:
                raise DataError(f"{self.path}: the server does not serve byte ranges; download the file first")
            data = data[start:stop]
        received.write(data)

    def _changed(self) -> DataError:
        return DataError(f"{self.path}: the object has changed since it was listed")


def filesystem(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the name in it."""
    if url.startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3")
    fs, name = fsspec.core.url_to_fs(url, **options)
    if fs.async_impl:
        _KEPT_ALIVE[os.getpid(), fs._fs_token] = fs
    return fs, name


def retrying(url: str, action: Callable[[], T], progress: Callable[[], int] = int, cancelled: Event | None = None) -> T:
    """`action()`, tried again after faults that may pass. The allowance starts anew whenever `progress()` grows."""
    failures, reached, since = 0, progress(), time.monotonic()
    while True:
        try:
            return action()
        except DataError:
            raise
        except Exception as error:
            if "InvalidRange" in repr(error.__cause__):
                raise DataError(f"{url}: the object has changed since it was listed") from error
            if _is_permanent(error):
                raise unreadable(url, error) from error
            if progress() > reached:
                failures, reached, since = 0, progress(), time.monotonic()
            else:
                failures += 1
            if failures >= ATTEMPTS or time.monotonic() - since > PATIENCE_SECONDS:
                raise DataError(f"{url}: gave up after {failures} attempts: {error!r}") from error
            logger.warning("%s: trying again after %r", url, error)
            if (cancelled or Event()).wait(FIRST_PAUSE_SECONDS * 2 ** (failures - 1) if failures else 0):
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
