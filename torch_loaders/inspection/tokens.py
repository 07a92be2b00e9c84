"""Finding the tokens in a row or a batch, and the tokenizer that can decode them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.batches import rows_to_look_at
from ..core.column import is_tensor
from ..core.node import Node
from ..core.ragged import Array
from ..core.role import IGNORED, OTHER, SHIFTED, TOKENS, by_name
from ..core.roles import Roles
from ..tokenize.stage import TokenizerStage
from ..transforms.tokens.groups import has_boundaries


def rows_of(item: Any, batched: bool) -> list[Any]:
    """The rows of a batch. Whatever cannot be divided, as a collator may make it, counts as one row."""
    if not batched:
        return [item]
    try:
        return rows_to_look_at(item)
    except (TypeError, ValueError):
        return [item]


def as_ids(value: Any) -> Array | None:
    """`value` as an array, if it is a sequence of integers."""
    if is_tensor(value) and value.ndim == 1 and not value.is_floating_point():
        value = value.cpu().numpy()
    elif getattr(value, "ndim", 0) == 1 and isinstance(getattr(value, "dtype", None), np.dtype):
        value = np.asarray(value)  # JAX's
    return value if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu" else None


class Tokens(NamedTuple):
    """A group of tokens. `beside` holds the columns that have a role for them, by name, with its kind."""

    name: str
    ids: Array
    beside: dict[str, tuple[str, Array]]

    def masks(self, kind: str) -> list[Array]:
        return [values != 0 for each, values in self.beside.values() if each == kind and len(values) == len(self.ids)]

    def shifted_labels(self) -> Array | None:
        return next((values for kind, values in self.beside.values() if kind == SHIFTED), None)

    def filled(self) -> Array:
        """For each token, whether it is no padding."""
        masks = [self.beside["segment_ids"][1] != 0] if has_boundaries(self.beside) else self.masks("attention_mask")
        return masks[0] if masks and len(masks[0]) == len(self.ids) else np.ones(len(self.ids), bool)

    def in_loss(self) -> Array | None:
        """For each token, whether it carries loss. None unless masks or labels beside the tokens say so."""
        labels = [values for kind, values in self.beside.values() if kind in ("labels", SHIFTED)]
        masks = [*self.masks("loss_mask"), *(values != IGNORED for values in labels if len(values) == len(self.ids))]
        return np.all(masks, axis=0) & self.filled() if masks else None


def tokens_of(row: Any, node: Node) -> Tokens | None:
    """The row's main tokens."""
    return next(iter(token_groups(row, node)), None)


def token_groups(row: Any, node: Node) -> list[Tokens]:
    """By the roles that steps and names give, else the first sequence of integers. Reads no other row of `node`.

    The main tokens come first, and then others that have labels or a loss mask, such as the rejected answer.
    """
    named = row.items() if isinstance(row, Mapping) else ()
    found = {name: ids for name, value in named if isinstance(name, str) and (ids := as_ids(value)) is not None}
    found = {name: ids for name, ids in found.items() if node.declared(name, False) != OTHER or by_name(name)}
    roles = {name: role for name in found if (role := Roles(node).of(name, guess=False))}
    if not found:
        return []
    main = min(found, key=lambda name: (name != TOKENS, roles.get(name, OTHER).kind != "tokens", name in roles))
    beside = [name for name, role in roles.items() if name != main and (role.group in ("", main) or name == "labels")]
    groups = {main: beside} | {
        head: [name for name, role in roles.items() if name != head and role.group == head]
        for head in roles
        if head != main and roles[head].kind == "tokens"
    }
    first, *others = (
        Tokens(head, found[head], {name: (roles[name].kind, found[name]) for name in names})
        for head, names in groups.items()
    )
    return [first, *(tokens for tokens in others if tokens.in_loss() is not None)]


def decoders_in(node: Node) -> list[TokenizerStage]:
    return [decoder for step in node.walk() if (decoder := step.decoder())]


def decoder_of(node: Node) -> TokenizerStage | None:
    """The tokenizer upstream, unless there are several that may disagree."""
    stages = decoders_in(node)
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
