"""Reading a mix in long stretches, so that its many sources cost little more than one."""

from __future__ import annotations

from ...core.columns import Columns, Reader

_AHEAD_BYTES = 4 << 20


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
