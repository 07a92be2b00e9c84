"""One-to-one maps with the user's function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from ..core.batches import batch_to_columns, copy_row, is_tensor
from ..core.column import MISSING, to_values, writable
from ..core.columns import ITEM, Columns
from ..core.errors import RowError, UserFailure, check_callable, check_int
from ..core.node import Node, Traits
from ..core.pace import ROWS_AT_ONCE
from ..core.ragged import Array, Ragged
from ..core.stage import Stage


def name_of(fn: Any) -> str:
    return str(getattr(fn, "__name__", None) or type(fn).__name__)


def call_on_each(fn: Callable[..., Any], *arguments: Any) -> list[Any]:
    """`fn` on each row. A failure says which row it was."""
    results: list[Any] = []
    try:
        # Not `map`: a StopIteration from `fn` would end it early, and rows would vanish.
        if len(arguments) == 1:
            for row in arguments[0]:
                results.append(fn(row))
        else:
            for values in zip(*arguments, strict=True):
                results.append(fn(*values))
    except Exception as error:
        raise UserFailure(len(results), results) from error
    return results


def _arrays(value: Any) -> list[Any]:
    """The parts of a row that a function could fill again."""
    if isinstance(value, dict | tuple):
        fields = value.values() if isinstance(value, dict) else value
        return [value] * isinstance(value, dict) + [part for field in fields for part in _arrays(field)]
    return [value] if isinstance(value, list | np.ndarray) or is_tensor(value) else []


def _is_refilled(first: Any, second: Any) -> bool:
    for one, other in zip(_arrays(first), _arrays(second), strict=False):
        both_arrays = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
        if one is other or (both_arrays and np.may_share_memory(one, other)):
            return True
    return False


def map_rows(fn: Callable[..., Any], *arguments: Any) -> list[Any]:
    """`call_on_each` for results that are kept. If the first two show that `fn` fills one buffer, all are copied."""
    if len(arguments[0]) < 2:
        return call_on_each(fn, *arguments)
    inputs = [iter(argument) for argument in arguments]
    results: list[Any] = []
    try:
        (first,) = call_on_each(fn, *(islice(each, 1) for each in inputs))
        results.append(copy_row(first))
        (second,) = call_on_each(fn, *(islice(each, 1) for each in inputs))
        refilled = _is_refilled(first, second)
        results.append(copy_row(second) if refilled else second)
        return results + call_on_each((lambda *values: copy_row(fn(*values))) if refilled else fn, *inputs)
    except UserFailure as failure:
        failure.index += len(results)
        failure.results = results + failure.results
        raise


class Map(Stage):
    step = "map"
    sees_batches = True
    rows_at_once = ROWS_AT_ONCE

    def __init__(self, fn: Callable[..., Any]) -> None:
        check_callable(f"{self.step}()", fn)
        self.fn = fn
        self.batched = False

    def bind(self, upstream: Node) -> Stage:
        return self.replaced(batched=upstream.traits.batched)

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        return self.run_on(columns.rows())

    def run_on(self, *arguments: Any) -> Columns:
        try:
            return self.gather(map_rows(self.fn, *arguments))
        except UserFailure as failure:
            failure.finished = self.gather(failure.results)
            raise

    def gather(self, results: list[Any]) -> Columns:
        return Columns.of_items(results) if self.batched else Columns.from_rows(results)

    def label(self) -> str:
        return f"{self.step}({name_of(self.fn)})"

    def traits(self, upstream: Traits) -> Traits:
        return upstream.but(known_lengths=False, user_code=True)

    def key(self) -> Any:
        return self.step, self.fn


class RandomMap(Map):
    step = "random_map"

    def __init__(self, fn: Callable[..., Any], seed: int) -> None:
        super().__init__(fn)
        self.seed = check_int("seed", seed, None)

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        assert keys is not None
        generators = (np.random.Generator(np.random.PCG64(key)) for key in keys.tolist())
        return self.run_on(columns.rows(), generators)

    def order(self) -> str:
        return f"random_map(seed={self.seed})"


class MapBatches(Map):
    step = "map_batches"
    rows_at_once = 1024

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        if self.batched:
            return super().__call__(columns, keys)
        batch = columns.rows() if ITEM in columns else {name: _as_argument(columns, name) for name in columns}
        (result,) = call_on_each(self.fn, [batch])
        mapped = batch_to_columns(result) if isinstance(result, Mapping) else Columns.from_rows(list(result))
        if len(mapped) != len(columns):
            raise RowError(
                f"the function returned {len(mapped)} rows for {len(columns)}; "
                "to drop or add rows use filter() or flat_map()"
            )
        return mapped.take(np.arange(len(mapped)))  # a copy: the function may use its arrays again


def _as_argument(columns: Columns, name: str) -> Any:
    column = writable(columns[name])
    if isinstance(column, Ragged) and (dense := column.dense()) is not None:
        return dense
    return column if isinstance(column, np.ndarray) else [None if x is MISSING else x for x in to_values(column)]


class Convert(Map):
    """A delivery step's conversion, once another transform has followed it."""

    def __init__(self, fn: Callable[[Any], Any], name: str, on_device: bool) -> None:
        super().__init__(fn)
        self.name, self.on_device = name, on_device

    def traits(self, upstream: Traits) -> Traits:
        return super().traits(upstream).but(on_device=self.on_device or upstream.on_device)

    def label(self) -> str:
        return self.name
