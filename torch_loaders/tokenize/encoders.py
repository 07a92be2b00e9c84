"""The two encoders: from texts to finished rows of ids, truncated, with special tokens, and ending as asked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from itertools import accumulate, chain, combinations_with_replacement
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import RowError
from ..core.ragged import Array, Ragged, offsets_of, spread
from . import backends
from .definition import Definition, is_bare, is_transformers
from .forking import process
from .source import TokenizerSource

# Two samples, since one may happen to encode to a special token, and then fits in more than one place.
_SAMPLES = (("a", "b 1"), ("the 2 words", "0"))

Slot = tuple[int, int]
"""A place in a row, and its type id. It holds a special token's id, or -1 for the first text and -2 for the second."""


class Encoded(NamedTuple):
    ids: Ragged
    type_ids: Ragged | None  # of a pair, if the tokenizer gives them
    cut: Array | None  # under a `max_length`, how many tokens each row lost


class RowForm(NamedTuple):
    """What an encoder makes."""

    texts: int  # 1, or 2 for a pair
    eos_id: int | None  # ends the row, unless the tokenizer adds it itself
    max_length: int | None
    target: bool = False
    special_tokens: bool = True  # whether the tokenizer adds its own

    def check_room(self, special: int) -> None:
        if self.max_length is not None and self.max_length <= special:
            raise ValueError(f"max_length={self.max_length} leaves no room for text beside {special} special token(s)")


def make_encoder(source: TokenizerSource, form: RowForm, reference: bool) -> BatchEncoder | ReferenceEncoder:
    with process.loading:
        if (definition := source.definition()).json is not None and not reference:
            backend = backends.fastest(definition)
            if slots := _observe_slots(backends.standard(definition), form.texts):
                return BatchEncoder(definition, backend, slots, form)
        return ReferenceEncoder(source, form)


def _observe_slots(backend: backends.Tokenizers, texts: int) -> list[Slot] | None:
    """Where the tokenizer puts one text or two among its special tokens, or None if it does something else."""
    try:
        bodies = [[ids.tolist() for ids in backend.encode(list(sample[:texts])).tolist()] for sample in _SAMPLES]
    except Exception:  # a small vocabulary without an unknown token
        return None
    empty, *rows = (backend.complete(sample if texts == 2 else sample[0]) for sample in (("", ""), *_SAMPLES))
    for places in combinations_with_replacement(range(len(empty.ids) + 1), texts):
        slots = list(empty.ids)
        for text, place in enumerate(places):
            slots.insert(place + text, ~text)
        filled = [[[slot] if slot >= 0 else body[~slot] for slot in slots] for body in bodies]
        if all(bodies[0]) and [list(chain.from_iterable(row)) for row in filled] == [row.ids for row in rows]:
            starts = offsets_of(list(map(len, filled[0])))
            return [(slot, rows[0].type_ids[start]) for slot, start in zip(slots, starts, strict=False)]
    return None


class BatchEncoder:
    """Encodes many texts at once on a back end, and does the rest itself, so that it is alike on every back end."""

    def __init__(self, definition: Definition, backend: backends.Backend, slots: list[Slot], form: RowForm) -> None:
        slots = [slot for slot in slots if form.special_tokens or slot[0] < 0]
        texts = [at for at, (slot, _) in enumerate(slots) if slot < 0]
        self.opening, self.ending = ([slot for slot, _ in some] for some in (slots[: texts[0]], slots[texts[-1] + 1 :]))
        self.appends = form.eos_id is not None and form.eos_id not in self.ending
        if self.appends:
            assert form.eos_id is not None
            slots = [*slots, (form.eos_id, slots[-1][1])]
        self._slots, self._type_ids = zip(*slots, strict=True)
        self._special = len(slots) - form.texts
        form.check_room(self._special)
        self._definition, self._form, self._backend, self.name = definition, form, backend, backend.name
        self._standard = backends.standard(definition)

    def __call__(self, *columns: list[str]) -> Encoded:
        whole = [self._encode(column) for column in columns]
        texts, cut = self._truncated(whole), None
        if self._form.max_length is not None:
            cut = np.sum([before.lengths - after.lengths for before, after in zip(whole, texts, strict=True)], axis=0)
        sizes = [texts[~slot].lengths if slot < 0 else np.ones(len(texts[0]), np.int64) for slot in self._slots]
        offsets = offsets_of(sum(sizes[1:], sizes[0]))
        ids, is_first_text = np.empty(offsets[-1], np.uint32), np.ones(offsets[-1], bool)
        for slot, starts in zip(self._slots, accumulate(sizes, initial=offsets[:-1]), strict=False):
            if slot != -1:
                places = starts if slot >= 0 else spread(starts, texts[1].lengths)
                ids[places], is_first_text[places] = slot if slot >= 0 else texts[1].values, False
        ids[is_first_text] = texts[0].values
        if len(texts) == 1 or not self._definition.has_type_ids:
            return Encoded(Ragged(ids, offsets), None, cut)
        types = np.repeat(np.tile(np.array(self._type_ids, np.uint8), len(texts[0])), np.stack(sizes, 1).ravel())
        return Encoded(Ragged(ids, offsets), Ragged(types, offsets), cut)

    def _truncated(self, texts: list[Ragged]) -> list[Ragged]:
        """transformers' "longest_first": the longer text gives way, and keeps the odd token if both must."""
        if self._form.max_length is None:
            return texts
        room, first = self._form.max_length - self._special, texts[0].lengths
        second = texts[1].lengths if len(texts) == 2 else 0
        short = np.minimum(np.minimum(first, second), room // 2)
        long = np.minimum(np.maximum(first, second), room - short)
        cut = []
        for text, kept in zip(texts, np.where(first > second, [long, short], [short, long]), strict=False):
            starts = text.lengths - kept if self._definition.truncates_left else np.zeros_like(kept)
            cut.append(text if (kept == text.lengths).all() else text.spans(starts, starts + kept))
        return cut

    def _encode(self, texts: list[str]) -> Ragged:
        try:
            return self._backend.encode(texts)
        except (UnicodeError, TypeError):
            raise
        except Exception:  # fastokens limits the work of a regular expression; and the row at fault is yet to be found
            return Ragged.from_arrays(_row_by_row(lambda text: self._standard.encode([text]).values, texts))


class ReferenceEncoder:
    """Calls the tokenizer object on one row at a time."""

    name = "reference"

    def __init__(self, source: TokenizerSource, form: RowForm) -> None:
        self._tokenizer = tokenizer = source.object()
        self._form, self._typed = form, form.texts == 2 and source.definition().has_type_ids
        self._is_native = source.definition().json is not None
        self._compiled = tokenizer.compile() if is_bare(tokenizer) and hasattr(tokenizer, "compile") else None
        samples = []
        for text in ("", "a", "the 2 words"):
            with contextlib.suppress(Exception):  # a small vocabulary without an unknown token
                samples.append(self._call([text] * form.texts, None)[0])
        self.opening = list(commonprefix(samples))  # noqa: RUF071 (it takes lists too)
        self.ending = list(commonprefix([ids[::-1] for ids in samples]))[::-1]  # noqa: RUF071
        self.appends = form.eos_id is not None and form.eos_id not in self.ending
        form.check_room(min(map(len, samples), default=0) + self.appends)

    def __call__(self, *columns: list[str]) -> Encoded:
        limit = self._form.max_length and self._form.max_length - self.appends
        found = _row_by_row(lambda texts: self._within(list(texts), limit), zip(*columns, strict=True))
        rows = [ids[:limit] + [self._form.eos_id] * self.appends for ids, _, _ in found]
        types = [(own[:limit] + (own[-1:] or [1]))[: len(row)] for (_, own, _), row in zip(found, rows, strict=True)]
        cut = np.array([lost for _, _, lost in found], np.int64) if limit else None
        return Encoded(backends.pack_ids(rows), backends.pack_ids(types, np.uint8) if self._typed else None, cut)

    def _within(self, texts: list[str], limit: int | None) -> tuple[list[Any], list[int], int]:
        """The ids, the type ids, and how many tokens `limit` took. Only the tokenizer knows how it cuts a long row."""
        ids, types = self._call(texts, None)
        return (*self._call(texts, limit), len(ids) - limit) if limit and len(ids) > limit else (ids, types, 0)

    def _call(self, texts: list[str], limit: int | None) -> tuple[list[Any], list[int]]:
        tokenizer = self._tokenizer
        # Forks wait for native code, but not for the user's, which may itself fork.
        with process.own_call, process.native_call() if self._is_native else contextlib.nullcontext():
            if is_bare(tokenizer):
                encoding = self._call_bare(texts, limit)
                return encoding.ids, encoding.type_ids
            options: dict[str, Any] = {}
            if is_transformers(tokenizer):
                # The warning about texts longer than the model's input does not apply: they may yet be packed.
                options = {"truncation": True, "max_length": limit} if limit else {"verbose": False}
            if not self._form.special_tokens:
                options["add_special_tokens"] = False
            if len(texts) == 2:  # as a batch, in which an empty second text is still a second text
                batch = tokenizer(texts[:1], texts[1:], **options)
                return list(batch["input_ids"][0]), list(batch["token_type_ids"][0]) if self._typed else []
            if self._form.target and is_transformers(tokenizer):
                return list(tokenizer(text_target=texts[0], **options)["input_ids"]), []
            return list(tokenizer(texts[0], **options)["input_ids"]), []

    def _call_bare(self, texts: list[str], limit: int | None) -> Any:
        if self._compiled is not None:  # `tokenizers` from 1.0 on
            from tokenizers import Truncation

            truncation = Truncation(limit) if limit else None
            options = {"padding": None, "truncation": truncation, "add_special_tokens": self._form.special_tokens}
            return self._compiled.encode(texts if texts[1:] else texts[0], **options)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(limit) if limit else self._tokenizer.no_truncation()
        return self._tokenizer.encode(*texts, add_special_tokens=self._form.special_tokens)


def _row_by_row(encode: Callable[[Any], Any], rows: Iterable[Any]) -> list[Any]:
    encoded: list[Any] = []
    try:
        encoded.extend(encode(row) for row in rows)
    except Exception as error:
        raise RowError(f"the tokenizer failed: {error}", len(encoded)) from error
    return encoded
