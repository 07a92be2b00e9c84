"""`with_labels`: the targets of a causal language model."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.batches import is_tensor
from ...core.columns import Columns
from ...core.indexed import check_aligned
from ...core.node import Traits
from ...core.ragged import Array, Ragged
from ...core.stage import Stage
from .padding import IGNORED, has_boundaries, token_column


def with_ignored(columns: Columns, source: str, ignored: Array | None) -> Columns:
    """Set `labels` to a copy of column `source`, with -100 at the tokens that `ignored` picks."""
    ragged = columns.ragged(source)
    labels = ragged.values.astype(np.int32 if np.can_cast(ragged.values.dtype, np.int32) else np.int64)
    if ignored is not None:
        labels[ignored] = IGNORED
    stored: Any = columns.stored[source]
    column = labels.reshape(stored.shape) if isinstance(stored, np.ndarray) else Ragged(labels, ragged.offsets)
    return columns.updated({"labels": column}, {"labels": np.dtype(np.int64)})


def ignore_rows(columns: Columns, rows: Array) -> Columns:
    """Take the rows that the boolean array picks out of the loss."""
    if "labels" not in columns or not rows.any():
        return columns
    return with_ignored(columns, "labels", np.repeat(rows, columns.ragged("labels").lengths))


class WithLabels(Stage):
    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        tokens = token_column(columns)
        ragged = columns.ragged(tokens)
        names = [name for name in ("attention_mask", "loss_mask") if name in columns]
        # Position 0 marks a segment's start, and segment 0 the padding.
        names += ["position_ids", "segment_ids"] if has_boundaries(columns) else []
        masks = {name: columns.ragged(name) for name in names}
        check_aligned({name: column.lengths for name, column in {tokens: ragged, **masks}.items()})
        ignored = None
        for mask in masks.values():
            ignored = mask.values == 0 if ignored is None else ignored | (mask.values == 0)
        labelled = with_ignored(columns, tokens, ignored)
        valid = columns.stored.get("valid")
        if isinstance(valid, list) and all(map(is_tensor, valid)):
            valid = np.array(valid)
        return ignore_rows(labelled, ~valid) if isinstance(valid, np.ndarray) and valid.dtype == bool else labelled

    def spec(self) -> str:
        return "with_labels()"

    def traits(self, upstream: Traits) -> Traits:
        return upstream.but(labelled=True)

    def source_of(self, name: str) -> str | None:
        return None if name == "labels" else name
