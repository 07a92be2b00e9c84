"""JSON Lines, and JSON files that hold an array of objects."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from ...core.columns import Columns
from ...io.file_format import Block, changed_options, check_columns
from ...io.text_file import TextFile, TextFormat, check_decoded
from .document import Document, Value, is_document
from .rows import check_row, is_exact, is_plain, may_hold_surrogates, parse_exactly, parse_quickly, without_surrogates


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
            value_to_row = functools.partial(self._value_to_row, text.path)
            for start, found in groupby(Document(text, mark), lambda value: value.mark):
                yield from self.row_by_row(text.path, ((value.line, value) for value in found), value_to_row, start)
            return
        for block in text.blocks(mark, self):
            if block.data.isspace():
                continue
            lines = block.split()
            numbers = np.arange(block.first, block.first + len(lines))
            if any(map(bytes.isspace, lines)):
                filled = np.flatnonzero(~np.fromiter(map(bytes.isspace, lines), bool, len(lines)))
                lines, numbers = [lines[index] for index in filled.tolist()], numbers[filled]
            values = parse_quickly(lines, self.columns)
            if (columns := self._all_at_once(values)) is not None:
                yield Block(columns, numbers, block.mark())
            else:
                items = zip(numbers.tolist(), zip(lines, values, strict=True), strict=True)
                yield from self.row_by_row(
                    text.path, items, functools.partial(self._line_to_row, text.path), block.mark()
                )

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

    def _line_to_row(self, path: str, line: int, item: tuple[bytes, Any]) -> dict[str, Any] | None:
        data, value = item
        if value is not None and is_plain(list((row := check_row(value, self.columns)).values())):
            return row
        # Files joined with `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
        source = data.decode(errors="surrogatepass").strip("\ufeff\x1a")
        return self._repaired(path, line, parse_exactly(source), source) if source.strip() else None

    def _value_to_row(self, path: str, line: int, item: Value) -> dict[str, Any]:
        check_decoded(item.source)
        return self._repaired(path, line, item.value, item.source)

    def _repaired(self, path: str, line: int, value: Any, source: str) -> dict[str, Any]:
        row = check_row(value, self.columns)
        if may_hold_surrogates(source) and (repaired := without_surrogates(row)) != row:
            self.note("repaired_rows", path, line, f"{path}, line {line}: put U+FFFD for a lone surrogate")
            return repaired
        return row
