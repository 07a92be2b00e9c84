"""Sources and file formats of someone else's: the classes that they derive from, and the nodes that run them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from ..core.batches import batch_to_columns
from ..core.column import copy_row
from ..core.columns import Columns, Span
from ..core.errors import RowError, annotate
from ..core.indexed import Indexed
from ..core.node import Node, Recipe, Traits, lazy
from ..core.pace import ROWS_AT_ONCE, Pacer
from ..core.ragged import Array
from ..core.role import Role
from ..core.stream import in_lists
from ..io.file_format import Block, FileFormat
from ..io.paths import PathsLike, check_paths
from ..io.source_file import SourceFile
from .files import FileSource, FileStream


class Source(Recipe):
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

    files: PathsLike = ()  # the paths, folders or globs that it reads
    roles: Mapping[str, Role] = MappingProxyType({})  # for columns whose role the usual rule would miss

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def read(self, rows: Array) -> Mapping[str, Any] | Iterable[Any]:
        """The rows with these numbers, which come in any order and may repeat: a dict of columns, or a list of rows."""
        raise NotImplementedError(f"{type(self).__name__} must define read")

    def locate(self, row: int) -> tuple[str, int] | None:
        """The file and line, from 1, that errors and `trace` name for a row."""
        return None


def _settings(user: Recipe) -> dict[str, Any]:
    """The attributes that a state must agree on. Not `files`, which may be moved."""
    plain = {name: value for name, value in user.__getstate__().items() if type(value) in (int, float, bool, str)}
    return {name: value for name, value in plain.items() if value != getattr(user, "files", None)}


class CustomRows(FileSource, Indexed, stored_as="CustomRows"):
    traits = Traits(user_code=True)

    def __init__(self, source: Source) -> None:
        self.source, self.storage_options, self.listed, self.is_partition = source, None, None, False
        self.paths = check_paths(source.files) if source.files else []

    @lazy
    def opened(self) -> Source:
        """A copy, so that what it opens is opened again when the files change."""
        return self.source.replaced()

    @property
    def length(self) -> int:
        return len(self.opened)

    def take(self, rows: Array, epoch: int) -> Columns:
        try:
            found = self.opened.read(rows.copy())
            found = copy_row(found if isinstance(found, Mapping) else list(found))
            columns = batch_to_columns(found) if isinstance(found, Mapping) else Columns.from_rows(found)
            if len(columns) != len(rows):
                raise RowError(f"{self.label()} returned {len(columns)} rows for {len(rows)}")
        except RowError as error:
            raise self.fault(error, rows, epoch) from None
        except Exception as error:
            first = self.describe(int(rows[0]), epoch)
            annotate(error, f"in {self.label()}, at {'or after ' * (len(rows) > 1)}{first}")
            raise
        return columns

    def trace(self, row: int, epoch: int) -> list[Span]:
        file, line = self.opened.locate(row) or (None, None)
        return [Span(file, line, row)]

    def declared(self, name: str, guess: bool) -> Role | None:
        return self.source.roles.get(name)

    def label(self) -> str:
        return f"{type(self.source).__name__}()"

    def order(self) -> str:
        content = [self.identity] if self.paths else []
        return f"{type(self.source).__name__}{[self.length, *content, _settings(self.source)]}"

    def key(self) -> Any:
        return self.source, self.files

    partitions = Node.partitions  # cached as a whole, not file by file


class CustomFiles(FileStream, stored_as="CustomFiles"):
    traits = Traits(user_code=True)

    def __init__(self, paths: PathsLike, user: Any, storage_options: dict[str, Any] | None) -> None:
        super().__init__(paths, _CustomFormat(user), storage_options)
        self.user = user

    def declared(self, name: str, guess: bool) -> Role | None:
        return self.user.roles.get(name)

    def key(self) -> Any:
        return self.user, self.files


class _CustomFormat(FileFormat):
    """A mark is the number of rows before the block."""

    def __init__(self, user: Any) -> None:
        super().__init__()
        self.user, self.name = user, type(user).__name__

    def options(self) -> dict[str, Any]:
        return _settings(self.user)

    def read(self, file: SourceFile, mark: Any = None) -> Iterator[Block]:
        done = mark or 0
        with file.open() as raw:
            try:
                remaining = itertools.islice(self.user.read(raw), done, None)
                for rows in in_lists(map(copy_row, remaining), Pacer(ROWS_AT_ONCE)):
                    yield Block(Columns.from_rows(rows), np.arange(done + 1, done + 1 + len(rows)), done)
                    done += len(rows)
            except Exception as error:
                annotate(error, f"in {self.name}, at {file.path}, after {done} rows")
                raise
