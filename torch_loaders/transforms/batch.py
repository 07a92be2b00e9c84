"""`batch`, `collate` and `unbatch`."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from typing_extensions import Self

from ..core.batches import batch_to_rows, collate_items, stack, unequal_rows
from ..core.column import MISSING
from ..core.columns import ITEM, Columns, Reader
from ..core.counts import Counts
from ..core.errors import RowError, UserFailure, check_callable, check_choice
from ..core.fillers import fillers_of, without_loss
from ..core.gathered import Gathered
from ..core.indexed import Indexed, Link
from ..core.mapped import blaming, raise_at, with_stage
from ..core.node import Node, lazy
from ..core.ragged import Array, Ragged, offsets_of, spread
from ..core.resumable import Change, ranks_of
from ..core.role import Role, if_shifted
from ..core.roles import Roles
from ..core.search import Search
from ..core.stage import Stage
from ..core.stream import Chunk, Context, Position, Stream, in_multiples, marked
from ..core.user_code import detached
from .flat_map import Unbatch
from .map import Convert, Map, map_rows, name_of
from .ramp import Cuts, Ramp, in_phases, parse_sizes
from .rules import check_rows, unsharded
from .shard import Sharded
from .tokens.pad import SIDES, Pad, Padding


def batch(
    node: Node, size: Any, drop_last: bool, pad: str | None, columns: Any = None, pad_side: str = "right"
) -> Node:
    check_choice("pad", pad, (None, "longest"))
    if columns is not None and pad is None:
        raise ValueError('columns= names the columns to pad, so it goes with pad="longest"')
    check_choice("pad_side", pad_side, SIDES)
    if pad_side == "left" and pad is None:
        raise ValueError('pad_side= says where to pad, so it goes with pad="longest"')
    kind = Batch if isinstance(node, Indexed) else StreamBatch
    if len(sizes := parse_sizes(size)) > 1:
        check_rows(node, "batch() with a ramp")
    return kind(node, sizes, bool(drop_last), Padding(node, columns, side=pad_side) if pad else None)


def collate(node: Node, fn: Callable[[list[Any]], Any]) -> Node:
    check_callable("collate()", fn)
    if not node.traits.batched:
        raise ValueError("collate() works on batches: put batch(size) before it")
    if isinstance(node, _Batched) and node.collate is None:
        return node.replaced(collate=fn, traits=node.traits.but(user_code=True))
    return with_stage(node, _CollateAgain(fn))


def unbatch(node: Node) -> Node:
    unsharded(node, "unbatch()")
    if isinstance(node, _Batched) and not (node.collate or node.pad or node.drop_last):
        return node.child
    if isinstance(node, _Batched):
        return Unbatch(node, _rows_of_collated if node.collate else _rows_of_ours)
    return Unbatch(node)


def with_row_stage(node: Node, stage: Stage, add: Callable[[Node, Any], Node] = with_stage) -> Node:
    """`with_stage` for a random stage that padding does not affect, whose draws must not depend on the batch size.

    After `batch` it is put before it, where each row still has a key of its own.
    """
    if not node.traits.batched:
        return add(node, stage)
    if (staged := _before_batch(node, stage, add)) is not None:
        return staged
    if any(step.rows_in_batch for step in node.running()):
        raise ValueError(
            f"{stage.label()} cannot tell rows apart in batches that a step has changed: move it before batch()"
        )
    return add(node, stage)  # these batches were not cut by size, so a row's place in them is its own


def _before_batch(node: Node, stage: Stage, add: Callable[[Node, Any], Node]) -> Node | None:
    if not node.traits.batched:
        return add(node, stage)
    regroups = isinstance(node, _Batched) and not node.collate
    if not (
        regroups
        or node.keeps_items
        or isinstance(node, Sharded)
        or isinstance(getattr(node, "stage", None), Pad | Convert)
    ):
        return None
    if (child := _before_batch(node.child, stage, add)) is None:
        return None
    traits = node.traits.but(random=True, random_stages=child.traits.random_stages)
    traits = traits.but(user_code=traits.user_code or child.traits.user_code)
    return node.over(child).replaced(traits=traits)


def _rows_of_ours(batch: Any) -> list[Any]:
    """Our own list of lists is a batch of tuples of strings, field by field."""
    if type(batch) is list and all(type(field) is list for field in batch):
        return list(zip(*map(_rows_of_ours, batch), strict=True))
    return batch_to_rows(batch)


def _rows_of_collated(batch: Any) -> list[Any]:
    """A collator's list of dicts is a list of rows."""
    return batch if type(batch) is list and all(isinstance(row, Mapping) for row in batch) else batch_to_rows(batch)


class _CollateAgain(Map):
    step = "collate"

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        return self.gather(map_rows(lambda batch: self.fn(batch_to_rows(batch)), columns.rows()))


class _UncutBatches(Columns):
    """Batches that are copied out, and so widened, only as each is asked for.

    The consumer then gets a batch that is still in the processor's cache, in the memory that the last one freed.
    """

    def __init__(self, rows: Columns, dense: list[tuple[str, Array, Any]], bounds: list[int]) -> None:
        self.dense, self.bounds, self.narrow_bytes = dense, bounds, rows.nbytes
        self.count, self.dtypes, self.origin = len(bounds) - 1, {}, None

    def each(self) -> Iterator[dict[str, Array]]:
        return _cut(self.dense, self.bounds)

    @lazy
    def stored(self) -> dict[str, Any]:
        return {ITEM: list(self.each())}

    @property
    def nbytes(self) -> int:
        return self.narrow_bytes


def _cut(dense: list[tuple[str, Array, Any]], bounds: list[int]) -> Iterator[dict[str, Array]]:
    for start, stop in pairwise(bounds):
        batch = {}
        for name, array, dtype in dense:
            batch[name] = array[start:stop].astype(dtype, "C")
        yield batch


def make_batches(columns: Columns, bounds: list[int], pad: Padding | None = None) -> list[Any]:
    """Batch i from rows `bounds[i]:bounds[i + 1]`, in arrays of its own. `pad` fills each up to its longest row."""
    if not pad and isinstance(columns, Gathered):
        return columns.batches(bounds, make_batches)
    if not pad and (dense := _all_dense(columns)):
        return list(_cut(dense, bounds))
    batches = []
    for start, stop in pairwise(bounds):
        try:
            batches.append(_one_batch(columns.slice(start, stop), pad))
        except RowError as error:
            error.index += start
            raise
    return batches


def _all_dense(columns: Columns) -> list[tuple[str, Array, Any]] | None:
    if isinstance(columns, Gathered):
        return None
    dense = []
    for name, column in columns.stored.items():
        array = column.dense() if isinstance(column, Ragged) else column
        if name == ITEM or not isinstance(array, np.ndarray):
            return None
        dense.append((name, array, columns.dtype(name)))
    return dense


def _one_batch(rows: Columns, pad: Padding | None) -> Any:
    if ITEM in rows and not pad:
        return collate_items(rows.rows())
    if pad:
        rows = pad.pad(rows)
    batch = {}
    for name, column in rows.stored.items():
        if isinstance(column, list):
            if any(value is not MISSING for value in column):
                batch[name] = stack(column, f"column {name!r}")
            continue
        array = column.dense() if isinstance(column, Ragged) else column
        if array is None:
            raise unequal_rows(f"column {name!r}", [row.shape for row in column.tolist()])
        batch[name] = array.astype(rows.dtype(name), "C")
    return batch


def _check_no_none(columns: Columns) -> None:
    for index, row in enumerate(columns.rows()):
        if row is None:
            raise RowError(
                "a function returned None for this row, which no batch can hold. To leave bad rows out, raise an error "
                'in it and pass on_error="replace" or "skip" to map(), or use filter()',
                index,
            )


class _Batched(Node):
    keeps_positions = True
    collate: Callable[[list[Any]], Any] | None = None

    def __init__(self, child: Any, sizes: Ramp, drop_last: bool, pad: Padding | None) -> None:
        self.child, self.sizes, self.drop_last, self.pad = child, sizes, drop_last, pad
        self.counts, size = Counts(), max(size for _, size in sizes)
        self.rows_in_batch, self.ramp, self.drops_short_batch = size, sizes if sizes[1:] else (), drop_last
        self.pads_left = pad is not None and pad.side == "left"
        self.reshapes = ("joined", *["padded"] * bool(pad), *["moved"] * self.pads_left)
        self.traits = child.traits.but(batched=True, rows_per_item=child.traits.rows_per_item * size)

    def over(self, *children: Any) -> Self:
        return self.replaced(child=children[0], pad=self.pad and self.pad.replaced(node=children[0]))

    @property
    def runs_user_code(self) -> bool:
        return self.collate is not None

    def spec(self) -> str:
        options = ", drop_last=True" * self.drop_last + ", pad='longest'" * bool(self.pad)
        options += ", pad_side='left'" * self.pads_left
        own = f"batch({list(self.ramp) or self.rows_in_batch}{options})"
        return f"{own}.collate({name_of(self.collate)})" if self.collate else own

    def order(self) -> str:
        return f"batch({list(self.ramp) or self.rows_in_batch}{', drop_last=True' * self.drop_last})"

    def key(self) -> Any:
        own = self.spec(), self.collate
        return (*own, self.pad.key()) if self.pad and not self.collate else own

    def declared(self, name: str, guess: bool) -> Role | None:
        if self.collate:
            return if_shifted(self.child.declared(name, False))
        return self.pad.of(name, guess) if self.pad else self.child.declared(name, guess)

    def for_sample(self) -> Node:
        return self.replaced(child=self.child.for_sample(), collate=detached(self.collate), counts=Counts())

    def batches(self, columns: Columns, bounds: list[int]) -> list[Any]:
        if self.collate is None:
            if ITEM in columns and self.child.traits.user_code:
                _check_no_none(columns)
            return make_batches(columns, bounds, self.pad)
        rows = columns.rows()
        fillers = fillers_of(columns) if self.traits.tail == "mask" else None
        try:
            made = map_rows(self.collate, [rows[start:stop] for start, stop in pairwise(bounds)])
        except UserFailure as failure:
            failure.index = bounds[failure.index]
            raise
        if fillers is None:
            return made
        spans = zip(made, pairwise(bounds), strict=True)
        return [without_loss(batch, fillers[start:stop], Roles(self)) for batch, (start, stop) in spans]


class Batch(_Batched, Indexed, stored_as="Batch"):
    child: Indexed
    rows_before = 0  # once a ramp is resumed: those that all ranks have had

    @lazy
    def cuts(self) -> Cuts:
        return Cuts(self.sizes, self.rows_before, ranks_of(self) if self.ramp else 1)

    @property
    def length(self) -> int:
        return self.cuts.count(self.child.length, self.drop_last)

    def _members(self, rows: Array) -> tuple[Array, Array]:
        """The child's rows in those batches, and where each batch begins among them."""
        firsts = self.cuts.first_rows(rows)
        sizes = np.minimum(self.cuts.first_rows(rows + 1), self.child.length) - firsts
        return spread(firsts, sizes), offsets_of(sizes)

    def plan(self, rows: Array, epoch: int) -> Reader:
        members, starts = self._members(rows)
        offsets = starts.tolist()
        read_rows = self.child.plan(members, epoch)
        if self.drop_last and not self.traits.endless:
            self.counts.add("dropped_rows", self.child.length - self.cuts.first_row(self.length), ("epoch", epoch))

        def read(start: int, stop: int) -> Columns:
            first = offsets[start]
            columns = read_rows(first, offsets[stop])
            bounds = [offset - first for offset in offsets[start : stop + 1]]
            if not self.pad and not self.collate and (dense := _all_dense(columns)):
                return _UncutBatches(columns, dense, bounds)
            with blaming(self, lambda index: self.child.describe(int(members[first + index]), epoch)):
                return Columns.of_items(self.batches(columns, bounds))

        return read

    def row_keys(self, rows: Array, epoch: int, seed: int) -> Array:
        return self.child.row_keys(self.cuts.first_rows(rows), epoch, seed)

    def row_bytes(self, rows: Array, epoch: int) -> Array | None:
        if not self.traits.sized:
            return None
        members, offsets = self._members(rows)
        sizes = self.child.row_bytes(members, epoch)
        return None if sizes is None else np.add.reduceat(sizes, offsets[:-1])

    def batch_of(self, rows: Columns) -> Any:
        return self.batches(rows, [0, len(rows)])[0]

    def links(self, row: int, epoch: int) -> list[Link]:
        members = range(self.cuts.first_row(row), min(self.cuts.first_row(row + 1), self.child.length))
        return [Link(self.child, member, epoch, slot=slot) for slot, member in enumerate(members)]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        members = range(self.cuts.first_row(rows.start), self.cuts.first_row(rows.stop))
        return self.cuts.batches_of(search.within(self.child, members, epoch))

    def for_counting(self) -> Self:
        return self.replaced(collate=None, pad=None)

    def resumed(self, position: Any, epoch: int) -> Self:
        before = self.child.used(position, epoch) if self.ramp else 0
        return self.replaced(child=self.child.resumed(position, epoch), rows_before=before)

    def advance(self, position: Any, count: int, epoch: int) -> Any:
        rest = self.resumed(position, epoch) if self.drop_last or self.ramp else self
        count = min(count, rest.length) if self.drop_last else count
        return self.child.advance(position, rest.cuts.first_row(count), epoch)

    def used(self, position: Any, epoch: int) -> int:
        return int(self.cuts.batches_of(np.array(self.child.used(position, epoch))))


class StreamBatch(_Batched, Stream, stored_as="StreamBatch"):
    """A position is the child's. With a ramp, a mark is the rows that all ranks have had, and the child's position."""

    regroups = True
    child: Stream

    @property
    def keeps_positions(self) -> bool:  # type: ignore[override]
        return not self.ramp

    def resume_signature(self) -> list[Any]:
        return [*self.child.resume_signature(), *["ramp"] * bool(self.ramp)]

    def _resized(self, sizes: Ramp, drop_last: bool) -> StreamBatch:
        if (sizes, drop_last) == (self.sizes, self.drop_last):
            return self
        return StreamBatch(self.child, sizes, drop_last, self.pad).replaced(collate=self.collate)

    def as_saved(self, saved: list[Any]) -> Stream:
        was_ramp = saved[-1:] == ["ramp"]
        old = self.with_children(lambda child: child.as_saved(saved[: len(saved) - was_ramp]))
        return old if was_ramp == bool(self.ramp) else old._resized(((0, 1), (1, 2))[: 1 + was_ramp], False)

    def regrouped(self, orders: list[str]) -> Stream:
        if not orders or not orders[-1].startswith("batch("):
            return self
        numbers = [int(number) for number in re.findall(r"\d+", orders[-1])]
        sizes = parse_sizes(list(zip(numbers[::2], numbers[1::2], strict=True)) if numbers[1:] else numbers[0])
        old = self.with_children(lambda child: child.regrouped(orders[:-1]))
        return old._resized(sizes, "drop_last" in orders[-1])

    def carried(self, old: Any, position: Any, change: Change) -> Any:
        if old.ramp:
            (rows, position), _ = position
            change = change._replace(rows=rows)
        position = self.child.carried(old.child, position, change)
        if self.ramp and change.rows is None:
            warnings.warn("the state does not count its rows, so the ramp of batch() starts here", stacklevel=2)
        return [[change.rows or 0, position], 0] if self.ramp else position

    def _at_end(self, end: Position) -> Position:
        return [[self.ramp[-1][0], end], 0] if self.ramp and end else end

    def end(self) -> Position:
        return self._at_end(self.child.end())

    def common_end(self) -> Position:
        return self._at_end(self.child.common_end())

    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        if self.ramp:
            return super().read(context, position)
        return self._in_batches(self.child.read(context, position), self.rows_in_batch, context)

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        (used, position), readers = mark or (0, None), ranks_of(self) * context.reader.total
        end = context.end_of(self.child)

        def mark_at(first: int, turn: int, batch: int, position: Position) -> Any:
            return self._at_end(end)[0] if end and position == end else [first + batch * turn, position]

        for size, rows in in_phases(self.child.read(context, position), Cuts(self.sizes, used, readers)):
            for chunk in self._in_batches(rows, size, context):
                yield marked(chunk, functools.partial(mark_at, used, size * readers), exact=True)
                used += len(chunk.columns) * size * readers

    def _in_batches(self, chunks: Iterator[Chunk], size: int, context: Context) -> Iterator[Chunk]:
        # Batches are made a few at a time: padding or the user's collator can make them far larger than their rows.
        step = size * (1 if self.collate else max(256 // (size * self.child.traits.rows_per_item), 1))
        for chunk in in_multiples(chunks, size):
            if len(chunk.columns) < size and self.drop_last:
                self.counts.add("dropped_rows", len(chunk.columns), (f"reader {context.reader}", context.epoch))
                return
            # Other ranks may have a row more in this batch.
            end = context.end_of(self.child) if len(chunk.columns) < size else None
            for start in range(0, len(chunk.columns), step):
                for batches in self._batched(chunk.slice(start, start + step), size):
                    yield batches.ending_at(end) if end else batches

    def _batched(self, chunk: Chunk, size: int) -> Iterator[Chunk]:
        rows = chunk.columns
        try:
            batches = self.batches(rows, [*range(0, len(rows), size), len(rows)])
        except (RowError, UserFailure) as error:
            if good := error.index - error.index % size:
                yield from self._batched(chunk.slice(0, good), size)
            raise_at(error, rows.source.describe(error.index), self)
        origin = rows.origin and rows.origin.take(slice(None, None, size))
        yield chunk._replace(columns=Columns.of_items(batches, origin), stride=chunk.stride * min(size, len(rows)))
