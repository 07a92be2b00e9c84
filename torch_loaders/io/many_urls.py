"""Listing many URLs, such as braces stand for: a folder once for all names in it, and other requests side by side."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..core.errors import DataError
from .braces import fixed_start, has_braces, may_match
from .file_format import logger
from .partitions import partition_of
from .remote import fits, from_info, is_permanent, listing_filesystem, look_up, matching, retrying, split_chain, within
from .source_file import SourceFile, is_data

_REQUESTS_AT_ONCE = 32
_WORTH_A_LISTING = 8  # names in one folder
_HTTP = "http://", "https://"  # cannot be listed, as a rule
# No host or bucket has braces in its name, and asking for one would fail slowly.
_BRACES_IN_HOST = re.compile(r"(?:https?|s3a?|gc?s|az|abfss?|s?ftp|hdfs)://[^/]*\{")


def existing_start(url: str, options: dict[str, Any]) -> str:
    """The start of `url` that is no pattern: all of it if it exists, else up to its first braces or wildcards."""
    caches, link, outer = split_chain(url)
    scheme, separator, rest = link.partition("://")
    names = rest.split("/")
    first = next((at for at, name in enumerate(names) if re.search(r"[*?\[{]", name)), len(names))
    if _may_exist(url):
        for count in range(len(names), first, -1):
            start = caches + scheme + separator + "/".join(names[:count])
            if _exists(start + outer, options):
                return start + outer * (count == len(names))
    return caches + scheme + separator + "/".join(names[: min(first, len(names) - 1)])


def is_glob(url: str) -> bool:
    """Whether `url` could match files whose names hold its braces."""
    link = split_chain(url)[1]
    return _may_exist(url) and glob.has_magic(link) and not link.startswith(_HTTP)


def _may_exist(url: str) -> bool:
    _, link, outer = split_chain(url)
    return not has_braces(outer) and not _BRACES_IN_HOST.match(link)


def _exists(url: str, options: dict[str, Any]) -> bool:
    def ask() -> bool:
        try:
            fs.invalidate_cache(name)
            fs.info(name)
        except Exception as error:
            if not is_permanent(error):
                raise
            return False  # without leave to list, a missing object is a forbidden one
        return True

    fs, name = listing_filesystem(url, options)
    return retrying(url, ask)


class _Form(NamedTuple):
    url: str
    folder: str  # the URL of the last folder before any wildcard
    rest: str
    way: str  # from the start that is no pattern down to `folder`


def _form_of(url: str, root: str) -> _Form:
    caches, link, outer = split_chain(url)
    cut = len(link) if link.startswith(_HTTP) else fixed_start(link).rfind("/") + 1
    return _Form(url, caches + link[:cut] + outer, link[cut:].rstrip("/"), (caches + link[:cut])[len(root) :])


class _Folder:
    """Answers for the names and patterns that begin in one folder."""

    def __init__(self, url: str, rests: list[str], options: dict[str, Any]) -> None:
        self.fs, name = listing_filesystem(url, options)
        self.url, self.name, self.options = url, name.rstrip("/") if any(rests) else name, options
        self.rests = {rest for rest in rests if rest and "[" not in rest}  # brackets may be part of a name
        self.listed: dict[str, tuple[str, Any]] | None = None  # by the path below the folder
        self.names: list[str] = []

    def list_once(self) -> None:
        if any(map(glob.has_magic, self.rests)):
            self._list()
        elif len(self.rests) >= _WORTH_A_LISTING:
            with contextlib.suppress(DataError):  # one may be allowed to read objects and not to list them
                self._list()

    def _list(self) -> None:
        pattern, asked = _covering(self.rests), "/".join(self.rests)
        found = retrying(self.url, lambda: matching(self.fs, self.name, pattern, asked))
        self.listed = {path[len(self.name) :].lstrip("/"): (path, info) for path, info in found.items()}
        self.names = sorted(self.listed)

    def files(self, form: _Form) -> dict[str, SourceFile]:
        """By their names in the file system, since several URLs may lead to one."""
        caches, _, outer = split_chain(form.url)
        name = f"{self.name}/{form.rest}" if self.name and form.rest else self.name or self.fs.root_marker + form.rest
        files: dict[str, SourceFile] = {}
        for path, info in retrying(form.url, lambda: self._found(name, form.rest)).items():
            url = form.url if path == name else caches + self.fs.unstrip_protocol(path) + outer
            partition = partition_of(form.way + path[len(self.name) :])
            files[path + outer] = from_info(self.fs, url, info, self.options, partition)
        return files

    def _found(self, name: str, rest: str) -> dict[str, Any]:
        if self.listed is not None and rest in self.rests:
            if rest in self.listed and (info := self.listed[rest][1])["type"] != "directory":
                return {name: info}
            if glob.has_magic(rest):
                near = (self.names[place] for place in may_match(self.names, rest))
                matches = dict(self.listed[below] for below in near if fits(rest, below))
                return dict(within(self.fs, self.name, rest, matches))
        return look_up(self.fs, name)[1]


def _covering(patterns: set[str]) -> str:
    """One pattern that matches all that these do."""
    split = [pattern.split("/") for pattern in patterns]
    if len(patterns) > 1 and (len(set(map(len, split))) > 1 or any("**" in parts for parts in split)):
        return "**"
    levels = zip(*split, strict=True)
    starts = ((names, os.path.commonprefix(names)) for names in levels)  # noqa: RUF071 (characters are meant)
    return "/".join(start if len(set(names)) == 1 else f"{fixed_start(start)}*" for names, start in starts)


def list_each(root: str, urls: list[str], options: dict[str, Any]) -> Generator[dict[str, SourceFile], None, None]:
    """The files of each URL in turn. Few requests are sent beyond the first that fails."""
    forms = [_form_of(url, root) for url in urls]
    rests: dict[str, list[str]] = defaultdict(list)
    for form in forms:
        rests[form.folder].append(form.rest)
    folders: dict[str, _Folder] = {}
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        for start in range(0, len(forms), 8 * _REQUESTS_AT_ONCE):
            some = forms[start : start + 8 * _REQUESTS_AT_ONCE]
            new = {url: _Folder(url, rests[url], options) for url in {form.folder for form in some} - folders.keys()}
            folders.update(new)
            for folder in new.values():
                folder.fs.invalidate_cache()
            # Only the file systems that work by coroutines are sure to bear threads.
            each: Any = pool.map if folders[some[0].folder].fs.async_impl else map
            list(each(_Folder.list_once, new.values()))
            yield from each(lambda form: folders[form.folder].files(form), some)


def list_folders(urls: list[str], wanted: Callable[[str], bool], options: dict[str, Any]) -> list[SourceFile]:
    """The files right in these folders whose names are `wanted`."""

    def files(folder: _Folder) -> list[SourceFile]:
        caches, _, outer = split_chain(folder.url)
        try:
            listing = retrying(folder.url, lambda: folder.fs.ls(folder.name, detail=True))
        except DataError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            logger.warning("%s, so files beside those that were named are not found", error)
            return []
        found = {info["name"]: info for info in listing if info["type"] != "directory"}
        return [
            from_info(folder.fs, caches + folder.fs.unstrip_protocol(path) + outer, found[path], options)
            for path in sorted(found)
            if wanted(name := path.rpartition("/")[2]) and is_data(name)
        ]

    folders = [_Folder(url, [], options) for url in urls if not split_chain(url)[1].startswith(_HTTP)]
    for folder in folders:
        folder.fs.invalidate_cache()
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        each: Any = pool.map if all(folder.fs.async_impl for folder in folders) else map
        return [file for found in each(files, folders) for file in found]
