"""`Layout`: truncation and special tokens, for a whole chunk at once and the same for every back end."""

from __future__ import annotations

import dataclasses
from itertools import combinations_with_replacement, pairwise

import numpy as np

from ..core.ragged import Array, Ragged, offsets_of, spread
from .backends import Tokenizers

# Two samples, since one may happen to encode to a special token, and then fits in more than one place.
_SAMPLES = (("a", "b 1"), ("the 2 words", "0"))


@dataclasses.dataclass(frozen=True)
class Layout:
    """A row is `special[0]`, the first text, `special[1]`, and for a pair the second text and `special[2]`."""

    special: list[list[int]]
    type_ids: list[int]  # one for each special token and each text, in the row's order

    @classmethod
    def observe(cls, backend: Tokenizers, texts: int) -> Layout | None:
        """The layout that the tokenizer gives to one text or two, or None if it does something else with them."""
        samples = [sample[:texts] for sample in _SAMPLES]
        try:
            bodies = [[ids.tolist() for ids in backend.encode(list(sample)).tolist()] for sample in samples]
        except Exception:  # a small vocabulary without an unknown token
            return None
        rows = [backend.complete(sample[0] if texts == 1 else (sample[0], sample[1])) for sample in samples]
        ids = backend.complete("" if texts == 1 else ("", "")).ids
        for cuts in combinations_with_replacement(range(len(ids) + 1), texts):
            special = [ids[start:stop] for start, stop in pairwise([0, *cuts, len(ids)])]
            if all(_joined(special, body) == row.ids for body, row in zip(bodies, rows, strict=True)):
                if not all(bodies[0]):
                    return None
                marks = _joined([[True] * len(part) for part in special], [_first_only(body) for body in bodies[0]])
                return cls(special, [kind for kind, mark in zip(rows[0].type_ids, marks, strict=True) if mark])
        return None

    @property
    def size(self) -> int:
        return sum(map(len, self.special))

    def ending_with(self, id: int) -> Layout:
        return Layout([*self.special[:-1], [*self.special[-1], id]], [*self.type_ids, self.type_ids[-1]])

    def truncated(self, texts: list[Ragged], max_length: int | None, left: bool) -> list[Ragged]:
        """The texts, cut so that the row with its special tokens has at most `max_length` ids."""
        if max_length is None:
            return texts
        lengths = [text.lengths for text in texts]
        room = max_length - self.size
        kept = [np.minimum(lengths[0], room)] if len(texts) == 1 else _share(lengths[0], lengths[1], room)
        cut = []
        for text, length, keep in zip(texts, lengths, kept, strict=True):
            starts = length - keep if left else np.zeros_like(keep)
            cut.append(text if (keep == length).all() else text.spans(starts, starts + keep))
        return cut

    def ids(self, texts: list[Ragged]) -> Ragged:
        lengths = [text.lengths for text in texts]
        offsets = offsets_of(sum(lengths, np.full(len(texts[0]), self.size)))
        values = np.empty(offsets[-1], np.uint32)
        free = np.ones(len(values), bool)
        starts = offsets[:-1].copy()
        for number, special in enumerate(self.special):
            for id in special:
                values[starts], free[starts] = id, False
                starts += 1
            if number == 1 and len(texts) == 2:
                second = spread(starts, lengths[1])
                values[second], free[second] = texts[1].values, False
            if number < len(texts):
                starts += lengths[number]
        values[free] = texts[0].values
        return Ragged(values, offsets)

    def types(self, texts: list[Ragged]) -> Array:
        ones = np.ones(len(texts[0]), np.int64)
        runs = _joined([[ones] * len(part) for part in self.special], [[text.lengths] for text in texts])
        return np.repeat(np.tile(np.array(self.type_ids, np.uint8), len(ones)), np.stack(runs, axis=1).ravel())


def _joined(special: list[list], texts: list[list]) -> list:
    return [item for before, text in zip(special, [*texts, []], strict=True) for item in before + text]


def _first_only(ids: list[int]) -> list[bool]:
    return [index == 0 for index in range(len(ids))]


def _share(first: Array, second: Array, room: int) -> list[Array]:
    """transformers' "longest_first": the longer text gives way, and keeps the odd token if both must."""
    short = np.minimum(np.minimum(first, second), room // 2)
    long = np.minimum(np.maximum(first, second), room - short)
    return [np.where(first > second, long, short), np.where(first > second, short, long)]
