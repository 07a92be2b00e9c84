"""The libraries that run a tokenizer.json. Each gives the ids of many texts, without special tokens, as uint32."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import logging
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import orjson

from ..core.column import join_columns
from ..core.errors import DataError, is_at_least
from ..core.node import lazy
from ..core.ragged import Ragged, groups, offsets_of
from .definition import Definition, from_json
from .forking import process

# Normalizers read whole graphemes, and none goes on past a line's end, or from a space to an ASCII letter.
_BREAK = re.compile(r"\n| (?=[A-Za-z0-9])")
_LOCAL_NORMALIZERS = {"BertNormalizer", "Precompiled", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}
_WORD_SPLITTERS = {"BertPreTokenizer", "WhitespaceSplit", "Whitespace"}
# A faster way to encode is trusted only if it agrees with plain `tokenizers` on these.
_ODD_TEXTS = (
    "",
    " ",
    "\n",
    "a",
    " a ",
    "Hello, world! It's we'll THEY'RE I'M don’t ''s 'tis 'ſ.",
    "  two  spaces   three\tand\t\ttabs \n \r\n\r\n  \n\n\n end  ",
    "1 12 123 1234 12345 3.14159 1,000,000 x2y  42\n 7 ²½ ٣٤٥ １２３ Ⅷ",
    "def f(x):\n    return {'a': x**2, \"b\": [0xFF]}  # <tag/> a_b.c->d\n\n\tpath/to/file\n/",
    "camelCase HTTPServer ǅungla İstanbul STRAẞE ΣΊΣΥΦΟΣ ﬁne",
    "caf\u00e9 cafe\u0301 \u212b \u1100\u1161\u11a8 a\u0323\u0307 a\u0307\u0323 \u0301 ｆｕｌｌ",
    "日本語のテキスト、中文，한국어 русский العربية עברית हिन्दी ไทย 𠮷",
    "👩‍👩‍👧‍👦 🇩🇪 ❤️ 🙂🙂x \U0001fae8 \U0010ffff \ue000 \ufffd",
    "a\u00a0b\u2003c\u2028d\u2029e\u3000f\u200bg\ufeffh\u0085i\u180ej\u00adk \u00a0 ",
    "\x00\x01\x08\x0b\x0c\x1b[0m\x1c\x1f\x7f\x9f",
    "▁a ▁▁ Ġ Ċ ##ing <0x0A> <unk> [UNK]",
    "a" * 300 + " " * 130 + "=" * 170 + "\n" * 70 + "9" * 50,
)


def pack_ids(rows: Sequence[Sequence[int]], dtype: type = np.uint32) -> Ragged:
    offsets = offsets_of(list(map(len, rows)))
    return Ragged(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)


class Backend:
    name = "tokenizers"
    characters_at_once = 4_000_000  # bounds the memory that the library takes

    def encode(self, texts: list[str]) -> Ragged:
        labels = offsets_of(list(map(len, texts)))[1:] // self.characters_at_once
        ids = [self._encode(texts[places[0] : places[-1] + 1]) for _, places in groups(labels)] or [pack_ids([])]
        return ids[0] if len(ids) == 1 else cast(Ragged, join_columns(ids))

    def _encode(self, texts: list[str]) -> Ragged:
        raise NotImplementedError


class Tokenizers(Backend):
    """Hugging Face's `tokenizers` before 1.0, which is what transformers runs."""

    characters_at_once = 200_000
    passage_length = 20_000  # a longer text is cut into passages, which spare memory and are encoded side by side

    def __init__(self, tokenizer: Any, splits_special_tokens: bool) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = splits_special_tokens
        self._tokenizer = tokenizer
        if is_at_least("tokenizers", "0.14"):
            self.added_tokens = list(tokenizer.get_added_tokens_decoder().values())
        else:
            self.added_tokens = [SimpleNamespace(**token) for token in orjson.loads(tokenizer.to_str())["added_tokens"]]
        self._encode_batch = (
            tokenizer.encode_batch_fast if is_at_least("tokenizers", "0.21") else tokenizer.encode_batch
        )

    def complete(self, text: Any) -> Any:
        """The encoding of one text or pair, with its special tokens."""
        with process.native_call():
            return self._tokenizer.encode_batch([text])[0]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def encode(self, texts: list[str]) -> Ragged:
        if max(map(len, texts), default=0) > self.passage_length and self._can_cut:
            return self._encode_passages(texts, self.passage_length)
        return super().encode(texts)

    def _encode_passages(self, texts: list[str], length: int) -> Ragged:
        passages = [_cut_between_words(text, length) for text in texts]
        ids = super().encode(list(chain.from_iterable(passages)))
        return Ragged(ids.values, ids.offsets[offsets_of(list(map(len, passages)))])

    @lazy
    def _can_cut(self) -> bool:
        """Whether a text's ids are those of its passages: white space is dropped, and no step looks beyond a word."""
        splitters, texts = _steps(self._tokenizer.pre_tokenizer, "pretokenizers"), _probe_texts(self.added_tokens)
        return (
            all(step["type"] in _LOCAL_NORMALIZERS for step in _steps(self._tokenizer.normalizer, "normalizers"))
            and any(step["type"] in _WORD_SPLITTERS for step in splitters[:1])
            and all(step["type"] == "Metaspace" and step.get("prepend_scheme") != "first" for step in splitters[1:])
            and not any(character.isspace() for token in self.added_tokens for character in token.content)
            and _equal(self._encode_passages(texts, 1), super().encode(texts))
        )

    def _encode(self, texts: list[str]) -> Ragged:
        # A batch of several runs on a thread pool, whose threads a forked child waits for in vain.
        batches = [[text] for text in texts] if process.forked else [texts]
        encode, is_large = self._encode_batch, len(texts[0]) > self.characters_at_once
        with process.large_text if is_large else contextlib.nullcontext(), process.native_call():
            return pack_ids([row.ids for batch in batches for row in encode(batch, add_special_tokens=False)])


class CompiledTokenizers(Tokenizers):
    """`tokenizers` from 1.0 on, which needs little memory."""

    characters_at_once, passage_length = Backend.characters_at_once, sys.maxsize

    def __init__(self, tokenizer: Any, splits_special_tokens: bool) -> None:
        self._tokenizer = tokenizer.compile()
        self.added_tokens = list(self._tokenizer.added_tokens.values())
        self._options = {"encode_special_tokens": splits_special_tokens, "padding": None, "truncation": None}

    def complete(self, text: Any) -> Any:
        with process.native_call():
            return self._tokenizer.encode(text, **self._options)

    def _encode(self, texts: list[str]) -> Ragged:
        with process.native_call():
            rows = self._tokenizer.encode_batch(texts, add_special_tokens=False, **self._options)
        ids = Ragged.from_arrays([np.from_dlpack(row.ids_dlpack) for row in rows])
        return ids.with_values(ids.values.astype(np.uint32))


class Fastokens(Backend):
    """Many times faster, for the byte-pair tokenizers that it accepts."""

    name = "fastokens"

    def __init__(self, json: bytes, splits_special_tokens: bool) -> None:
        import fastokens

        if b"RobertaProcessing" in json or b"BertProcessing" in json:  # refused, and the encoder adds special tokens
            json = orjson.dumps(orjson.loads(json) | {"post_processor": None})
        with process.native_call():
            self._tokenizer = fastokens.Tokenizer.from_json_str(json.decode())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._splits = splits_special_tokens

    def _encode(self, texts: list[str]) -> Ragged:
        with process.native_call():
            ids, offsets = self._tokenizer.encode_batch_flat(texts, False, self._splits)
        return Ragged(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))


@functools.lru_cache(maxsize=4)
def standard(definition: Definition) -> Tokenizers:
    """Shared, since a mix often has one tokenizer on many sources."""
    try:
        tokenizer = from_json(definition.json or b"", exact_scores=definition.exact_scores)
    except ImportError:
        raise
    except Exception as error:  # the library raises no narrower type
        version = importlib.metadata.version("tokenizers")
        raise DataError(f"tokenizers {version} cannot read this tokenizer, which may need a newer: {error}") from error
    kind = CompiledTokenizers if hasattr(tokenizer, "compile") else Tokenizers
    return kind(tokenizer, definition.splits_special_tokens)


@functools.lru_cache(maxsize=4)
def fastest(definition: Definition) -> Backend:
    """fastokens, if it accepts the tokenizer and agrees on the odd texts; else `tokenizers`."""
    if definition.json is None or b'"merges":' not in definition.json:
        return standard(definition)
    with ThreadPoolExecutor(1) as pool:  # it loads without the GIL, and takes the longer of the two
        loading = pool.submit(Fastokens, definition.json, definition.splits_special_tokens)
        reference = standard(definition)
    texts, reason = _probe_texts(reference.added_tokens), "it gives other ids than tokenizers"
    try:
        if _equal(loading.result().encode(texts), reference.encode(texts)):
            return loading.result()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no `Exception`
        reason = str(error)
    logging.getLogger("torch_loaders").info("fastokens is not used for this tokenizer: %s", reason)
    return reference


def _equal(first: Ragged, second: Ragged) -> bool:
    return np.array_equal(first.offsets, second.offsets) and np.array_equal(first.values, second.values)


def _probe_texts(added_tokens: Sequence[Any]) -> list[str]:
    """The odd texts, and added tokens of every kind beside words, spaces and one another."""
    kinds: dict[Any, list[str]] = {}
    for token in added_tokens:
        flags = tuple(getattr(token, flag) for flag in ("special", "normalized", "lstrip", "rstrip", "single_word"))
        kinds.setdefault(flags, []).append(token.content)
    chosen = [token for tokens in kinds.values() for token in tokens[:8] + tokens[8:][-8:]]
    around = [f"{token}a{token}b {token} c  {token}\n{token}{token[:-1]} {token.upper()} {token}" for token in chosen]
    # Long texts take another path through some libraries.
    return [*_ODD_TEXTS, *around, " ".join([*_ODD_TEXTS, *around[:8]]) * 4]


def _steps(step: Any, key: str) -> list[dict[str, Any]]:
    """A normalizer or a pre-tokenizer as a flat list of its steps."""
    if step is None:
        return []
    spec = step if isinstance(step, dict) else orjson.loads(step.__getstate__())
    return [inner for each in spec[key] for inner in _steps(each, key)] if spec["type"] == "Sequence" else [spec]


def _cut_between_words(text: str, size: int) -> list[str]:
    """Passages that end in white space, at the first chance after `size` characters."""
    passages, start = [], 0
    while found := _BREAK.search(text, start + size):
        passages.append(text[start : found.end()])
        start = found.end()
    return [*passages, text[start:]]
