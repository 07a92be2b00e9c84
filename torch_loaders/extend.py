"""The names from which others write a source, a file format or a transform. docs/extending.md teaches them.

`Source`, `Format` and `Transform` serve most needs. The rest is for steps that change the order, and for stages that
must not copy tokens: they work on the library's own nodes and columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from .cache.indexes import stored_indexes
from .core.columns import Columns, Span
from .core.errors import DataError, RowError, check_choice, check_int, import_extra
from .core.indexed import Indexed, Link, Route, Routed
from .core.mapped import as_stream
from .core.node import Node, lazy
from .core.ragged import Ragged
from .core.role import Role
from .core.stage import Stage
from .core.stream import Chunk, Context, Stream
from .formats.tables import read_table
from .io.content import DamagedFile, compression_of, open_content, read_ranges
from .io.file_format import check_columns
from .io.paths import PathsLike, check_paths, files_in
from .io.source_file import SourceFile
from .pipe import Pipe
from .sources.custom import Reading, Source
from .sources.custom_format import CustomFiles
from .transforms.custom import Transform

__all__ = [
    "Chunk",
    "Columns",
    "Context",
    "DamagedFile",
    "DataError",
    "Format",
    "Indexed",
    "Link",
    "Node",
    "PathsLike",
    "Pipe",
    "Ragged",
    "Role",
    "Route",
    "Routed",
    "RowError",
    "Source",
    "SourceFile",
    "Span",
    "Stage",
    "Stream",
    "Transform",
    "as_stream",
    "check_choice",
    "check_columns",
    "check_int",
    "check_paths",
    "compression_of",
    "files_in",
    "import_extra",
    "lazy",
    "node_of",
    "node_step",
    "open_content",
    "read_ranges",
    "read_table",
    "stored_indexes",
]


class Format(Reading):
    """A kind of file that is read from start to end. `format.pipe(paths)` is a stream like that of `read_jsonl`.

    Define `read`, with which a resume reads its file again from the start, or `read_from`. A cache is keyed as for
    a `Source`, file by file.

    >>> class Words(Format):
    ...     def read(self, file):
    ...         return ({"word": word.decode()} for line in file for word in line.split())
    >>> next(iter(Words().pipe("notes.txt")))
    {'word': 'one'}
    """

    def read(self, file: BinaryIO) -> Iterable[Any]:
        """The rows of one open file, as it is stored. Several threads may call this at once."""
        raise NotImplementedError(f"{type(self).__name__} must define read")

    def read_from(self, file: SourceFile, mark: Any) -> Iterable[tuple[Any, int, Any]]:
        """In place of `read`: `(row, line, mark)` for each row from `mark` on, or from the start for None.

        The line, from 1, is what errors and `trace` name. A row's mark is JSON from which to start again at that row.
        """
        raise NotImplementedError

    def pipe(self, paths: PathsLike, *, storage_options: dict[str, Any] | None = None) -> Pipe:
        """A stream of the rows of these files, folders, globs or URLs."""
        has_marks = type(self).read_from is not Format.read_from
        return Pipe(CustomFiles(paths, self, storage_options, has_marks))


def node_of(pipe: Pipe) -> Node:
    """The last step of a pipe, whose `traits` say what is known without reading.

    >>> node_of(tl.from_iterable([1, 2]).repeat()).traits.endless
    True
    """
    return pipe._feed.node


def node_step(build: Callable[..., Node], *arguments: Any) -> Callable[[Pipe], Pipe]:
    """A step for `pipe.then` that puts `build(node, *arguments)` on top of the pipe's last node."""
    return lambda pipe: pipe._then(build, *arguments)
