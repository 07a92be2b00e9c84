"""Encoders: from texts to finished rows of ids, truncated and ending as asked."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import RowError
from ..core.ragged import Ragged
from . import backends, objects
from .backends import Fastokens, Tokenizers
from .definition import Definition
from .forking import process
from .layout import Layout
from .source import Source


class Form(NamedTuple):
    """What an encoder makes."""

    texts: int  # 1, or 2 for a pair
    eos_id: int | None  # ends the row, unless the tokenizer adds it itself
    max_length: int | None
    target: bool = False


class Encoded(NamedTuple):
    ids: Ragged
    type_ids: Ragged | None = None


def make_encoder(source: Source, form: Form, reference: bool) -> FromDefinition | OwnCall:
    with process.loading:
        definition = source.definition()
        if definition.json is not None and not reference:
            standard, fastest = backends.load(definition)
            if layout := Layout.observe(standard, form.texts):
                return FromDefinition(definition, standard, fastest, layout, form)
        return OwnCall(source, form)


def _check_room(form: Form, special: int) -> None:
    if form.max_length is not None and form.max_length <= special:
        raise ValueError(f"max_length={form.max_length} leaves no room for text beside {special} special token(s)")


class FromDefinition:
    """Runs the definition on the fastest back end that is exact for it."""

    def __init__(
        self, definition: Definition, standard: Tokenizers, fastest: Tokenizers | Fastokens, layout: Layout, form: Form
    ) -> None:
        if form.eos_id is not None and form.eos_id not in layout.special[-1]:
            layout = layout.ending_with(form.eos_id)
        _check_room(form, layout.size)
        self._definition, self._layout, self._form = definition, layout, form
        self._standard, self._fastest = standard, fastest
        self.name = fastest.name

    def __call__(self, *columns: list[str]) -> Encoded:
        texts = [self._encode(column) for column in columns]
        texts = self._layout.truncated(texts, self._form.max_length, self._definition.truncates_left)
        ids = self._layout.ids(texts)
        typed = len(texts) == 2 and self._definition.has_type_ids
        return Encoded(ids, ids.with_values(self._layout.types(texts)) if typed else None)

    def _encode(self, texts: list[str]) -> Ragged:
        try:
            return self._fastest.encode(texts)
        except (UnicodeError, TypeError):
            raise
        except Exception:
            pass  # fastokens limits the work of a regular expression; and the row at fault is yet to be found
        rows = []
        for index, text in enumerate(texts):
            try:
                rows.append(self._standard.encode([text]).values)
            except Exception as error:
                raise RowError(f"the tokenizer failed: {error}", index) from error
        return Ragged.from_arrays(rows)


class OwnCall:
    """Calls the tokenizer object on one row at a time."""

    name = "reference"

    def __init__(self, source: Source, form: Form) -> None:
        self._tokenizer, self._form = source.object(), form
        self._typed = form.texts == 2 and source.definition().has_type_ids
        self._is_native = source.definition().json is not None
        samples = []
        for text in ("", "a", "the 2 words"):
            with contextlib.suppress(Exception):  # a small vocabulary without an unknown token
                samples.append(self._call([text] * form.texts, None)[0])
        self._appends = form.eos_id is not None and form.eos_id not in _common_ending(samples)
        _check_room(form, min(map(len, samples), default=0) + self._appends)

    def __call__(self, *columns: list[str]) -> Encoded:
        limit = self._form.max_length and self._form.max_length - self._appends
        rows: list[list[Any]] = []
        types = []
        for index, texts in enumerate(zip(*columns, strict=True)):
            try:
                ids, type_ids = self._call(list(texts), limit)
            except Exception as error:
                raise RowError(f"the tokenizer failed: {error}", index) from error
            rows.append([*ids[:limit], self._form.eos_id] if self._appends else ids[:limit])
            types.append((type_ids[:limit] + (type_ids[-1:] or [1]))[: len(rows[-1])])
        return Encoded(backends.pack_ids(rows), backends.pack_ids(types, np.uint8) if self._typed else None)

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        """Forks wait for native code, but not for the user's, which may itself fork."""
        return process.native_call() if self._is_native else contextlib.nullcontext()

    def _call(self, texts: list[str], limit: int | None) -> tuple[list[Any], list[int]]:
        tokenizer = self._tokenizer
        with process.own_call, self._guard():
            if objects.is_bare(tokenizer):
                encoding = _call_bare(tokenizer, texts, limit)
                return encoding.ids, encoding.type_ids
            options: dict[str, Any] = {}
            if objects.is_transformers(tokenizer):
                # The warning about texts longer than the model's input does not apply: they may yet be packed.
                options = {"truncation": True, "max_length": limit} if limit else {"verbose": False}
            if len(texts) == 2:  # as a batch, in which an empty second text is still a second text
                batch = tokenizer(texts[:1], texts[1:], **options)
                return list(batch["input_ids"][0]), list(batch["token_type_ids"][0]) if self._typed else []
            if self._form.target and objects.is_transformers(tokenizer):
                return list(tokenizer(text_target=texts[0], **options)["input_ids"]), []
            return list(tokenizer(texts[0], **options)["input_ids"]), []


def _call_bare(tokenizer: Any, texts: list[str], limit: int | None) -> Any:
    if hasattr(tokenizer, "compile"):
        from tokenizers import Truncation

        truncation = Truncation(limit) if limit else None
        return _compiled(tokenizer).encode(texts if texts[1:] else texts[0], padding=None, truncation=truncation)
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit) if limit else tokenizer.no_truncation()
    return tokenizer.encode(*texts)


@functools.lru_cache(maxsize=1)
def _compiled(tokenizer: Any) -> Any:
    return tokenizer.compile()


def _common_ending(rows: list[list[int]]) -> list[int]:
    ending = []
    for ids in zip(*map(reversed, rows), strict=False):
        if len(set(ids)) > 1:
            break
        ending.append(ids[0])
    return ending


def decode(source: Source, ids: Any) -> str:
    """The text of `ids`, with special tokens shown. Negative ids, as in labels, are left out."""
    kept = [id for id in np.asarray(ids).ravel().tolist() if id >= 0]
    definition = source.definition()
    if definition.json is not None:
        return backends.standard(definition).decode(kept)
    tokenizer = source.object()
    with process.own_call:
        return tokenizer.decode(kept)
