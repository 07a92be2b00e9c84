"""The nodes that run a `Stage`, and the one that reads an indexed node as a stream."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from typing_extensions import Self

from .batches import batch_to_columns, stack
from .column import MISSING, to_values
from .columns import ITEM, Columns, Origin, Reader
from .counts import Counts, Listener
from .errors import DataError, MissingColumn, RowError, StateError, UserFailure, annotate
from .fillers import fillers_of, without_loss
from .full_batches import BatchReader, in_batches
from .indexed import Indexed, Link
from .node import Node, lazy
from .pace import Pacer
from .permutation import derive, hash_rows
from .ragged import Array, Ragged
from .resumable import Change
from .role import SUPERVISION, TOKENS, Role
from .roles import Roles, first_row
from .search import Search
from .stage import Stage
from .stream import END, Chunk, Context, Position, Stream, paced
from .tape import Tape

_ROWS_OF_FEW_COLUMNS = 1024  # at once: one of them may still hold images


def with_stage(node: Node, stage: Stage) -> Node:
    stage = stage.bind(node)
    return Mapped(node, stage) if isinstance(node, Indexed) else MappedStream(node, stage)


def raise_at(error: RowError | UserFailure, where: str, step: Node) -> NoReturn:
    """Raise a row's fault with the row's origin. The user's own exceptions keep their type and traceback."""
    cause = error.__cause__ if isinstance(error, UserFailure) else error
    assert cause is not None
    drops = step.child.traits.drops
    hint = f"; {drops}" if drops and isinstance(cause, MissingColumn | KeyError) else ""
    if cause is error:
        raise DataError(f"{where}: {error}, in {step.label()}{hint}") from None
    annotate(cause, f"in {step.label()}, at {where}{hint}")
    context = cause.__context__
    try:
        raise cause from cause.__cause__
    finally:
        cause.__context__ = context  # not the failure that carried it


class blaming(contextlib.AbstractContextManager[Any]):
    """A block of `step` in which the fault of a row is raised with what `describe` says of its index."""

    def __init__(self, step: Node, describe: Callable[[int], str]) -> None:
        self.step, self.describe = step, describe

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RowError | UserFailure):
            raise_at(error, self.describe(error.index), self.step)


class _Staged(Node):
    keeps_positions = True

    def __init__(self, child: Node, stage: Stage) -> None:
        self.child, self.stage = child, stage
        self.traits, self.reshapes = stage.traits(child.traits), stage.reshapes
        self.seed, self.by_row = None, stage.seed is None  # a row's random draws depend on its place
        self.rows_together = stage.rows_together
        if stage.seed is not None:
            self.seed = derive(stage.seed, child.traits.random_stages)
            self.traits = self.traits.but(random=True, random_stages=child.traits.random_stages + 1)

    @property
    def runs_on_rows_of_batches(self) -> bool:
        return self.child.traits.batched and not self.stage.sees_batches

    def run(self, columns: Columns, keys: Array | None) -> Columns:
        if not self.runs_on_rows_of_batches:
            return self.run_on_rows(columns, keys)
        batches = []
        for index, batch in enumerate(columns.rows()):
            try:
                rows = batch_to_columns(batch)
                rows = self.run_on_rows(rows, None if keys is None else hash_rows(keys[index], np.arange(len(rows))))
                batches.append(rows_as_batch(rows))
            except (RowError, UserFailure) as error:
                error.index = index
                raise
        return Columns.of_items(batches)

    def run_on_rows(self, columns: Columns, keys: Array | None) -> Columns:
        masked, whole = self.traits.tail == "mask", self.traits.batched and ITEM in columns
        fillers = [fillers_of(each) for each in (columns.rows() if whole else [columns])] if masked else []
        result = self.stage(columns, keys)
        if len(result) != len(columns):
            raise RowError(f"the step returned {len(result)} rows for {len(columns)}: use filter() or flat_map()")
        if not masked:
            return result
        if not whole:
            return without_loss(result, fillers[0], Roles(self))
        return Columns.of_items([without_loss(*pair, Roles(self)) for pair in zip(result.rows(), fillers, strict=True)])

    def declared(self, name: str, guess: bool) -> Role | None:
        return self.stage.declared(name, self.child, guess)

    def column_names(self) -> Collection[str] | None:
        return self.stage.column_names(self.child)

    def for_sample(self) -> Node:
        return self.replaced(child=self.child.for_sample(), stage=self.stage.for_sample())

    def label(self) -> str:
        return self.stage.label()

    @property
    def runs_user_code(self) -> bool:
        return self.stage.runs_user_code

    @property
    def makes_images(self) -> bool:
        return self.stage.makes_images

    def decoder(self) -> Any:
        return self.stage.decoder()

    @property
    def pad_id(self) -> int | None:
        return self.child.pad_id if self.stage.pad_id is None else self.stage.pad_id

    def prepare(self) -> None:
        self.child.prepare()
        self.stage.prepare()

    def order(self) -> str | None:
        return self.stage.order()

    def resume_signature(self) -> list[Any]:
        own = self.order()
        return [*self.child.resume_signature(), *([own] if own else [])]

    def key(self) -> Any:
        return self.stage.full_key()

    def over(self, *children: Any) -> Self:
        return self.replaced(child=children[0], stage=self.stage.bind(children[0]))

    def counters(self) -> Sequence[Counts]:
        return [self.stage.counts] if isinstance(self.stage.counts, Counts) else []

    def uncounted(self, listener: Listener, skip_faults: bool = False) -> Self:
        counters = self.counters()
        return self.replaced(stage=self.stage.replaced(counts=counters[0].apart())) if counters else self

    def partitions(self) -> list[Node]:
        return [self.replaced(child=part) for part in self.child.partitions()]


def rows_as_batch(rows: Columns) -> dict[str, Any]:
    return {name: _as_batch(rows, name) for name in rows}


def _as_batch(rows: Columns, name: str) -> Any:
    column = rows[name]
    if isinstance(column, Ragged) and (dense := column.dense()) is not None:
        return dense
    return column if isinstance(column, np.ndarray) else stack(to_values(column), f"column {name!r}")


def _lacking(columns: Columns, names: Collection[str]) -> Array:
    """For each row, whether it has no value in one of these columns."""
    lacking = np.full(len(columns), any(name not in columns for name in names))
    for name in names:
        if isinstance(column := columns.stored.get(name), list):
            lacking |= [value is None or value is MISSING for value in column]
    return lacking


class Mapped(_Staged, Indexed, stored_as="Mapped"):
    child: Indexed
    can_remake = True

    def __init__(self, child: Any, stage: Stage) -> None:
        super().__init__(child, stage)
        self.stores_lengths = stage.source_of(TOKENS) is not None
        self.stores_tape = self.stores_lengths and child.stores_tape

    def plan(self, rows: Array, epoch: int) -> Reader:
        read_child = self.child.plan(rows, epoch)
        keys = None if self.seed is None else self.child.row_keys(rows, epoch, self.seed)

        def make(columns: Columns, start: int) -> Columns:
            with blaming(self, lambda index: self.child.describe(int(rows[start + index]), epoch)):
                return self.run(columns, None if keys is None else keys[start : start + len(columns)])

        if self.rows_together:
            return BatchReader(read_child, make, len(rows), self.rows_together)
        return lambda start, stop: make(read_child(start, stop), start)

    def pieces(self, rows: int | None) -> list[Node]:
        return Node.pieces(self, rows)

    def only_rows(self, rows: Array) -> Indexed | None:
        child = self.child.only_rows(rows) if self.by_row else None
        return child and self.replaced(child=child)

    def row_keys(self, rows: Array, epoch: int, seed: int) -> Array:
        return self.child.row_keys(rows, epoch, seed)

    def row_bytes(self, rows: Array, epoch: int) -> Array | None:
        return self.child.row_bytes(rows, epoch)

    def links(self, row: int, epoch: int) -> list[Link]:
        return [Link(self.child, row, epoch)]

    def remade(self, row: int, rows: Indexed) -> Indexed:
        return self.replaced(child=rows)

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        return search.within(self.child, rows, epoch)

    def take_columns(self, rows: Array, epoch: int, names: Sequence[str]) -> Columns:
        if (sources := self._sources(names)) is not None:
            found = self.child.take_columns(rows, epoch, sources)
            return found.renamed({name: old for name, old in zip(names, sources, strict=True) if old in found})
        if (key := tuple(names)) not in self._inputs:
            self._inputs[key] = None if self.traits.batched else self.stage.inputs_for(names, self.child)
        if (inputs := self._inputs[key]) is None or not len(rows):
            return super().take_columns(rows, epoch, names)
        parts = []
        for some in np.split(rows, range(_ROWS_OF_FEW_COLUMNS, len(rows), _ROWS_OF_FEW_COLUMNS)):
            found = self.child.take_columns(some, epoch, sorted(inputs))
            # These may need other columns, if only to say what is missing.
            odd = _lacking(found, self._first_columns.intersection(inputs) or inputs)
            usual, unusual = np.flatnonzero(~odd), np.flatnonzero(odd)
            made = [self.made_of(found.take(usual), some[usual], epoch)] if len(usual) else []
            made += [super().take_columns(some[unusual], epoch, names)] if len(unusual) else []
            made = [each.keep(name for name in names if name in each) for each in made]
            parts.append(Columns.merge(made, np.concatenate([usual, unusual])))
        return Columns.concat(parts)

    @lazy
    def _first_columns(self) -> frozenset[str]:
        return frozenset(first_row(self.child))

    @lazy
    def _inputs(self) -> dict[tuple[str, ...], Collection[str] | None]:
        return {}

    def made_of(self, columns: Columns, rows: Array, epoch: int) -> Columns:
        """The stage's result for `columns`, as it treats the child's `rows`."""
        keys = None if self.seed is None else self.child.row_keys(rows, epoch, self.seed)
        with blaming(self, lambda index: self.child.describe(int(rows[index]), epoch)):
            return self.run(columns, keys)

    def windows(self, rows: Columns, row: int, epoch: int) -> list[tuple[int, int]]:
        keys = None if self.seed is None else self.child.row_keys(np.array([row]), epoch, self.seed)
        if keys is not None and self.traits.batched:
            keys = hash_rows(keys[0], np.arange(len(rows)))
        return self.stage.windows(rows, keys)

    def is_known_to_have(self, name: str) -> bool:
        if not self.stores_lengths or self.column_names() is not None:
            return super().is_known_to_have(name)
        source = self.stage.source_of(name)  # such a stage says which columns it passes on, and by which names
        return source is not None and self.child.is_known_to_have(source)

    def for_counting(self) -> Self:
        return self.replaced(stage=Stage())

    def resumed(self, position: Any, epoch: int) -> Indexed:
        child = self.child.resumed(position, epoch)
        return self if child is self.child else self.replaced(child=child)

    def advance(self, position: Any, count: int, epoch: int) -> Any:
        return self.child.advance(position, count, epoch)

    def _sources(self, names: Sequence[str]) -> list[str] | None:
        """The child's columns of which `names` are unchanged copies, if they all are."""
        sources = [source for source in map(self.stage.source_of, names) if source is not None]
        return sources if len(sources) == len(names) else None

    def _reads_through(self, names: Sequence[str]) -> list[str] | None:
        """`_sources`, unless the child would take labels or a mask that this stage drops for forgotten ones."""
        return self._sources(names) if self._sources(SUPERVISION) or self.child.column_names() is not None else None

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        sources = self._sources([name])
        return self.child.lengths(rows, epoch, sources[0]) if sources else super().lengths(rows, epoch, name)

    def plan_spans(self, rows: Array, starts: Array, stops: Array, epoch: int, names: Sequence[str]) -> Reader:
        if (sources := self._reads_through(names)) is None:
            return super().plan_spans(rows, starts, stops, epoch, names)
        read = self.child.plan_spans(rows, starts, stops, epoch, sources)
        return lambda start, stop: read(start, stop).renamed(dict(zip(names, sources, strict=True)))

    def make_tape(self, epoch: int, names: Sequence[str]) -> Tape:
        if self._reads_through(names) == list(names):
            return self.child.tape(epoch, names)
        return super().make_tape(epoch, names)


class MappedStream(_Staged, Stream, stored_as="MappedStream"):
    child: Stream
    passes_files = True

    def __init__(self, child: Node, stage: Stage) -> None:
        super().__init__(child, stage)
        self.spreadable = stage.spreadable
        self.by_row = self.by_row and not self.rows_together  # each portion of a file would end in a short batch

    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        chunks = self.child.read(context, position)
        pacer = Pacer(max((self.stage.rows_at_once or 0) // self.traits.rows_per_item, 1))
        if self.rows_together:
            chunks = in_batches(chunks, self.rows_together)
        elif self.stage.rows_at_once:
            chunks = paced(chunks, pacer)
        for chunk in chunks:
            with blaming(self, chunk.columns.source.describe):
                for columns in self.transform(chunk.columns, context.epoch):
                    pacer.note(len(columns), columns.nbytes)
                    yield chunk._replace(columns=columns)

    def transform(self, columns: Columns, epoch: int) -> Iterator[Columns]:
        origin = columns.source
        keys = None if self.seed is None else hash_rows(derive("row", self.seed, epoch), origin.ids)
        try:
            result = self.run(columns, keys)
        except (RowError, UserFailure) as failure:
            if isinstance(failure.finished, Columns) and failure.finished and not self.runs_on_rows_of_batches:
                yield failure.finished.with_origin(origin.take(slice(failure.index)))
            elif failure.index:
                yield from self.transform(columns.slice(0, failure.index), epoch)
            raise
        yield result.with_origin(origin)


class Scan(Stream, stored_as="Scan"):
    """An indexed node, read in order. Reader k of n takes rows k, k + n, ...

    A mark counts rows. After a change of the pipe it is the node's own position, and the rows since.
    """

    child: Indexed
    keeps_columns = by_row = True
    saved_signature: Sequence[Any] = ()  # it stands for the indexed pipe that saved a state

    def __init__(self, child: Indexed) -> None:
        self.child, self.traits = child, child.traits

    def spec(self) -> str:
        return ""

    def resume_signature(self) -> list[Any]:
        return list(self.saved_signature) or self.signature()

    def as_saved(self, saved: list[Any]) -> Stream:
        old = self.with_children(lambda child: child.as_saved(saved))
        return old.replaced(saved_signature=saved) if not old.fits(saved) and old.child.fits(saved) else old

    def carried(self, old: Any, position: Any, change: Change) -> Any:
        if not isinstance(position, dict):  # which is an indexed pipe's
            if old is self or position == END:
                return position
            start, done = _start_and_count(position[0])
            if change.context.reader.total > 1:
                raise StateError("several workers read an indexed source of this stream: keep that source as it was")
            position = old.child.advance(start, done + position[1], change.context.epoch)
        return [[self.child.carried(old.child, position, change), 0], 0]

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        start, done = _start_and_count(mark)
        with contextlib.ExitStack() as resources:
            for chunk in self._chunks(self.child.for_pass(resources).resumed(start, context.epoch), context, done):
                yield chunk._replace(mark=[start, chunk.mark]) if start else chunk

    def _chunks(self, node: Indexed, context: Context, done: int) -> Iterator[Chunk]:
        epoch = context.epoch
        rows = range(context.reader.number, node.length, context.reader.total)
        if context.on_unshuffled and self.traits.endless:
            context.on_unshuffled(self.child.lap_rows())
        describer = np.array(functools.partial(Link, node, epoch=epoch), object)
        for columns in node.scan(rows[done:], epoch, timed=not context.shared):  # ranks must agree on the marks
            some = rows[done : done + len(columns)]
            numbers = np.arange(some.start, some.stop, some.step)
            origin = Origin(node.row_keys(numbers, epoch, 0), np.broadcast_to(describer, len(numbers)), numbers + 1)
            yield Chunk(columns.with_origin(origin), done)
            done += len(columns)

    def partitions(self) -> list[Node]:
        return [self.replaced(child=part) for part in self.child.partitions()]


def _start_and_count(mark: Any) -> Any:
    return mark if isinstance(mark, list) else (None, mark or 0)


def as_stream(node: Node) -> Stream:
    if isinstance(node, Indexed):
        return Scan(node)
    assert isinstance(node, Stream)
    return node
