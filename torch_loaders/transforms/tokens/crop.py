"""`crop`: a random window of each long row."""

from __future__ import annotations

import numpy as np

from ...core.column import Column
from ...core.columns import Columns
from ...core.errors import check_int
from ...core.node import Node
from ...core.ragged import Array
from ...core.stage import Stage
from .padding import sequence_names, token_column


class Crop(Stage):
    def __init__(self, length: int, seed: int) -> None:
        self.length, self.seed = check_int("length", length, 1), check_int("seed", seed, None)

    def bind(self, upstream: Node) -> Stage:
        if upstream.traits.batched and upstream.traits.tail:
            raise ValueError("crop() of a rank's batches would depend on the number of ranks: move it before batch()")
        return self

    def window_starts(self, lengths: Array, keys: Array) -> Array:
        choices = np.maximum(lengths - self.length, 0) + 1
        return (keys % choices.astype(np.uint64)).astype(np.int64)

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        assert keys is not None
        lengths = columns.ragged(token_column(columns)).lengths
        starts = self.window_starts(lengths, keys)
        stops = np.minimum(starts + self.length, lengths)
        cropped: dict[str, Column] = {}
        for name in sequence_names(columns):
            ragged = columns.ragged(name)
            per_token = ragged.lengths == lengths
            cropped[name] = ragged.spans(np.where(per_token, starts, 0), np.where(per_token, stops, ragged.lengths))
        return columns.updated(cropped, columns.dtypes)

    def spec(self) -> str:
        return f"crop({self.length}, seed={self.seed})"

    def order(self) -> str:
        return self.spec()
