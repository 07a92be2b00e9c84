"""`mask_tokens`: BERT's objective."""

from __future__ import annotations

import numpy as np

from ..core.columns import Columns
from ..core.fillers import fillers_of
from ..core.node import Node, lazy
from ..core.permutation import hash_counters, hash_rows
from ..core.ragged import Array, Ragged, offsets_of, spread
from ..core.role import IGNORED, Role, ragged_beside
from ..transforms.tokens.groups import Group, real_spans
from ..transforms.tokens.pad import INT64
from .objective import Objective, shaped_like
from .special import Special

_DRAWS = 1 << 16  # a token's draw has 16 bits, so one hash serves four tokens
_MASKED, _CHANGED = 0.8, 0.9  # of the chosen tokens; the rest stay as they are


class MaskTokens(Objective):
    """A token's draw depends on its row's key and its place among the row's tokens, padding aside."""

    def checked(self, special: Special) -> Special:
        if special.mask_id is None:
            raise ValueError(f"the tokenizer {self.tokenizer.name} has no mask token: add one as `mask_token`")
        return special

    @lazy
    def ordinary(self) -> Array:
        return np.flatnonzero(~self.special.flags)

    def draw(self, columns: Columns, keys: Array) -> Columns:
        group, tokens = self.tokens_of(columns)
        padding, limit = group.padding(columns), round(self.rate * _DRAWS)
        self._check_opening(tokens, padding)
        draws = _draws(tokens, padding, keys)
        chosen = np.flatnonzero(draws < limit)
        chosen = chosen[self._may_hide(columns, group, padding, chosen)]
        ids = tokens.values.astype(
            np.promote_types(tokens.values.dtype, np.min_scalar_type(len(self.special.flags) - 1))
        )
        labels = np.full(len(ids), IGNORED, np.int32)
        labels[chosen] = hidden = ids[chosen]
        draws = draws[chosen]
        hidden[draws < round(_MASKED * limit)] = self.special.mask_id
        swapped = np.flatnonzero((draws >= round(_MASKED * limit)) & (draws < round(_CHANGED * limit)))
        hidden[swapped] = self._random_ids(tokens, padding, keys, chosen[swapped])
        ids[chosen] = hidden
        stored = columns.stored[group.head]
        made = {group.head: shaped_like(stored, tokens, ids), "labels": shaped_like(stored, tokens, labels)}
        return columns.updated(made, {group.head: INT64, "labels": INT64})

    def _may_hide(self, columns: Columns, group: Group, padding: Array | None, places: Array) -> Array:
        tokens, *masks = ragged_beside(columns, [group.head, *group.named("loss_mask")]).values()
        allowed = ~self.special.flags.take(tokens.values[places])
        if padding is not None:
            allowed &= ~padding[places]
        for mask in masks:
            allowed &= mask.values[places] != 0
        if (fillers := fillers_of(columns)) is not None and fillers.any():
            allowed &= ~np.repeat(fillers, tokens.lengths)[places]
        return allowed

    def _random_ids(self, tokens: Ragged, padding: Array | None, keys: Array, places: Array) -> Array:
        rows = np.repeat(np.arange(len(tokens)), np.diff(places.searchsorted(tokens.offsets)))
        starts = tokens.offsets[rows]
        if padding is not None and padding.any():
            skipped = np.flatnonzero(padding)
            places, starts = places - skipped.searchsorted(places), starts - skipped.searchsorted(starts)
        return self.ordinary[hash_rows(keys[rows], places - starts) % np.uint64(len(self.ordinary))]

    def _check_opening(self, tokens: Ragged, padding: Array | None) -> None:
        if not self.special.opening:
            return
        filled = tokens.lengths > 0
        firsts = tokens.offsets[:-1]
        if padding is not None and padding[firsts[filled]].any():
            starts, stops = real_spans(tokens, padding)
            firsts, filled = firsts + starts, stops > starts
        if bare := np.count_nonzero(tokens.values[firsts[filled]] != self.special.opening[0]):
            warning = (
                f"{self.label()}: some rows do not open with the tokenizer's [CLS], as after pack() or crop(): "
                "tokenize with add_special_tokens=False, and add with_special_tokens() before this step"
            )
            self.counts.add("rows_without_cls", int(bare), warning=warning)

    def label(self) -> str:
        return f"mask_tokens({self.tokenizer!r}, rate={self.rate}, seed={self.seed})"

    def order(self) -> str:
        return f"mask_tokens(rate={self.rate}, seed={self.seed})"

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        return Role("labels") if name == "labels" else super().declared(name, upstream, guess)


def _draws(tokens: Ragged, padding: Array | None, keys: Array) -> Array:
    """16 random bits for each token. Those of padding mean nothing."""
    lengths = tokens.lengths
    moved = padding is not None and _has_inner_padding(tokens, padding)
    if (longest := int(lengths.max(initial=0))) * len(lengths) == len(tokens.values):
        words = hash_counters(keys[:, None], np.arange(-(-longest // 4)))
        draws = words.astype("<u8", copy=False).view("<u2")[:, :longest].reshape(-1)
    else:
        counts = -(-lengths // 4)
        words = hash_counters(np.repeat(keys, counts), spread(np.zeros_like(counts), counts))
        spare = spread(4 * offsets_of(counts)[:-1] + lengths, 4 * counts - lengths)
        draws = np.delete(words.astype("<u8", copy=False).view("<u2"), spare)
    if padding is None or not moved:
        return draws
    real = np.flatnonzero(~padding)
    draws[real] = draws[spread(tokens.offsets[:-1], np.diff(real.searchsorted(tokens.offsets)))]
    return draws


def _has_inner_padding(tokens: Ragged, padding: Array) -> bool:
    """Whether a token follows padding within some row."""
    resumes = np.flatnonzero(padding[:-1] > padding[1:]) + 1
    return bool((tokens.offsets[tokens.offsets.searchsorted(resumes)] != resumes).any())
