"""A CSV file's rows as lists of cells, with the line on which each starts."""

from __future__ import annotations

import io
from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from ...core.errors import DataError
from ...io import text_file
from ...io.compression import Damaged
from ...io.text_file import Lines, TextFile, TextFormat, decode, over_limit
from .header import MAX_CELL_CHARS, QUOTE_ADVICE, Header, csv_module


class Cells(NamedTuple):
    """The rows that start in one block of lines."""

    flat: list[str]  # row after row: a list for each row would keep the garbage collector busy
    widths: list[int]
    lines: list[int]
    mark: Any
    maybe_undecodable: bool

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        bounds = pairwise(accumulate(self.widths, initial=0))
        return zip(self.lines, (self.flat[start:stop] for start, stop in bounds), strict=True)


class CellReader:
    """Runs the parser over a file's blocks of lines. A quoted cell may span any number of them."""

    def __init__(self, text: TextFile, header: Header, faults: TextFormat) -> None:
        self.text, self.header, self.faults = text, header, faults
        self.block = Lines(b"", 0, 0)  # the one that the parser is in
        self.line = 0  # on which the next or unfinished row starts
        self.open_bytes = 0  # in the blocks that the unfinished row has run through
        self.undecodable_until = 0  # a line

    def read(self, mark: Any) -> Iterator[Cells]:
        base = self.line = self.text.start(mark)[1]
        reader = csv_module().reader(chain.from_iterable(self._lines(mark)), **self.header.dialect)
        while True:
            flat: list[str] = []
            widths, lines, failure, start, at_end = [], [], None, self.line, False
            try:
                for cells in reader:
                    if cells:
                        flat += cells
                        widths.append(len(cells))
                        lines.append(self.line)
                    self.line = base + reader.line_num
                    if self.block.first > start:
                        break
                else:
                    at_end = True
            except (csv_module().Error, Damaged, DataError) as error:
                failure = error
            if flat:
                yield Cells(flat, widths, lines, mark, start < self.undecodable_until)
            if at_end:
                return
            if failure:
                self._skip_row(failure, base + reader.line_num)
            mark, self.open_bytes = self.block.mark(self.line - self.block.first), 0

    def _skip_row(self, error: Exception, next_line: int) -> None:
        """Reports the row that the parser refused. Raises if reading cannot go on after it."""
        if isinstance(error, Damaged | DataError):
            raise error
        span = f" (the row runs to line {next_line - 1})" if next_line - 1 > self.line else ""
        # The parser tells its errors apart by their words alone. After these two, no one knows where a row starts.
        if "field limit" in str(error):
            raise Damaged(f"a cell is longer than the limit of {MAX_CELL_CHARS:,} characters{span}", self.line)
        if "end of data" in str(error):
            raise Damaged(f"a quote is never closed{span}; {QUOTE_ADVICE}", self.line)
        cause = f"a quote is out of place{span}; {QUOTE_ADVICE}"
        if "new-line" in str(error):
            cause = f"a carriage return stands in a cell that is not quoted{span}"
        self.faults.bad_row(self.text.path, self.line, cause)
        self.line = next_line

    def _lines(self, mark: Any) -> Iterator[list[str]]:
        expected = self.line
        for block in self.text.blocks(mark, self.faults):
            if self.open_bytes > text_file.MAX_LINE_BYTES:
                raise Damaged(f"the row in line {self.line} is {over_limit()}; a quote may be left open")
            self.open_bytes += len(block.data)
            try:
                lines = split_lines(decode(block.data)) or ["\n"]
            except UnicodeDecodeError:
                lines = split_lines(decode(block.data, "surrogateescape"))
                self.undecodable_until = block.first + len(lines)
            # Blank lines stand in for the header and for lines too long to read, so that the parser's count holds.
            before = min(max(self.header.data_line - block.first, 0), len(lines))
            lines[:before] = ["\n"] * before
            yield ["\n"] * (block.first - expected)
            self.block, expected = block, block.first + len(lines)
            yield lines


def split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="\n").readlines()
