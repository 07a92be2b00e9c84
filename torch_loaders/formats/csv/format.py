"""CSV, TSV and their relatives."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...core.columns import Columns
from ...core.errors import DataError, check_int
from ...io.compression import Damaged
from ...io.file_format import Block, changed_options, check_columns
from ...io.text_file import TextFile, TextFormat, check_decoded, decode
from .cells import CellReader, Cells, split_lines
from .header import SampleRow, find_header, sample_rows
from .values import ColumnType, first_non_number, infer_type


class _Table(NamedTuple):
    """What the first megabyte of a file says about its columns."""

    path: str
    header: list[str]
    delimiter: str
    wanted: dict[str, tuple[int, ColumnType]]  # by name: position and type
    unnamed: list[int]  # columns without a name or a value so far, as spreadsheets leave them


class Csv(TextFormat):
    name = "read_csv"
    quotes_line_ends = True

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
    ) -> None:
        super().__init__(on_error, encoding)
        if not (types is None or types is str or isinstance(types, Mapping)):
            raise TypeError(f"types must be str, or a dict such as {{'label': int}}, not {types!r}")
        self.all_text = types is str
        self.types: dict[str, type] = dict(types) if isinstance(types, Mapping) else {}
        if wrong := [kind for kind in self.types.values() if kind not in (str, int, float, bool)]:
            raise ValueError(f"a column's type must be str, int, float or bool, not {wrong[0]!r}")
        if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError(f"delimiter must be one character, and no quote or line end, not {delimiter!r}")
        self.columns = check_columns(columns)
        self.delimiter = delimiter
        self.quoted = bool(quoted)
        self.names = check_columns(names, "names")
        self.header_line = None if header_line is None else check_int("header_line", header_line, 1)

    def options(self) -> dict[str, Any]:
        return changed_options(
            columns=(self.columns, None),
            on_error=(self.on_error, "raise"),
            types=("str" if self.all_text else {name: kind.__name__ for name, kind in self.types.items()}, {}),
            delimiter=(self.delimiter, None),
            quoted=(self.quoted, True),
            names=(self.names, None),
            header_line=(self.header_line, None),
            encoding=(self.encoding, None),
        )

    def parse(self, text: TextFile, mark: Any) -> Iterator[Block]:
        head = text.head if text.head_is_whole else text.head[: text.head.rfind(b"\n") + 1]
        lines = split_lines(decode(head, "surrogateescape"))
        header = find_header(lines, self.delimiter, self.quoted, self.header_line, self.names)
        if header is None:
            if not text.head_is_whole:
                raise Damaged("the first megabyte holds no header")
            return
        sample = sample_rows(lines, header.dialect, header.data_line)
        table = self._table(text.path, header.names, header.dialect["delimiter"], sample)
        if header.title_lines and not mark:
            message = f"{text.path}: took line {header.title_lines + 1} as the header; header_line= chooses another"
            self.note("titled_files", text.path, 0, message)
        for cells in CellReader(text, header, self).read(mark):
            if (columns := _all_at_once(table, cells)) is not None:
                yield Block(columns, np.array(cells.lines, np.int64), cells.mark)
            else:
                yield from self.row_by_row(text.path, cells.rows(), functools.partial(self._row, table), cells.mark)

    def _table(self, path: str, header: list[str], delimiter: str, sample: Iterable[SampleRow]) -> _Table:
        rows = [row for row in sample if len(row.cells) == len(header) and row.cells != header]
        samples = list(zip(*(row.cells for row in rows), strict=True)) or [()] * len(header)
        unnamed = [index for index, name in enumerate(header) if not name and not "".join(samples[index]).strip()]
        places = {}
        for index, name in enumerate(header):
            if index not in unnamed:
                name = name or f"column_{index + 1}"
                places[name + "_" * (name in places or name in header[index + 1 :])] = index
        if absent := [name for name in [*(self.columns or ()), *self.types] if name not in places]:
            raise DataError(f"{path}: no column {absent[0]!r} (the header has {list(places)!r:.300})")
        wanted = {}
        for name in self.columns or places:
            declared = str if self.all_text else self.types.get(name)
            try:
                kind = infer_type(samples[places[name]], declared, delimiter)
            except ValueError as error:
                raise DataError(
                    f"{path}: in column {name!r}, {error} may be a decimal or thousands; "
                    f"pass types={{{name!r}: float}} for decimals, or types={{{name!r}: str}} to keep the text"
                ) from None
            if kind == ColumnType(str) and (odd := first_non_number(samples[places[name]])) is not None:
                line, cell = rows[odd].first, samples[places[name]][odd]
                message = f"{path}, line {line}: {cell!r:.60} is no plain number, so column {name!r} is read as text"
                self.note("mixed_columns", path, places[name], f"{message}; types= settles it")
            wanted[name] = (places[name], kind)
        return _Table(path, header, delimiter, wanted, unnamed)

    def _row(self, table: _Table, line: int, cells: list[str]) -> dict[str, Any] | None:
        header = table.header
        joined = " ".join(cells)
        if not joined.strip().strip("\x1a") and not (cells == [""] and len(header) == 1):  # `""` is an empty text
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


def _all_at_once(table: _Table, cells: Cells) -> Columns | None:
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
