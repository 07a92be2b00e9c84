"""The type of each packed column. It is chosen once, so that it does not depend on the documents read together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...core.column import cast, is_sequence, to_values
from ...core.columns import Columns
from ...core.node import Node
from ...core.roles import first_row

Types = dict[str, np.dtype[Any]]
_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


def common_types(node: Node, rows: Columns, names: Sequence[str]) -> Types:
    """The types that hold `rows`, and the first row of each input that `node` joins, which `rows` may have missed."""
    types = _types_of([rows], names)
    if all(dtype.itemsize >= 8 for dtype in types.values()):
        return types
    inputs = [child for step in node.running() if step.children[1:] for child in step.children]
    firsts = [first_row(child) for child in inputs if not any(step.reads_once for step in child.running())]
    return _types_of([rows, *firsts], names)


def _types_of(chunks: Iterable[Columns], names: Sequence[str]) -> Types:
    found: dict[str, set[np.dtype[Any]]] = {}
    for chunk in chunks:
        for name in filter(chunk.__contains__, names):
            arrays = (value for value in to_values(chunk[name]) if is_sequence(value) and len(value))  # [] has no type
            found.setdefault(name, set()).update(np.asarray(array).dtype for array in arrays)
    return {name: _common(kinds) for name, kinds in found.items() if kinds}


def _common(kinds: set[np.dtype[Any]]) -> np.dtype[Any]:
    common = np.result_type(*kinds)
    return _INT64 if common.kind == "f" and all(kind.kind in "biu" for kind in kinds) else common  # uint64 with a sign


def other_typed(columns: Columns, types: Types) -> list[str]:
    return [name for name, dtype in types.items() if name in columns and columns.dtype(name) != dtype]


def in_types(columns: Columns, types: Types) -> Columns | None:
    """Ragged columns in those types. Where a value would change, a single row is widened, and several give None."""
    for name in other_typed(columns, types):
        ragged = columns.ragged(name)
        whole = [_INT64] * (types[name].kind in "biu")
        candidates = [types[name]] if len(columns) > 1 else [types[name], *whole, _FLOAT64, ragged.values.dtype]
        if (dtype := next((each for each in candidates if _holds(each, ragged.values)), None)) is None:
            return None
        columns = columns.updated({name: cast(ragged, dtype)})
    return columns


def _holds(dtype: np.dtype[Any], values: Any) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.array_equal(values.astype(dtype), values, equal_nan=True))
