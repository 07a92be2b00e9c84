"""`Source`, from which someone else's indexed source derives, and what it shares with their file formats."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import xxhash

from ..cache.indexes import shared_folder
from ..core.batches import batch_to_columns
from ..core.column import copy_row
from ..core.columns import Columns, Span
from ..core.counts import Counts, Listener
from ..core.cuts import cuts_by_name, default_rows
from ..core.errors import DataError, RowError, annotate
from ..core.indexed import Indexed
from ..core.node import Node, Recipe, Traits, lazy
from ..core.ragged import Array
from ..core.role import Role
from ..core.search import Search
from ..io.paths import PathsLike, check_paths, expand_paths, is_url
from ..io.source_file import SourceFile
from .files import FileSource, describe_files

_MOST_PARTS = 8192


class Reading(Recipe):
    """What a `Source` and a `Format` both have."""

    roles: Mapping[str, Role] = MappingProxyType({})  # for columns whose role the usual rule would miss
    keyed_by_name = False  # rows depend on the files' paths: a cache then goes by paths and times, not by content
    is_pure = False  # rows depend on files and attributes alone, so `repr` may read some, and caches recompute none

    def choose_files(self, files: Sequence[SourceFile]) -> Sequence[SourceFile]:
        """Those of the listed files that count, in the order to read them. States and caches know no others."""
        return files

    def column_names(self) -> Collection[str] | None:
        """All columns that any row may have, if that is known without reading rows."""
        return None

    def label(self, paths: str) -> str:
        """The step as `repr` and errors show it, given its paths in short. It must open nothing."""
        return ""

    def state_settings(self) -> dict[str, Any]:
        """What a state must agree on besides the files: by default the attributes that are numbers or strings."""
        plain = {name: value for name, value in self.__getstate__().items() if type(value) in (int, float, bool, str)}
        return {name: value for name, value in plain.items() if value != getattr(self, "files", None)}

    def note(self, kind: str, path: str, line: int = 0, message: str = "", count: int = 1) -> None:
        """Count what is left out or repaired, in `pipe.counts`: once for a kind and place. A `message` is logged."""
        self._on_note(kind, path, line, message, count)

    @lazy
    def _on_note(self) -> Callable[[str, str, int, str, int], None]:
        return lambda *_: None  # outside a pipe


def ask(user: Reading, method: str, *arguments: Any) -> Any:
    """Call one of the optional methods. A class may have data of the same name, such as a column `label`."""
    own = getattr(type(user), method)
    return (own if inspect.isfunction(own) else getattr(Source, method))(user, *arguments)


def files_in_key(user: Reading, files: list[SourceFile]) -> list[Any]:
    return [(file.path, file.stamp) for file in files] if user.keyed_by_name else files


class Source(Reading):
    """Rows that can be read by number. `tl.Pipe(source)` shuffles, shards, resumes, traces and caches them.

    A cache is built again when the class's code, its attributes or the content of its `files` change. Make anything
    that it opens a `lazy` attribute, which stays out of that key and which each worker opens for itself.

    >>> class Squares(Source):
    ...     def __len__(self):
    ...         return 10
    ...     def read(self, rows):
    ...         return {"square": rows**2}
    >>> tl.Pipe(Squares())[3]
    {'square': 9}
    """

    files: PathsLike = ()  # the paths, folders, globs or URLs that it reads
    storage_options: dict[str, Any] | None = None  # for URLs, as fsspec takes them
    file_by_file = False  # its rows are those of each listed file in turn, and depend on no other file

    @lazy
    def listed_paths(self) -> Sequence[str]:
        """The entries of `files` as URLs and absolute paths, which a later `chdir` does not change."""
        return check_paths(self.files) if self.files else []

    @lazy
    def listed_files(self) -> Sequence[SourceFile]:
        """What `files` names and `choose_files` keeps. A pass and its workers have one list, whatever is added."""
        return self.choose_files(expand_paths(list(self.listed_paths), self.storage_options))

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def read(self, rows: Array) -> Mapping[str, Any] | Iterable[Any] | Columns:
        """The rows with these numbers, which come in any order and may repeat: a dict of columns, or a list of rows.

        Both are copied. `Columns` are not, so they must share nothing with one another or with the source.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read")

    def take_columns(self, rows: Array, names: Sequence[str]) -> Mapping[str, Any] | Iterable[Any] | Columns | None:
        """Like `read`, when only these columns are needed, and for many more rows. With None, `read` is used."""
        return None

    def row_bytes(self, rows: Array) -> Array | None:
        """About the memory that each of these rows will take, if that is much and known without reading them."""
        return None

    def opens_slowly(self) -> bool:
        """Whether its length may take long to learn, so that `repr` does not ask until something else has."""
        return False

    def locate(self, row: int) -> tuple[str, int] | None:
        """The file and line, from 1, that errors and `trace` name for a row."""
        return None

    def rows_at(self, path: str, line: int) -> Iterable[int] | None:
        """The rows for which `locate` gives this line of a listed file. With None, `find` asks about every row."""
        return None

    def part(self, rows: Array) -> tuple[Source, Sequence[SourceFile]]:
        """For a source of many small files: one of these rows alone, and the listed files that it is to have.

        A cache is then cut into such parts by what `locate` names, and keeps those that a change leaves as they were.
        """
        raise NotImplementedError


class CustomRows(FileSource, Indexed, stored_as="CustomRows"):
    def __init__(self, source: Source) -> None:
        self.source, self.listed, self.is_partition = source, None, False
        self.paths = check_paths(source.files) if source.files else []
        self.storage_options = source.storage_options if any(map(is_url, self.paths)) else None
        self.counts = Counts()
        self.traits = Traits(user_code=not source.is_pure, sized=type(source).row_bytes is not Source.row_bytes)

    def _noting(self, **attributes: Any) -> Source:
        counts = self.counts  # not `self`, which would then outlive its pipe

        def on_note(kind: str, path: str, line: int, message: str, count: int) -> None:
            counts.add(kind, count, (path, line), log=message)

        return self.source.replaced(_on_note=on_note, listed_paths=self.paths, **attributes)

    def list_now(self) -> list[SourceFile]:
        return list(ask(self._noting(), "choose_files", super().list_now()))

    @lazy
    def opened(self) -> Source:
        """A copy, so that what it opens is opened again when the files change."""
        return self._noting(listed_files=self.files)

    def uncounted(self, listener: Listener, skip_faults: bool = False) -> CustomRows:
        return self  # a copy would open everything again, and a place counts only once anyway

    @property
    def length(self) -> int:
        self._length = len(self.opened)
        return self._length

    @lazy
    def _length(self) -> int | None:
        return None  # until it has been asked for

    @property
    def opens_every_file(self) -> bool:  # type: ignore[override]
        return type(self.source).opens_slowly is Source.opens_slowly

    def opens_slowly(self) -> bool:
        return self._length is None and ask(self.opened, "opens_slowly")

    def row_bytes(self, rows: Array, epoch: int) -> Array | None:
        return ask(self.opened, "row_bytes", rows)

    def take(self, rows: Array, epoch: int) -> Columns:
        columns = self._read(lambda: self.opened.read(rows.copy()), rows, epoch)
        if columns is None:
            raise TypeError(f"{self.label()} returned None from read()")
        return columns

    def take_columns(self, rows: Array, epoch: int, names: Sequence[str]) -> Columns:
        columns = self._read(lambda: ask(self.opened, "take_columns", rows.copy(), list(names)), rows, epoch)
        if columns is None:
            return super().take_columns(rows, epoch, names)
        return columns.keep(name for name in names if name in columns)

    def _read(self, read: Callable[[], Any], rows: Array, epoch: int) -> Columns | None:
        try:
            if (found := read()) is None:
                return None
            if not isinstance(found, Columns):
                found = copy_row(found if isinstance(found, Mapping) else list(found))
                found = batch_to_columns(found) if isinstance(found, Mapping) else Columns.from_rows(found)
            if len(found) != len(rows):
                raise RowError(f"{self.label()} returned {len(found)} rows for {len(rows)}")
        except RowError as error:
            raise self.fault(error, rows, epoch) from None
        except Exception as error:
            if len(rows) and not names_a_file(error, self.files):
                first = self.describe(int(rows[0]), epoch)
                annotate(error, f"in {self.label()}, at {'or after ' * (len(rows) > 1)}{first}")
            raise
        return found

    def trace(self, row: int, epoch: int) -> list[Span]:
        file, line = self.opened.locate(row) or (None, None)
        return [Span(file, line, self.piece_start + row)]

    def sought_rows(self, search: Search) -> Array | None:
        if type(self.source).rows_at is Source.rows_at:
            return None
        paths = {file.path for file in self.files if search.is_file(file.path)}
        found = [ask(self.opened, "rows_at", path, search.line) for path in paths]
        return None if any(rows is None for rows in found) else np.array([r for rows in found for r in rows], np.int64)

    def declared(self, name: str, guess: bool) -> Role | None:
        return self.source.roles.get(name)

    def column_names(self) -> Collection[str] | None:
        is_known = type(self.source).column_names is not Source.column_names
        return ask(self.opened, "column_names") if is_known else None

    def label(self) -> str:
        return ask(self.source, "label", self.shown_paths() if self.paths else "") or f"{type(self.source).__name__}()"

    @lazy
    def identity(self) -> str:
        if not self.source.keyed_by_name:
            return describe_files(self.files)
        # Below the folder that they share, which may be moved.
        start = len(shared_folder([file.path for file in self.files]))
        names = "\0".join(f"{file.path[start:]}\0{file.size}" for file in self.files)
        return f"{len(self.files)} files, names and sizes {xxhash.xxh3_64_hexdigest(os.fsencode(names))[:8]}"

    @property
    def _has_own_settings(self) -> bool:
        """They may come from its files. The default ones are attributes, which reading may change in `opened`."""
        return type(self.source).state_settings is not Source.state_settings

    def order(self) -> str:
        settings = ask(self.opened if self._has_own_settings else self.source, "state_settings")
        content = [self.identity] if self.paths else []
        return f"{type(self.source).__name__}{[self.length, *content, settings]}"

    def key(self) -> Any:
        source = self.source
        if self.storage_options:  # credentials come and go, and the files themselves are in the key
            source = source.replaced(storage_options=None)
        if source.file_by_file or self.is_partition:  # a file's part serves any list of paths that it is in
            source = source.replaced(files=(), storage_options=None)
        settings = [ask(self.opened, "state_settings")] if self._has_own_settings else []
        return source, files_in_key(source, self.files), *settings

    def partitions(self) -> list[Node]:
        return super().partitions() if self.source.file_by_file and self.files else [self]

    @property
    def _has_parts(self) -> bool:
        return inspect.isfunction(part := type(self.source).part) and part is not Source.part

    def piece_cuts(self, rows: int | None) -> list[int]:
        if not self._has_parts:
            return super().piece_cuts(rows)
        places = (self.opened.locate(row) or ("", 0) for row in range(self.length))
        names = (f"{'/'.join(path.rsplit('/', 2)[-2:])} {line}" for path, line in places)
        return cuts_by_name(names, rows or default_rows(self.length, _MOST_PARTS, 8))

    def piece_between(self, start: int, stop: int) -> Indexed:
        part = self.only_rows(np.arange(start, stop))
        return super().piece_between(start, stop) if part is None else part.replaced(piece_start=start)

    def only_rows(self, rows: Array) -> Indexed | None:
        if not self._has_parts:
            return None
        source, files = self.opened.part(rows)
        return self.replaced(source=source, listed=list(files), is_partition=True, piece_start=0)


def names_a_file(error: Exception, files: Sequence[SourceFile]) -> bool:
    """Whether the error begins with its place already."""
    return isinstance(error, DataError) and str(error).startswith(tuple(file.path for file in files))
