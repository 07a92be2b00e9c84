"""Indexed nodes: any row can be reached by its number."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from .columns import Columns, Reader
from .columns import Span as Span
from .cuts import default_rows, even_cuts
from .errors import DataError, RowError, check_int
from .node import Node, lazy, rows_together_in
from .pace import READ_BYTES, Pacer
from .permutation import derive, hash_rows
from .ragged import Array, offsets_of
from .resumable import Change, Resumable, ranks_of
from .role import check_none_left_out, ragged_beside
from .search import Search, all_of, among, in_blocks
from .tape import BlockTape, Offsets, Tape

ENDLESS = 2**62
"""The length of an endless node, so that index arithmetic needs no special case. `traits.endless` tells."""


_PLANNED_ROWS = 4096
_USER_ROWS = 256
_MEASURED_ROWS = 1 << 16
_MOST_PIECES = 64

_USER_SECONDS = 0.005  # a longer stretch of the user's code would drain the queue of a prefetch
_MOST_READ_BYTES = 4 * READ_BYTES  # once widened


def within(spans: Iterable[Span], start: int, stop: int, to: int = 0) -> Iterator[Span]:
    """What is left of a row's spans when its tokens `start:stop` are moved to position `to` and the rest is cut."""
    for span in spans:
        if span.at is None:
            yield span
            continue
        first, low, high = span.start or 0, max(start - span.at, 0), stop - span.at
        high = high if span.stop is None else min(high, span.stop - first)
        if low < high or span.stop == stop == 0:
            ids = None if span.ids is None else span.ids[low:high]
            yield span._replace(start=first + low, stop=first + high, at=span.at + low - start + to, ids=ids)


class Link(NamedTuple):
    """Says that `row` of `node` went into a row of a later step, and how."""

    node: Indexed
    row: int
    epoch: int
    window: tuple[int, int, int] | None = None  # `start`, `stop` and `to` of `within`
    slot: int = 0  # its number in a batch
    source: str | None = None
    filler: bool = False
    replaces: Mapping[int, str] | None = None  # by slot, where the failed rows were for which its rows stand in

    def placed(self, spans: Iterable[Span]) -> Iterator[Span]:
        """The spans of that row, as they stand in the later one."""
        for span in within(spans, *self.window) if self.window else spans:
            if self.replaces and span.slot in self.replaces:
                span = span._replace(replaces=self.replaces[span.slot])
            source = "/".join(filter(None, (self.source, span.source))) or None
            slot = self.slot * self.node.traits.rows_per_item + span.slot
            yield span._replace(slot=slot, source=source, filler=self.filler or span.filler)

    def __str__(self) -> str:
        return self.node.describe(self.row, self.epoch)


class Indexed(Resumable):
    """A source defines `length` and `take`. A node that does index arithmetic defines `plan` in place of `take`."""

    has_endless_tape = False  # whether `tape` works although the node is endless
    opens_every_file = True  # of a source, to learn its length; else `opens_slowly` says what that costs
    piece_start = 0  # of a piece: the number that its first row has in the whole
    item_limit = ENDLESS  # it gives no more items than this, however long its child is

    @property
    def length(self) -> int:
        """The same in every epoch. A source must define it; any other node has its child's by default."""
        return int(self.child.length)

    def take(self, rows: Array, epoch: int) -> Columns:
        """The given rows (int64, in range, in any order, perhaps repeated), in arrays that nobody else holds."""
        return self.plan(rows, epoch)(0, len(rows))

    def plan(self, rows: Array, epoch: int) -> Reader:
        """Do the index arithmetic for many rows now, and read them later, a few at a time."""
        return lambda start, stop: self.take(rows[start:stop], epoch)

    def take_columns(self, rows: Array, epoch: int, names: Sequence[str]) -> Columns:
        """Like `take`, for those of the columns `names` that the rows have. A node that can reads no others."""
        read = self.plan(rows, epoch)
        parts = (read(start, min(start + _USER_ROWS, len(rows))) for start in range(0, len(rows), _USER_ROWS))
        return Columns.concat([part.keep(name for name in names if name in part) for part in parts])

    def row_keys(self, rows: Array, epoch: int, seed: int) -> Array:
        """A random uint64 for each row, the same on whichever rank or worker reads it."""
        return hash_rows(derive("row", seed, epoch), rows)

    def links(self, row: int, epoch: int) -> list[Link]:
        """The rows of other nodes that make up `row`, by arithmetic alone. A source has none."""
        return []

    def links_as_read(self, row: int, epoch: int) -> list[Link]:
        """`links`, but a step that replaces failed rows runs, to learn which rows it really uses."""
        return self.links(row, epoch)

    can_remake = False  # each of its rows is made of one row of a child, and it defines `remade`

    def remade(self, row: int, rows: Indexed) -> Indexed:
        """A node whose only row is what `row` would be, had it been made of the only row of `rows`."""
        raise NotImplementedError

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        """The inverse of `links`: those of `rows`, never empty, that link to a row which `search` finds.

        Others may be among them, in any order. This default asks every row, so a step that can do better should.
        """
        found = []
        for block in in_blocks(rows):
            pairs: dict[tuple[Indexed, int], list[tuple[int, int]]] = {}
            for row in block.tolist():
                if not (links := self.links(row, epoch)):
                    raise TypeError(f"{self.label()} does not say which rows it reads: give it routes() or links()")
                for link in links:
                    pairs.setdefault((link.node, link.epoch), []).append((row, link.row))
            for (node, when), linked in pairs.items():
                own, theirs = np.array(linked).T
                found.append(own[among(search, node, theirs, when)])
        return all_of(found)

    def opens_slowly(self) -> bool:
        """For a source: whether its length is not known yet, and may take long to learn."""
        return False

    def sought_rows(self, search: Search) -> Array | None:
        """For a source that can tell without tracing every row: those that are the document."""
        return None

    def windows(self, rows: Columns, row: int, epoch: int) -> list[tuple[int, int]]:
        """For a step that cuts rows one by one: the tokens that it keeps of `rows`, its child's item `row`."""
        raise NotImplementedError

    def trace(self, row: int, epoch: int) -> list[Span]:
        """The source rows behind `row`, by `links_as_read`. A source overrides this to name its files."""
        if not (links := self.links_as_read(row, epoch)):
            return [Span(None, None, row)]
        return [span for link in links for span in link.placed(link.node.trace(link.row, link.epoch))]

    def describe(self, row: int, epoch: int) -> str:
        """Where `row` came from, for an error."""
        spans = self.trace(row, epoch)
        return f"{spans[0] if spans else f'row {row}'}" + (f" and {len(spans) - 1} more rows" if spans[1:] else "")

    def lap_rows(self) -> int:
        """The length, or for an endless node that of the longest input which it repeats."""
        inputs = [child for child in self.children if isinstance(child, Indexed)]
        return max((child.lap_rows() for child in inputs), default=0) if self.traits.endless else self.length

    def fault(self, error: RowError, rows: Array, epoch: int) -> DataError:
        return DataError(f"{self.describe(int(rows[error.index]), epoch)}: {error}")

    @contextlib.contextmanager
    def naming_faults(self, rows: Array, epoch: int) -> Iterator[None]:
        """A block in which the fault of one of `rows` is raised with where that row came from."""
        try:
            yield
        except RowError as error:
            raise self.fault(error, rows, epoch) from None

    # A position is JSON, or None for the start. A node that only regroups its child's rows passes positions on to it,
    # so a state counts rows before `shard` and `batch`.

    def resumed(self, position: Any, epoch: int) -> Indexed:
        """The node whose rows are those that remain at `position`."""
        start = check_int("rows", position["rows"]) if position else 0
        return Remainder(self, start) if start else self

    def advance(self, position: Any, count: int, epoch: int) -> Any:
        """The position `count` rows after `position`, or the end."""
        return {"rows": min((position["rows"] if position else 0) + count, self.length)}

    def used(self, position: Any, epoch: int) -> int:
        """How many items all ranks together have had at `position`."""
        if self.keeps_positions:
            return int(self.child.used(position, epoch))
        return check_int("rows", position["rows"]) * ranks_of(self) if position else 0

    @property
    def passes_positions(self) -> bool:
        """Whether `resumed` and `advance` ask its children, and do not count its own rows."""
        return self.keeps_positions or self.keeps_items

    in_order = passes_positions  # whether its first items are made of its child's first rows

    def child_position(self, position: Any, epoch: int) -> Any:
        """How far the child has been read at `position`, or None if that cannot be said."""
        return position if self.passes_positions else None

    def for_counting(self) -> Self:
        """A step that passes positions on as this one does, and holds no function and no sample of rows."""
        return self

    # Rows that are sequences. These defaults read whole rows; nodes that know better override them.

    stores_lengths = False  # its `lengths` reads no rows, provided that its children's do not
    stores_tape = False  # its `tape` measures no rows

    def to_measure(self, reading: bool) -> Indexed | None:
        """The node whose every row must be measured before this one has a length or, if `reading`, a first row."""
        return None if self.is_prepared or self.stores_rows else self.child

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        """The length of column `name` in each row."""
        lengths = np.empty(len(rows), np.int64)
        for start in range(0, len(rows), 256):
            some = rows[start : start + 256]
            with self.naming_faults(some, epoch):
                lengths[start : start + 256] = self.take(some, epoch).ragged(name).lengths
        return lengths

    def all_lengths(self, epoch: int, names: Sequence[str]) -> Array:
        """For every row, the length of the longest of the columns `names`."""
        lengths = np.zeros(self.length, np.int64)
        for start in range(0, len(lengths), _MEASURED_ROWS):
            some = lengths[start : start + _MEASURED_ROWS]
            for name in names:
                np.maximum(some, self.lengths(np.arange(start, start + len(some)), epoch, name), out=some)
        return lengths

    def plan_spans(self, rows: Array, starts: Array, stops: Array, epoch: int, names: Sequence[str]) -> Reader:
        """Like `plan`, for tokens `starts[i]:stops[i]` of each row, in the per-token columns `names`, all ragged."""
        read_rows = self.plan(rows, epoch)

        def read(start: int, stop: int) -> Columns:
            columns = read_rows(start, stop)
            with self.naming_faults(rows[start:stop], epoch):
                whole = ragged_beside(columns, names)
                if self.column_names() is None:
                    check_none_left_out(columns, names)
                if (short := np.flatnonzero(whole[names[0]].lengths < stops[start:stop])).size:
                    raise RowError("the row is shorter than when pack() measured it: add .cache()", int(short[0]))
            spans = {name: ragged.spans(starts[start:stop], stops[start:stop]) for name, ragged in whole.items()}
            return Columns(dict(spans), stop - start, {n: columns.dtypes[n] for n in names if n in columns.dtypes})

        return read

    def tape(self, epoch: int, names: Sequence[str]) -> Tape:
        """The per-token columns `names` of all rows, end to end."""
        key = (epoch if self.traits.random else 0, tuple(names))
        tapes = self._tapes
        if (tape := tapes.get(key)) is None:
            tape = self.make_tape(*key)
            self._tapes = dict([*tapes.items(), (key, tape)][-2:])  # two, for a batch that straddles an epoch's end
        return tape

    def total_tokens(self, names: Sequence[str]) -> int:
        """The length of the tape, which is the same in every epoch if `traits.same_rows`."""
        return self.tape(0, names).total

    def make_tape(self, epoch: int, names: Sequence[str]) -> Tape:
        offsets = Offsets(offsets_of(self.all_lengths(epoch, names[:1])))
        return BlockTape(self, epoch, names, np.array([0, self.length]), offsets.starts[[0, -1]], lambda _: offsets)

    @lazy
    def _tapes(self) -> dict[Any, Tape]:
        return {}

    def row_bytes(self, rows: Array, epoch: int) -> Array | None:
        """About the memory that each row will take, if rows differ in size and that is known without reading them."""
        return None

    def items_together(self) -> int:
        """A multiple of so many items, planned at once, gives the steps that want full batches nothing else."""
        size = rows_together_in(self.running())
        return size // math.gcd(size, self.traits.rows_per_item)

    def pieces(self, rows: int | None) -> list[Node]:
        if self.traits.random or self.traits.endless or (rows is None and not self.traits.user_code):
            return [self]
        if any("joined" in step.reshapes for step in self.running() if not step.stores_rows):
            return [self]  # what such a step drops at its end, every piece would count
        cuts = self.piece_cuts(rows) if self.length > 1 else []
        return [self.piece_between(*span) for span in pairwise(cuts)] if len(cuts) > 2 else [self]

    def piece_cuts(self, rows: int | None) -> list[int]:
        """The bounds of its `pieces`, of at most `rows` rows if that is given."""
        return even_cuts(self.length, rows or default_rows(self.length, _MOST_PIECES, 2))

    def piece_between(self, start: int, stop: int) -> Indexed:
        """One of its `pieces`. A source whose piece is keyed by those rows alone keeps it when other rows change."""
        return RowRange(self, start, stop)

    def only_rows(self, rows: Array) -> Indexed | None:
        """A node of these rows alone, which knows nothing of the others, if there is one."""
        return None

    def scan(self, rows: range, epoch: int, timed: bool = True) -> Iterator[Columns]:
        """Read `rows` in order. Plans and reads start small, for a quick first item, and grow.

        Unless `timed`, where reads are cut does not depend on how long they take.
        """
        per_item = self.traits.rows_per_item
        most_planned = max(_PLANNED_ROWS * min(self.traits.sources, 8) // per_item, 16)
        pacer = Pacer(most_planned)
        if self.traits.user_code:  # not below one batch or 64 rows: a read may have a fixed cost
            pacer = Pacer(max(_USER_ROWS // per_item, 1), _USER_SECONDS, 1 if self.traits.batched else 64)
        done, planned, together = 0, 4, self.items_together()
        while block := rows[done : done + planned + -planned % together]:
            numbers = np.arange(block.start, block.stop, block.step)
            read, sizes = self.plan(numbers, epoch), self.row_bytes(numbers, epoch)
            ends = None if sizes is None else offsets_of(sizes)
            start = 0
            while start < len(block):
                stop = min(start + pacer.rows, len(block))
                if ends is not None:  # the rows so far say nothing of a long one that follows
                    stop = min(stop, int(ends.searchsorted(ends[start] + _MOST_READ_BYTES)))
                began = time.perf_counter()
                try:
                    columns = read(start, stop)
                except Exception:
                    # Deliver the rows before the bad one, so that the step that fails never depends on read sizes.
                    if stop - start > 1:
                        yield from (read(row, row + 1) for row in range(start, stop))
                    raise
                pacer.note(stop - start, columns.nbytes, time.perf_counter() - began if timed else 0)
                start = stop
                yield columns
            done, planned = done + len(block), min(16 * planned, most_planned)


def unpack(position: Any, counter: str) -> tuple[int, Any]:
    """For a node whose position is a `counter` of its own and the position "of" its child: those two."""
    return (check_int(counter, position[counter]), position["of"]) if position else (0, None)


class Wrapping(Indexed):
    """A node with such a position."""

    def as_saved(self, saved: list[Any]) -> Any:
        return self.over_saved(saved)

    def carried(self, old: Any, position: Any, change: Change) -> Any:
        return position | {"of": position["of"] and self.child.carried(old.child, position["of"], change)}


class Route(NamedTuple):
    """Rows `where` of a request are `rows` of `node` in `epoch`."""

    node: Indexed
    epoch: int
    rows: Array
    where: Array | slice = slice(None)  # ascending


class Routed(Indexed):
    """A node whose every row is some row of another node. Subclasses define `length` and `routes`."""

    stores_lengths = True
    keeps_columns = can_remake = True

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        raise NotImplementedError

    def remade(self, row: int, rows: Indexed) -> Indexed:
        return rows

    def plan(self, rows: Array, epoch: int) -> Reader:
        routes = self.routes(rows, epoch)
        readers = [route.node.plan(route.rows, route.epoch) for route in routes]
        return merge_readers([route.where for route in routes], readers)

    def plan_spans(self, rows: Array, starts: Array, stops: Array, epoch: int, names: Sequence[str]) -> Reader:
        routes = self.routes(rows, epoch)
        readers = [node.plan_spans(at, starts[where], stops[where], when, names) for node, when, at, where in routes]
        return merge_readers([route.where for route in routes], readers)

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        lengths = np.empty(len(rows), np.int64)
        for route in self.routes(rows, epoch):
            lengths[route.where] = route.node.lengths(route.rows, route.epoch, name)
        return lengths

    def row_bytes(self, rows: Array, epoch: int) -> Array | None:
        if not self.traits.sized:
            return None
        sizes = np.zeros(len(rows), np.int64)
        for route in self.routes(rows, epoch):
            if (found := route.node.row_bytes(route.rows, route.epoch)) is not None:
                sizes[route.where] = found
        return sizes

    def links(self, row: int, epoch: int) -> list[Link]:
        routes = self.routes(np.array([row]), epoch)
        return [Link(node, int(rows[0]), when) for node, when, rows, _ in routes if len(rows)]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        routed = ((block, route) for block in in_blocks(rows) for route in self.routes(block, epoch))
        return all_of(block[where][among(search, node, at, when)] for block, (node, when, at, where) in routed)

    def pieces(self, rows: int | None) -> list[Node]:
        """Those of the source, where they outlast a change to other rows."""
        can_select = not (self.traits.random or self.traits.endless) and (rows is not None or self.traits.user_code)
        source = next(self.walk())
        if can_select and isinstance(source, Indexed) and source.only_rows(np.arange(0)):
            pieces = alone.pieces(rows) if (alone := self.only_rows(np.arange(self.length))) else []
            if len(pieces) > 1:
                return pieces
        return super().pieces(rows)

    def only_rows(self, rows: Array) -> Indexed | None:
        routes = self.routes(rows, 0)
        return routes[0].node.only_rows(routes[0].rows) if len(routes) == 1 and self.is_ours else None

    def take_columns(self, rows: Array, epoch: int, names: Sequence[str]) -> Columns:
        routes = self.routes(rows, epoch)
        parts = [node.take_columns(at, when, names) for node, when, at, _ in routes]
        return Columns.merge(parts, all_of(np.arange(len(rows))[route.where] for route in routes))


class View(Routed):
    """A routed node whose rows keep their identity, so that a random map treats them alike before and after it."""

    def row_keys(self, rows: Array, epoch: int, seed: int) -> Array:
        keys = np.empty(len(rows), np.uint64)
        for route in self.routes(rows, epoch):
            keys[route.where] = route.node.row_keys(route.rows, route.epoch, seed)
        return keys


class Remainder(View):
    """The rows of `child` from `start` on."""

    def __init__(self, child: Indexed, start: int) -> None:
        self.child, self.start, self.traits = child, start, child.traits

    @property
    def length(self) -> int:
        return max(self.child.length - self.start, 0)

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        return [Route(self.child, epoch, rows + self.start)]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        return search.within(self.child, range(rows.start + self.start, rows.stop + self.start), epoch) - self.start


class RowRange(Remainder, stored_as="RowRange"):
    """Rows `start:stop` of `child`, as a piece of a build."""

    def __init__(self, child: Indexed, start: int, stop: int) -> None:
        super().__init__(child, start)
        self.piece_start, self.stop = start, stop

    @property
    def length(self) -> int:
        return self.stop - self.start

    def label(self) -> str:
        return ""

    def key(self) -> Any:
        return self.start, self.stop


def merge_readers(places: Sequence[Any], readers: Sequence[Reader]) -> Reader:
    """One reader for a request whose rows `places[i]`, ascending, went to `readers[i]`."""
    if len(readers) == 1:
        return readers[0]
    route_of = np.empty(sum(map(len, places)), np.int64)
    for number, where in enumerate(places):
        route_of[where] = number

    def read(start: int, stop: int) -> Columns:
        parts, targets = [], [np.zeros(0, np.int64)]
        for number in np.unique(route_of[start:stop]).tolist():
            first, last = places[number].searchsorted((start, stop)).tolist()
            parts.append(readers[number](first, last))
            targets.append(places[number][first:last])
        return Columns.merge(parts, np.concatenate(targets))

    return read
