"""Cutting a long text where that cannot change its ids."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

# Normalizers read whole graphemes, and none goes on past a line's end, or from a space to an ASCII letter.
_BREAK = re.compile(r"\n| (?=[A-Za-z0-9])")
_LOCAL_NORMALIZERS = {"BertNormalizer", "Precompiled", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}
_WORD_SPLITTERS = {"BertPreTokenizer", "WhitespaceSplit", "Whitespace"}


def _steps(step: Any, key: str) -> Iterator[dict[str, Any]]:
    if step is not None:
        spec = step if isinstance(step, dict) else orjson.loads(step.__getstate__())
        if spec["type"] == "Sequence":
            yield from (inner for part in spec[key] for inner in _steps(part, key))
        else:
            yield spec


def works_word_by_word(tokenizer: Any, added_tokens: Sequence[Any]) -> bool:
    """Whether the tokenizer drops white space, and no step of it looks beyond a word."""
    splitters = list(_steps(tokenizer.pre_tokenizer, "pretokenizers"))
    return (
        all(step["type"] in _LOCAL_NORMALIZERS for step in _steps(tokenizer.normalizer, "normalizers"))
        and bool(splitters)
        and splitters[0]["type"] in _WORD_SPLITTERS
        and all(step["type"] == "Metaspace" and step.get("prepend_scheme") != "first" for step in splitters[1:])
        and not any(character.isspace() for token in added_tokens for character in token.content)
    )


def cut_between_words(text: str, size: int) -> list[str]:
    """Pieces that end in white space, at the first chance after `size` characters."""
    pieces, start = [], 0
    while found := _BREAK.search(text, start + size):
        pieces.append(text[start : found.end()])
        start = found.end()
    return [*pieces, text[start:]]
