"""The names from which others write a source, a file format or a transform. docs/extending.md teaches them.

`Source`, `Format` and `Transform` serve most needs. The rest is for steps that change the order, and for stages that
must not copy tokens: they work on the library's own nodes and columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, BinaryIO

from .core.columns import Columns, Span
from .core.errors import DataError, RowError, check_choice, check_int, import_extra
from .core.indexed import Indexed, Link, Route, Routed
from .core.mapped import as_stream
from .core.node import Node, Recipe, lazy
from .core.ragged import Ragged
from .core.role import Role
from .core.stage import Stage
from .core.stream import Chunk, Context, Stream
from .io.paths import PathsLike
from .pipe import Pipe
from .sources.custom import CustomFiles, Source
from .transforms.custom import Transform

__all__ = [
    "Chunk",
    "Columns",
    "Context",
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
    "Span",
    "Stage",
    "Stream",
    "Transform",
    "as_stream",
    "check_choice",
    "check_int",
    "import_extra",
    "lazy",
    "node_of",
    "node_step",
]


class Format(Recipe):
    """A kind of file that is read from start to end. `format.pipe(paths)` is a stream like that of `read_jsonl`.

    A resume reads the file that it was in again from its start. A cache is keyed as for a `Source`, file by file.

    >>> class Words(Format):
    ...     def read(self, file):
    ...         return ({"word": word.decode()} for line in file for word in line.split())
    >>> next(iter(Words().pipe("notes.txt")))
    {'word': 'one'}
    """

    roles: Mapping[str, Role] = MappingProxyType({})

    def read(self, file: BinaryIO) -> Iterable[Any]:
        """The rows of one open file, as it is stored. Several threads may call this at once."""
        raise NotImplementedError(f"{type(self).__name__} must define read")

    def pipe(self, paths: PathsLike, *, storage_options: dict[str, Any] | None = None) -> Pipe:
        """A stream of the rows of these files, folders, globs or URLs."""
        return Pipe(CustomFiles(paths, self, storage_options))


def node_of(pipe: Pipe) -> Node:
    """The last step of a pipe, whose `traits` say what is known without reading.

    >>> node_of(tl.from_iterable([1, 2]).repeat()).traits.endless
    True
    """
    return pipe._feed.node


def node_step(build: Callable[..., Node], *arguments: Any) -> Callable[[Pipe], Pipe]:
    """A step for `pipe.then` that puts `build(node, *arguments)` on top of the pipe's last node."""
    return lambda pipe: pipe._then(build, *arguments)
