"""`pad`: rows of one length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from ...core.columns import Columns
from ...core.errors import check_int
from ...core.node import Node
from ...core.ragged import Array
from ...core.stage import Stage
from .padding import pad_columns, sequence_names, token_column


class Pad(Stage):
    upstream: Node

    def __init__(self, length: int, values: Any, names: Sequence[str] | None) -> None:
        self.length = check_int("length", length, 1)
        fills = values.values() if isinstance(values, Mapping) else [0 if values is None else values]
        if not all(isinstance(fill, Real) for fill in fills):
            raise TypeError(f"values must be a number, or a dict from column names to numbers, not {values!r}")
        self.values = dict(values) if isinstance(values, Mapping) else values
        self.names = [names] if isinstance(names, str) else list(names or ())
        self.rows_at_once = max((1 << 18) // self.length, 1)

    def bind(self, upstream: Node) -> Stage:
        return self.replaced(upstream=upstream)

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        for name in self.values if isinstance(self.values, dict) else ():
            columns.require(name)
        names = self.names or [token_column(columns), *sequence_names(columns)]
        return pad_columns(columns, dict.fromkeys(names, self.length), self.upstream.pad_id, self.values)

    def spec(self) -> str:
        return f"pad({self.length})"

    def key(self) -> Any:
        return self.spec(), self.values, self.names
