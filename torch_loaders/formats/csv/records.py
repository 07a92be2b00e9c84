"""A CSV file's records as lists of cells, with the line on which each starts."""

from __future__ import annotations

import io
from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from ...core.errors import DataError
from ...io import text_file
from ...io.compression import Damaged
from ...io.text_file import Lines, TextFile, TextFormat, decode, over_limit
from .layout import QUOTE_ADVICE, Layout, csv_module

_ENDS_OPEN, _TOO_LONG = "end of data", "field limit"  # the parser tells its errors apart by their words alone


class Batch(NamedTuple):
    cells: list[str]  # row after row: a list for each row would keep the garbage collector busy
    widths: list[int]
    numbers: list[int]
    mark: Any
    suspect: bool  # it may hold bytes that could not be decoded

    def rows(self) -> Iterator[list[str]]:
        return (self.cells[start:stop] for start, stop in pairwise(accumulate(self.widths, initial=0)))


class Records:
    """Runs the parser over a file's blocks of lines. A quoted cell may span any number of them."""

    def __init__(self, text: TextFile, layout: Layout, faults: TextFormat) -> None:
        self.text, self.layout, self.faults = text, layout, faults
        self.block = Lines(b"", 0, 0)  # the one that the parser is in
        self.open_bytes = 0  # in the blocks that the open record has run through
        self.open_line = 0
        self.suspect_until = 0

    def batches(self, mark: Any) -> Iterator[Batch]:
        base = number = self.text.start(mark)[1]
        reader = csv_module().reader(chain.from_iterable(self._lines(mark)), **self.layout.dialect)
        while True:
            flat: list[str] = []
            widths, numbers = [], []
            failure: Exception | None = None
            self.open_line = start = number
            try:
                for cells in reader:
                    if cells:
                        flat += cells
                        widths.append(len(cells))
                        numbers.append(number)
                    self.open_line = number = base + reader.line_num
                    if self.block.first > start:
                        break
                else:
                    failure = StopIteration()
            except (csv_module().Error, Damaged, DataError) as error:
                failure = error
            if flat:
                yield Batch(flat, widths, numbers, mark, start < self.suspect_until)
            if isinstance(failure, StopIteration):
                return
            if isinstance(failure, Damaged | DataError):
                raise failure
            if failure:
                cause = _explain(failure, number, base + reader.line_num - 1)
                if _ENDS_OPEN in str(failure) or _TOO_LONG in str(failure):  # no telling where the next row starts
                    self.faults.bad_file(self.text.path, cause, f", line {number}")
                    return
                self.faults.bad_row(self.text.path, number, cause)
                number = base + reader.line_num
            mark = self.block.mark(number - self.block.first)
            self.open_bytes = 0

    def _lines(self, mark: Any) -> Iterator[list[str]]:
        expected = self.text.start(mark)[1]
        for block in self.text.blocks(mark, self.faults):
            if self.open_bytes > text_file.MAX_LINE_BYTES:
                raise Damaged(f"the row in line {self.open_line} is {over_limit()}; a quote may be left open")
            data = block.data
            self.open_bytes += len(data)
            try:
                lines = split_lines(decode(data)) or ["\n"]
            except UnicodeDecodeError:
                lines = split_lines(decode(data, "surrogateescape"))
                self.suspect_until = block.first + len(lines)
            # Blank lines stand in for the header and for lines too long to read, so that the parser's count holds.
            before = min(max(self.layout.first_line - block.first, 0), len(lines))
            lines[:before] = ["\n"] * before
            yield ["\n"] * (block.first - expected)
            self.block, expected = block, block.first + len(lines)
            yield lines


def split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="\n").readlines()


def _explain(error: Exception, first: int, last: int) -> str:
    span = f" (the row runs to line {last})" if last > first else ""
    if _TOO_LONG in str(error):
        return f"a cell is longer than the limit of {csv_module().field_size_limit():,} characters{span}"
    if "new-line" in str(error):
        return f"a carriage return stands in a cell that is not quoted{span}"
    what = "never closed" if _ENDS_OPEN in str(error) else "out of place"
    return f"a quote is {what}{span}; {QUOTE_ADVICE}"
