"""What a batch by key or cost pads: tokens, and other sequences of unequal lengths. Never an image or a key."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.column import Column, is_sequence, to_values
from ...core.columns import Columns
from ...core.errors import RowError
from ...core.node import Node, lazy
from ...core.ragged import Ragged
from ...core.role import OTHER, Role, by_name
from ..tokens.groups import sequence_names
from ..tokens.pad import Padding
from .rule import Rule


class BucketPadding(Padding):
    def __init__(self, node: Node, columns: Any, rule: Rule) -> None:
        super().__init__(node, columns)
        self.rule, self.keys = rule, rule.by

    def _is_known(self, name: str) -> bool:
        """Whether the user, its name or the step that made it says that the column is a sequence."""
        role = self.node.declared(name, False) or by_name(name) or OTHER
        return name in self.chosen or role.kind not in ("other", "class")

    def _candidates(self, columns: Columns) -> list[str]:
        """The columns that could be sequences, which takes no sample to see."""
        return [
            name
            for name in sequence_names(columns)
            if self._is_known(name) or not (name in self.keys or max(map(len, _shapes(columns.stored[name]))) > 2)
        ]

    @lazy
    def _whole_sample(self) -> Columns:
        return Columns.from_rows(self.items)

    @lazy
    def _left_alone(self) -> set[str]:
        """The sample's arrays that are no sequences."""
        rows = self._whole_sample
        shapes = {name: _shapes(rows.stored[name]) - {(0,)} for name in self._candidates(rows)}
        names = [name for name in shapes if self._is_known(name) or len({shape[1:] for shape in shapes[name]}) < 2]
        varying = [name for name in names if self._is_known(name) or len(_shapes(rows.stored[name])) > 1]
        return set(sequence_names(rows)) - set(varying or (names if self._may_vary_later(rows) else ()))

    def _may_vary_later(self, sample: Columns) -> bool:
        """Clips are all as long as one another where they all cost the same, as those cut to a limit do."""
        if self.rule.cost is None or self.rule.cost not in sample:
            return self.rule.counts_tokens
        return len(set(map(repr, to_values(sample[self.rule.cost])))) == 1

    @lazy
    def sample(self) -> Columns:
        return self._whole_sample.keep(name for name in self._whole_sample if name not in self._left_alone)

    def of(self, name: str, guess: bool = True) -> Role | None:
        if name in self.keys and not self._is_known(name):
            return OTHER
        return super().of(name, guess) or (OTHER if guess and name in self._left_alone else None)

    def sequences(self, columns: Columns) -> Columns:
        """Those of `columns` that are padded."""
        return columns.keep(name for name in self._candidates(columns) if name not in self._left_alone)

    def pad(self, columns: Columns, width: int | None = None) -> Columns:
        for name in self.chosen:
            columns.ragged(name)
        if (sequences := self.sequences(columns)).stored:
            padded = super().pad(sequences, width)
            columns = columns.updated(padded.stored, padded.dtypes).updated(self._further_masks(sequences))
        for name in sequence_names(columns):
            _check_one_shape(columns.stored[name], name)
        return columns

    def _further_masks(self, columns: Columns) -> dict[str, Column]:
        """The main group gets `attention_mask`. Audio beside tokens needs a mask of its own."""
        masks: dict[str, Column] = {}
        for group in self.groups(columns)[1:]:
            if group.kind == "sequence" and (name := f"{group.head}_attention_mask") not in columns:
                lengths = columns.ragged(group.head).lengths
                masks[name] = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        return masks


def _shapes(column: Column) -> set[tuple[int, ...]]:
    if isinstance(column, np.ndarray):
        return {column.shape[1:]}
    if isinstance(column, Ragged):
        return {(length, *column.values.shape[1:]) for length in set(column.lengths.tolist())}
    return {tuple(value.shape) for value in column if is_sequence(value)}


def _check_one_shape(column: Column, name: str) -> None:
    if len(_shapes(column)) > 1 and all(map(is_sequence, values := to_values(column))):
        shapes = [tuple(value.shape) for value in values]
        odd = next(row for row, shape in enumerate(shapes) if shape != shapes[0])
        raise RowError(
            f"column {name!r} has shape {shapes[odd]} in this row but {shapes[0]} in the batch's first: "
            "give the rows of a bucket one shape, or pad a sequence's first axis by naming it in columns=",
            odd,
        )
