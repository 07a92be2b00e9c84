"""`pad`: rows of one length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from ...core.columns import Columns
from ...core.errors import check_int
from ...core.node import Node
from ...core.stage import Stage
from .groups import GroupStage
from .padding import Padding


class Pad(GroupStage):
    grouping: Padding

    def __init__(self, length: int, values: Any, columns: Sequence[str] | None) -> None:
        super().__init__(columns)
        self.length = check_int("length", length, 1)
        fills = values.values() if isinstance(values, Mapping) else [0 if values is None else values]
        if not all(isinstance(fill, Real) for fill in fills):
            raise TypeError(f"values must be a number, or a dict from column names to numbers, not {values!r}")
        self.values = dict(values) if isinstance(values, Mapping) else values
        self.rows_at_once = max((1 << 18) // self.length, 1)

    def bind(self, upstream: Node) -> Stage:
        return self.replaced(grouping=Padding(upstream, self.columns, self.values))

    def change(self, columns: Columns) -> Columns:
        for name in self.values if isinstance(self.values, dict) else ():
            columns.require(name)
        self.grouping.required_groups(columns)
        return self.grouping.pad(columns, self.length)

    def spec(self) -> str:
        return f"pad({self.length})"

    def key(self) -> Any:
        return self.spec(), self.values, self.columns, self.grouping.key()
