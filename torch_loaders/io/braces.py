"""What braces in a path stand for: `{000..127}`, `{0..8..2}`, `{a..f}` and `{train,val}`, also several and nested."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ..core.errors import DataError

MOST_NAMES = 1_000_000
_DEEPEST = 50
_NUMBERS = re.compile(r"(-?[0-9]{1,99})\.\.(-?[0-9]{1,99})(?:\.\.-?0{0,9}([1-9][0-9]{0,99}))?")
_LETTERS = re.compile(r"[a-z]\.\.[a-z]|[A-Z]\.\.[A-Z]")


class _Range(NamedTuple):
    numbers: range
    form: str  # for `format`


class _Choice(NamedTuple):
    options: list[_Parts]


_Parts: TypeAlias = list[str | _Range | _Choice]


def has_braces(text: str) -> bool:
    """Whether `text` holds a range or a choice. Other braces, as in `{name}`, are plain characters."""
    return "{" in text and not all(isinstance(part, str) for part in _parsed(text))


def expand_braces(text: str, start: int = 0) -> list[list[str]]:
    """The list that the braces from `start` on stand for, in the shell's order.

    Each entry must give a file. It has several forms where a choice follows a `*`, and then any of them may give it.
    """
    parts = _parsed(text[start:])
    if (count := _count(parts, text)) > MOST_NAMES:
        raise DataError(f"{text}: the braces stand for {count:,} names, and the most is {MOST_NAMES:,}; use a glob")
    return [[text[:start] + form for form in entry] for entry in _grown([""], parts)]


def may_match(names: Sequence[str], pattern: str) -> Iterator[int]:
    """The places of those of the sorted `names` that begin as `pattern` does, since a range may give thousands."""
    start = fixed_start(pattern)
    for place in range(bisect_left(names, start), len(names)):
        if not names[place].startswith(start):
            return
        yield place


def fixed_start(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0]


def _parsed(text: str) -> _Parts:
    groups: list[list[_Parts]] = [[[]]]  # the options so far of each open brace, after the text outside
    for token in filter(None, re.split(r"([{},])", text)):
        if token == "{":
            groups.append([[]])
        elif token == "," and len(groups) > 1:
            groups[-1].append([])
        elif token == "}" and len(groups) > 1:
            closed = _closed(groups.pop())
            groups[-1][-1] += closed
        else:
            groups[-1][-1].append(token)
    unclosed: _Parts = []
    for options in groups[1:]:
        for number, parts in enumerate(options):
            unclosed += ["," if number else "{", *parts]
    return groups[0][0] + unclosed


def _closed(options: list[_Parts]) -> _Parts:
    if len(options) > 1:
        return [_Choice(options)]
    (parts,) = options
    inside = parts[0] if len(parts) == 1 and isinstance(parts[0], str) else ""
    if found := _NUMBERS.fullmatch(inside):
        ends = found[1], found[2]
        width = max(map(len, ends)) if any(re.match("-?0[0-9]", end) for end in ends) else 1
        return [_Range(_inclusive(*map(int, found.groups("1"))), f"0{width}d")]
    if _LETTERS.fullmatch(inside):
        return [_Range(_inclusive(ord(inside[0]), ord(inside[-1]), 1), "c")]
    return ["{", *parts, "}"]


def _inclusive(first: int, last: int, step: int) -> range:
    return range(first, last + 1, step) if first <= last else range(first, last - 1, -step)


def _count(parts: _Parts, text: str, depth: int = 0) -> int:
    if depth > _DEEPEST:
        raise DataError(f"{text}: braces are nested over {_DEEPEST} levels")
    ranges = [part.numbers for part in parts if isinstance(part, _Range)]
    choices = [part.options for part in parts if isinstance(part, _Choice)]
    in_ranges = math.prod(numbers.index(numbers[-1]) + 1 for numbers in ranges)  # `len` overflows
    return in_ranges * math.prod(sum(_count(option, text, depth + 1) for option in options) for options in choices)


def _grown(start: list[str], parts: _Parts) -> list[list[str]]:
    entries = [start]
    for part in parts:
        if isinstance(part, _Choice):
            entries = [grown for entry in entries for grown in _chosen(entry, part)]
        else:
            ends = [part] if isinstance(part, str) else [format(number, part.form) for number in part.numbers]
            entries = [[form + end for form in entry] for entry in entries for end in ends]
    return entries


def _chosen(entry: list[str], choice: _Choice) -> list[list[str]]:
    entries = [grown for option in choice.options for grown in _grown(entry, option)]
    in_glob = "*" in entry[0].rpartition("::")[2]  # each link of a chained URL is a path of its own
    return [[form for each in entries for form in each]] if in_glob else entries
