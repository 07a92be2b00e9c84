"""JSON Lines, and JSON files that hold an array of objects."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from ...core.columns import Columns
from ...core.errors import DataError
from ...io.compression import Damaged
from ...io.file_format import Block, changed_options, check_columns
from ...io.text_file import TextFile, TextFormat
from .document import Document, is_document
from .rows import (
    BadJson,
    FastParser,
    is_exact,
    is_plain,
    may_hold_surrogates,
    parse_exactly,
    to_row,
    without_surrogates,
)


class JsonLines(TextFormat):
    name = "read_jsonl"

    def __init__(self, columns: Any = None, on_error: str = "raise", encoding: str | None = None) -> None:
        super().__init__(on_error, encoding)
        self.columns = check_columns(columns)

    def options(self) -> dict[str, Any]:
        return changed_options(
            columns=(self.columns, None), on_error=(self.on_error, "raise"), encoding=(self.encoding, None)
        )

    def parse(self, text: TextFile, mark: Any) -> Iterator[Block]:
        if is_document(text.head):
            yield from _gather(self._document_rows(text, mark))
            return
        parser = FastParser(self.columns)
        for block in text.blocks(mark, self):
            if block.data.isspace():
                continue
            lines = block.split()
            numbers = np.arange(block.first, block.first + len(lines))
            if any(map(bytes.isspace, lines)):
                filled = np.flatnonzero(~np.fromiter(map(bytes.isspace, lines), bool, len(lines)))
                lines, numbers = [lines[index] for index in filled.tolist()], numbers[filled]
            values = parser.parse(lines)
            if (columns := self._all_at_once(values)) is not None:
                yield Block(columns, numbers, block.mark())
            else:
                rows = self._one_by_one(text.path, zip(numbers.tolist(), lines, values, strict=True))
                yield from _gather(chain([block.mark()], rows))

    def _all_at_once(self, values: list[Any]) -> Columns | None:
        """The rows, unless one needs a closer look."""
        if set(map(type, values)) != {dict}:
            return None
        if self.columns is not None:
            try:
                values = [{name: value[name] for name in self.columns} for value in values]
            except KeyError:
                return None
        columns = Columns.from_rows(values)
        return columns if is_exact(columns) else None

    def _one_by_one(self, path: str, parsed: Iterable[tuple[int, bytes, Any]]) -> Iterator[Any]:
        for number, line, value in parsed:
            try:
                if value is not None and is_plain(list((row := to_row(value, self.columns)).values())):
                    yield number, row
                    continue
                # Files joined with `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
                source = line.decode(errors="surrogatepass").strip("\ufeff\x1a")
                if source and not source.isspace():
                    yield number, self._finish(path, number, parse_exactly(source), source)
            except BadJson as error:
                self.bad_row(path, number, str(error))
            except UnicodeDecodeError as error:
                self.bad_text(path, number, error)

    def _finish(self, path: str, line: int, value: Any, source: str) -> dict[str, Any]:
        row = to_row(value, self.columns)
        if may_hold_surrogates(source) and (repaired := without_surrogates(row)) != row:
            self.note("repaired_rows", path, line, f"{path}, line {line}: put U+FFFD for a lone surrogate")
            return repaired
        return row

    def _document_rows(self, text: TextFile, mark: Any) -> Iterator[Any]:
        try:
            for value, source, line, start in Document(text, mark):
                if start:
                    yield start
                try:
                    if not source.isascii():
                        source.encode(errors="surrogateescape").decode()
                    yield line, self._finish(text.path, line, value, source)
                except BadJson as error:
                    self.bad_row(text.path, line, str(error))
                except UnicodeDecodeError as error:
                    self.bad_text(text.path, line, error)
        except BadJson as error:  # with no line ends to go by, there is no telling where the next row starts
            self.bad_file(text.path, str(error), f", line {text.line}")


def _gather(events: Iterable[Any]) -> Iterator[Block]:
    """Blocks from `(line, row)` tuples, a new one at each mark (a list). Rows before an error come before it."""
    mark = None
    pairs: list[Any] = []

    def block() -> Iterator[Block]:
        if pairs:
            numbers, rows = zip(*pairs, strict=True)
            yield Block(Columns.from_rows(list(rows)), np.array(numbers, np.int64), mark)

    try:
        for event in events:
            if type(event) is tuple:
                pairs.append(event)
            else:
                yield from block()
                mark, pairs = event, []
    except (DataError, Damaged):
        yield from block()
        raise
    yield from block()
