"""JSON objects to rows, with the values that `json.loads` gives and the speed of the parser that suits them.

orjson reads text fastest, and simdjson puts lists of numbers straight into arrays. Wherever either would differ from
`json.loads` (NaN, integers beyond 64 bits, repeated keys, nested lists), the line goes to the next more general one.
"""

from __future__ import annotations

import json
import re
from itertools import chain
from typing import Any

import numpy as np
import orjson
import simdjson

from ...core.column import values_of
from ...core.columns import Columns

MAX_DEPTH = 100
TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels"

_ROUNDED_FROM = 2.0**63  # orjson turns an integer that needs over 64 bits into a float
_NUMBER_LIST = re.compile(rb'":\s*\[\s*-?[0-9]')
_NESTED_LIST = re.compile(rb"\[[-+0-9.eE,\s]*+\[")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SAMPLE_LINES = 4
_KINDS = {list: "a list", str: "a string", bool: "true or false", type(None): "null"}


def parse_quickly(lines: list[bytes], names: list[str] | None) -> list[Any]:
    """One value a line; None where the line is not plain, strict JSON."""
    sample = lines[:: len(lines) // _SAMPLE_LINES + 1]
    if any(map(_NUMBER_LIST.search, sample)):
        parser = simdjson.Parser()
        return [_with_arrays(parser, line, names) or _strict(line) for line in lines]
    try:
        return list(map(orjson.loads, lines))
    except ValueError:
        return list(map(_strict, lines))


def _with_arrays(parser: Any, line: bytes, names: list[str] | None) -> dict[str, Any] | None:
    try:
        document = parser.parse(line)
    except (ValueError, RuntimeError, MemoryError):
        return None
    if type(document) is not simdjson.Object:
        return None
    row: dict[str, Any] = {}
    lists = 0
    for key in document:
        if key in row or "\0" in key:  # simdjson would find the first of two, and looks keys up as C strings
            return None
        value: Any = document[key]
        lists += type(value) is simdjson.Array
        if names is not None and key not in names:
            value = None
        elif type(value) is simdjson.Array:
            value = _to_array(value)
        elif type(value) is simdjson.Object:
            value = value.as_dict()
        row[key] = value
    # `as_buffer` flattens nested lists without a word. Most lines have no bracket to spare, which is quick to see.
    at = -1
    for _ in range(lists + 1):
        if (at := line.find(b"[", at + 1)) < 0:
            return row
    return None if _NESTED_LIST.search(line) else row


def _to_array(array: Any) -> Any:
    try:
        values = np.frombuffer(array.as_buffer(of_type="i"), np.int64)
        return values if len(values) else []
    except (TypeError, ValueError):
        pass
    try:
        floats = np.frombuffer(array.as_buffer(of_type="d"), np.float64)
        if np.abs(floats).max() < 2**53:
            return floats
    except TypeError:
        pass
    return array.as_list()


def _strict(line: bytes) -> Any:
    try:
        return orjson.loads(line)
    except ValueError:
        return None


def is_exact(columns: Columns) -> bool:
    """False if a fast parser may have rounded an integer in these rows, or if they are nested too deeply."""
    return all(
        is_plain(column) if isinstance(column, list) else _is_small(values_of(column))
        for column in columns.stored.values()
    )


def _is_small(values: Any) -> bool:
    return values.dtype.kind != "f" or not (np.abs(values) >= _ROUNDED_FROM).any()


def is_plain(values: list[Any], check_floats: bool = True) -> bool:
    """`is_exact` for rows' values. It goes level by level, so that the work on each value is done in C."""
    for _ in range(MAX_DEPTH):
        kinds = set(map(type, values))
        if check_floats and float in kinds and not _is_small(np.array(_only(float, values, kinds))):
            return False
        if check_floats and np.ndarray in kinds and not all(map(_is_small, _only(np.ndarray, values, kinds))):
            return False
        if dict not in kinds and list not in kinds:
            return True
        inside = chain(_only(list, values, kinds), map(dict.values, _only(dict, values, kinds)))
        values = list(chain.from_iterable(inside))
    return False


def _only(kind: type, values: list[Any], kinds: set[type]) -> list[Any]:
    if kind not in kinds:
        return []
    return values if len(kinds) == 1 else [value for value in values if type(value) is kind]


def parse_exactly(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(explain(error)) from None


def explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
        return f"invalid JSON: {error.msg.removesuffix(' at')} near {near!r}"
    return f"invalid JSON: {str(error).partition(';')[0]}"


def check_row(value: Any, names: list[str] | None) -> dict[str, Any]:
    """The wanted columns of a parsed value. Raises ValueError if it cannot be a row."""
    if type(value) is not dict:
        raise ValueError(f"a row must be a JSON object, found {_KINDS.get(type(value), 'a number')}")
    if names is not None:
        if absent := [name for name in names if name not in value]:
            raise ValueError(f"no column {absent[0]!r} (the row has {list(value)!r:.200})")
        value = {name: value[name] for name in names}
    if not is_plain(list(value.values()), check_floats=False):
        raise ValueError(TOO_DEEP)
    return value


def may_hold_surrogates(text: str) -> bool:
    return bool(_SURROGATE_ESCAPE.search(text) or (not text.isascii() and _SURROGATE.search(text)))


def without_surrogates(value: Any) -> Any:
    """`value` with U+FFFD for each half of a surrogate pair that stands alone: no tokenizer takes those."""
    if type(value) is str:
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if type(value) is list:
        return [without_surrogates(item) for item in value]
    if type(value) is dict:
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    return value
