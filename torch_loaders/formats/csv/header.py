"""Where a CSV file's table starts and how its cells are separated, learnt from its first megabyte."""

from __future__ import annotations

import functools
import importlib.util
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

from ...io.compression import Damaged
from ...io.text_file import Doubt
from .values import NUMBER, is_typed

DELIMITERS = ("\t", ",", ";", "|")
MAX_CELL_CHARS = 128 << 20
QUOTE_ADVICE = "if quotes are plain text in this file, pass quoted=False"
BROKEN: list[str] = []  # stands for the cells of a row that cannot be parsed

_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 30
_DECLARED = re.compile(r'"?sep=(.)"?\n')


class Header(NamedTuple):
    dialect: dict[str, Any]  # arguments of `csv.reader`
    names: list[str]  # "" for a column without a name
    data_line: int  # the first line after the header
    title_lines: int  # passed over without being asked to


@functools.cache
def csv_module() -> Any:
    """A copy of the standard parser, whose limit on a cell's size can be raised without changing it for everyone."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_CELL_CHARS)
    return module


class SampleRow(NamedTuple):
    cells: list[str]
    first: int
    last: int


def sample_rows(lines: list[str], dialect: dict[str, Any], first_line: int = 1) -> Iterator[SampleRow]:
    """The rows that hold anything, with `BROKEN` for the cells of those that cannot be parsed."""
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
            yield SampleRow(cells, first, first_line + reader.line_num - 1)


def find_header(
    lines: list[str], delimiter: str | None, quoted: bool, header_line: int | None, names: list[str] | None
) -> Header | None:
    """None if `lines` hold no table."""
    start = header_line or 1
    if not header_line and lines and (declared := _DECLARED.fullmatch(lines[0])):  # Excel's way to name it
        delimiter, start = delimiter or declared[1], 2
    base = {"strict": True, "quoting": csv_module().QUOTE_MINIMAL if quoted else csv_module().QUOTE_NONE}
    dialects = [{**base, "delimiter": mark} for mark in ([delimiter] if delimiter else DELIMITERS)]
    samples = [list(islice(sample_rows(lines, dialect, start), _SAMPLE_ROWS)) for dialect in dialects]
    fixed = bool(header_line or names)
    scores = [_score(sample, fixed, names) for sample in samples]
    # With no sign of any separator there is one column, and a comma that is not quoted is an error.
    best = scores.index(max(scores)) if any(scores) or delimiter else DELIMITERS.index(",")
    dialect, rows = dialects[best], samples[best]
    if names and not header_line:
        return Header(dialect, names, start, 0)
    if not rows:
        return None
    tied = [each["delimiter"] for each, score in zip(dialects, scores, strict=True) if score and score == scores[best]]
    if len(tied) > 1 and len(rows) > 1:
        raise Doubt(f"both {tied[0]!r} and {tied[1]!r} may be what separates the cells: pass delimiter=")
    index = _header_index(rows) if scores[best] and not fixed else 0
    header = rows[index]
    if header.cells is BROKEN:
        raise Damaged(f"the header in line {header.first} has a quote out of place; {QUOTE_ADVICE}")
    cells = [row.cells for row in rows]
    is_one_column = not delimiter and all(len(row.cells) == 1 for row in samples[DELIMITERS.index(",")])
    if index and (_may_drop_data(cells, index) or _may_be_header(cells, index, is_one_column)):
        raise Doubt(
            f"the lines before line {header.first} may be a title or the start of the table; if they are a title, "
            f"pass header_line={header.first}, else header_line={rows[0].first} (and delimiter= if that is misjudged)"
        )
    if _is_spaced(header.cells):
        dialect = {**dialect, "skipinitialspace": True}
        header = next(sample_rows(lines, dialect, header.first))
    found = names or [cell.strip() for cell in header.cells]
    _check_names(found, header.first, guessed=not fixed)
    return Header(dialect, found, header.last + 1, header.first - 1 if index else 0)


def _is_spaced(cells: list[str]) -> bool:
    """Whether they were typed as "a, b, c"."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _filled(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _header_index(rows: list[SampleRow]) -> int:
    """Titles and notes fill one cell, start with #, or are narrower than the table and set apart by a blank line."""
    width = max(statistics.multimode(len(row.cells) for row in rows))
    if width < 2 or not "".join(rows[0].cells[:1]).strip():  # ",text" heads a table from pandas
        return 0
    filled = [_filled(row.cells) for row in rows]
    for index in range(1, min(len(rows), _MAX_TITLE_ROWS)):
        after_blank = rows[index].first > rows[index - 1].last + 1
        if after_blank and max(filled[:index]) < filled[index] >= max(filled) - 1:
            return index
    for index, (cells, _, _) in enumerate(rows):
        alone = filled[index] == 1 < max(filled) and cells[0].strip()
        if not (alone or (0 < len(cells) != width and cells[0].startswith("#"))):
            return index
    return 0


def _may_drop_data(rows: list[list[str]], index: int) -> bool:
    """Whether `rows[index]` may be a row of data, or the rows above it may be, and not a header under a title."""
    above, header = rows[:index], rows[index]
    below = [row for row in rows[index:] if row != header]
    usual = statistics.median_low(map(_filled, below or [header]))
    names_recur = any(name and name == cell for row in below for name, cell in zip(header, row, strict=False))
    several = [row for row in above if _filled(row) > 1 and not row[0].startswith("#")]
    return (
        len(several) > 1  # a table of their own
        or any(len(row) == len(header) for row in several)  # a header that lacks a name
        or any(_filled(row) == usual and (usual > 1 or len(row) == len(header)) for row in above)  # like those below
        or names_recur
        or _is_spaced(header)  # one column of prose, cut at its punctuation
    )


def _may_be_header(rows: list[list[str]], index: int, is_one_column: bool) -> bool:
    """Whether the file is as good a table with a line of its title for the header, and `rows[index]` for data."""
    header, below = rows[index], [row for row in rows[index + 1 :] if len(row) == len(rows[index])]
    is_as_wide = any(len(row) == len(header) and not row[0].startswith("#") for row in rows[:index])
    # A name above a column of numbers is no row of data.
    columns = zip(header, zip(*below, strict=True), strict=False)
    return (is_as_wide or is_one_column) and not any(is_typed(name, cells) for name, cells in columns)


def _score(rows: list[SampleRow], fixed: bool, names: list[str] | None) -> tuple[float, ...]:
    """How well a separator explains the sample: the share of rows as wide as the header. Empty if not at all."""
    if not rows:
        return ()
    index = 0 if fixed else _header_index(rows)
    width = len(names or rows[index].cells)
    if width < 2:
        return ()
    share = sum(len(row.cells) == width for row in rows[index:]) / (len(rows) - index)
    # Passing over lines needs strong evidence, or one column of prose would be split at its commas.
    if index and (share < 0.9 or len(rows) - index <= index // 4 + 1):
        return ()
    return share, -index


def _check_names(names: list[str], line: int, guessed: bool) -> None:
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
