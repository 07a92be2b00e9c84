"""What the steps that work on ids with a tokenizer's special tokens share."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from ..core.columns import Columns
from ..core.counts import Counts
from ..core.errors import RowError, check_int
from ..core.node import Node
from ..core.ragged import Array, Ragged, locate
from ..core.stage import Stage
from ..transforms.tokens.groups import Group, GroupStage, RandomGroupStage, is_null
from .source import TokenizerSource
from .special import Special


class SpecialStage(GroupStage):
    """Acts on the main group of tokens."""

    counts: Counts

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(None)
        self.tokenizer, self.counts = TokenizerSource(tokenizer), Counts()
        self._loaded: list[Special] = []  # not `lazy`: copies and workers get it, and need not import transformers

    @property
    def special(self) -> Special:
        if not self._loaded:
            self._loaded[:] = [self.checked(Special.of(self.tokenizer))]
        return self._loaded[0]

    def checked(self, special: Special) -> Special:
        """Raises if the tokenizer lacks a token that the step needs."""
        return special

    def prepare(self) -> None:
        _ = self.special

    @property
    def pad_id(self) -> int | None:
        return self.tokenizer.pad_id()

    def tokens_of(self, columns: Columns) -> tuple[Group, Ragged]:
        group = self.grouping.required_groups(columns)[0]
        tokens = columns.ragged(group.head)
        ids, size = tokens.values, len(self.special.flags)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise RowError(f"column {group.head!r} must hold token ids, found {ids.dtype} values")
        if ids.max(initial=0) >= size or (ids.dtype.kind == "i" and ids.min(initial=0) < 0):
            at = np.flatnonzero((ids < 0) | (ids >= size))[0]
            raise RowError(
                f"column {group.head!r} holds the id {ids[at]}, but the tokenizer has {size} tokens: "
                "pass the one that made the rows",
                int(locate(tokens.offsets, at)[0]),
            )
        return group, tokens

    def for_sample(self) -> Stage:
        return self.replaced(counts=self.counts.apart())

    def key(self) -> Any:
        return self.order(), self.tokenizer.key(), self.grouping.key()


class Objective(SpecialStage, RandomGroupStage):
    """Hides some tokens, and adds the `labels` that a model is to predict."""

    rate: float

    def __init__(self, tokenizer: Any, rate: float, seed: int) -> None:
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
            raise ValueError(f"rate must be a number from 0 to 1, not {rate!r}")
        super().__init__(tokenizer)
        self.rate, self.seed = float(rate), check_int("seed", seed, None)

    def bind(self, upstream: Node) -> Stage:
        if (role := upstream.declared("labels", guess=False)) and role.kind == "targets":
            raise ValueError(f"{self.label()} would overwrite `labels`: {_REMEDY}")
        return super().bind(upstream)

    def change(self, columns: Columns) -> Columns:
        if "labels" in columns and not is_null(columns, "labels"):
            raise RowError(f"this step would overwrite `labels`: {_REMEDY}")
        return super().change(columns)

    def column_names(self, upstream: Node) -> Collection[str] | None:
        names = upstream.column_names()
        return None if names is None else [*names, "labels"]


_REMEDY = "rename() them, or select() without them"


def shaped_like(stored: Any, tokens: Ragged, values: Array) -> Array | Ragged:
    """One value for each of `tokens`, in a dense array if they were `stored` in one."""
    return values.reshape(stored.shape) if isinstance(stored, np.ndarray) else tokens.with_values(values)
