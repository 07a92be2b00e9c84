"""Where a CSV file's table starts and how its cells are separated, learnt from its first megabyte."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

from ...io.compression import Damaged
from .values import NUMBER

DELIMITERS = ("\t", ",", ";", "|")
MAX_CELL_CHARS = 128 << 20
QUOTE_ADVICE = "if quotes are plain text in this file, pass quoted=False"
BROKEN: list[str] = []

_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 30
_DECLARED = re.compile(r'"?sep=(.)"?\n')


class Layout(NamedTuple):
    dialect: dict[str, Any]  # arguments of `csv.reader`
    header: list[str]  # "" for a column without a name
    first_line: int  # of the data
    title_lines: int  # passed over without being asked to


@functools.cache
def csv_module() -> Any:
    """A copy of the standard parser, whose limit on a cell's size can be raised without changing it for everyone."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_CELL_CHARS)
    return module


class Record(NamedTuple):
    cells: list[str]
    first: int
    last: int


def sample_records(lines: list[str], dialect: dict[str, Any], first_line: int = 1) -> Iterator[Record]:
    """The records that hold anything, with `BROKEN` for the cells of those that cannot be parsed."""
    reader = csv_module().reader(islice(lines, first_line - 1, None), **dialect)
    while True:
        first = first_line + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv_module().Error:
            cells = BROKEN
        if cells is BROKEN or "".join(cells).strip():
            yield Record(cells, first, first_line + reader.line_num - 1)


def find_layout(
    lines: list[str], delimiter: str | None, quoted: bool, header_line: int | None, names: list[str] | None
) -> Layout | None:
    """None if `lines` hold no table."""
    start = header_line or 1
    if not header_line and lines and (declared := _DECLARED.fullmatch(lines[0])):  # Excel's way to name it
        delimiter, start = delimiter or declared[1], 2
    base = {"strict": True, "quoting": csv_module().QUOTE_MINIMAL if quoted else csv_module().QUOTE_NONE}
    dialects = [{**base, "delimiter": mark} for mark in ([delimiter] if delimiter else DELIMITERS)]
    samples = [list(islice(sample_records(lines, dialect, start), _SAMPLE_ROWS)) for dialect in dialects]
    fixed = bool(header_line or names)
    scores = [_score(sample, fixed, names) for sample in samples]
    # With no sign of any separator there is one column, and a comma that is not quoted is an error.
    best = scores.index(max(scores)) if any(scores) or delimiter else DELIMITERS.index(",")
    dialect, records = dialects[best], samples[best]
    if names and not header_line:
        return Layout(dialect, names, start, 0)
    if not records:
        return None
    header = records[_header_index(records) if scores[best] and not fixed else 0]
    if header.cells is BROKEN:
        raise Damaged(f"the header in line {header.first} has a quote out of place; {QUOTE_ADVICE}")
    if len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]):  # typed as "a, b, c"
        dialect = {**dialect, "skipinitialspace": True}
        header = next(sample_records(lines, dialect, header.first))
    found = names or [cell.strip() for cell in header.cells]
    _check_header(found, header.first, guessed=not fixed)
    return Layout(dialect, found, header.last + 1, header.first - 1 if header.first > records[0].first else 0)


def _usual_width(records: list[Record]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width))


def _header_index(records: list[Record]) -> int:
    """Titles and notes fill one cell, start with #, or are narrower than the table and set apart by a blank line."""
    width = _usual_width(records)
    if width < 2 or not "".join(records[0].cells[:1]).strip():  # ",text" heads a table from pandas
        return 0
    filled = [sum(map(bool, map(str.strip, record.cells))) for record in records]
    for index in range(1, min(len(records), _MAX_TITLE_ROWS)):
        if (
            records[index].first > records[index - 1].last + 1
            and max(filled[:index]) < filled[index] >= max(filled) - 1
        ):
            return index
    for index, (cells, _, _) in enumerate(records):
        alone = filled[index] == 1 < max(filled) and cells[0].strip()
        if not (alone or (0 < len(cells) != width and cells[0].startswith("#"))):
            return index
    return 0


def _score(records: list[Record], fixed: bool, names: list[str] | None) -> tuple[float, ...]:
    """How well a separator explains the sample: the share of rows as wide as the header. Empty if not at all."""
    if not records:
        return ()
    index = 0 if fixed else _header_index(records)
    width = len(names or records[index].cells)
    if width < 2:
        return ()
    share = sum(len(record.cells) == width for record in records[index:]) / (len(records) - index)
    # Passing over lines needs strong evidence, or one column of prose would be split at its commas.
    if index and (share < 0.9 or len(records) - index <= index // 4 + 1):
        return ()
    return share, -index


def _check_header(names: list[str], line: int, guessed: bool) -> None:
    if re.search("[\udc80-\udcff]", "".join(names)):
        raise Damaged(f'the header in line {line} is not valid UTF-8; name the encoding, such as encoding="cp1252"')
    repeated = [name for name, count in Counter(filter(None, names)).items() if count > 1]
    if repeated:
        raise Damaged(
            f"the header in line {line} has the name {repeated[0]!r:.60} twice; "
            f"to rename the columns, pass names=[...] and header_line={line}"
        )
    numbers = [name for name in names if NUMBER.fullmatch(name)]
    counts_up = len(numbers) > 2 and all(a.isdigit() and b == str(int(a) + 1) for a, b in pairwise(numbers))
    if guessed and numbers and not counts_up:  # years, or pandas' 0, 1, 2, are names
        raise Damaged(
            f"line {line} holds the number {numbers[0]:.60}, so it may be data and not a header; "
            f"if there is no header, pass names=[...], else header_line={line}"
        )
