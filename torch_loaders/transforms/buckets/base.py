"""What the indexed and the stream `bucket` by key or cost share."""

from __future__ import annotations

from typing import Any

import numpy as np
from typing_extensions import Self

from ...core.columns import Columns
from ...core.counts import Counts
from ...core.node import Node
from ...core.ragged import Array
from ...core.role import Role
from ..batch import make_batches
from ..tokens.bucket import budgeted_names
from .padding import BucketPadding
from .rule import Rule

_TYPICAL_ROWS = 32  # only sizes the reads


class Keyed(Node):
    reshapes = ("joined", "padded")

    def __init__(self, child: Any, rule: Rule, columns: Any) -> None:
        self.child, self.rule, self.counts = child, rule, Counts()
        self.padding = BucketPadding(child, columns, rule)
        rows = min(rule.size or _TYPICAL_ROWS, _TYPICAL_ROWS) if rule.budget else rule.size
        self.traits = child.traits.but(batched=True, sized=False, rows_per_item=rows)

    def over(self, *children: Any) -> Self:
        return self.replaced(child=children[0], padding=self.padding.replaced(node=children[0]))

    def for_sample(self) -> Node:
        return super().for_sample().replaced(counts=Counts())

    def spec(self) -> str:
        return self.rule.spec()

    def key(self) -> Any:
        return self.spec(), self.padding.key()

    def declared(self, name: str, guess: bool) -> Role | None:
        return self.padding.of(name, guess)

    def token_names(self, rows: Columns) -> list[str]:
        """The columns of which the longest is a row's cost."""
        sequences = self.padding.sequences(rows)
        return budgeted_names(self.padding, sequences if sequences.stored else rows)

    def costs_of(self, rows: Columns) -> Array:
        if not self.rule.counts_tokens:
            return self.rule.costs(rows)
        return np.max([rows.ragged(name).lengths for name in self.token_names(rows)], axis=0).astype(np.float64)

    def batch_of(self, rows: Columns) -> Any:
        """The batch that it makes of exactly these rows."""
        return make_batches(rows, [0, len(rows)], self.padding)[0]
