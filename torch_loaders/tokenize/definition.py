"""`Definition`: all that decides a tokenizer's ids, as plain data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import orjson
import xxhash


@dataclasses.dataclass(frozen=True)
class Definition:
    json: bytes | None = dataclasses.field(repr=False)  # a tokenizer.json; None if only the object's own call is exact
    eos_id: int | None = None
    pad_id: int | None = None
    truncates_left: bool = False
    splits_special_tokens: bool = False
    has_type_ids: bool = False
    exact_scores: bool = True  # false where the reference reads the file with `tokenizers`: see `exact`

    def digest(self) -> str:
        settings = self.eos_id, self.truncates_left, self.splits_special_tokens, self.has_type_ids, self.exact_scores
        return digest(self.json, settings)


def digest(*parts: Any) -> str:
    """A hash of byte strings and JSON values."""
    total = xxhash.xxh3_128()
    for part in parts:
        data = part if isinstance(part, bytes) else orjson.dumps(part, option=orjson.OPT_SORT_KEYS)
        total.update(xxhash.xxh3_128_digest(data))
    return total.hexdigest()


def by_id(vocabulary: Mapping[str, int]) -> list[str]:
    return sorted(vocabulary, key=vocabulary.__getitem__)


def model_tokens(spec: Mapping[str, Any]) -> list[str]:
    """The tokens of a parsed tokenizer.json in the order of their ids, without the added ones."""
    vocabulary = spec["model"]["vocab"]
    return by_id(vocabulary) if isinstance(vocabulary, dict) else [entry[0] for entry in vocabulary]


def added_tokens(spec: Mapping[str, Any]) -> dict[str, int]:
    return {token["content"]: token["id"] for token in spec.get("added_tokens") or ()}


def vocabulary_digest(tokens: list[str], added: Mapping[str, int]) -> str:
    """Saved states hold this, so it must not change with the way that a library writes a tokenizer."""
    beyond = [token for token in by_id(added) if added[token] >= len(tokens)]
    return digest("\0".join(tokens + beyond).encode(errors="surrogatepass"))
