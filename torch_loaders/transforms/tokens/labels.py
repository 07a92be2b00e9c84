"""`with_labels`: the targets of a causal language model."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ...core.columns import Columns
from ...core.errors import RowError
from ...core.fillers import fillers_of, without_loss
from ...core.node import Node
from ...core.role import TOKENS, Role, by_name, ragged_beside
from ...core.stage import Stage
from .groups import Group, GroupStage, has_boundaries, is_null
from .padding import KEY_REVISION, with_value

_REMEDY = "rename() them, or select() without them; for a decoder's targets use with_decoder_inputs()"


class WithLabels(GroupStage):
    """Labels that a row has already are kept. They only lose the tokens that its masks take out."""

    def bind(self, upstream: Node) -> Stage:
        if (role := upstream.declared("labels", guess=False)) and role.kind == "targets":
            raise ValueError(f"with_labels() would overwrite the labels that target= made: {_REMEDY}")
        return super().bind(upstream)

    def change(self, columns: Columns) -> Columns:
        main, *others = self.grouping.required_groups(columns)
        columns = _labelled(columns, main, "labels")
        for group in (main, *others):
            if group.kind == "tokens" and group.head.endswith(f"_{TOKENS}") and not group.is_decoders:
                columns = _labelled(columns, group, f"{group.prefix}labels")
        return without_loss(columns, fillers_of(columns), self.grouping)

    def spec(self) -> str:
        return "with_labels()"

    def key(self) -> Any:
        """The first release overwrote labels, and knew one loss mask. Its key holds where that cannot have mattered."""
        names = self.grouping.node.column_names()
        special = [name for name in names or () if (role := by_name(name)) and role.kind != "per_token"]
        plain = names is not None and TOKENS in names and set(special) <= {TOKENS, "attention_mask", "loss_mask"}
        return self.spec() if plain and not self.columns else (self.spec(), KEY_REVISION, self.columns)

    def source_of(self, name: str) -> str | None:
        return None if name.endswith("labels") else name

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        return Role("labels") if name == "labels" else super().declared(name, upstream, guess)

    def column_names(self, upstream: Node) -> Collection[str] | None:
        names = upstream.column_names()
        return None if names is None else [*names, "labels"]


def _labelled(columns: Columns, group: Group, name: str) -> Columns:
    given = name in columns and not is_null(columns, name)
    if given and (name not in group.roles or name == group.head):
        raise RowError(f"with_labels() would overwrite {name!r}, which are no labels of {group.head!r}: {_REMEDY}")
    masks = [
        mask for mask in group.named("attention_mask") if mask in ("attention_mask", f"{group.prefix}attention_mask")
    ]
    masks += group.named("loss_mask")
    if has_boundaries(group.roles):  # position 0 marks a segment's start, and segment 0 the padding
        masks += ["position_ids", "segment_ids"]
    found = ragged_beside(columns, [group.head, *masks, *[name] * given])
    ignored = None
    for mask in masks:
        ignored = found[mask].values == 0 if ignored is None else ignored | (found[mask].values == 0)
    return with_value(columns, name, name if given else group.head, ignored)
