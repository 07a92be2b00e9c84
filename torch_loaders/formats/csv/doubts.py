"""Guesses that only more than the header can put in doubt: what quotes mean, and whether files agree."""

from __future__ import annotations

from typing import NamedTuple

from ...io.text_file import Doubt
from .values import NUMBER, ColumnType

_READ_AS = {str: "text", int: "numbers", float: "numbers", bool: "true or false"}


class Table(NamedTuple):
    """What the first megabyte of a file says about its columns."""

    path: str
    header: list[str]
    delimiter: str
    wanted: dict[str, tuple[int, ColumnType]]  # by name: position and type
    unnamed: list[int]  # columns without a name or a value so far, as spreadsheets leave them


def check_one_row(table: Table, numeric: list[int], cells: list[str], line: int) -> None:
    """Refuses a row of several lines that may be a row each, joined by quotes that were meant as text.

    Prose is full of commas and semicolons, so with these a line looks like a row only if its numbers are in place.
    """
    mark, needs_numbers = table.delimiter, table.delimiter in ",;"
    if needs_numbers and not numeric:
        return

    def is_row(text: str) -> bool:
        parts = text.split(mark)
        return len(parts) == len(table.header) and not (
            needs_numbers and not all(NUMBER.fullmatch(parts[index].strip()) for index in numeric)
        )

    joined = mark.join(cells)
    if is_row(joined.partition("\n")[0]) and is_row(joined.rpartition("\n")[2]):
        lines = joined.split("\n")
        if 2 * sum(map(is_row, lines)) > sum(map(bool, lines)):
            raise Doubt(
                f"quotes join the lines up to {line + len(lines) - 1} into one row, but they also look like a row "
                "each; if quotes are plain text in this file, pass quoted=False, else multiline=True",
                line,
            )


def check_agreement(table: Table, first: Table, header_is_guessed: bool) -> None:
    """Refuses a file that would be read otherwise than the `first` of its pipe."""
    if header_is_guessed and not set(filter(None, table.header)) & set(first.header):
        raise Doubt(
            f"the header {table.header!r:.80} shares no name with that of {first.path}, so it may be data; "
            "if the file has no header, pass names=[...], else header_line="
        )
    for name, (_, own) in table.wanted.items():
        if name in first.wanted and _READ_AS[own.kind] != _READ_AS[(other := first.wanted[name][1]).kind]:
            kind = own.kind if other.kind is str else other.kind
            raise Doubt(
                f"column {name!r} would be read as {_READ_AS[own.kind]}, but as {_READ_AS[other.kind]} in "
                f"{first.path}; pass types={{{name!r}: {kind.__name__}}} or types={{{name!r}: str}}"
            )
