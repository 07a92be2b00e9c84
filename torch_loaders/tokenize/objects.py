"""Reading a `Definition` off a tokenizer object."""

from __future__ import annotations

import importlib.metadata
import inspect
from typing import Any

import orjson

from .definition import Definition, digest

# A class that replaces one of these may give other ids than its `tokenizers` back end.
_ENCODING_METHODS = (
    "__call__",
    "_call_one",
    "_encode_plus",
    "_batch_encode_plus",
    "encode_plus",
    "batch_encode_plus",
    "_convert_encoding",
    "set_truncation_and_padding",
    "_switch_to_input_mode",
    "_switch_to_target_mode",
)
_PLAIN_MODULES = {f"transformers.tokenization_utils_{name}" for name in ("base", "fast", "tokenizers")}


def is_bare(tokenizer: Any) -> bool:
    """Whether this is the `tokenizers` library's own object."""
    return hasattr(tokenizer, "to_str") and not callable(tokenizer)


def is_transformers(tokenizer: Any) -> bool:
    return any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(tokenizer).__mro__)


def _is_plain(tokenizer: Any) -> bool:
    methods = (getattr(tokenizer, name) for name in _ENCODING_METHODS if hasattr(tokenizer, name))
    return (
        is_transformers(tokenizer)
        and is_bare(getattr(tokenizer, "_tokenizer", None))
        and all(getattr(method, "__module__", None) in _PLAIN_MODULES for method in methods)
    )


def _serialized(bare: Any) -> bytes | None:
    try:
        text = bare.to_str().encode()
    except Exception:  # a step written in Python; the library raises no narrower type
        return None
    if not (bare.truncation or bare.padding):
        return text
    # Every call of a transformers tokenizer leaves these set, and the next call overrides them.
    return orjson.dumps(orjson.loads(text) | {"truncation": None, "padding": None})


def describe(tokenizer: Any) -> Definition:
    if is_bare(tokenizer):
        padding = tokenizer.padding
        pad_id = padding["pad_id"] if isinstance(padding, dict) else getattr(padding, "pad_id", None)
        splits = getattr(tokenizer, "encode_special_tokens", False)
        return Definition(_serialized(tokenizer), None, pad_id, False, splits, has_type_ids=True)
    return Definition(
        _serialized(tokenizer._tokenizer) if _is_plain(tokenizer) else None,
        getattr(tokenizer, "eos_token_id", None),
        getattr(tokenizer, "pad_token_id", None),
        getattr(tokenizer, "truncation_side", "right") == "left",
        bool(getattr(tokenizer, "split_special_tokens", False)),
        "token_type_ids" in getattr(tokenizer, "model_input_names", ()),
    )


def transformers_version() -> str | None:
    try:
        return importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        return None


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
        return digest(_serialized(value))
    if hasattr(value, "pattern"):
        return repr(value.pattern)
    if value is None or isinstance(value, str | bytes | int | float) or type(value).__name__ == "AddedToken":
        return repr(value)
    return type(value).__qualname__
