"""`schema`: each column's type, shape and role."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.node import Node
from ..core.role import OTHER
from ..transforms.tokens.groups import Grouping
from .display import Block, Report, Table


class ColumnSchema(NamedTuple):
    dtype: str  # several, as in "null | str", where rows differ
    shape: tuple[int | None, ...]  # None for an axis that varies
    role: str  # see `extend.Role`
    group: str | None  # the first column of its sequence group


class Schema(Report, dict[str, ColumnSchema]):
    """A dict from column names to what they hold, which prints as a table."""

    def _blocks(self) -> Iterator[Block]:
        rows = [
            [name, dtype, str(list(shape)), role, group or ""] for name, (dtype, shape, role, group) in self.items()
        ]
        yield Table(["column", "dtype", "shape", "role", "group"], rows)


def schema(node: Node) -> Schema:
    roles = Grouping(node)
    if others := [item for item in roles.items if not isinstance(item, Mapping)]:
        raise TypeError(f"schema() needs items that are dicts, found {type(others[0]).__name__}")
    grouped = {name: group for group in roles.groups(roles.sample) for name in group.roles}
    columns = Schema()
    for name in {name: None for item in roles.items for name in item}:
        values = [item[name] for item in roles.items if name in item]
        dtypes = " | ".join(sorted(set(map(_dtype_of, values))))
        shapes = [tuple(getattr(value, "shape", ())) for value in values if value is not None]
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in itertools.zip_longest(*shapes))
        if (group := grouped.get(name)) and node.declared(name, False) != OTHER:
            columns[name] = ColumnSchema(dtypes, shape, group.roles[name].kind, group.head)
        else:
            columns[name] = ColumnSchema(dtypes, shape, "class" if name == "labels" else "other", None)
    return columns


def _dtype_of(value: Any) -> str:
    if type(value) in (int, float):
        return np.dtype(type(value)).name
    return "null" if value is None else str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
