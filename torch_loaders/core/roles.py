"""`Roles`: the one rule that says what each column of a pipe is for.

A step that makes a column declares its role. Otherwise the name decides, if it is a conventional one, and else how
the column lines up with the tokens in a sample. The sample is read once, only if it is needed, and is the same on
every rank and in every epoch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from .batches import rows_to_look_at
from .column import is_sequence, to_values
from .columns import Columns, size_of
from .indexed import Indexed
from .node import Node, Recipe, has_images, lazy
from .ragged import Array
from .role import IGNORED, OTHER, TOKENS, Role, by_name
from .stream import Context, Stream

_SAMPLE_ROWS = 256
_SAMPLE_BYTES = 32 << 20


class Roles(Recipe):
    """The roles of the columns that `node` gives."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def of(self, name: str, guess: bool = True) -> Role | None:
        """None for a column that the sample lacks. Without `guess` no row is read: names alone decide."""
        if role := self._certain(name, guess):
            return role
        return self.sampled.get(name) if guess else by_name(name)

    def _certain(self, name: str, guess: bool = True) -> Role | None:
        # `labels` may be targets or a class, and `pixel_attention_mask` belongs to no tokens.
        role = by_name(name)
        settled = role and (role.kind == "tokens" or (name != "labels" and not role.group))
        return self.node.declared(name, guess) or (role if settled else None)

    @lazy
    def items(self) -> list[Any]:
        """The sample. It ends before a stream's bad row and passes over an indexed pipe's, which a pass will report."""
        items, size, most = [], 0, max(_SAMPLE_ROWS // self.node.traits.rows_per_item, 2)
        try:
            for item in _some_items(self.node.for_sample(), most):
                items.append(item)
                if len(items) == most or (size := size + size_of(item)) > _SAMPLE_BYTES:
                    break
        except Exception:
            if not items:
                raise
        return items

    @lazy
    def sample(self) -> Columns:
        batched = self.node.traits.batched
        return Columns.from_rows([row for item in self.items for row in (rows_to_look_at(item) if batched else [item])])

    def has_arrays(self, name: str) -> bool:
        """Whether some row of the sample holds an array in that column. It starts no source that reads once."""
        if "sample" not in vars(self) and any(step.reads_once for step in self.node.running()):
            return False
        return name in self._with_arrays

    @lazy
    def _with_arrays(self) -> set[str]:
        return {name for name, column in self.sample.stored.items() if any(map(is_sequence, to_values(column)))}

    @lazy
    def sampled(self) -> dict[str, Role]:
        values = {name: to_values(column) for name, column in self.sample.stored.items()}
        found = {name: _Lengths.of(rows) for name, rows in values.items() if any(map(is_sequence, rows))}
        roles = {name: role for name in found if (role := self._certain(name))}
        heads = sorted((name for name in roles if roles[name].kind == "tokens"), key=lambda name: name != TOKENS)
        for name in found if has_images(self.node) else ():  # an image's height would pass for a length
            is_image = not by_name(name) and any(is_sequence(value) and value.ndim == 3 for value in values[name])
            if is_image and not any(found[head].varies and found[name].runs_beside(found[head]) for head in heads):
                roles.setdefault(name, OTHER)
        for name, lengths in found.items() if not heads else ():
            if not by_name(name) and name not in roles and (lengths.integers or lengths.varies):
                heads, roles[name] = [name], Role("tokens" if lengths.integers else "sequence", name)
                break
        for name in (name for name in found if name not in roles):
            named = by_name(name) or Role("per_token")
            aligned = [head for head in heads if found[name].runs_beside(found[head])]
            if name == "labels" and aligned and _are_targets(values, aligned[0]):
                aligned = []
            owner = named.group if named.group in heads else named.group.removesuffix(f"_{TOKENS}")
            if name == "decoder_attention_mask" and owner not in heads and "labels" in found:
                roles[name] = Role(named.kind, "labels")
            elif owner in heads or aligned:
                roles[name] = Role(named.kind, owner if owner in heads else aligned[0])
            elif named.kind == "labels" and found[name].integers:  # of one length, they may be several classes
                roles[name] = Role("targets" if name == "labels" and found[name].varies else "labels", name)
            else:
                roles[name] = Role("sequence", name) if found[name].integers or found[name].varies else OTHER
        return {name: roles.get(name, Role("class") if name == "labels" else OTHER) for name in values}


def first_row(node: Node) -> Columns:
    """It is empty if there is none, or if reading it fails, which a pass will report."""
    with contextlib.suppress(Exception):
        return Columns.from_rows(list(islice(_some_items(node.for_sample(), 1), 1)))
    return Columns({}, 0)


def _some_items(node: Node, most: int) -> Iterator[Any]:
    if not isinstance(node, Indexed):
        assert isinstance(node, Stream)
        for chunk in node.read(Context()):
            yield from chunk.columns.slice(0, most).rows()
        return
    rows = np.arange(min(node.length, most))
    if not node.traits.endless and not any(step.stores_rows for step in node.running()):  # else it would open each part
        rows = np.linspace(0, node.length - 1, len(rows)).astype(np.int64)
    failure = None
    for some in np.split(rows, range(32, len(rows), 32)) if len(rows) else ():
        try:
            yield from node.take(some, 0).rows()
        except Exception as error:
            failure = failure or error
            for row in some:
                with contextlib.suppress(Exception):
                    yield from node.take(np.array([row]), 0).rows()
    if failure:
        raise failure


class _Lengths(NamedTuple):
    """A column of arrays, as the sample shows it."""

    each: Array  # -1 for a row that holds none
    integers: bool
    varies: bool

    @classmethod
    def of(cls, values: list[Any]) -> _Lengths:
        each = np.array([len(value) if is_sequence(value) else -1 for value in values])
        return cls(each, all(map(is_integer_list, filter(is_sequence, values))), len(set(each.tolist()) - {-1}) > 1)

    def runs_beside(self, tokens: _Lengths) -> bool:
        """In most rows, so that one broken row is an error and does not change what the column is taken for."""
        both = (self.each >= 0) & (tokens.each >= 0)
        if len(set(self.each[both].tolist())) < 2 <= len(set(tokens.each[both].tolist())):
            return False  # an embedding whose size is the length at which tokens were cut
        return bool(2 * np.count_nonzero((self.each == tokens.each) & both) > np.count_nonzero(both))


def is_integer_list(value: Any) -> bool:
    return bool(value.ndim == 1 and "int" in str(value.dtype))


def _are_targets(values: dict[str, list[Any]], tokens: str) -> bool:
    """Whether `labels` are as long as the tokens only because both were padded: they go on where the tokens end."""
    if "decoder_input_ids" in values or "decoder_attention_mask" in values:
        return True
    beyond: set[Any] = set()
    for row in zip(values[tokens], values["labels"], values.get("attention_mask", ()), strict=False):
        if all(map(is_sequence, row)) and len({tuple(each.shape) for each in row}) == 1:
            ids, labels, mask = (np.array(each.tolist()) for each in row)
            beyond.update(labels[(mask == 0) & (labels != ids) & (labels != IGNORED)].tolist())
    return len(beyond) > 1
