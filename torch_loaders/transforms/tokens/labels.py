"""What a model is to predict: `with_labels` for a causal model, and `with_decoder_inputs` for an encoder-decoder."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from ...core.columns import Columns
from ...core.errors import RowError, check_int
from ...core.fillers import CLASSES, fillers_of, without_loss
from ...core.node import Node
from ...core.ragged import Array, Ragged
from ...core.role import IGNORED, TOKENS, Role, ragged_beside
from ...core.stage import Stage
from .groups import Group, GroupStage, has_boundaries, is_null
from .pad import with_value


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


_REMEDY = "rename() them, or select() without them; for a decoder's targets use with_decoder_inputs()"


class WithLabels(GroupStage):
    """Labels that a row has already are kept. They only lose the tokens that its masks take out."""

    def bind(self, upstream: Node) -> Stage:
        if (role := upstream.declared("labels", guess=False)) and role.kind == "targets":
            raise ValueError(f"with_labels() would overwrite the labels that target= made: {_REMEDY}")
        return super().bind(upstream)

    def change(self, columns: Columns) -> Columns:
        main, *others = self.grouping.required_groups(columns)
        columns = _labelled(columns, main, "labels")
        for group in (main, *others):
            if group.kind == "tokens" and group.head.endswith(f"_{TOKENS}") and not group.is_decoders:
                columns = _labelled(columns, group, f"{group.prefix}labels")
        return without_loss(columns, fillers_of(columns), self.grouping)

    def spec(self) -> str:
        return "with_labels()"

    def key(self) -> Any:
        """The first release overwrote labels, and knew one loss mask. Its key holds where that cannot have mattered."""
        names = self.grouping.node.column_names()
        special = [name for name in names or () if (role := self.grouping.of(name, False)) and role.kind != "per_token"]
        plain = names is not None and TOKENS in names and set(special) <= {TOKENS, "attention_mask", "loss_mask"}
        key = self.spec() if plain and not self.columns else (self.spec(), self.grouping.key())
        return (key, CLASSES) if names and "valid" in names and any(name in names for name in CLASSES) else key

    def source_of(self, name: str) -> str | None:
        return None if name.endswith("labels") else name

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        return Role("labels") if name == "labels" else super().declared(name, upstream, guess)

    def column_names(self, upstream: Node) -> Collection[str] | None:
        names = upstream.column_names()
        return None if names is None else [*names, "labels"]


def _labelled(columns: Columns, group: Group, name: str) -> Columns:
    given = name in columns and not is_null(columns, name)
    if given and (name not in group.roles or name == group.head):
        raise RowError(f"with_labels() would overwrite {name!r}, which are no labels of {group.head!r}: {_REMEDY}")
    masks = group.named("loss_mask") + ["position_ids"] * has_boundaries(group.roles)  # 0 at a segment's start
    found, ignored = ragged_beside(columns, [group.head, *masks, *[name] * given]), group.padding(columns)
    for mask in masks:
        ignored = found[mask].values == 0 if ignored is None else ignored | (found[mask].values == 0)
    return with_value(columns, name, name if given else group.head, ignored)
