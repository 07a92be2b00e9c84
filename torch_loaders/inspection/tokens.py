"""Finding the tokens in a row or a batch, and the tokenizer that can decode them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.batches import batch_to_rows
from ..core.column import is_tensor
from ..core.node import Node
from ..core.ragged import Array
from ..core.role import TOKENS
from ..tokenize.stage import TokenizerStage


def rows_of(item: Any, batched: bool) -> list[Any]:
    """The rows of a batch. Whatever cannot be divided, as a collator may make it, counts as one row."""
    if not batched:
        return [item]
    try:
        return batch_to_rows(item)
    except (TypeError, ValueError):
        return [item]


def as_ids(value: Any) -> Array | None:
    """`value` as an array, if it is a sequence of integers."""
    if is_tensor(value) and value.ndim == 1 and not value.is_floating_point():
        value = value.cpu().numpy()
    elif getattr(value, "ndim", 0) == 1 and isinstance(getattr(value, "dtype", None), np.dtype):
        value = np.asarray(value)  # JAX's
    return value if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu" else None


def token_name(row: Any) -> str | None:
    """`input_ids`, else the first column that holds a sequence of integers."""
    names = sorted(row, key=lambda name: name != TOKENS) if isinstance(row, Mapping) else []
    return next((name for name in names if as_ids(row[name]) is not None), None)


def tokens_of(row: Any) -> Array | None:
    return None if (name := token_name(row)) is None else as_ids(row[name])


def filled(row: Any) -> Array | None:
    """For each token of a row that may be padded, whether it is no padding."""
    if not isinstance(row, Mapping):
        return None
    mask = as_ids(row.get("segment_ids") if "position_ids" in row else None)
    mask = as_ids(row.get("attention_mask")) if mask is None else mask
    return None if mask is None else mask != 0


def tokenizers_in(node: Node) -> list[TokenizerStage]:
    return [stage for step in node.walk() if isinstance(stage := getattr(step, "stage", None), TokenizerStage)]


def tokenizer_of(node: Node) -> TokenizerStage | None:
    """The tokenizer upstream, unless there are several that may disagree."""
    stages = tokenizers_in(node)
    return stages[-1] if len({stage.tokenizer.name for stage in stages}) == 1 else None


def decoded(ids: Array, tokenizer: TokenizerStage | None, first: int, last: int = 0) -> str:
    """The text of the `first` and `last` tokens; their ids, where there is no tokenizer or it does not know them."""

    def text(some: Array) -> str:
        try:
            return (tokenizer and tokenizer.decode(some)) or " ".join(map(str, some.tolist()))
        except (OverflowError, IndexError, KeyError):
            return " ".join(map(str, some.tolist()))

    if len(ids) <= first + last:
        return text(ids)
    return f"{text(ids[:first])} … {text(ids[len(ids) - last :])}".rstrip(" ")
