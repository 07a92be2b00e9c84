"""`with_decoder_inputs`: what an encoder-decoder's decoder reads, made from `labels`."""

from __future__ import annotations

import numpy as np

from ...core.columns import Columns
from ...core.errors import RowError, check_int
from ...core.node import Node
from ...core.ragged import Array, Ragged
from ...core.role import IGNORED, Role
from ...core.stage import Stage


class DecoderInputs(Stage):
    """Adds `decoder_input_ids`, the labels moved right by one behind `start_id`, and `decoder_attention_mask`.

    A label of -100 has mask 0, and becomes the pad id among the inputs.
    """

    def __init__(self, start_id: int, pad_id: int | None = None) -> None:
        self.start_id = check_int("start_id", start_id)
        self.fill = None if pad_id is None else check_int("pad_id", pad_id)
        self.upstream: Node | None = None

    def bind(self, upstream: Node) -> Stage:
        return self.replaced(upstream=upstream)

    def _fill(self) -> int:
        return self.fill if self.fill is not None else (self.upstream and self.upstream.pad_id) or 0

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        labels = columns.ragged("labels")
        if labels.values.ndim != 1 or (labels.values.dtype.kind not in "iu" and len(labels.values)):
            raise RowError(f"column 'labels' must hold token ids, found {labels.values.dtype} values")
        counted = labels.values != IGNORED if labels.values.dtype.kind == "i" else np.ones(len(labels.values), bool)
        ids = np.empty(len(counted), np.int64)
        ids[1:] = labels.values[:-1]
        if not counted.all():
            ids[1:][~counted[:-1]] = self._fill()
        ids[labels.offsets[:-1][labels.lengths > 0]] = self.start_id
        mask = counted.view(np.uint8)
        stored = columns.stored["labels"]
        made: dict[str, Array | Ragged] = {
            name: values.reshape(stored.shape) if isinstance(stored, np.ndarray) else labels.with_values(values)
            for name, values in (("decoder_input_ids", ids), ("decoder_attention_mask", mask))
        }
        return columns.updated(made, {"decoder_attention_mask": np.dtype(np.int64)})

    def label(self) -> str:
        return f"with_decoder_inputs({self.start_id}{'' if self.fill is None else f', pad_id={self.fill}'})"

    def key(self) -> list[object]:
        return ["with_decoder_inputs", self.start_id, self._fill()]

    def source_of(self, name: str) -> str | None:
        return None if name in ("decoder_input_ids", "decoder_attention_mask") else name

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        made = {
            "labels": Role("targets", "labels"),
            "decoder_input_ids": Role("tokens", "decoder_input_ids"),
            "decoder_attention_mask": Role("attention_mask", "decoder_input_ids"),
        }
        return made.get(name) or upstream.declared(name, guess)
