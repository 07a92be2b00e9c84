"""`corrupt_spans`: T5's objective."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from ..core.column import to_values
from ..core.columns import Columns
from ..core.errors import RowError
from ..core.fillers import fillers_of, without_loss
from ..core.node import Node, lazy
from ..core.ragged import Array, Ragged, offsets_of, spread
from ..core.role import IGNORED, Role
from ..transforms.tokens.groups import Group, on_alike_rows, real_spans
from ..transforms.tokens.pad import INT64
from .objective import Objective
from .span_layout import Spans, draw_spans, noise_of
from .special import Special


class CorruptSpans(Objective):
    """A row that came padded leaves padded, to the lengths that a full row of its width gives."""

    reshapes = ("moved",)
    span: float

    def __init__(self, tokenizer: Any, rate: float, span: float, seed: int) -> None:
        super().__init__(tokenizer, rate, seed)
        if isinstance(span, bool) or not isinstance(span, Real) or not float(span) >= 1:
            raise ValueError(f"span is the mean length of a span, so it must be at least 1, not {span!r}")
        self.span = float(span)

    def checked(self, special: Special) -> Special:
        if not len(special.sentinels) or special.eos_id is None:
            raise ValueError(
                f"the tokenizer {self.tokenizer.name} needs an EOS token, and sentinels: "
                "add <extra_id_0>, <extra_id_1> and so on as special tokens"
            )
        return special

    def draw(self, columns: Columns, keys: Array) -> Columns:
        group, given = self.tokens_of(columns)
        if beside := [name for name in list(group.roles)[1:] if name != "attention_mask"]:
            raise RowError(
                f"column {beside[0]!r} would no longer line up with the tokens: "
                "select() without it, or pack() with boundaries=False"
            )
        real = self._without_padding(columns, group, given)
        text = self._without_eos(real)
        hidden, counts = noise_of(text.lengths, self.rate, self.span)
        if (over := np.flatnonzero(counts > len(self.special.sentinels))).size:
            raise RowError(
                f"{text.lengths[over[0]]} tokens make {counts[over[0]]} spans, but the tokenizer has only "
                f"{len(self.special.sentinels)} sentinels: crop() or pack() to a shorter length",
                int(over[0]),
            )
        is_special = self.special.flags.take(text.values)
        spans, crowded = draw_spans(text.offsets, hidden, counts, keys, np.flatnonzero(is_special))
        warning = f"{self.label()}: some rows hold too little text between special tokens, so spans include those"
        self.counts.add("crowded_rows", len(crowded), warning=warning)
        inputs, targets = self._corrupted(text, spans, hidden, counts)
        made = {group.head: inputs, "labels": targets}
        if "attention_mask" in group.roles or len(real.values) < len(given.values):
            made = self._padded(made, given.lengths, real.lengths < given.lengths, "attention_mask" in group.roles)
        result = columns.updated(made, dict.fromkeys(made, INT64))
        return without_loss(result, fillers_of(columns), self.grouping)

    def _without_padding(self, columns: Columns, group: Group, tokens: Ragged) -> Ragged:
        """Where there is no mask, the pad ids that end a row are its padding."""
        if (padding := group.padding(columns)) is not None:
            real = np.flatnonzero(~padding)
            return Ragged(tokens.values[real], real.searchsorted(tokens.offsets))
        pad_id = self.special.pad_id
        if pad_id is None or pad_id == self.special.eos_id or not tokens.ends_with(pad_id).any():
            return tokens
        return tokens.spans(np.zeros(len(tokens), np.int64), real_spans(tokens, tokens.values == pad_id)[1])

    def _without_eos(self, tokens: Ragged) -> Ragged:
        """A document's EOS is not doubled. One that ends a window by chance counts, or that row would be shorter."""
        ended = tokens.ends_with(self.special.eos_id)
        if not ended.any() or not (ended := ended & (tokens.lengths != self.window)).any():
            return tokens
        return tokens.spans(np.zeros(len(tokens), np.int64), tokens.lengths - ended)

    @lazy
    def window(self) -> int:
        """The length at which rows were cut from longer text: that of the longest in the sample that has no EOS."""
        steps = list(self.grouping.node.walk())
        if any(step.decoder() for step in steps) and not any({"joined", "cut"} & {*step.reshapes} for step in steps):
            return 0

        def measure(rows: Columns) -> Columns:
            real = self._without_padding(rows, *self.tokens_of(rows))
            return Columns({"length": real.lengths * ~real.ends_with(self.special.eos_id)}, len(rows))

        return int(max(to_values(on_alike_rows(measure, self.grouping.sample)["length"]), default=0))

    def _corrupted(self, text: Ragged, spans: Spans, hidden: Array, counts: Array) -> tuple[Ragged, Ragged]:
        rows, starts = np.repeat(np.arange(len(text)), counts), spans.stops - spans.sizes
        sentinels = self.special.sentinels[spread(np.zeros_like(counts), counts)]
        ids, inside = text.values.astype(np.int32), spread(starts, spans.sizes)
        targets = np.full(len(inside) + len(starts) + len(text), self.special.eos_id, np.int32)
        heads = offsets_of(spans.sizes + 1)[:-1] + rows
        targets[heads], targets[spread(heads + 1, spans.sizes)] = sentinels, ids[inside]
        stays = np.ones(len(ids), bool)
        stays[inside] = False
        stays[starts], ids[starts] = True, sentinels
        ends = np.cumsum(text.lengths - hidden + counts)
        inputs = np.insert(ids[stays], ends, self.special.eos_id or 0)
        return Ragged(inputs, np.append(0, ends + np.arange(1, len(text) + 1))), Ragged(
            targets, offsets_of(hidden + counts + 1)
        )

    def _padded(self, made: dict[str, Ragged], widths: Array, came_padded: Array, masks: bool) -> dict[str, Ragged]:
        hidden, counts = noise_of(widths, self.rate, self.span)
        sizes = widths - hidden + counts + 1, hidden + counts + 1
        fills, mask_names = (self.special.pad_id or 0, IGNORED), ("attention_mask", "decoder_attention_mask")
        result: dict[str, Ragged] = {}
        for (name, ragged), size, fill, mask_name in zip(made.items(), sizes, fills, mask_names, strict=True):
            offsets = offsets_of(np.where(came_padded | masks, np.maximum(size, ragged.lengths), ragged.lengths))
            values, mask = np.full(offsets[-1], fill, np.int32), np.zeros(offsets[-1], np.uint8)
            places = spread(offsets[:-1], ragged.lengths)
            values[places], mask[places] = ragged.values, 1
            result |= {name: Ragged(values, offsets)} | ({mask_name: Ragged(mask, offsets)} if masks else {})
        return result

    def label(self) -> str:
        return f"corrupt_spans({self.tokenizer!r}, rate={self.rate}, span={self.span:g}, seed={self.seed})"

    def order(self) -> str:
        return f"corrupt_spans(rate={self.rate}, span={self.span}, seed={self.seed})"

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        made = {"labels": Role("targets", "labels"), "decoder_attention_mask": Role("attention_mask", "labels")}
        return made.get(name) or super().declared(name, upstream, guess)

    def column_names(self, upstream: Node) -> Collection[str] | None:
        names = super().column_names(upstream)
        return names and [*names, *["decoder_attention_mask"] * ("attention_mask" in names)]
