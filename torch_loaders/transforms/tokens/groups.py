"""The sequence groups of a row, on which `pack`, `crop`, `pad`, `bucket` and `with_labels` act."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from ...core.column import MISSING, Column, is_sequence, narrow_tensors, to_values
from ...core.columns import ITEM, Columns
from ...core.errors import RowError
from ...core.node import Node, lazy
from ...core.ragged import Array, Ragged
from ...core.role import OTHER, TOKENS, Role, by_name, if_shifted, ragged_beside
from ...core.roles import Roles, is_integer_list
from ...core.stage import Stage

_KEY_REVISION = 2  # the first release guessed roles otherwise, and left the pad id out of its keys
_HEADS = ("tokens", "targets", "sequence")
_KEYS = "<keys>"


class Group(NamedTuple):
    """A column of tokens, or of other steps, and the columns that run beside it."""

    head: str
    roles: dict[str, Role]  # of all its columns, `head` first

    @property
    def kind(self) -> str:
        return self.roles[self.head].kind

    @property
    def prefix(self) -> str:
        """What the names of its mask and labels start with."""
        return "decoder_" if self.kind == "targets" else f"{self.head}_".removesuffix(f"{TOKENS}_")

    @property
    def is_decoders(self) -> bool:
        return self.prefix == "decoder_"

    def named(self, *kinds: str) -> list[str]:
        return [name for name, role in self.roles.items() if role.kind in kinds and name != self.head]

    def padding(self, columns: Columns) -> Array | None:
        """Which of its tokens are padding, if it has a mask or segments to say so."""
        names = [name for name in self.named("attention_mask") if name.removeprefix(self.prefix) == "attention_mask"]
        found = ragged_beside(columns, [self.head, *names, *["segment_ids"] * has_boundaries(self.roles)])
        zeros = [mask.values == 0 for mask in list(found.values())[1:] if mask.values.ndim == 1]
        return functools.reduce(np.logical_or, zeros) if zeros else None


class Grouping(Roles):
    """The roles that one step works with: those of `node`, but for what the user says with `columns=`.

    `columns` names the tokens and what runs beside them. Their labels and masks come along unasked, and unless
    `only`, so do other groups with conventional names.
    """

    def __init__(self, node: Node, columns: Any = None, only: bool = False) -> None:
        super().__init__(node)
        self.chosen, self.only = check_names(columns), only
        heads = [name for name in self.chosen if (by_name(name) or Role("tokens")).kind == "tokens"]
        self.head = TOKENS if TOKENS in heads else next(iter(heads), "")

    def role_here(self, name: str, guess: bool = True) -> Role | None:
        """None for a column that the sample lacks."""
        named = by_name(name)
        if not self.chosen:
            return self.of(name, guess)
        shifted = if_shifted(self.node.declared(name, False))
        if name not in self.chosen:
            role = self.of(name, guess) or named if named else shifted
            comes_along = role and (not self.only or (role.group != name and (role.group or self.head) in self.chosen))
            return role if comes_along else OTHER
        if shifted:
            return shifted
        if name == self.head or (named and named.kind == "tokens"):
            return Role("tokens", name, (self.node.declared(name, False) or OTHER).pad_id)
        return named if named and named.group in self.chosen else Role(named.kind if named else "per_token")

    def passed_on(self, name: str, guess: bool) -> Role | None:
        """The role of a column after the step, which may have hidden how it lines up."""
        return self.role_here(name, guess) if name in self.chosen and not self.only else self.of(name, guess)

    def groups(self, columns: Columns) -> list[Group]:
        """The groups among `columns`, the main one first."""
        for name in self.chosen:
            columns.ragged(name)
        names = sequence_names(columns)
        if (known := self._known.get(key := tuple(names))) is None:
            known = self._grouped(columns, names)
            if all(map(self.role_here, names)):  # else the types of these rows had a say
                self._known[key] = known
        return known

    @lazy
    def _known(self) -> dict[tuple[str, ...], list[Group]]:
        return {}

    def _grouped(self, columns: Columns, names: list[str]) -> list[Group]:
        roles = {name: self.role_here(name) or _by_type(columns, name) for name in names}
        heads = [name for name in names if roles[name].kind in _HEADS or roles[name].group == name]
        if len(heads) > 1 and not self.chosen and TOKENS not in heads:  # not by the order of some row's keys
            order = [*self.sampled, *sorted(heads)]
            heads.sort(key=lambda name: (roles[name].kind in ("targets", "labels"), order.index(name)))
        if not heads and not self.chosen:  # with nothing else to act on, a step is meant for the first plain array
            plain = [name for name in names if not by_name(name) and _first_array(columns, name).ndim < 3]
            # The rule calls no list of integers "other", so a step has said that of one, as of an image's size.
            heads = [n for n in plain if roles[n] != OTHER or not is_integer_list(_first_array(columns, n))][:1]
            roles |= {name: Role("sequence", name) for name in heads}
        groups = {head: Group(head, {head: roles[head]}) for head in heads}
        for name, role in roles.items():
            if name not in groups and role.kind not in ("class", "other"):
                head = role.group if role.group in groups else next(iter(heads), name)
                groups.setdefault(head, Group(head, {})).roles[name] = role
        return list(groups.values())

    def key(self) -> Any:
        """For a step's cache key: the roles that it works with, which the rows of a cache upstream do not show."""
        roles = {name: self.of(name, guess=False) for name in self.node.column_names() or ()}
        return _KEY_REVISION, self.chosen, {name: role[:2] for name, role in roles.items() if role}

    def required_groups(self, columns: Columns) -> list[Group]:
        if TOKENS in columns and not self.chosen and not isinstance(columns.stored[TOKENS], Ragged):
            columns.ragged(TOKENS)
        if groups := self.groups(columns):
            return groups
        raise RowError(
            f"no column {TOKENS!r}, and none of {list(columns)} holds lists of numbers: "
            "tokenize() first, or name one with columns="
        )


def is_divided(node: Node) -> bool:
    """Whether `shard_sequence` is upstream. A source is not asked, as it would open its files."""
    return any("divided" in step.reshapes for step in node.walk() if step.children)


def check_whole_rows(node: Node, step: str) -> None:
    if is_divided(node):
        raise ValueError(f"{step} needs whole rows, not a context rank's share: move it before shard_sequence()")


def check_names(columns: Any) -> list[str]:
    names = [columns] if isinstance(columns, str) else list(columns or ())
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of column names, not {columns!r}")
    return names


def sequence_names(columns: Columns) -> list[str]:
    """The columns that hold an array in some row, `input_ids` first."""
    if ITEM in columns:
        raise RowError(f"this step needs rows that are dicts, found {type(columns.rows()[0]).__name__}")
    names = [
        name
        for name, column in columns.stored.items()
        if isinstance(column, Ragged)
        or (column.ndim > 1 if isinstance(column, np.ndarray) else any(map(is_sequence, column)))
    ]
    return sorted(names, key=lambda name: name != TOKENS)


def _first_array(columns: Columns, name: str) -> Any:
    return next(filter(is_sequence, to_values(columns.stored[name])))


def _by_type(columns: Columns, name: str) -> Role:
    """For a column that the sample did not show."""
    if named := by_name(name):
        return named
    return Role("sequence", name) if is_integer_list(_first_array(columns, name)) else OTHER


def has_boundaries(names: Container[str]) -> bool:
    """BERT's rows have `segment_ids` too, with another meaning, but no `position_ids`."""
    return "segment_ids" in names and "position_ids" in names


def real_spans(tokens: Ragged, padding: Array | None) -> tuple[Array, Array]:
    """Where each row starts and stops once the padding at its two ends is gone. A row of padding alone gives 0:0."""
    if padding is None or not padding.any():
        return np.zeros(len(tokens), np.int64), tokens.lengths
    real, begins = np.append(np.flatnonzero(~padding), 0), tokens.offsets[:-1]
    bounds = real[:-1].searchsorted(tokens.offsets)
    filled = bounds[1:] > bounds[:-1]
    return (real[bounds[:-1]] - begins) * filled, (real[bounds[1:] - 1] + 1 - begins) * filled


def with_spans(columns: Columns, raggeds: dict[str, Ragged], starts: Array, stops: Array) -> Columns:
    """With only `starts[i]:stops[i]` of each row in these of its columns."""
    cut: dict[str, Column] = {}
    for name, ragged in raggeds.items():
        if tensors := narrow_tensors(columns.stored[name]):
            spans = zip(tensors, starts.tolist(), stops.tolist(), strict=True)
            cut[name] = [tensor[start:stop].detach().clone() for tensor, start, stop in spans]
        else:
            cut[name] = ragged.spans(starts, stops)
    return columns.updated(cut, columns.dtypes)


def is_null(columns: Columns, name: str) -> bool:
    """Whether the column holds only None, which is how Parquet says that rows lack it."""
    return isinstance(column := columns.stored[name], list) and all(value is None for value in column)


def on_alike_rows(change: Callable[[Columns], Columns], columns: Columns) -> Columns:
    """`change` of each set of rows that hold arrays of the same types in the same columns, merged again.

    So what happens to a row never depends on the rows beside it. A set does not have the columns that its rows lack.
    """
    lists = {name: column for name, column in columns.stored.items() if isinstance(column, list)}
    lists = {
        name: column for name, column in lists.items() if MISSING in map(_form, column) or any(map(is_sequence, column))
    }
    if not lists or ITEM in columns:
        return change(columns)
    sets: dict[Any, list[int]] = {}
    for row, forms in enumerate(zip(*(map(_form, column) for column in lists.values()), strict=True)):
        sets.setdefault(forms, []).append(row)
    results, failures = [], []
    for forms, rows in sets.items():
        lacking = {name for name, form in zip(lists, forms, strict=True) if form is MISSING}
        try:
            results.append(change(columns.take(np.array(rows)).keep(name for name in columns if name not in lacking)))
        except RowError as error:
            error.index = rows[error.index]
            failures.append(error)
    if failures:
        raise min(failures, key=lambda error: error.index)
    return Columns.merge(results, np.concatenate(list(sets.values())))


def _form(value: Any) -> Any:
    return (str(value.dtype), tuple(value.shape[1:])) if is_sequence(value) else value if value is MISSING else None


class GroupStage(Stage):
    """A stage that acts on sequence groups. `change` gets rows that all have the same columns."""

    grouping: Grouping

    def __init__(self, columns: Any) -> None:
        self.columns = check_names(columns)

    def bind(self, upstream: Node) -> Stage:
        check_whole_rows(upstream, self.label())
        return self.replaced(grouping=Grouping(upstream, self.columns))

    def change(self, columns: Columns) -> Columns:
        raise NotImplementedError

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        return on_alike_rows(self.change, columns)

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        return self.grouping.passed_on(name, guess)


class RandomGroupStage(GroupStage):
    """A `GroupStage` with a seed. `draw` also gets each row's key."""

    def draw(self, columns: Columns, keys: Array) -> Columns:
        raise NotImplementedError

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        assert keys is not None
        sequence_names(columns)  # refuses rows that are not dicts
        return super().__call__(columns.updated({_KEYS: keys}), keys)

    def change(self, columns: Columns) -> Columns:
        keys: Any = columns[_KEYS]
        return self.draw(columns.keep(name for name in columns if name != _KEYS), keys)
