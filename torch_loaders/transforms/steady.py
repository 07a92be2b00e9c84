"""Columns that are read once for all epochs, although the pipe that holds them is shuffled or augmented."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.columns import Columns
from ..core.errors import MissingColumn
from ..core.indexed import Indexed, Routed
from ..core.mapped import Mapped
from ..core.ragged import Array
from ..core.role import OTHER, by_name
from ..core.stage import Stage
from .concat import Concat
from .shuffle import Shuffle

_FIRST_ROWS, _MOST_ROWS, _MOST_BYTES = 1 << 8, 1 << 20, 32 << 20
_TRIAL_SECONDS, _SLOW_SECONDS = 1.0, 30.0


class Steady(NamedTuple):
    """A node whose rows are the same in every epoch, and where the rows of a later node stand in it."""

    table: Indexed
    locate: Callable[[Array, int], Array]  # from the later node's rows and the epoch
    is_permuted: bool  # every epoch holds each row of the table once

    def identity(self) -> Any:
        """Copies of a node may read another rank's rows, or files that have changed."""
        return self.table.signature(), [file.stamp for step in self.table.running() for file in step.source_files()]

    def columns(self, rows: Array, names: Sequence[str]) -> Columns:
        found = self.table.take_columns(rows, 0, names)
        if absent := [name for name in names if name not in found]:
            raise MissingColumn(absent[0], 0, self.table.take(rows[:1], 0).stored)
        return found

    def read_all(self, read: Callable[[Array], int], step: str) -> None:
        """Call `read` on all rows, a block at a time. It returns how many bytes they took."""
        total, done, size = self.table.length, 0, _FIRST_ROWS
        began, may_warn = time.perf_counter(), self.table.traits.user_code
        while done < total:
            nbytes = read(np.arange(done, done := min(done + size, total)))
            size = max(min(16 * size, _MOST_ROWS, size * _MOST_BYTES // max(nbytes, 1)), 1)
            spent = time.perf_counter() - began
            if may_warn and spent > _TRIAL_SECONDS and (seconds := spent * total / done) > _SLOW_SECONDS:
                may_warn = False
                warnings.warn(
                    f"{step} runs your function on all {total:,} rows before it gives one, which takes about "
                    f"{seconds:,.0f} s in each process: add .cache() after the function, or move it after {step}",
                    stacklevel=2,
                )


def steady(node: Indexed, names: Sequence[str] | None, step: str) -> Steady:
    """Where `step` can read the columns `names` of `node`, or all for None. It opens no data."""
    if not (node.traits.random or node.traits.endless):
        return Steady(node, lambda rows, epoch: rows, True)
    if isinstance(stage := getattr(node, "stage", None), Stage):
        return _through_stage(node, stage, names, step)
    if isinstance(node, Concat):
        return _through_concat(node, [steady(each, names, step) for each in node.inputs])
    if not isinstance(node, Routed) or node.child is None:
        raise ValueError(
            f"{step} reads its columns once for all epochs, which it cannot do through {node.label()} of rows that "
            f"are shuffled, random or endless: move {step} before it, or shuffle() and random steps after it"
        )
    below = steady(node.child, names, step)

    def locate(rows: Array, epoch: int) -> Array:
        found = np.empty(len(rows), np.int64)
        for route in node.routes(rows, epoch):
            found[route.where] = below.locate(route.rows, route.epoch)
        return found

    return Steady(below.table, locate, below.is_permuted and isinstance(node, Shuffle))


def _through_stage(node: Indexed, stage: Stage, names: Sequence[str] | None, step: str) -> Steady:
    if names and "padded" in stage.reshapes and all(node.child.declared(name, False) == OTHER for name in names):
        return steady(node.child, names, step)
    if stage.seed is None and not node.replaces_rows:
        sources: list[Any] = [stage.source_of(name) for name in names or ()]
        below = steady(node.child, sources if sources and None not in sources else None, step)
        return below._replace(table=Mapped(below.table, stage.bind(below.table)))
    # `crop` cuts sequences alone, and which those are shows only in the rows.
    if names and all(stage.source_of(name) == name or (stage.keeps_columns and not by_name(name)) for name in names):
        return steady(node.child, names, step)
    raise ValueError(
        f"{step} reads its columns once for all epochs, but {stage.label()} could change them in each: "
        f"move {stage.label()} after {step}"
    )


def _through_concat(node: Concat, inputs: list[Steady]) -> Steady:
    table = Concat([each.table for each in inputs])

    def locate(rows: Array, epoch: int) -> Array:
        found, firsts = np.empty(len(rows), np.int64), table.firsts
        for route in node.routes(rows, epoch):
            number = int(node.firsts.searchsorted(rows[route.where][0], "right")) - 1
            found[route.where] = firsts[number] + inputs[number].locate(route.rows, route.epoch)
        return found

    return Steady(table, locate, all(each.is_permuted for each in inputs))
