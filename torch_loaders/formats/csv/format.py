"""CSV, TSV and their relatives."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from ...core.columns import Columns
from ...core.errors import DataError, check_int
from ...io import text_file
from ...io.compression import Damaged
from ...io.file_format import Block, check_columns
from ...io.source_file import Review, SourceFile
from ...io.text_file import Doubt, Lines, TextFile, TextFormat, check_decoded, decode, over_limit
from .doubts import Table, check_agreement, check_one_row
from .header import MAX_CELL_CHARS, QUOTE_ADVICE, Header, SampleRow, csv_module, find_header, sample_rows
from .values import NUMBER, ColumnType, first_non_number, infer_type

_JUDGED_ROWS = 200


class _Start(NamedTuple):
    header: Header
    table: Table
    rows: list[SampleRow]  # of the first megabyte


class Csv(TextFormat):
    name = "read_csv"
    quotes_line_ends = True
    files: Sequence[SourceFile] = ()  # all of the pipe's

    def __init__(
        self,
        columns: Any = None,
        on_error: str = "raise",
        types: Any = None,
        delimiter: str | None = None,
        quoted: bool = True,
        names: Any = None,
        header_line: int | None = None,
        encoding: str | None = None,
        multiline: bool = False,
    ) -> None:
        super().__init__(on_error, encoding)
        if not (types is None or types is str or isinstance(types, Mapping)):
            raise TypeError(f"types must be str, or a dict such as {{'label': int}}, not {types!r}")
        self.declared: dict[str, type] = dict(types) if isinstance(types, Mapping) else {}
        if wrong := [kind for kind in self.declared.values() if kind not in (str, int, float, bool)]:
            raise ValueError(f"a column's type must be str, int, float or bool, not {wrong[0]!r}")
        if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError(f"delimiter must be one character, and no quote or line end, not {delimiter!r}")
        self.types = "str" if types is str else {name: kind.__name__ for name, kind in self.declared.items()} or None
        self.columns = check_columns(columns)
        self.delimiter = delimiter
        self.quoted = bool(quoted)
        self.names = check_columns(names, "names")
        self.header_line = None if header_line is None else check_int("header_line", header_line, 1)
        self.multiline = bool(multiline)
        self.first: list[Table | None] = []  # filled once, and shared with the copies that read one file each

    def options(self) -> dict[str, Any]:
        """`multiline` changes no row: it only allows what would be refused."""
        return {name: value for name, value in super().options().items() if name != "multiline"}

    def among(self, files: Sequence[SourceFile]) -> Self:
        return self.replaced(files=files, first=[])

    def review(self, file: SourceFile) -> Review:
        return Review(self._doubts, repr([self.multiline, *(each.stamp for each in self.files[:4])]))

    def _quiet(self) -> Self:
        return self.replaced(listener=lambda kind, message: None)

    def _doubts(self, file: SourceFile) -> str:
        """Of the first megabyte. They give a cached file a new key, so that it is read again, and refused."""
        with file.open() as raw:
            try:
                if start := self._quiet()._start(TextFile(raw, file.path, self.encoding, True)):
                    check = self._checked(start)
                    for row in start.rows:
                        if row.last > row.first and row.cells:
                            check(row.cells, row.first)
            except Doubt:
                return "in doubt"
            except Damaged:  # reading reports it
                pass
        return ""

    def _start(self, text: TextFile) -> _Start | None:
        head = text.head if text.head_is_whole else text.head[: text.head.rfind(b"\n") + 1]
        lines = split_lines(decode(head, "surrogateescape"))
        header = find_header(lines, self.delimiter, self.quoted, self.header_line, self.names)
        if header is None:
            if not text.head_is_whole:
                raise Damaged("the first megabyte holds no header")
            return None
        rows = list(sample_rows(lines, header.dialect, header.data_line))
        return _Start(header, self._table(text.path, header.names, header.dialect["delimiter"], rows), rows)

    def _first_table(self) -> Table | None:
        """Of the first file that has rows. Every reader compares with the same one, whichever files are its own."""
        for file in self.files:
            with file.open() as raw, contextlib.suppress(Damaged, Doubt):  # its own reader reports these
                if (start := self._quiet()._start(TextFile(raw, file.path, self.encoding, True))) and start.rows:
                    return start.table
        return None

    def _checked(self, start: _Start) -> Callable[[list[str], int], None]:
        """Compares the file with the first, and returns the check for its rows of several lines."""
        table = start.table
        if self.files and table.path != self.files[0].path:
            self.first[:] = self.first or [self._first_table()]
            if first := self.first[0]:
                compared = table if start.rows else table._replace(wanted={})
                check_agreement(compared, first, not (self.names or self.header_line))
        if self.multiline:
            return lambda cells, line: None
        rows = [row.cells for row in start.rows[:_JUDGED_ROWS] if len(row.cells) == len(table.header)]
        columns = enumerate(zip(*rows, strict=True))
        numeric = [index for index, cells in columns if all(map(NUMBER.fullmatch, map(str.strip, cells)))]
        return functools.partial(check_one_row, table, numeric)

    def parse(self, text: TextFile, mark: Any) -> Iterator[Block]:
        if (start := self._start(text)) is None:
            return
        header, table, check = start.header, start.table, self._checked(start)
        del start  # a megabyte of cells
        if header.title_lines and not mark:
            message = f"{text.path}: took line {header.title_lines + 1} as the header; header_line= chooses another"
            self.note("titled_files", text.path, 0, message)
        for cells in CellReader(text, header, self, check).read(mark):
            if (columns := _all_at_once(table, cells)) is not None:
                yield Block(columns, np.array(cells.lines, np.int64), cells.mark)
            else:
                yield from self.row_by_row(text.path, cells.rows(), functools.partial(self._row, table), cells.mark)

    def _table(self, path: str, header: list[str], delimiter: str, sample: list[SampleRow]) -> Table:
        rows = [row for row in sample if len(row.cells) == len(header) and row.cells != header]
        samples = list(zip(*(row.cells for row in rows), strict=True)) or [()] * len(header)
        unnamed = [index for index, name in enumerate(header) if not name and not "".join(samples[index]).strip()]
        places = {}
        for index, name in enumerate(header):
            if index not in unnamed:
                name = name or f"column_{index + 1}"
                places[name + "_" * (name in places or name in header[index + 1 :])] = index
        if absent := [name for name in [*(self.columns or ()), *self.declared] if name not in places]:
            raise Doubt(f"no column {absent[0]!r} (the header has {list(places)!r:.300})")
        wanted = {}
        for name in self.columns or places:
            declared = str if self.types == "str" else self.declared.get(name)
            try:
                kind = infer_type(samples[places[name]], declared, delimiter)
            except ValueError as error:
                raise Doubt(
                    f"in column {name!r}, {error} may be a decimal or thousands; "
                    f"pass types={{{name!r}: float}} for decimals, or types={{{name!r}: str}} to keep the text"
                ) from None
            if kind == ColumnType(str) and (odd := first_non_number(samples[places[name]])) is not None:
                line, cell = rows[odd].first, samples[places[name]][odd]
                message = f"{path}, line {line}: {cell!r:.60} is no plain number, so column {name!r} is read as text"
                self.note("mixed_columns", path, places[name], f"{message}; types= settles it")
            wanted[name] = (places[name], kind)
        return Table(path, header, delimiter, wanted, unnamed)

    def _row(self, table: Table, line: int, cells: list[str]) -> dict[str, Any] | None:
        header = table.header
        joined = " ".join(cells)
        if not joined.strip().strip("\x1a") and not (cells == [""] and len(header) == 1):  # `""` is an empty text
            self.count("blank_rows", table.path, line)
            return None
        check_decoded(joined)
        if cells == header and len(header) > 1:  # files joined with `cat`
            self.note("repeated_headers", table.path, line, f"{table.path}, line {line}: passed a second header")
            return None
        beyond = [cells[index] for index in table.unnamed if index < len(cells)] + cells[len(header) :]
        needed = max(set(range(len(header))) - set(table.unnamed)) + 1 if len(cells) < len(header) else 0
        if len(cells) < needed or "".join(beyond).strip():
            raise ValueError(
                f"expected {len(header) - len(table.unnamed)} cells separated by {table.delimiter!r}, "
                f"found {len(cells)}: {table.delimiter.join(cells)!r:.80}"
                + ("; if the header was misjudged, pass delimiter= or header_line=" if len(header) == 1 else "")
            )
        return {name: kind.convert(cells[index], name) for name, (index, kind) in table.wanted.items()}


def _all_at_once(table: Table, cells: Cells) -> Columns | None:
    """The rows, unless one needs a closer look."""
    width = len(table.header)
    if cells.maybe_undecodable or set(cells.widths) != {width}:
        return None
    columns = [cells.flat[index::width] for index in range(width)]
    maybe_header = all(name in column for name, column in zip(table.header, columns, strict=True))
    maybe_blank = not any(all(map(str.strip, column)) for column in columns)
    if maybe_header or maybe_blank or any(any(columns[index]) for index in table.unnamed):
        return None
    try:
        stored = {name: kind.convert_all(columns[index]) for name, (index, kind) in table.wanted.items()}
    except ValueError:
        return None
    return Columns(stored, len(cells.lines))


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

    def __init__(
        self, text: TextFile, header: Header, faults: TextFormat, check: Callable[[list[str], int], None]
    ) -> None:
        self.text, self.header, self.faults = text, header, faults
        self.check = check  # for a row of several lines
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
                        if base + reader.line_num > self.line + 1:
                            self.check(cells, self.line)
                        flat += cells
                        widths.append(len(cells))
                        lines.append(self.line)
                    self.line = base + reader.line_num
                    if self.block.first > start:
                        break
                else:
                    at_end = True
            except (csv_module().Error, Damaged, Doubt, DataError) as error:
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
        if isinstance(error, Damaged | Doubt | DataError):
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
