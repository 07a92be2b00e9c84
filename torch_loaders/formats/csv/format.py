"""CSV, TSV and their relatives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...core.columns import Columns
from ...core.errors import DataError, check_int
from ...io.compression import Damaged
from ...io.file_format import Block, changed_options, check_columns
from ...io.text_file import TextFile, TextFormat, decode
from .layout import Layout, find_layout, sample_records
from .records import Batch, Records, split_lines
from .values import ColumnType, infer_type, spoiler


class _Table(NamedTuple):
    path: str
    layout: Layout
    wanted: dict[str, tuple[int, ColumnType]]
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
        layout = find_layout(lines, self.delimiter, self.quoted, self.header_line, self.names)
        if layout is None:
            if not text.head_is_whole:
                raise Damaged("the first megabyte holds no header")
            return
        table = self._table(text.path, layout, lines)
        if layout.title_lines and not mark:
            message = f"{text.path}: took line {layout.title_lines + 1} as the header; header_line= chooses another"
            self.note("titled_files", text.path, 0, message)
        for batch in Records(text, layout, self).batches(mark):
            columns = None if batch.suspect else self._all_at_once(table, batch)
            if columns is None:
                yield from self._one_by_one(table, batch)
            else:
                yield Block(columns, np.array(batch.numbers, np.int64), batch.mark)

    def _table(self, path: str, layout: Layout, lines: list[str]) -> _Table:
        header = layout.header
        found = sample_records(lines, layout.dialect, layout.first_line)
        records = [record for record in found if len(record.cells) == len(header) and record.cells != header]
        samples = list(zip(*(record.cells for record in records), strict=True)) or [()] * len(header)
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
                kind = infer_type(samples[places[name]], declared, layout.dialect["delimiter"])
            except ValueError as error:
                raise DataError(
                    f"{path}: in column {name!r}, {error} may be a decimal or thousands; "
                    f"pass types={{{name!r}: float}} for decimals, or types={{{name!r}: str}} to keep the text"
                ) from None
            if kind == ColumnType(str) and (odd := spoiler(samples[places[name]])) is not None:
                line, cell = records[odd].first, samples[places[name]][odd]
                message = f"{path}, line {line}: {cell!r:.60} is no plain number, so column {name!r} is read as text"
                self.note("mixed_columns", path, places[name], f"{message}; types= settles it")
            wanted[name] = (places[name], kind)
        return _Table(path, layout, wanted, unnamed)

    def _all_at_once(self, table: _Table, batch: Batch) -> Columns | None:
        """The rows, unless one needs a closer look."""
        header = table.layout.header
        if set(batch.widths) != {len(header)}:
            return None
        cells = [batch.cells[index :: len(header)] for index in range(len(header))]
        if all(name in column for name, column in zip(header, cells, strict=True)):  # perhaps a second header
            return None
        if any(any(cells[index]) for index in table.unnamed):
            return None
        if not any(all(map(str.strip, column)) for column in cells):  # some row may be blank
            return None
        try:
            stored = {name: kind.convert_all(cells[index]) for name, (index, kind) in table.wanted.items()}
        except ValueError:
            return None
        return Columns(stored, len(batch.widths))

    def _one_by_one(self, table: _Table, batch: Batch) -> Iterator[Block]:
        rows, numbers, failure = [], [], None
        try:
            for cells, number in zip(batch.rows(), batch.numbers, strict=True):
                try:
                    if (row := self._row(table, cells, number)) is not None:
                        rows.append(row)
                        numbers.append(number)
                except UnicodeDecodeError as error:
                    self.bad_text(table.path, number, error)
                except ValueError as error:
                    self.bad_row(table.path, number, str(error))
        except DataError as error:
            failure = error
        if rows:
            yield Block(Columns.from_rows(rows), np.array(numbers, np.int64), batch.mark)
        if failure:
            raise failure

    def _row(self, table: _Table, cells: list[str], number: int) -> dict[str, Any] | None:
        header = table.layout.header
        joined = " ".join(cells)
        if not joined.strip().strip("\x1a") and not (cells == [""] and len(header) == 1):  # `""` is an empty text
            return None
        if not joined.isascii():
            joined.encode(errors="surrogateescape").decode()
        if cells == header and len(header) > 1:  # files joined with `cat`
            self.note("repeated_headers", table.path, number, f"{table.path}, line {number}: passed a second header")
            return None
        beyond = [cells[index] for index in table.unnamed if index < len(cells)] + cells[len(header) :]
        needed = max(set(range(len(header))) - set(table.unnamed)) + 1 if len(cells) < len(header) else 0
        if len(cells) < needed or "".join(beyond).strip():
            delimiter = table.layout.dialect["delimiter"]
            raise ValueError(
                f"expected {len(header) - len(table.unnamed)} cells separated by {delimiter!r}, "
                f"found {len(cells)}: {delimiter.join(cells)!r:.80}"
                + ("; if the header was misjudged, pass delimiter= or header_line=" if len(header) == 1 else "")
            )
        row = {}
        for name, (index, kind) in table.wanted.items():
            try:
                row[name] = kind.convert(cells[index])
            except ValueError:
                raise ValueError(kind.complaint(name, cells[index])) from None
        return row
