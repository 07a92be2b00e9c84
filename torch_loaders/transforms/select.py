"""Choosing and renaming columns."""

from __future__ import annotations

from typing import Any

from ..core.columns import Columns
from ..core.errors import RowError
from ..core.node import Traits
from ..core.ragged import Array
from ..core.stage import Stage


def _check_names(step: str, names: Any) -> None:
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{step}() needs one or more column names, not {names!r}")


class Select(Stage):
    def __init__(self, names: tuple[Any, ...]) -> None:
        self.names = tuple(names[0]) if len(names) == 1 and isinstance(names[0], list | tuple) else names
        _check_names("select", self.names)

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        for name in self.names:
            columns.require(name)
        return columns.keep(self.names)

    def spec(self) -> str:
        return f"select({', '.join(map(repr, self.names))})"

    def traits(self, upstream: Traits) -> Traits:
        return upstream.but(drops=f"{self.label()} dropped the other columns")

    def source_of(self, name: str) -> str | None:
        return name if name in self.names else None


class Rename(Stage):
    def __init__(self, names: dict[str, str]) -> None:
        _check_names("rename", list(names.values()))
        if len(set(names.values())) < len(names):
            raise ValueError(f"rename() gives two columns the same name: {names}")
        self.names = names

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        for old, new in self.names.items():
            columns.require(old)
            if new in columns and new not in self.names:
                raise RowError(f"there is a column {new!r} already")
        return columns.renamed({self.names.get(name, name): name for name in columns})

    def spec(self) -> str:
        return f"rename({', '.join(f'{old}={new!r}' for old, new in self.names.items())})"

    def source_of(self, name: str) -> str | None:
        sources = {new: old for old, new in self.names.items()}
        return sources.get(name, None if name in self.names else name)
