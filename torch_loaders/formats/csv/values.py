"""The types of CSV columns. A column is numeric only if reading it so loses nothing: 007 and +49 are text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.column import Column, to_column

_INTEGER = r"-?(?:0|[1-9][0-9]{0,17})"
# Longer runs of digits are ids, which a float would round.
_FLOAT = r"-?(?:(?:0|[1-9][0-9]*)?\.[0-9]+|0|[1-9][0-9]{0,14})(?:[eE][-+]?[0-9]{1,3})?"

NUMBER = re.compile(f"{_FLOAT}|{_INTEGER}")
_PATTERNS = {int: re.compile(_INTEGER), float: re.compile(_FLOAT)}
_OTHER_LINE = {kind: re.compile(rf"\n(?!{pattern.pattern}\n|\Z)") for kind, pattern in _PATTERNS.items()}
_ANY_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]{0,18})")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[,.][0-9]{3}")
_DIGITS = re.compile(rf"\+?[0-9]+|{_FLOAT}")
_FORMATTED = re.compile(r"[-($€£]*\d{1,3}(?:[,'\s]\d{3})*(?:[.,]\d+)?\s?[-)%€]?")
_JUDGED_CELLS = 1000
_MINUS = "\u2212"
_ABSENT = frozenset(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N"])
_NOT_FINITE = frozenset(["nan", "NaN", "inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity"])
_BOOLEANS = {"true": True, "false": False}
_KIND_NAMES = {int: "an integer", float: "a number", bool: "true or false"}


class ColumnType(NamedTuple):
    kind: type
    declared: bool = False  # by the user
    decimal_comma: bool = False

    def convert_all(self, cells: Sequence[str]) -> Column:
        """Raises `ValueError` if any cell does not fit."""
        if self.kind is str:
            return list(cells)
        pattern = None if self.decimal_comma else _OTHER_LINE.get(self.kind)
        if pattern and not pattern.search("\n" + "\n".join(cells) + "\n"):
            return np.fromiter(map(self.kind, cells), np.int64 if self.kind is int else np.float64, len(cells))
        return to_column(list(map(self.convert, cells)))

    def convert(self, cell: str, column: str = "") -> Any:
        """Raises `ValueError`, naming the column, if the cell does not fit."""
        if self.kind is str:
            return cell
        text = cell.strip().replace(_MINUS, "-")
        if text in _ABSENT:
            return None
        if self.kind is bool:
            value = {**_BOOLEANS, "1": True, "0": False} if self.declared else _BOOLEANS
            if text.lower() in value:
                return value[text.lower()]
        elif self.declared:
            try:
                if "_" not in text:
                    return self.kind(text.replace(",", ".") if self.decimal_comma else text)
            except ValueError:
                pass
        elif self.kind is int and _is_int64(text):
            return int(text)
        elif not (self.decimal_comma and "." in text):
            text = text.replace(",", ".") if self.decimal_comma else text
            if _PATTERNS[float].fullmatch(text) or text in _NOT_FINITE:
                return float(text)
        advice = "" if self.declared else f" like the rows above; to read it as text: types={{{column!r}: str}}"
        raise ValueError(f"column {column!r} holds {cell!r:.60}, which is not {_KIND_NAMES[self.kind]}{advice}")


def _is_int64(text: str) -> bool:
    return bool(_ANY_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63


def infer_type(cells: Sequence[str], declared: type | None, delimiter: str) -> ColumnType:
    """The type of a column that starts with `cells`. Raises `ValueError` at 1,234 where nothing says what it means."""
    if declared is str:
        return ColumnType(str, True)
    texts = set(map(str.strip, cells)) - _ABSENT
    finite = {text.replace(_MINUS, "-") if text[0] == _MINUS else text for text in texts - _NOT_FINITE}
    kind: type = str
    separator = ""
    if texts and all(text.lower() in _BOOLEANS for text in texts):
        kind = bool
    elif finite and not texts & _NOT_FINITE and all(map(_is_int64, finite)):
        kind = int
    elif finite and all(map(_PATTERNS[float].fullmatch, finite)):
        kind = float
        separator = "." if delimiter == ";" else ""  # semicolons come from where 1.200 is twelve hundred
    elif finite and delimiter != "," and all(map(_has_decimal_comma, finite)):
        kind, separator = float, ","
    marked = sorted(text for text in finite if separator and separator in text)
    if marked and not declared and all(map(_THOUSANDS.fullmatch, marked)):
        raise ValueError(marked[0])
    return ColumnType(declared or kind, bool(declared), separator == ",")


def is_typed(name: str, cells: Sequence[str]) -> bool:
    """Whether the cells are all numbers or all booleans, and `name` could be none of them."""
    values = {cell.strip().replace(",", ".").replace(_MINUS, "-") for cell in cells} - _ABSENT
    is_word = name.strip() not in _ABSENT and not _DIGITS.fullmatch(name.strip()) and name.lower() not in _BOOLEANS
    return is_word and bool(values) and all(_DIGITS.fullmatch(text) or text.lower() in _BOOLEANS for text in values)


def _has_decimal_comma(text: str) -> bool:
    return "." not in text and _PATTERNS[float].fullmatch(text.replace(",", ".")) is not None


def first_non_number(cells: Sequence[str]) -> int | None:
    """In a text column that seems meant as numbers, the first cell that is none, such as 1,200 or a unit."""
    texts = [cell.strip() for cell in cells[:_JUDGED_CELLS]]
    odd = [index for index, text in enumerate(texts) if text not in _ABSENT and not _DIGITS.fullmatch(text)]
    numbers = sum(text not in _ABSENT for text in texts) - len(odd)
    return odd[0] if odd and (numbers >= len(odd) or all(_FORMATTED.fullmatch(texts[i]) for i in odd)) else None
