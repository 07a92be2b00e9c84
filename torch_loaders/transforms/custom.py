"""Transforms of someone else's: the class that they derive from, and the stage that runs one."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ..core.columns import Columns
from ..core.errors import RowError, UserFailure, check_int
from ..core.node import Node, Recipe
from ..core.ragged import Array
from ..core.role import Role
from .map import MapBatches, generators


class Transform(Recipe):
    """Turns each row into one row, many rows at a time. Use it with `pipe.then(transform)`.

    Columns that it returns under their old names keep their roles. A cache is built again when the class's code or
    its attributes change. Report a bad row with `RowError(message, index)`, which gains the row's file and line.

    >>> class Double(Transform):
    ...     def __call__(self, columns):
    ...         return columns | {"x": 2 * columns["x"]}
    >>> tl.from_arrays({"x": [1, 2]}).then(Double())[1]
    {'x': 4}
    """

    seed: int | None = None  # if set, `__call__` also gets a numpy generator for each row, as in `random_map`
    roles: Mapping[str, Role] = MappingProxyType({})  # of the columns that it makes

    def __call__(self, columns: dict[str, Any], *rngs: Any) -> Mapping[str, Any]:
        """A dict of columns, each an array or a list with one entry a row. Each result must depend on its row alone."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class CustomStage(MapBatches):
    step = "then"
    sees_batches = False

    def __init__(self, transform: Transform) -> None:
        super().__init__(transform)
        self.roles = transform.roles
        self.seed = None if transform.seed is None else check_int("seed", transform.seed, None)

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        try:
            return self.on_columns(columns, *([] if keys is None else [list(generators(keys))]))
        except UserFailure as failure:
            if isinstance(failure.__cause__, RowError):
                raise failure.__cause__ from None
            for row in range(len(columns)) if len(columns) > 1 else ():  # to find the row at fault
                try:
                    self(columns.slice(row, row + 1), None if keys is None else keys[row : row + 1])
                except UserFailure as alone:
                    raise UserFailure(row) from alone.__cause__
            raise

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        return self.roles.get(name) or upstream.declared(name, guess)

    def order(self) -> str | None:
        return None if self.seed is None else f"then(seed={self.seed})"
