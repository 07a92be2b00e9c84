"""What a file format must provide to be read as a stream."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.columns import Columns
from ..core.node import Recipe
from ..core.ragged import Array

if TYPE_CHECKING:
    from .source_file import SourceFile


class Block(NamedTuple):
    columns: Columns
    lines: Array  # int64: the line, from 1, on which each row starts (or its number, where a format has no lines)
    mark: Any  # JSON: `read(file, mark)` starts again at this block's first row


class FileFormat(Recipe):
    name: str  # the public function, such as "read_jsonl"

    def read(self, file: SourceFile, mark: Any = None) -> Iterator[Block]:
        """The file's rows from `mark` on, in blocks of about a megabyte. Called from several threads at once."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """The arguments that change the rows, as JSON, without those left at their defaults."""
        raise NotImplementedError
