"""`Definition`: all that decides a tokenizer's ids, as plain data. It is read off an object, and turns into one."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson
import xxhash

from ..core.errors import is_at_least, require_version

# A class that replaces one of these may give other ids than its `tokenizers` back end.
_ENCODING_METHODS = re.compile(
    r"__call__|_call_one|_?(batch_)?encode_plus|_convert_encoding|set_truncation_and_padding|_switch_to_.*_mode"
)
_PLAIN_MODULES = {f"transformers.tokenization_utils_{name}" for name in ("base", "fast", "tokenizers")}
# In transformers 4, these replace methods only to check an argument that we never pass.
_PLAIN_MODULES |= {
    f"transformers.models.{name}.tokenization_{name}_fast" for name in ("gpt2", "roberta", "bart", "bloom", "codegen")
}


@dataclasses.dataclass(frozen=True)
class Definition:
    json: bytes | None = dataclasses.field(repr=False)  # a tokenizer.json; None if only the object's own call is exact
    eos_id: int | None = None
    pad_id: int | None = None
    truncates_left: bool = False
    splits_special_tokens: bool = False
    has_type_ids: bool = False
    exact_scores: bool = True  # false where the reference reads the file with `tokenizers`: see `from_json`

    @classmethod
    def of(cls, tokenizer: Any) -> Definition:
        if is_bare(tokenizer):
            padding = tokenizer.padding
            pad_id = padding["pad_id"] if isinstance(padding, dict) else getattr(padding, "pad_id", None)
            splits = getattr(tokenizer, "encode_special_tokens", False)
            return cls(to_json(tokenizer), pad_id=pad_id, splits_special_tokens=splits, has_type_ids=True)
        return cls(
            to_json(tokenizer._tokenizer) if _only_wraps_tokenizers(tokenizer) else None,
            getattr(tokenizer, "eos_token_id", None),
            getattr(tokenizer, "pad_token_id", None),
            getattr(tokenizer, "truncation_side", "right") == "left",
            bool(getattr(tokenizer, "split_special_tokens", False)),
            "token_type_ids" in getattr(tokenizer, "model_input_names", ()),
        )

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


class Vocabulary(NamedTuple):
    tokens: list[str]  # in the order of their ids, without the added ones
    added: dict[str, int]

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Vocabulary:
        """Of a parsed tokenizer.json."""
        listed = spec["model"]["vocab"]
        tokens = [entry[0] for entry in listed] if isinstance(listed, list) else sorted(listed, key=listed.__getitem__)
        return cls(tokens, {token["content"]: token["id"] for token in spec.get("added_tokens") or ()})

    def digest(self) -> str:
        """Saved states hold this, so it must not change with the way that a library writes a tokenizer."""
        beyond = [token for token, id in sorted(self.added.items(), key=lambda pair: pair[1]) if id >= len(self.tokens)]
        return digest("\0".join(self.tokens + beyond).encode(errors="surrogatepass"))


def is_bare(tokenizer: Any) -> bool:
    """Whether this is the `tokenizers` library's own object."""
    return hasattr(tokenizer, "to_str") and not callable(tokenizer)


def is_transformers(tokenizer: Any) -> bool:
    return any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(tokenizer).__mro__)


def _only_wraps_tokenizers(tokenizer: Any) -> bool:
    methods = (getattr(tokenizer, name) for name in filter(_ENCODING_METHODS.fullmatch, dir(tokenizer)))
    wraps = is_transformers(tokenizer) and is_bare(getattr(tokenizer, "_tokenizer", None))
    return wraps and all(getattr(method, "__module__", None) in _PLAIN_MODULES for method in methods)


def to_json(bare: Any) -> bytes | None:
    try:
        text = bare.to_str().encode()
    except Exception:  # a step written in Python; the library raises no narrower type
        return None
    if not (bare.truncation or bare.padding):
        return text
    # Every call of a transformers tokenizer leaves these set, and the next call overrides them.
    return orjson.dumps(orjson.loads(text) | {"truncation": None, "padding": None})


def transformers_version() -> str | None:
    try:
        return importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        return None


def is_transformers_4() -> bool:
    return (transformers_version() or "").startswith("4.")


def check_understood(spec: Mapping[str, Any], name: str) -> None:
    """An older `tokenizers` passes over the settings of a tokenizer.json that it does not know, and gives other ids."""
    model, splitters = spec["model"], orjson.dumps(spec.get("pre_tokenizer"))
    settings = (
        ("ignore_merges", "0.19.1", model.get("ignore_merges")),
        ("prepend_scheme", "0.15", b'"prepend_scheme":"first"' in splitters),
        ("byte_fallback", "0.14", model.get("byte_fallback") and isinstance(model["vocab"], list)),
    )
    for setting, version, used in settings:
        if used:
            require_version("tokenizers", version, f"the setting {setting} in {name}")


def from_json(json: bytes, splits_special_tokens: bool = False, exact_scores: bool = True) -> Any:
    """A `tokenizers` object. With `exact_scores`, its Unigram scores do not pass through the library's JSON parser.

    That gets the last digit of some wrong, which decides ties the other way: a copy of T5's tokenizer made by
    `from_str`, `pickle` or `deepcopy` splits "-------" differently from the original.
    """
    import tokenizers

    spec = orjson.loads(json) if exact_scores and b'"unk_id":' in json else None
    if spec is None or not isinstance(spec["model"]["vocab"], list):
        tokenizer = tokenizers.Tokenizer.from_str(json.decode())
    elif not is_at_least("tokenizers", "0.14"):  # which cannot add a token with all its flags
        tokenizer, model = tokenizers.Tokenizer.from_str(json.decode()), spec["model"]
        tokenizer.model = tokenizers.models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"])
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


def code_and_data(tokenizer: Any) -> Any:
    """For a cache's key: what the ids of a tokenizer that runs its own code depend on."""
    if not is_transformers(tokenizer):
        return tokenizer  # keyed as any function or object of the user's is
    foreign = [kind for kind in type(tokenizer).__mro__[:-1] if not kind.__module__.startswith("transformers.")]
    methods = [method for kind in foreign for method in vars(kind).values() if inspect.isfunction(method)]
    data = {name: _plain(value) for name, value in vars(tokenizer).items() if not _is_incidental(name)}
    patches = [value for value in vars(tokenizer).values() if inspect.isfunction(value)]
    return [type(tokenizer).__qualname__, transformers_version(), digest(data), methods, patches]


def _is_incidental(name: str) -> bool:
    return name in ("init_kwargs", "deprecation_warnings", "cache") or name.endswith(("_file", "_files", "_path"))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted(([repr(key), _plain(item)] for key, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "serialized_model_proto"):  # SentencePiece
        return digest(value.serialized_model_proto())
    if is_bare(value):
        return digest(to_json(value))
    if hasattr(value, "pattern"):
        return repr(value.pattern)
    if value is None or isinstance(value, str | bytes | int | float) or type(value).__name__ == "AddedToken":
        return repr(value)
    return type(value).__qualname__
