"""From what users write as `paths` to a list of files."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import operator
import os
import re
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any, TypeAlias

from ..core.collector import collector_paused
from ..core.errors import DataError
from .braces import expand_braces, has_braces, may_match
from .partitions import partition_of, with_types
from .source_file import SourceFile, is_data, unreadable

__all__ = ["PathsLike", "SourceFile", "check_paths", "expand_paths", "files_in", "is_url", "natural_key"]

PathsLike: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_Entries: TypeAlias = Callable[[str], tuple[list[str], list["os.DirEntry[str]"]]]

_URL = re.compile(r"(?:[A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
_DIGITS = re.compile(r"([0-9]+)")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def check_paths(paths: PathsLike) -> list[str]:
    """`paths` as a list of URLs and absolute paths, so that a later `chdir` changes nothing. Touches no file."""
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    if not given:
        raise ValueError("paths is empty: give at least one path, folder, glob or URL")
    checked = [_check_path(path) for path in given]
    # A set's order differs from process to process, and ranks must agree.
    return sorted(checked, key=natural_key) if isinstance(paths, set | frozenset) else checked


def _check_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"paths must be a path, folder, glob or URL, or a list of them, not {path!r:.80}")
    text = os.fsdecode(path).removeprefix("file://")
    if not text or "\0" in text:
        raise ValueError(f"{text!r} is not a path")
    if is_url(text):
        return text
    text = os.path.expanduser(text)
    # `abspath` would take link/.. for the folder that holds the link.
    return os.path.join(os.getcwd(), text) if os.pardir in text.split(os.sep) else os.path.abspath(text)


@collector_paused()
def expand_paths(paths: list[str], storage_options: dict[str, Any] | None = None) -> list[SourceFile]:
    """The files of each entry in turn, those of a folder or glob in natural order. Braces stand for several entries."""
    options, files = storage_options or {}, []
    for path in paths:
        files += (has_braces(path) and _list_braces(path, options)) or _in_order(path, _list(path, options))
    return with_types(files)


def _list(path: str, options: dict[str, Any]) -> list[SourceFile]:
    if not is_url(path):
        return _list_local(path, _entries)
    from .remote import list_remote  # here, so that local files need no import of fsspec

    return list_remote(path, options)


def _in_order(path: str, found: list[SourceFile]) -> list[SourceFile]:
    if not found:
        is_folder = os.path.isdir(path) or not glob.has_magic(path)
        cause = "the folder holds no files" if is_folder else "no file matches"
        raise DataError(f"{path}: {cause} (hidden files and markers such as _SUCCESS do not count)")
    return sorted(found, key=lambda file: natural_key(file.path))


def _list_braces(path: str, options: dict[str, Any]) -> list[SourceFile]:
    """The files of the entries that braces stand for, each once. Empty if the braces are part of names that exist."""
    from_url = import_module(".many_urls", __package__) if is_url(path) else None
    root = from_url.existing_start(path, options) if from_url else _existing_start(path)
    if not has_braces(path[len(root) :]):
        return []
    entries = expand_braces(path, len(root))
    as_glob = [path] * (from_url.is_glob(path) if from_url else glob.has_magic(path[len(root) :]))
    forms = [*as_glob, *(form for entry in entries for form in entry)]
    files: dict[str, SourceFile] = {}
    listings = from_url.list_each(root, forms, options) if from_url else _list_each(root, forms)
    with contextlib.closing(listings):
        if as_glob and len(next(listings)):
            return []
        try:
            for entry in entries:
                found = {name: file for _ in entry for name, file in next(listings).items()}
                names = {file.path: name for name, file in found.items()}
                for file in _in_order(" or ".join(entry[:3]), list(found.values())):
                    files.setdefault(names[file.path], file)
        except DataError as error:
            raise DataError(f"{error}, and {path} asks for it") from error.__cause__
    return list(files.values())


def _list_each(root: str, paths: list[str]) -> Generator[dict[str, SourceFile], None, None]:
    entries = functools.cache(_entries)
    for path in paths:
        found = _list_local(_check_path(path), entries, root)
        yield {file.path: file for file in found}


def files_in(
    folders: Sequence[str], wanted: Callable[[str], bool], storage_options: dict[str, Any] | None = None
) -> list[SourceFile]:
    """The files right in these local or remote folders whose names are `wanted`. A web server's folders hold none."""
    files = [
        SourceFile.local(entry.path)
        for folder in folders
        for entry in (() if is_url(folder) else _entries(folder)[1])
        if wanted(entry.name) and is_data(entry.name) and not entry.is_dir()
    ]
    if urls := list(filter(is_url, folders)):
        from .many_urls import list_folders

        files += list_folders(urls, wanted, storage_options or {})
    return files


def natural_key(path: str) -> tuple[str, str]:
    """Sorts part-2 before part-10, folder by folder, in every locale alike."""
    folder, slash, name = path.replace(os.sep, "/").rpartition("/")
    return _folder_key(folder + slash) + _DIGITS.sub(_number_key, name), path


@functools.lru_cache(256)
def _folder_key(folder: str) -> str:
    return _DIGITS.sub(_number_key, folder).replace("/", "\0\0")


def _number_key(digits: re.Match[str]) -> str:
    """After the end of a name and before any other character; then shorter numbers first. Text sorts fastest."""
    number = digits[0].lstrip("0")
    return f"\0\1{chr(256 + len(number))}{number}"


def _existing_start(path: str) -> str:
    """Files and folders that exist are never patterns."""
    if os.path.lexists(path):
        return path
    while not os.path.isdir(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def _list_local(path: str, entries: _Entries, top: str | None = None) -> list[SourceFile]:
    """Folders below `top` give partition columns: by default, those below the start that is no pattern."""
    root, found = path, [path]
    if os.path.isdir(path):
        found = list(_walk(path))
    elif not os.path.exists(path):
        root = _existing_start(os.path.dirname(path))
        pattern = path[len(root) :].lstrip(os.sep).replace(os.sep, "/")
        if glob.has_magic(pattern):
            found = list(set(_matches(root, pattern.split("/"), pattern, entries)))
    start = len(top or root)
    return [SourceFile.local(name, partition_of(name[start:].replace(os.sep, "/"))) for name in found]


def _matches(
    path: str, parts: list[str], pattern: str, entries: _Entries, above: tuple[str, ...] = ()
) -> Iterator[str]:
    """The files that `parts` of a pattern match below `path`. `glob` would pass over a folder that it cannot read."""
    if not parts:
        yield from _walk(path) if _is_folder(path) else [path] if os.path.lexists(path) else []
    elif not _is_folder(path):
        return
    elif not glob.has_magic(parts[0]):
        yield from _matches(os.path.join(path, parts[0]), parts[1:], pattern, entries)
    elif parts[0] != "**":
        names, listed = entries(path)
        for entry in map(listed.__getitem__, may_match(names, parts[0])):
            is_hidden = entry.name.startswith(".") and not parts[0].startswith(".")
            if fnmatch.fnmatch(entry.name, parts[0]) and is_data(entry.name, pattern) and not is_hidden:
                is_last = not parts[1:] and entry.is_file(follow_symlinks=False)  # known without another system call
                yield from [entry.path] if is_last else _matches(entry.path, parts[1:], pattern, entries)
    elif (real := os.path.realpath(path)) not in above:  # else a link back up
        yield from _matches(path, parts[1:], pattern, entries)
        for entry in entries(path)[1] if parts[1:] else ():
            if (
                not entry.is_file(follow_symlinks=False)
                and is_data(entry.name, pattern)
                and not entry.name.startswith(".")
            ):
                yield from _matches(entry.path, parts, pattern, entries, (*above, real))


def _is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise unreadable(path, error) from error


def _entries(folder: str) -> tuple[list[str], list[os.DirEntry[str]]]:
    """The sorted names in a folder, and their entries."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=operator.attrgetter("name"))
    except OSError as error:
        raise unreadable(folder, error) from error
    return [entry.name for entry in entries], entries


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up
        return
    try:
        with os.scandir(folder) as listing:
            entries = [(entry.path, entry.is_dir()) for entry in listing if is_data(entry.name)]
    except OSError as error:
        raise unreadable(folder, error) from error
    for path, is_folder in entries:
        if is_folder:
            yield from _walk(path, (*above, real))
        else:
            yield path
