"""`SpanEncoder`: texts to their ids, with a mask of the tokens that touch some spans of characters."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, pairwise
from os.path import commonprefix

import numpy as np

from ...core.errors import RowError
from ...core.ragged import Array, Ragged, offsets_of
from .. import backends
from ..encoders import BatchEncoder, RowForm
from ..forking import process
from ..source import TokenizerSource
from .template import Span


class SpanEncoder:
    """It adds no special tokens, since a chat template writes its own."""

    def __init__(self, source: TokenizerSource) -> None:
        self._tokenizer, definition = source.object(), source.definition()
        self._batch = None
        if definition.json is not None:
            with process.loading:
                self._batch = BatchEncoder(definition, backends.fastest(definition), [(-1, 0)], RowForm(1, None, None))

    def ids(self, texts: list[str]) -> Ragged:
        if self._batch is not None:
            return self._batch(texts)[0]
        return backends.pack_ids([self._one(text, (), row)[0] for row, text in enumerate(texts)])

    def masked(self, texts: list[str], spans: Sequence[Sequence[Span]]) -> tuple[Ragged, Ragged]:
        if self._batch is None or self._batch.name != "fastokens":
            rows = [self._one(text, own, row) for row, (text, own) in enumerate(zip(texts, spans, strict=True))]
            return backends.pack_ids([ids for ids, _ in rows]), Ragged.from_arrays([mask for _, mask in rows])
        # fastokens gives no offsets, but is so fast that the texts can be encoded again in parts, cut where the spans
        # begin and end. Where that gives the same ids, the cuts lie between tokens.
        ids = self.ids(texts)
        cuts = ((text, (0, *chain.from_iterable(own), len(text))) for text, own in zip(texts, spans, strict=True))
        parts = self.ids([text[start:stop] for text, bounds in cuts for start, stop in pairwise(bounds)])
        counts = np.array([2 * len(own) + 1 for own in spans], np.int64)
        firsts = offsets_of(counts)
        is_span = ((np.arange(firsts[-1]) - np.repeat(firsts[:-1], counts)) % 2).astype(np.uint8)
        again = Ragged(parts.values, parts.offsets[firsts])
        mask = again.with_values(np.repeat(is_span, parts.lengths))
        if np.array_equal(again.offsets, ids.offsets) and np.array_equal(again.values, ids.values):
            return ids, mask
        masks = mask.tolist()
        for row, (whole, joined) in enumerate(zip(ids.tolist(), again.tolist(), strict=True)):
            if not np.array_equal(whole, joined):
                found, masks[row] = self._one(texts[row], spans[row], row)
                if found != whole.tolist():
                    raise RowError("the tokenizer's two back ends give different ids for this text", row)
        return ids, Ragged.from_arrays(masks)

    def _one(self, text: str, spans: Sequence[Span], row: int) -> tuple[list[int], Array]:
        tokenizer, options = self._tokenizer, {"add_special_tokens": False, "verbose": False}
        try:
            with process.own_call, process.native_call():
                if tokenizer.is_fast:
                    encoded = tokenizer(text, return_offsets_mapping=True, **options)
                    return encoded["input_ids"], _touching(text, encoded["offset_mapping"], spans)
                ids = tokenizer(text, **options)["input_ids"]
                before = [[tokenizer(text[:end], **options)["input_ids"] for end in span] for span in spans]
        except Exception as error:
            raise RowError(f"the tokenizer failed: {error}", row) from error
        mask = np.zeros(len(ids), np.uint8)
        for pair in before:
            start, stop = (len(commonprefix([ids, prefix])) for prefix in pair)  # noqa: RUF071 (of lists)
            mask[start:stop] = 1
        return ids, mask


def _touching(text: str, offsets: list[Span], spans: Sequence[Span]) -> Array:
    starts, ends = np.fromiter(chain.from_iterable(offsets), np.int64, 2 * len(offsets)).reshape(-1, 2).T
    starts = np.minimum(starts, ends - 1)  # offsets that are trimmed leave a space no width
    mask = np.zeros(len(offsets), np.uint8)
    for start, stop in spans:
        touched = np.flatnonzero((ends > start) & (starts < stop))
        # The last token of a header may take in the white space that the answer begins with.
        if len(touched) and text[starts[touched[0]] : start].strip() and not text[start : ends[touched[0]]].strip():
            touched = touched[1:]
        mask[touched] = 1
    return mask
