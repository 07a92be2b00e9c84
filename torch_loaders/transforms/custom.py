"""Transforms of someone else's: the class that they derive from, and the stage that runs one."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from ..core.columns import Columns
from ..core.errors import RowError, UserFailure, check_int
from ..core.node import Node, Recipe, Traits
from ..core.ragged import Array
from ..core.role import TOKENS, Role
from ..core.roles import first_row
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
    writes: Collection[str] | None = None  # if set, the only columns that it adds, changes or drops
    alike: Collection[str] = ()  # columns that set how a row is treated, and that its stand-in must share
    makes_images = False  # if set, later arrays with three axes are not guessed to be sequences

    def __call__(self, columns: dict[str, Any], *rngs: Any) -> Mapping[str, Any]:
        """A dict of columns, each an array or a list with one entry a row. Each result must depend on its row alone."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__")

    def reads(self, present: Collection[str]) -> Collection[str] | None:
        """The only columns that it needs for `writes`, in a pipe whose first row has `present`. None is all.

        A row that has no value in one of those that the first row has comes with all its columns.
        """
        return None

    def label(self) -> str:
        """The step, as errors and the pipe's `repr` name it."""
        return f"then({type(self).__name__})"


class CustomStage(MapBatches):
    step = "then"
    sees_batches = False
    fn: Any

    def __init__(self, transform: Transform) -> None:
        super().__init__(transform)
        self.roles, self.alike = transform.roles, tuple(transform.alike)
        self.writes = None if transform.writes is None else frozenset(transform.writes)
        self.seed = None if transform.seed is None else check_int("seed", transform.seed, None)

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        try:
            return self.on_columns(columns, *([] if keys is None else [list(generators(keys))]))
        except UserFailure as failure:
            if isinstance(error := failure.__cause__, RowError):
                if isinstance(error.finished, Mapping):
                    error.finished = self.checked(columns.slice(0, error.index), error.finished)
                raise error from None
            for row in range(len(columns)) if len(columns) > 1 else ():  # to find the row at fault
                try:
                    self(columns.slice(row, row + 1), None if keys is None else keys[row : row + 1])
                except UserFailure as alone:
                    raise UserFailure(row) from alone.__cause__
            raise

    def checked(self, columns: Columns, result: Any) -> Columns:
        if self.writes is None or not isinstance(result, Mapping) or not len(columns):
            return super().checked(columns, result) if len(columns) else columns
        if stray := [name for name in result if name not in self.writes and name not in columns]:
            raise TypeError(f"{self.label()} returned the column {stray[0]!r}, which its `writes` leaves out")
        written = {name: value for name, value in result.items() if name in self.writes}
        made = super().checked(columns, written).stored if written else {}
        merged = columns.updated(made).with_origin(None)
        return merged.keep(name for name in merged if name in made or name not in self.writes)

    def label(self) -> str:
        own = str(self.fn.label())
        return f"{own[:-1]}{self.options})".replace("(, ", "(") if own.endswith(")") else own

    @property
    def makes_images(self) -> bool:
        return bool(self.fn.makes_images)

    def traits(self, upstream: Traits) -> Traits:
        return upstream.but(user_code=True) if self.source_of(TOKENS) else super().traits(upstream)

    def source_of(self, name: str) -> str | None:
        return None if self.writes is None or name in self.writes else name

    def inputs_for(self, names: Sequence[str], upstream: Node) -> Collection[str] | None:
        if self.writes is None or (needed := self.fn.reads(list(first_row(upstream)))) is None:
            return None
        return {*needed, *(name for name in names if name not in self.writes)}

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        return self.roles.get(name) or upstream.declared(name, guess)

    def order(self) -> str | None:
        return None if self.seed is None else f"then(seed={self.seed})"
