"""The libraries that run a tokenizer.json. Each gives the ids of many texts, without special tokens, as uint32."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
import orjson

from ..core.errors import DataError
from ..core.node import lazy
from ..core.ragged import Ragged, offsets_of
from . import exact
from .definition import Definition
from .forking import process
from .pieces import cut_between_words, works_word_by_word
from .probe import probe_texts

_log = logging.getLogger("torch_loaders")


def pack_ids(rows: Sequence[Sequence[int]], dtype: type = np.uint32) -> Ragged:
    offsets = offsets_of(list(map(len, rows)))
    return Ragged(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)


def _in_groups(encode: Callable[[list[str]], Ragged], texts: list[str], characters: int) -> Ragged:
    """Encodes about `characters` at a time, which bounds the memory that a library takes."""

    def groups() -> Iterator[list[str]]:
        ends = np.cumsum(list(map(len, texts)))
        start = 0
        while start < len(texts):
            stop = max(start + 1, int(ends.searchsorted(ends[start] - len(texts[start]) + characters, "right")))
            yield texts[start:stop]
            start = stop

    parts = [encode(group) for group in groups()] or [pack_ids([])]
    if len(parts) == 1:
        return parts[0]
    lengths = np.concatenate([part.lengths for part in parts])
    return Ragged(np.concatenate([part.values for part in parts]), offsets_of(lengths))


class Tokenizers:
    """Hugging Face's `tokenizers` before 1.0, which is what transformers runs."""

    name = "tokenizers"
    _CHARACTERS = 200_000
    _PIECE = 20_000

    def __init__(self, tokenizer: Any, splits_special_tokens: bool) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = splits_special_tokens
        self._tokenizer = tokenizer
        self.added_tokens = list(tokenizer.get_added_tokens_decoder().values())

    def complete(self, text: str | tuple[str, str]) -> Any:
        """The encoding of one text or pair, with its special tokens."""
        with process.native_call():
            return self._tokenizer.encode_batch([text])[0]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def encode(self, texts: list[str]) -> Ragged:
        if max(map(len, texts), default=0) > self._PIECE and self._can_cut:
            return self._encode_in_pieces(texts, self._PIECE)
        return _in_groups(self._encode, texts, self._CHARACTERS)

    def _encode_in_pieces(self, texts: list[str], size: int) -> Ragged:
        pieces = [cut_between_words(text, size) for text in texts]
        ids = _in_groups(self._encode, list(chain.from_iterable(pieces)), self._CHARACTERS)
        return Ragged(ids.values, ids.offsets[offsets_of(list(map(len, pieces)))])

    @lazy
    def _can_cut(self) -> bool:
        """Whether a text's ids are those of its pieces. Pieces spare memory, and are encoded side by side."""
        if not works_word_by_word(self._tokenizer, self.added_tokens):
            return False
        texts = probe_texts(self.added_tokens)
        return _equal(self._encode_in_pieces(texts, 1), _in_groups(self._encode, texts, self._CHARACTERS))

    def _encode(self, texts: list[str]) -> Ragged:
        # A batch of several runs on a thread pool, whose threads a forked child waits for in vain.
        batches = [[text] for text in texts] if process.forked else [texts]
        encode = self._tokenizer.encode_batch_fast
        with (
            process.large_text if len(texts[0]) > self._CHARACTERS else contextlib.nullcontext(),
            process.native_call(),
        ):
            return pack_ids([row.ids for batch in batches for row in encode(batch, add_special_tokens=False)])


class CompiledTokenizers(Tokenizers):
    """`tokenizers` from 1.0 on."""

    _CHARACTERS = 4_000_000
    _PIECE = sys.maxsize  # it needs little memory

    def __init__(self, tokenizer: Any, splits_special_tokens: bool) -> None:
        self._tokenizer = tokenizer.compile()
        self.added_tokens = list(self._tokenizer.added_tokens.values())
        self._options = {"encode_special_tokens": splits_special_tokens, "padding": None, "truncation": None}

    def complete(self, text: str | tuple[str, str]) -> Any:
        with process.native_call():
            return self._tokenizer.encode(text, **self._options)

    def _encode(self, texts: list[str]) -> Ragged:
        with process.native_call():
            rows = self._tokenizer.encode_batch(texts, add_special_tokens=False, **self._options)
        ids = Ragged.from_arrays([np.from_dlpack(row.ids_dlpack) for row in rows])
        return ids.with_values(ids.values.astype(np.uint32))


class Fastokens:
    """Many times faster, for the byte-pair tokenizers that it accepts."""

    name = "fastokens"
    _CHARACTERS = 4_000_000

    def __init__(self, json: bytes, splits_special_tokens: bool) -> None:
        import fastokens

        if b"RobertaProcessing" in json or b"BertProcessing" in json:  # refused, and left to `Layout` in any case
            json = orjson.dumps(orjson.loads(json) | {"post_processor": None})
        with process.native_call():
            self._tokenizer = fastokens.Tokenizer.from_json_str(json.decode())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._splits = splits_special_tokens

    def encode(self, texts: list[str]) -> Ragged:
        return _in_groups(self._encode, texts, self._CHARACTERS)

    def _encode(self, texts: list[str]) -> Ragged:
        with process.native_call():
            ids, offsets = self._tokenizer.encode_batch_flat(texts, False, self._splits)
        return Ragged(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))


@functools.lru_cache(maxsize=4)
def standard(definition: Definition) -> Tokenizers:
    """Shared, since a mix often has one tokenizer on many sources."""
    try:
        tokenizer = exact.from_json(definition.json or b"", exact_scores=definition.exact_scores)
    except ImportError:
        raise
    except Exception as error:  # the library raises no narrower type
        raise DataError(f"the tokenizers library cannot read this tokenizer: {error}") from error
    kind = CompiledTokenizers if hasattr(tokenizer, "compile") else Tokenizers
    return kind(tokenizer, definition.splits_special_tokens)


@functools.lru_cache(maxsize=4)
def load(definition: Definition) -> tuple[Tokenizers, Tokenizers | Fastokens]:
    """`tokenizers`, and the back end to use: fastokens, if it accepts the tokenizer and agrees on the probe."""
    if definition.json is None or b'"merges":' not in definition.json:
        return (standard(definition),) * 2
    with ThreadPoolExecutor(1) as pool:  # it loads without the GIL, and takes the longer of the two
        loading = pool.submit(Fastokens, definition.json, definition.splits_special_tokens)
        reference = standard(definition)
    texts = probe_texts(reference.added_tokens)
    try:
        ids, expected = loading.result().encode(texts), reference.encode(texts)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no `Exception`
        _log.info("fastokens does not take this tokenizer: %s", error)
        return reference, reference
    if _equal(ids, expected):
        return reference, loading.result()
    _log.info("fastokens gives other ids than tokenizers for this tokenizer, and is not used")
    return reference, reference


def _equal(first: Ragged, second: Ragged) -> bool:
    return np.array_equal(first.offsets, second.offsets) and np.array_equal(first.values, second.values)
