"""One-to-one maps with the user's function."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..core.batches import batch_to_columns
from ..core.column import MISSING, copy_row, to_values, writable
from ..core.columns import ITEM, Columns
from ..core.errors import RowError, UserFailure, check_callable, check_int
from ..core.node import Node, Traits
from ..core.pace import ROWS_AT_ONCE
from ..core.ragged import Array, Ragged
from ..core.role import Role
from ..core.stage import Stage
from ..core.user_code import detached


def name_of(fn: Any) -> str:
    return str(getattr(fn, "__name__", None) or type(fn).__name__)


def call_on_each(fn: Callable[[Any], Any], rows: Iterable[Any]) -> list[Any]:
    """`fn` on each row. A failure says which row it was."""
    results: list[Any] = []
    try:
        for row in rows:  # not `map`: a StopIteration from `fn` would end it early, and rows would vanish
            results.append(fn(row))
    except Exception as error:
        raise UserFailure(len(results), results) from error
    return results


def map_rows(fn: Callable[..., Any], rows: list[Any], *more: Iterable[Any]) -> list[Any]:
    """`call_on_each` for results that are kept, although `fn` may fill the same buffer again.

    Each result is copied at once, unless it is a dict like the first, and that held nothing which `fn` still has.
    """
    results: list[Any] = []
    fresh_size = -1
    try:
        for values in zip(rows, *more, strict=True) if more else rows:
            row = fn(*values) if more else fn(values)
            if type(row) is dict and len(row) == fresh_size:
                results.append(row.copy())
                continue
            results.append(copy_row(row))
            if len(results) == 1 and type(row) is dict:
                watched, row = _watched(row, rows[0]), None
                if all(value and value() is None for value in watched):
                    fresh_size = len(results[0])
    except Exception as error:
        raise UserFailure(len(results), results) from error
    return results


def _watched(row: dict[Any, Any], given: Any) -> list[Any]:
    """Weak references to the new arrays of `row`, and None for each other value that could change."""
    passed_on = set(map(id, given.values())) if row is not given and type(given) is dict else ()
    values = [value for value in row.values() if not isinstance(value, int | float | str | bytes | np.number)]
    return [None] * (len(values) - len(set(map(id, values)))) + [  # one object under two names must be copied
        weakref.ref(value) if type(value) is np.ndarray and value.base is None else None
        for value in values
        if value is None or id(value) not in passed_on
    ]


def generators(keys: Array) -> Iterator[np.random.Generator]:
    return (np.random.Generator(np.random.PCG64(key)) for key in keys.tolist())


class Map(Stage):
    step = "map"
    runs_user_code = True
    sees_batches = True
    rows_at_once = ROWS_AT_ONCE
    spreadable = True
    options = ""  # further arguments, for the label

    def __init__(self, fn: Callable[..., Any]) -> None:
        check_callable(f"{self.step}()", fn)
        self.fn = fn
        self.batched = False

    def bind(self, upstream: Node) -> Stage:
        return self.replaced(batched=upstream.traits.batched)

    def for_sample(self) -> Stage:
        return self.replaced(fn=detached(self.fn))

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        rows = columns.rows()
        rngs = [] if keys is None else [generators(keys)]
        try:
            return self.gather(map_rows(self.fn, rows, *rngs))
        except UserFailure as failure:
            failure.finished = self.gather(failure.results)
            raise

    def gather(self, results: list[Any]) -> Columns:
        return Columns.of_items(results) if self.batched else Columns.from_rows(results)

    def label(self) -> str:
        return f"{self.step}({name_of(self.fn)}{self.options})"

    def traits(self, upstream: Traits) -> Traits:
        return upstream.but(known_lengths=False, user_code=True)

    def key(self) -> Any:
        return self.step, self.fn


class RandomMap(Map):
    step = "random_map"

    def __init__(self, fn: Callable[..., Any], seed: int) -> None:
        super().__init__(fn)
        self.seed = check_int("seed", seed, None)

    def order(self) -> str:
        return f"random_map(seed={self.seed})"


class MapBatches(Map):
    step = "map_batches"
    rows_at_once = 1024

    def __init__(self, fn: Callable[..., Any], batch_size: int | None = None) -> None:
        super().__init__(fn)
        self.rows_together = None if batch_size is None else check_int("batch_size", batch_size, 1)

    def bind(self, upstream: Node) -> Stage:
        if self.rows_together and upstream.traits.batched:
            raise ValueError(
                "after batch(), map_batches() gets those batches: leave out batch_size=, or move it before"
            )
        return super().bind(upstream)

    def label(self) -> str:
        size = f", batch_size={self.rows_together}" if self.rows_together else ""
        return f"{self.step}({name_of(self.fn)}{size}{self.options})"

    def key(self) -> Any:
        return (*super().key(), self.rows_together) if self.rows_together else super().key()

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        if self.batched:
            return super().__call__(columns, keys)
        if not self.rows_together or len(columns) <= self.rows_together:
            return self.on_columns(columns)
        made: list[Columns] = []
        for start in range(0, len(columns), self.rows_together):
            try:
                made.append(self.on_columns(columns.slice(start, start + self.rows_together)))
            except (RowError, UserFailure) as error:
                error.index += start
                raise
        return Columns.concat(made)

    def on_columns(self, columns: Columns, *more: Any) -> Columns:
        batch = columns.rows() if ITEM in columns else {name: _as_argument(columns, name) for name in columns}
        (result,) = call_on_each(lambda batch: self.fn(batch, *more), [batch])
        return self.checked(columns, result)

    def checked(self, columns: Columns, result: Any) -> Columns:
        """What the function returned for `columns`, as rows of their own."""
        mapped = batch_to_columns(result) if isinstance(result, Mapping) else Columns.from_rows(list(result))
        if len(mapped) != len(columns):
            raise RowError(
                f"the function returned {len(mapped)} rows for {len(columns)}; "
                "to drop or add rows use filter() or flat_map()"
            )
        # The function may use its arrays again, so they are copied, unless that was done to stack a list of them.
        lists = [name for name in result if isinstance(result[name], list)] if isinstance(result, Mapping) else []
        stacked = {name for name in lists if isinstance(mapped.stored[name], np.ndarray)}
        copies = mapped.keep(name for name in mapped if name not in stacked).take(np.arange(len(mapped)))
        mapped = mapped.updated(copies.stored, copies.dtypes)
        for name, column in mapped.stored.items():
            if isinstance(column, list):
                column[:] = copy_row(column)
                for row in columns.gaps(name) if name in columns else ():  # None stood in for a key that it lacked
                    column[row] = MISSING if column[row] is None else column[row]
        return mapped


def _as_argument(columns: Columns, name: str) -> Any:
    column = writable(columns[name])
    if isinstance(column, Ragged) and (dense := column.dense()) is not None:
        return dense
    return column if isinstance(column, np.ndarray) else [None if x is MISSING else x for x in to_values(column)]


class Convert(Map):
    """A delivery step's conversion, once another transform has followed it."""

    runs_user_code = False

    def __init__(self, fn: Callable[[Any], Any], name: str, on_device: bool) -> None:
        super().__init__(fn)
        self.name, self.on_device = name, on_device

    def traits(self, upstream: Traits) -> Traits:
        return super().traits(upstream).but(on_device=self.on_device or upstream.on_device)

    def label(self) -> str:
        return self.name

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        return upstream.declared(name, guess)
