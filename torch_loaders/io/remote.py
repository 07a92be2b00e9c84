"""Objects behind fsspec URLs: listing, and ranged reads that survive faults."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import fnmatch
import glob
import io
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from datetime import datetime
from importlib import import_module
from threading import Event
from typing import Any, BinaryIO, TypeVar

import filelock
import fsspec
from fsspec.asyn import sync
from fsspec.implementations.cached import WholeFileCacheFileSystem

from ..core.errors import DataError, import_extra, require_version
from .file_format import logger
from .partitions import partition_of
from .read_ahead import REQUEST_BYTES, SequentialFile
from .source_file import Partition, SourceFile, is_data, unreadable

T = TypeVar("T")

ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.25  # doubles with each attempt
PATIENCE_SECONDS = 120  # no new attempt starts after this long
HUB_REQUEST_BYTES = 16 << 20  # the Hub limits the number of requests, not their size

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "CRC", "mtime", "LastModified", "last_modified", "created")
_LISTED_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{3})?Z", re.ASCII)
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
    by_request = True

    def refreshed(self) -> SourceFile:
        fs, name = filesystem(self.path, self.options)
        return retrying(self.path, lambda: from_info(fs, self.path, _info(fs, name), self.options))

    def open(self, *, in_order: bool = True) -> BinaryIO:
        return io.BufferedReader(SequentialFile(self.read_range, self.size, at_once=self.at_once))

    def read_range(self, start: int, stop: int, cancelled: Event | None = None) -> bytes:
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        fs, name = filesystem(self.path, self.options)
        return retrying(self.path, lambda: self._fetch(fs, name, start, stop), cancelled)

    def _request(self, fs: Any, name: str, start: int, stop: int) -> tuple[bytes, bool]:
        """The bytes, and whether the reply itself shows that they are of the listed version."""
        if "s3" not in fs.protocol or not hasattr(fs, "call_s3"):  # only s3fs shows a reply's ETag
            return fs.cat_file(name, start=start, end=stop), False
        bucket, key, version = fs.split_path(name)
        extra = {**fs.req_kw, **({"VersionId": version} if version else {})}
        reply = fs.call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **extra)
        return sync(fs.loop, _read_body, reply["Body"]), _stamp({**reply, "size": self.size}) == self.stamp

    def _fetch(self, fs: Any, name: str, start: int, stop: int) -> bytes:
        is_known = False
        try:
            data, is_known = self._request(fs, name, start, stop)
        except Exception as error:
            is_known = _status(error) in (401, 403, 429)  # another request would fare no better
            raise
        finally:  # checked afterwards, so that no byte of a newer object passes
            if not is_known and _stamp(_info(fs, name)) != self.stamp:
                raise DataError(f"{self.path}: the object has changed since it was listed")
        if len(data) > stop - start:
            if self.size > REQUEST_BYTES:
                raise DataError(f"{self.path}: the server does not serve byte ranges; download the file first")
            data = data[start:stop]
        if len(data) < stop - start:
            raise ConnectionError(f"the reply ended at byte {start + len(data)}, not {stop}")
        return data


async def _read_body(body: Any) -> bytes:
    with contextlib.closing(body):
        return await body.read()


@dataclasses.dataclass(frozen=True, slots=True)
class HubFile(RemoteFile):
    link: Any = dataclasses.field(default=None, repr=False, compare=False)

    def open(self, *, in_order: bool = True) -> BinaryIO:
        request_bytes = HUB_REQUEST_BYTES if in_order else 0
        return io.BufferedReader(SequentialFile(self.read_range, self.size, request_bytes, self.at_once))

    def _request(self, fs: Any, name: str, start: int, stop: int) -> tuple[bytes, bool]:
        return self.link.fetch(fs, start, stop)


@dataclasses.dataclass(frozen=True, slots=True)
class CopiedFile(RemoteFile):
    """An object behind `simplecache::` or `filecache::`, which copy it to a local folder once."""

    by_request = False

    def open(self, *, in_order: bool = True) -> BinaryIO:
        fs, name = filesystem(self.path, self.options)
        # fsspec takes a copy for complete as soon as another process has begun it.
        with filelock.FileLock(os.path.join(fs.storage[-1], f".{zlib.crc32(os.fsencode(name)) % 256}.lock")):
            copy = retrying(self.path, lambda: _open_copy(fs, name))
        if (size := os.fstat(copy.fileno()).st_size) != self.size:
            copy.close()
            raise DataError(f"{self.path}: the object has {self.size} bytes, but its copy {size}: delete {copy.name}")
        return copy

    read_range = SourceFile.read_range


def _open_copy(fs: Any, name: str) -> BinaryIO:
    try:
        return fs.open(name, "rb")
    except BaseException:  # or the next attempt would take what this one left for the whole
        with contextlib.suppress(OSError):
            os.remove(os.path.join(fs.storage[-1], fs.hash_name(name)))
        raise


def split_chain(url: str) -> tuple[str, str, str]:
    """The caches before the link of a chained URL that names the file, that link, and the links after it."""
    found: Any = re.fullmatch(r"((?:[\w+.-]+::)*)(.*?)(::.*)?", url, re.DOTALL)
    return found.groups("")


def filesystem(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the name in it."""
    if split_chain(url)[1].startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3", at_least="2023.5", feature="an s3:// URL")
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
            if is_permanent(error):
                raise unreadable(url, error) from error
            if attempts >= ATTEMPTS or time.monotonic() > deadline:
                raise DataError(f"{url}: gave up after {attempts} attempts: {error!r}") from error
            logger.warning("%s: trying again after %r", url, error)
            if (cancelled or Event()).wait(FIRST_PAUSE_SECONDS * 2 ** (attempts - 1)):
                raise


def _status(error: BaseException) -> int | None:
    """The HTTP status, as aiohttp, requests or httpx keep it."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None


def is_permanent(error: BaseException) -> bool:
    cause = error.__cause__
    if cause and (type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)):
        error = cause  # fsspec's HTTP file system reports every fault as a missing file
    if status := _status(error):
        return 400 <= status < 500 and status not in (408, 429)
    refused = getattr(error, "errno", None) == errno.EINVAL or "Credential" in type(error).__name__
    return refused or isinstance(error, _PERMANENT + _BUGS)


def list_remote(url: str, options: dict[str, Any]) -> list[SourceFile]:
    """The object at `url`, or those under it, or those that it matches, in no order."""
    fs, name = listing_filesystem(url, options)
    caches, _, outer = split_chain(url)
    root, found = retrying(url, lambda: _list(fs, name))
    return [
        from_info(fs, url, info, options)
        if path == name
        else from_info(fs, caches + fs.unstrip_protocol(path) + outer, info, options, partition_of(path[len(root) :]))
        for path, info in found.items()
    ]


def listing_filesystem(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    fs, name = filesystem(url, options)
    if hasattr(fs, "call_s3") and "session" not in options:
        retrying(url, fs.connect)
        fs.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
    return fs, name


def _parse_time(value: Any) -> datetime:
    """The times in an S3 listing are all of one form. botocore's general parser takes most of the listing's time."""
    if isinstance(value, str) and _LISTED_TIME.fullmatch(value):
        return datetime.fromisoformat(f"{value[:-1]}+00:00")
    return import_module("botocore.utils").parse_timestamp(value)


def _list(fs: Any, name: str) -> tuple[str, dict[str, Any]]:
    fs.invalidate_cache()
    return look_up(fs, name)


def look_up(fs: Any, name: str) -> tuple[str, dict[str, Any]]:
    """The path without its pattern, and what is known of each file."""
    is_pattern = glob.has_magic(name.partition("?")[0] if "http" in fs.protocol else name)
    try:
        info = _info(fs, name)
    except FileNotFoundError as error:
        if not is_pattern or not is_permanent(error):
            raise
    else:
        return name, dict(_walk(fs, name)) if info["type"] == "directory" else {name: info}
    root, pattern = name, ""
    while glob.has_magic(root) and not (pattern and fs.isdir(root)):  # folders that exist are never patterns
        root = root.rpartition("/")[0]
        pattern = name[len(root) :].lstrip("/")
    return root, dict(_walk(fs, root, pattern))


def _walk(fs: Any, root: str, pattern: str = "") -> Iterator[tuple[str, Any]]:
    """The files under `root` that match `pattern`, or that lie in a folder that does."""
    return within(fs, root, pattern, matching(fs, root, pattern, pattern))


def matching(fs: Any, root: str, pattern: str, asked: str) -> dict[str, Any]:
    """The files and folders under `root` that match `pattern`. Hidden ones may be left out unless `asked` has them."""
    if "**" in pattern or "[!" in pattern or (pattern and glob.has_magic(root)):  # earlier ones match other files
        require_version("fsspec", "2023.12", f"the pattern {pattern!r}")
    if getattr(fs.find, "__func__", None) is fsspec.AbstractFileSystem.find:
        matches = dict(_matches(fs, root, [(pattern or "**").split("/")], asked))
    elif pattern and not glob.has_magic(root):
        matches = fs.glob(f"{root}/{pattern}" if root else pattern, detail=True)
    elif pattern:  # fsspec has no way to escape a glob
        regex = re.compile(fsspec.utils.glob_translate(pattern))
        below = fs.find(root, withdirs=True, detail=True)
        matches = {path: info for path, info in below.items() if regex.match(path[len(root) :].lstrip("/"))}
    else:
        matches = fs.find(root, detail=True)
    return matches


def within(fs: Any, root: str, pattern: str, matches: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The files that count among `matches`, and in the folders among them."""
    for path, info in matches.items():
        relative = path[len(root) :].strip("/")
        if relative and not path.endswith("/") and is_data(relative, pattern):
            if info["type"] != "directory":
                yield path, info
            elif pattern and not pattern.endswith("**"):
                yield from _walk(fs, path)


def _matches(fs: Any, folder: str, wanted: list[list[str]], pattern: str) -> Iterator[tuple[str, Any]]:
    """What any of these ends of a pattern match. fsspec's own walk would pass over a folder that it cannot read."""
    try:
        listing = fs.ls(folder, detail=True)
    except FileNotFoundError:
        return
    for info in listing:
        path = info["name"].rstrip("/")
        name = path.rpartition("/")[2]
        if path != folder.rstrip("/") and is_data(name, pattern):
            rests = [rest for parts in wanted for rest in _after(parts, name)]
            if [] in rests:
                yield path, info
            if any(rests) and info["type"] == "directory":
                yield from _matches(fs, path, list(filter(None, rests)), pattern)


def fits(pattern: str, relative: str) -> bool:
    wanted = [pattern.split("/")]
    for name in relative.split("/"):
        wanted = [rest for parts in wanted if parts for rest in _after(parts, name)]
    return [] in wanted


def _after(parts: list[str], name: str) -> list[list[str]]:
    """What may be left of a pattern once it has matched `name`."""
    if parts[0] == "**":
        return [parts, *(_after(parts[1:], name) if parts[1:] else [[]])]
    return [parts[1:]] if fnmatch.fnmatchcase(name, parts[0]) else []


def _info(fs: Any, name: str) -> dict[str, Any]:
    fs.invalidate_cache(name)
    return fs.info(name)


def from_info(
    fs: Any, url: str, info: dict[str, Any], options: dict[str, Any], partition: Partition = ()
) -> RemoteFile:
    if info.get("size") is None:
        raise DataError(f"{url}: the server does not give the file's size; download the file first")
    known = url, int(info["size"]), _stamp(info), options
    if isinstance(fs, WholeFileCacheFileSystem):
        return CopiedFile(*known, partition=partition)
    if "hf" in fs.protocol:
        from .hub import hub_link

        if link := hub_link(fs, info):
            return HubFile(*known, link, partition=partition)
    return RemoteFile(*known, partition=partition)


def _stamp(info: dict[str, Any]) -> str:
    version = next((info[key] for key in (*_VERSION_KEYS, "Last-Modified") if info.get(key)), "")
    if hasattr(version, "timestamp"):  # one file system gives a date when asked for a file, and a number in listings
        version = version.timestamp()
    return f"{info['size']}-" + str(version).strip('"')
