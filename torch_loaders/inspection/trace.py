"""`trace`: the file, line and token range behind each row of a step."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..core.errors import check_int
from ..core.indexed import Indexed
from ..core.node import Node
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed, Start
from ..core.state.progress import read_state
from ..core.stream import Lane
from ..distributed.dummy import Dummy
from ..transforms.shard import Shard, on_lane
from .display import Block, Line, Report, Table, counted
from .provenance import Piece, Tracer
from .tokens import decoded

_EXCERPT_TOKENS = 32
_PRINTED = 60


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
    if not isinstance(feed.node, Indexed):
        raise TypeError(_stream_remedy(feed.node))
    if isinstance(feed.node, Dummy):
        raise TypeError("this pipeline stage reads no data: call trace() on the first stage")
    if state is not None and epoch is not None:
        raise TypeError("trace() takes epoch= or state=, not both: a state has its own epoch")
    start = Start(cursor.epoch if epoch is None else check_int("epoch", epoch))
    start = start if state is None else read_state(feed.node, state)
    tracer = Tracer()
    if state is None and cursor.loaded and cursor.loaded.position:
        tracer.notes["Counted from the start of the epoch, not from the loaded state: for that, pass state=."] = None
    if row is not None:
        if rank is not None or world_size is not None:
            raise TypeError("trace(row=) counts rows before shard(), so it takes no rank= or world_size=")
        node = on_lane(_unbatched(feed.node), Lane(), True).resumed(start.position, start.epoch)
        return Trace(list(_ranges(tracer, node, check_int("row", row), start, "row", None)), tracer.notes)
    steps = [check_int("step", each) for each in (step if isinstance(step, range) else [step])]
    ranks = [
        (lane and lane.number, on_lane(feed.node, lane, True).resumed(start.position, start.epoch))
        for lane in _lanes(feed.node, rank, world_size)
    ]
    ranges: list[Traced] = []
    for each in steps:
        # With tail="uneven" only some ranks take the last step.
        for number, node in [pair for pair in ranks if each < pair[1].length] or ranks[:1]:
            ranges += _ranges(tracer, node, each, start, "step", number)
    return Trace(ranges, tracer.notes)


def _stream_remedy(node: Node) -> str:
    steps = [step for step in node.running() if not isinstance(step, Indexed) and step.label()]
    return (
        f"trace() needs an indexed pipe, and this one is a stream from {steps[0].label()} on, so only a replay could "
        "find a step: add .cache() after the last tokenize() or filter(), before pack() and shuffle()"
    )


def _lanes(node: Node, rank: int | str | None, world_size: int | None) -> list[Lane | None]:
    shards = [step for step in node.running() if isinstance(step, Shard)]
    if not shards:
        if rank not in (None, 0, "all") or world_size not in (None, 1):
            raise ValueError("this pipe has no shard(), so all ranks get the same rows: drop rank= and world_size=")
        return [None]
    size = shards[0].lane.total if world_size is None else check_int("world_size", world_size, 1)
    if rank == "all" or (rank is None and world_size is not None):
        return [Lane(number, size) for number in range(size)]
    number = shards[0].lane.number if rank is None else check_int('rank, unless it is "all",', rank)
    if number >= size:
        raise ValueError(f"there is no rank {number} among {size}: pass the run's number of data ranks as world_size=")
    return [Lane(number, size)]


def _unbatched(node: Node) -> Node:
    while node.traits.batched:
        if not isinstance(node.child, Indexed):
            raise TypeError(f"{node.label()} is given whole batches, so rows have no numbers: use trace(step)")
        node = node.child
    return node


def _ranges(tracer: Tracer, node: Indexed, item: int, start: Start, what: str, rank: int | None) -> Iterator[Traced]:
    if item >= (length := node.length):
        later = (
            f"; over several epochs it is {what} {item % length} of epoch={start.epoch + item // length}"
            if (length and not start.position)
            else ""
        )
        raise IndexError(f"there is no {what} {item} in a pass of {counted(length, what)}{later}")
    for slot, row in enumerate(tracer.rows(node, item, start.epoch)):
        for piece in row:
            file, line, number, first, last = piece.span
            where = file, line, number if line is None else None, first, last
            step = item if what == "step" else None
            yield Traced(step, rank, slot, piece.at, piece.source, *where, piece.filler, _excerpt(piece))


def _excerpt(piece: Piece) -> str | None:
    return None if piece.ids is None else decoded(piece.ids, piece.tokenizer, _EXCERPT_TOKENS)
