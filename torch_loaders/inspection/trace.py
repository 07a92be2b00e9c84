"""`trace`: the file, line and token range behind each row of a step.

`Indexed.trace` follows the nodes' links and reads nothing, as an error message needs. Token ranges take more: a crop's
window depends on the row's length, and a user's function may move tokens. So `Tracer` reads the item's rows too.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.columns import Columns, Span
from ..core.errors import check_int
from ..core.indexed import Indexed, Link, within
from ..core.node import Node, reshaped
from ..core.ragged import Array
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed, Start
from ..core.state.loading import read_state
from ..core.stream import Lane, Stream
from ..transforms.shard import on_lane, shards_of
from .display import Block, Line, Report, Table, counted
from .tokens import decoded, decoder_of, rows_of, tokens_of
from .tree import chunks_of, private_copy

_EXCERPT_TOKENS = 32
_PRINTED = 60
_REGROUPED = {"joined", "cut", "moved"}  # after these a row no longer begins where its line does


class Traced(NamedTuple):
    """Tokens `start:stop` of a source row, which stand from position `at` on in row `slot` of a rank's batch."""

    step: int | None
    rank: int | None  # None without `shard`
    slot: int
    at: int | None  # None if a function of the user's moved or changed the tokens
    source: str | None  # its name in a mix
    file: str | None
    line: int | None  # from 1
    row: int | None  # from 0, where there are no lines
    start: int | None  # None for a whole row that holds no tokens
    stop: int | None
    filler: bool  # a row that `shard` used again to fill the last step
    excerpt: str | None  # how the range begins

    @property
    def replaces(self) -> str | None:
        """Under `on_error="replace"`: where the failed row was for which this one stands in."""
        return getattr(self, "failed_row", None)


class _StandIn(Traced):
    """`Traced` is a tuple that programs unpack, so it gains no field."""

    failed_row: str


class Trace(Report, list[Traced]):
    """A list of ranges, in the order of the batch. `notes` says what limits it."""

    def __init__(self, ranges: Iterable[Traced] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(ranges)
        self.notes = list(notes)

    def _blocks(self) -> Iterator[Block]:
        rows = len({(each.step, each.rank, each.slot) for each in self})
        folder = shared_folder(each.file for each in self)
        yield Line(f"{counted(len(self), 'range')} in {counted(rows, 'row')}{folder and f', from {folder}'}", True)
        cells = [_cells(each, folder) for each in self[:_PRINTED]]
        if used := [name for name in (cells[0] if cells else ()) if any(row[name] for row in cells)]:
            yield Table(used, [[row[name] for name in used] for row in cells])
        if len(self) > _PRINTED:
            yield Line(f"… and {len(self) - _PRINTED:,} more, which this list holds")
        yield from map(Line, self.notes)


def shared_folder(files: Iterable[str | None]) -> str:
    start = os.path.commonprefix([file for file in files if file])  # noqa: RUF071 (URLs too, and cut below)
    return start[: max(start.rfind("/"), start.rfind(os.sep)) + 1]


def _cells(each: Traced, folder: str) -> dict[str, str]:
    values = {
        **{f">{name}": getattr(each, name) for name in ("step", "rank", "slot", "at")},
        "source": each.source,
        "file": each.file and each.file.removeprefix(folder),
        ">line": each.line,
        ">row": each.row,
        ">tokens": None if each.start is None else f"{each.start}:{each.stop}",
        "filler": "yes" if each.filler else None,
        "replaces": each.replaces and each.replaces.removeprefix(folder),
        "excerpt": each.excerpt and re.sub(r"(?s)^(.{60}).+", r"\1…", re.sub(r"\s{2,}", " ", each.excerpt)),
    }
    return {name: "" if value is None else str(value) for name, value in values.items()}


def trace(
    feed: Feed,
    cursor: Cursor,
    step: int | range | None = None,
    *,
    row: int | None = None,
    rank: int | str | None = None,
    world_size: int | None = None,
    epoch: int | None = None,
    state: Mapping[str, Any] | None = None,
) -> Trace:
    if (step is None) == (row is None):
        raise TypeError("trace() needs a step, or row=, and not both")
    tracer = Tracer(replays=True)
    start = start_of("trace()", feed.node, cursor, epoch, state, tracer)
    node = private_copy(feed.node)
    if row is not None:
        if rank is not None or world_size is not None:
            raise TypeError("trace(row=) counts rows before shard(), so it takes no rank= or world_size=")
        node = on_lane(_unbatched(node), Lane(), True).resumed(start.position, start.epoch)
        return Trace(list(ranges_of(tracer, node, check_int("row", row), start, "row", None)), tracer.notes)
    steps = [check_int("step", each) for each in (step if isinstance(step, range) else [step])]
    ranks = [(number, each.resumed(start.position, start.epoch)) for number, each in ranks_of(node, rank, world_size)]
    ranges: list[Traced] = []
    for each in steps:
        # With tail="uneven" only some ranks take the last step.
        for number, node in [pair for pair in ranks if each < pair[1].length] or ranks[:1]:
            ranges += ranges_of(tracer, node, each, start, "step", number)
    return Trace(ranges, tracer.notes)


def start_of(
    verb: str, node: Node, cursor: Cursor, epoch: int | None, state: Mapping[str, Any] | None, tracer: Tracer
) -> Start:
    """Where steps count from."""
    if not isinstance(node, Indexed):
        raise TypeError(_stream_remedy(verb, node))
    if node.traits.blank:
        raise TypeError(f"this pipeline stage reads no data: call {verb} on the first stage")
    if state is not None and epoch is not None:
        raise TypeError(f"{verb} takes epoch= or state=, not both: a state has its own epoch")
    if state is not None:
        return read_state(node, state)
    if cursor.loaded and cursor.loaded.position:
        tracer.note("Counted from the start of the epoch, not from the loaded state: for that, pass state=.")
    return Start(cursor.epoch if epoch is None else check_int("epoch", epoch))


def _stream_remedy(verb: str, node: Node) -> str:
    steps = [step for step in node.running() if not isinstance(step, Indexed) and step.label()]
    return (
        f"{verb} needs an indexed pipe, and this one is a stream from {steps[0].label()} on, so only a replay could "
        "find a step: add .cache() after the last tokenize() or filter(), before pack() and shuffle()"
    )


def ranks_of(node: Indexed, rank: int | str | None, world_size: int | None) -> list[tuple[int | None, Indexed]]:
    """Each rank that was asked for, with the tree that it reads."""
    if not (shards := shards_of(node)):
        if rank not in (None, 0, "all") or world_size not in (None, 1):
            raise ValueError("this pipe has no shard(), so all ranks get the same rows: drop rank= and world_size=")
        return [(None, node)]
    if rank is None and world_size is None:
        return [(shards[0].lane.number, node)]
    size = shards[0].lane.total if world_size is None else check_int("world_size", world_size, 1)
    numbers = range(size) if rank in ("all", None) else [check_int('rank, unless it is "all",', rank)]
    if numbers[-1] >= size:
        raise ValueError(f"there is no rank {rank} among {size}: pass the run's number of data ranks as world_size=")
    return [(number, on_lane(node, Lane(number, size), True)) for number in numbers]


def _unbatched(node: Node) -> Node:
    while node.traits.batched:
        if not isinstance(node.child, Indexed):
            raise TypeError(f"{node.label()} is given whole batches, so rows have no numbers: use trace(step)")
        node = node.child
    return node


def ranges_of(tracer: Tracer, node: Indexed, item: int, start: Start, what: str, rank: int | None) -> Iterator[Traced]:
    if item >= (length := node.length):
        later = (
            f"; over several epochs it is {what} {item % length} of epoch={start.epoch + item // length}"
            if (length and not start.position)
            else ""
        )
        raise IndexError(f"there is no {what} {item} in a pass of {counted(length, what)}{later}")
    step = item if what == "step" else None
    for span in sorted(tracer.spans(node, item, start.epoch), key=lambda span: span.slot):
        where = span.file, span.line, span.row if span.line is None else None, span.start, span.stop
        excerpt = None if span.ids is None else decoded(span.ids, span.decoder, _EXCERPT_TOKENS)
        traced = Traced(step, rank, span.slot, span.at, span.source, *where, span.filler, excerpt)
        if span.replaces:
            traced = _StandIn(*traced)
            traced.failed_row = span.replaces
        yield traced


class Tracer:
    """Finds the spans of an item. `notes` gathers what limits the answers.

    If `quick`, it looks behind a cache at no file and no user's code. Only with `replays` may it run a stream again.
    """

    def __init__(self, quick: bool = False, replays: bool = False) -> None:
        self.quick, self.replays = quick, replays
        self.notes: dict[str, None] = {}
        self.note = self.notes.setdefault
        self._replayed: dict[Node, Columns] = {}

    def links(self, node: Indexed, item: int, epoch: int) -> list[Link]:
        """The links that are followed."""
        return node.links(item, epoch) if self.quick else node.links_as_read(item, epoch)

    def spans(self, node: Indexed, item: int, epoch: int) -> list[Span]:
        here = Link(node, item, epoch)
        if node.stores_rows:
            return self._stored(here)
        if not (links := self.links(node, item, epoch)):
            if node.children:
                self.note(f"{node.label()} does not say which rows it reads: give it routes() or links().")
                return _unplaced(node.trace(item, epoch))
            return node.trace(item, epoch) if node.traits.user_code else self._measured(node.trace(item, epoch), here)
        spans = [span for link in links for span in link.placed(self.spans(link.node, link.row, link.epoch))]
        if node.decoder():
            return self._measured([span._replace(start=None, stop=None, ids=None) for span in spans], here)
        if node.reshapes and "joined" not in node.reshapes:  # whole rows are measured before they are cut or padded
            spans = self._measured(spans, links[0])
            spans = self._cut(spans, here, links[0]) if "cut" in node.reshapes else spans
        if "moved" in node.reshapes:
            self.note(f"{node.label()} moves the tokens: the ranges are those that went into it.")
            return _unplaced(spans)
        return self._checked(spans, here) if node.runs_user_code else spans

    def _read(self, link: Link) -> list[Any]:
        """The item's rows; none if reading fails, since a row that fails is one that the user wants to find."""
        try:
            (item,) = link.node.take(np.array([link.row]), link.epoch).rows()
        except Exception as error:
            self.note(f"Some token ranges are missing, because reading failed: {error}")
            return []
        return rows_of(item, link.node.traits.batched)

    def _ids(self, link: Link) -> dict[int, Array]:
        """By slot, the tokens of the item's rows that hold any."""
        return {slot: found.ids for slot, row in enumerate(self._read(link)) if (found := tokens_of(row, link.node))}

    def _measured(self, spans: list[Span], link: Link) -> list[Span]:
        """`spans`, with a range for each source row that is a whole row of tokens in that item."""
        counts = Counter(span.slot for span in spans)
        whole = {span.slot for span in spans if span.start is None and span.at is not None and counts[span.slot] == 1}
        ids, decoder = self._ids(link) if whole else {}, decoder_of(link.node)
        return [
            span._replace(start=0, stop=len(ids[span.slot]), ids=ids[span.slot], decoder=decoder)
            if span.slot in whole and span.slot in ids
            else span
            for span in spans
        ]

    def _checked(self, spans: list[Span], link: Link) -> list[Span]:
        """`spans` after code of the user's, without positions in the rows whose tokens no longer stand there."""
        known = [(span.slot, span.at, span.ids) for span in spans if span.ids is not None and span.at is not None]
        now = self._ids(link) if known else {}
        moved = {slot for slot, at, ids in known if slot not in now or list(now[slot][at:][: len(ids)]) != list(ids)}
        if moved:
            self.note(f"{link.node.label()} changes the tokens: the ranges are those that went into it.")
        return [span._replace(at=None) if span.slot in moved else span for span in spans]

    def _cut(self, spans: list[Span], link: Link, before: Link) -> list[Span]:
        if not (rows := self._read(before)):
            return _unplaced(spans)
        windows = dict(enumerate(link.node.windows(Columns.from_rows(rows), link.row, link.epoch)))
        return [kept for span in spans for kept in within([span], *windows.get(span.slot, (0, 0)))]

    def _stored(self, here: Link) -> list[Span]:
        """Ranges count the stored row's tokens, unless an indexed step upstream had reshaped or zipped source rows."""
        cache, row, epoch = here[:3]
        links = cache.links(row, epoch) or self.replay(cache, row)
        behind = [step for link in links for step in link.node.running()]
        if self.quick and any(step.traits.user_code or step.runs_user_code or step.paths for step in behind):
            return [Span(None, None, row, at=None)]
        streams = [step for step in cache.walk() if isinstance(step, Stream) and not isinstance(cache.child, Indexed)]
        for step in (step for step in streams if step.makes_rows):
            self.note(f"{step.label()} makes rows of its own: ranges count their tokens, not the line's.")
        spans = links[0].node.trace(links[0].row, 0) if links else cache.trace(row, epoch)
        if _REGROUPED & ({kind for step in streams for kind in step.reshapes} if links else reshaped(cache)):
            store = "cache()" if cache.children else "save()"
            self.note(f"{store} keeps only where a packed row or a batch begins: for ranges, put {store} earlier.")
            return [span._replace(slot=0, at=None) for span in spans]
        if links and (len(spans) > 1 or reshaped(links[0].node) or self.may_replay(links[0].node)):
            spans = self.spans(*links[0][:3])
            return self._measured(self._checked(spans, here), here) if streams else spans
        return self._measured(spans, here)

    def may_replay(self, node: Node) -> bool:
        return self.replays and any(isinstance(step, Stream) and step.children[1:] for step in node.walk())

    def replay(self, cache: Indexed, row: int) -> list[Link]:
        """A cache notes a row's number, but not in which of a stream's inputs. Running the stream again tells."""
        if not self.may_replay(cache) or cache.trace(row, 0)[0].file:
            return []
        if cache not in self._replayed:
            self._replayed[cache] = Columns.concat([rows.keep(()) for rows in chunks_of(private_copy(cache.child))])
        rows = self._replayed[cache]
        if len(rows) == cache.length and rows.origin:
            return [found] if isinstance(found := rows.origin.locate(row), Link) else []
        self.note("The steps before cache() now give other rows, so only their numbers are known.")
        return []


def _unplaced(spans: list[Span]) -> list[Span]:
    return [span._replace(at=None) for span in spans]
