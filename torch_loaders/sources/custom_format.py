"""The stream that runs someone else's `Format`."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from ..core.column import copy_row
from ..core.columns import Columns
from ..core.errors import annotate
from ..core.node import Traits, lazy
from ..core.pace import ROWS_AT_ONCE, Pacer
from ..core.role import Role
from ..core.stream import in_lists
from ..io.file_format import Block, FileFormat
from ..io.paths import PathsLike
from ..io.source_file import SourceFile
from .custom import ask, files_in_key, names_a_file
from .files import FileStream


class CustomFiles(FileStream, stored_as="CustomFiles"):
    format: _CustomFormat

    def __init__(self, paths: PathsLike, user: Any, storage_options: dict[str, Any] | None, has_marks: bool) -> None:
        super().__init__(paths, (_MarkingFormat if has_marks else _CustomFormat)(user), storage_options)
        self.user, self.traits = user, Traits(user_code=not user.is_pure)

    def list_now(self) -> list[SourceFile]:
        return list(ask(self.format.noting, "choose_files", super().list_now()))

    def declared(self, name: str, guess: bool) -> Role | None:
        return self.user.roles.get(name)

    def column_names(self) -> Collection[str] | None:
        return ask(self.user, "column_names")

    def label(self) -> str:
        return ask(self.user, "label", self.shown_paths()) or super().label()

    def key(self) -> Any:
        return self.user, files_in_key(self.user, self.files)


class _CustomFormat(FileFormat):
    """A mark is the number of rows before the block."""

    def __init__(self, user: Any) -> None:
        super().__init__()
        self.user, self.name = user, type(user).__name__

    def options(self) -> dict[str, Any]:
        return ask(self.user, "state_settings")

    @lazy
    def noting(self) -> Any:
        """A copy of the user's format, whose notes come here."""

        def on_note(kind: str, path: str, line: int, message: str, count: int) -> None:
            if message and self.listener:
                self.listener(kind, message)
            elif not self.listener:
                self.counts.add(kind, count, (path, line), log=message)

        goes_on = self.on_error == "skip" and hasattr(self.user, "on_error")  # a check wants to hear of every fault
        return self.user.replaced(_on_note=on_note, **({"on_error": "skip"} if goes_on else {}))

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


class _MarkingFormat(_CustomFormat):
    """A mark is the user's own, of the block's first row."""

    def read(self, file: SourceFile, mark: Any = None) -> Iterator[Block]:
        last = 0
        try:
            found = ((copy_row(row), line, at) for row, line, at in self.noting.read_from(file, mark))
            for some in in_lists(found, Pacer(ROWS_AT_ONCE)):
                rows, lines, marks = zip(*some, strict=True)
                yield Block(Columns.from_rows(list(rows)), np.array(lines, np.int64), marks[0])
                last = lines[-1]
        except Exception as error:
            if not names_a_file(error, [file]):
                annotate(error, f"in {self.name}, at {file.path}" + f", after line {last}" * bool(last))
            raise
