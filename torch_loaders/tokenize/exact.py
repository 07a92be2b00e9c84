"""Copying a `tokenizers` object without changing its ids.

The library's JSON parser gets the last digit of some Unigram scores wrong. That decides ties the other way: a copy of
T5's tokenizer made by `from_str`, `pickle` or `deepcopy` splits "-------" differently from the original.
"""

from __future__ import annotations

import io
from typing import Any

import cloudpickle
import orjson


def from_json(json: bytes, splits_special_tokens: bool = False, exact_scores: bool = True) -> Any:
    import tokenizers

    spec = orjson.loads(json) if exact_scores and b'"unk_id":' in json else None
    if spec is None or not isinstance(spec["model"]["vocab"], list):
        tokenizer = tokenizers.Tokenizer.from_str(json.decode())
    else:
        model, added = spec["model"], sorted(spec.get("added_tokens") or [], key=lambda token: token["id"])
        shell = spec | {"added_tokens": [], "model": {"type": "Unigram", "unk_id": 0, "vocab": [["?", 0.0]]}}
        tokenizer = tokenizers.Tokenizer.from_str(orjson.dumps(shell).decode())
        scores = list(map(tuple, model.pop("vocab")))
        tokenizer.model = tokenizers.models.Unigram(scores, model["unk_id"], model.get("byte_fallback", False))
        flags = ({name: value for name, value in token.items() if name != "id"} for token in added)
        tokenizer.add_tokens([tokenizers.AddedToken(**token) for token in flags])
    if splits_special_tokens and hasattr(tokenizer, "encode_special_tokens"):
        tokenizer.encode_special_tokens = True
    return tokenizer


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (type(value).__module__, type(value).__name__) == ("tokenizers", "Tokenizer"):
            return from_json, (value.to_str().encode(), getattr(value, "encode_special_tokens", False))
        return super().reducer_override(value)


def pickled(tokenizer: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(tokenizer)
    return file.getvalue()
