"""Reading rows that alternate among many sources, at little more than the cost of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.column import Column
from ...core.columns import Columns
from ...core.indexed import Reader
from ...core.ragged import Array

_AHEAD_BYTES = 4 << 20


def interleaved(places: Sequence[Any], readers: Sequence[Reader]) -> Reader:
    """One reader for a request whose rows `places[i]`, ascending, went to `readers[i]`."""

    def read(start: int, stop: int) -> Columns:
        parts, targets = [], []
        for where, reader in zip(places, readers, strict=True):
            first, last = where.searchsorted((start, stop)).tolist()
            if first < last:
                parts.append(reader(first, last))
                targets.append(where[first:last] - start)
        if len(parts) <= 1:
            return Columns.concat(parts)
        return _scattered(parts, targets) or Columns.concat(parts).take(np.argsort(np.concatenate(targets)))

    return read


def _scattered(parts: list[Columns], targets: list[Array]) -> Columns | None:
    """The parts in one copy, if all have the same dense columns, as packed rows do."""
    first, count = parts[0], sum(map(len, targets))
    if any(part.stored.keys() != first.stored.keys() for part in parts):
        return None
    stored: dict[str, Column] = {}
    for name in first:
        arrays: list[Any] = [part.stored[name] for part in parts]
        if not all(isinstance(array, np.ndarray) for array in arrays):
            return None
        if len({(part.dtype(name), array.shape[1:]) for part, array in zip(parts, arrays, strict=True)}) > 1:
            return None
        stored[name] = dense = np.empty((count, *arrays[0].shape[1:]), np.result_type(*{a.dtype for a in arrays}))
        for array, target in zip(arrays, targets, strict=True):
            dense[target] = array
    return Columns(stored, count, {name: dtype for part in parts for name, dtype in part.dtypes.items()})


def reading_ahead(read: Reader, total: int) -> Reader:
    """Every read visits every source, so short reads are cut from a longer one."""
    first, held, ahead = 0, Columns({}, 0), 0

    def read_held(start: int, stop: int) -> Columns:
        nonlocal first, held, ahead
        if start != first:
            first, held = start, Columns({}, 0)
        if stop > start + len(held) or not held:
            after = start + len(held)
            try:
                fresh = read(after, max(stop, min(after + ahead, total)))
            except Exception:
                ahead = 0
                return read(start, stop)  # a bad row fails the read that asks for it, and no earlier one
            ahead = _AHEAD_BYTES * len(fresh) // max(fresh.nbytes, 1)
            columns = Columns.concat([held, fresh.slice(0, stop - after)])
            held = fresh.slice(stop - after, len(fresh))
        else:
            columns, held = held.slice(0, stop - start), held.slice(stop - start, len(held))
        first = stop
        return columns

    return read_held
