"""Following one item of an indexed node back to its source rows, by the index arithmetic that made it.

`Indexed.trace` names the rows and reads nothing, as an error message needs. Token ranges take more: a crop's window
depends on the row's length, and a user's function may move tokens. So the rows of that one item are read on the way.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..cache.node import Cache
from ..cache.parts import OnePart, Parts
from ..core.columns import Columns
from ..core.indexed import Indexed, Routed, Span
from ..core.mapped import Mapped, Scan
from ..core.node import Node
from ..core.permutation import hash_rows
from ..core.ragged import Array
from ..core.stream import Stream
from ..tokenize.stage import TokenizerStage
from ..transforms.apply import Apply
from ..transforms.batch import Batch
from ..transforms.flat_map import Filter, FlatMap
from ..transforms.map import Convert, Map
from ..transforms.mix.indexed import Mix
from ..transforms.shard import Shard
from ..transforms.tokens.bucket import Bucket
from ..transforms.tokens.crop import Crop
from ..transforms.tokens.packed_rows import IndexedPacked, Packed
from ..transforms.tokens.pad import Pad
from ..transforms.zip import Zip
from .tokens import rows_of, tokenizer_of, tokens_of
from .tree import reshapes


class Piece(NamedTuple):
    """A span, and where it stands in a row. A span without a range is a whole source row, of unknown length."""

    span: Span
    at: int | None = 0  # None once the tokens were changed in a way that cannot be followed
    ids: Array | None = None
    tokenizer: TokenizerStage | None = None
    source: str | None = None
    filler: bool = False


Row = list[Piece]


def narrowed(row: Row, start: int, stop: int, to: int = 0) -> Row:
    """The pieces behind tokens `start:stop` of `row`, moved to position `to`."""
    kept = []
    for piece in row:
        first, last, at = piece.span.start, piece.span.stop, piece.at
        if at is None:
            kept.append(piece)
            continue
        low, high = max(start - at, 0), stop - at
        if first is not None and last is not None:
            high = min(high, last - first)
        if low < high or first == last == stop == 0:
            span = piece.span._replace(start=(first or 0) + low, stop=(first or 0) + high)
            ids = None if piece.ids is None else piece.ids[low:high]
            kept.append(piece._replace(span=span, at=at + low - start + to, ids=ids))
    return kept


def _is_whole(row: Row) -> bool:
    return len(row) == 1 and row[0].span.start is None and row[0].at is not None


class Tracer:
    """`notes` gathers what limits the answers. If `quick`, it looks behind a cache at no file and no user's code."""

    def __init__(self, quick: bool = False) -> None:
        self.quick = quick
        self.notes: dict[str, None] = {}
        self._partitions: dict[Node, list[Node]] = {}

    def rows(self, node: Indexed, item: int, epoch: int) -> list[Row]:
        """The pieces of each row of a batch, or of the one row that the item is."""
        if isinstance(node, Mapped):
            return self._staged(node, item, epoch)
        if isinstance(node, Routed):
            return self._routed(node, item, epoch)
        if isinstance(node, IndexedPacked):
            return [self._packed(node, item, epoch)]
        if isinstance(node, Cache):
            return self._cached(node, item)
        if isinstance(node, Batch | Bucket):
            rows = [row for member in node.members(item) for row in self.rows(node.child, int(member), epoch)]
            return self._checked(rows, node, item, epoch) if getattr(node, "collate", None) else rows
        if isinstance(node, Zip):  # side by side: each input's positions are those in its own columns
            parts = [_named(str(number), self.rows(each, item, epoch)) for number, each in enumerate(node.inputs)]
            return [[piece for row in rows for piece in row] for rows in zip_longest(*parts, fillvalue=[])]
        if _saved_reshaped(node) or reshapes(node):
            return self._beginnings(node.trace(item, epoch), "cache()" if node.children else "save()")
        whole = [[Piece(span) for span in node.trace(item, epoch)]]
        return whole if node.traits.user_code else self._measured(whole, node, item, epoch)

    def _read(self, node: Indexed, item: int, epoch: int) -> list[Any]:
        """The item's rows; none if reading fails, since a row that fails is one that the user wants to find."""
        try:
            (read,) = node.take(np.array([item]), epoch).rows()
        except Exception as error:
            self.notes[f"Some token ranges are missing, because reading failed: {error}"] = None
            return []
        return rows_of(read, node.traits.batched)

    def _measured(self, rows: list[Row], node: Indexed, item: int, epoch: int) -> list[Row]:
        """`rows`, with the range of each whole source row that holds tokens in `node`."""
        if not any(map(_is_whole, rows)) or len(read := self._read(node, item, epoch)) != len(rows):
            return rows
        tokenizer = tokenizer_of(node)
        return [
            [row[0]._replace(span=row[0].span._replace(start=0, stop=len(ids)), ids=ids, tokenizer=tokenizer)]
            if _is_whole(row) and ids is not None
            else row
            for row, ids in zip(rows, map(tokens_of, read), strict=True)
        ]

    def _checked(self, rows: list[Row], node: Indexed, item: int, epoch: int) -> list[Row]:
        """`rows` after a function of the user's, without the positions at which the tokens no longer stand."""
        if all(piece.ids is None or piece.at is None for row in rows for piece in row):
            return rows
        read = self._read(node, item, epoch)
        results = list(map(tokens_of, read)) if len(read) == len(rows) else [None] * len(rows)
        checked = [row if _stands_in(row, ids) else _unplaced(row) for row, ids in zip(rows, results, strict=True)]
        if any(new is not old for new, old in zip(checked, rows, strict=True)):
            self.notes[f"{node.label()} changes the tokens: the ranges are those that went into it."] = None
        return checked

    def _staged(self, node: Mapped, item: int, epoch: int) -> list[Row]:
        stage, rows = node.stage, self.rows(node.child, item, epoch)
        if isinstance(stage, TokenizerStage):
            wholes = [[p._replace(span=p.span._replace(start=None, stop=None), ids=None) for p in row] for row in rows]
            return self._measured(wholes, node, item, epoch)
        if isinstance(stage, Map) and not isinstance(stage, Convert):
            return self._checked(rows, node, item, epoch)
        if isinstance(stage, Crop | Pad):
            rows = self._measured(rows, node.child, item, epoch)
        return self._cropped(rows, node, stage, item, epoch) if isinstance(stage, Crop) else rows

    def _cropped(self, rows: list[Row], node: Mapped, crop: Crop, item: int, epoch: int) -> list[Row]:
        read = self._read(node.child, item, epoch)
        if len(read) != len(rows):
            return list(map(_unplaced, rows))
        assert node.seed is not None
        keys = node.child.row_keys(np.array([item]), epoch, node.seed)
        keys = hash_rows(keys[0], np.arange(len(rows))) if node.child.traits.batched else keys
        columns = Columns.from_rows(read)
        lengths = columns.ragged(crop.grouping.required_groups(columns)[0].head).lengths
        starts = crop.window_starts(lengths, keys)
        stops = np.minimum(starts + crop.length, lengths)
        return list(map(narrowed, rows, starts.tolist(), stops.tolist()))

    def _routed(self, node: Routed, item: int, epoch: int) -> list[Row]:
        (route,) = (route for route in node.routes(np.array([item]), epoch) if len(route.rows))
        rows = self.rows(route.node, int(route.rows[0]), route.epoch)
        if isinstance(node, Shard) and item * node.lane.total + node.lane.number >= node.child.length:
            return [[piece._replace(filler=True) for piece in row] for row in rows]
        return _named(node.source_of(item), rows) if isinstance(node, Mix) else rows

    def _packed(self, node: IndexedPacked, item: int, epoch: int) -> Row:
        row: Row = []
        at = 0
        pieces = node.pieces(np.array([item]), epoch)
        for document, start, stop in zip(*(part.tolist() for part in pieces[:3]), strict=True):
            row += narrowed(self.rows(node.child, document, epoch)[0], start, stop, at)
            at += stop - start
        return row

    def _cached(self, cache: Cache, item: int) -> list[Row]:
        """Ranges count the cached row's tokens, unless an indexed step upstream had joined or cut source rows."""
        spans, upstream, row = Parts.trace(cache, item, 0), cache.child, item
        between: list[Node] = []
        if isinstance(upstream, Stream):
            upstream = self._partition(cache, item)
            while isinstance(upstream, Stream) and upstream.child is not None:
                between.append(upstream)
                upstream = upstream.child
            row = spans[0].row  # of an indexed step, the cache noted the row numbers; of another cache, the lines
        for step in between:
            if isinstance(step, FlatMap | Apply):
                self.notes[f"{step.label()} makes rows of its own: ranges count their tokens, not the line's."] = None
        if isinstance(upstream, Indexed) and not isinstance(next(upstream.walk()), OnePart):
            if self.quick and any(step.traits.user_code or step.paths for step in upstream.running()):
                return [[Piece(spans[0], None)]]
            combined = any(len(step.children) > 1 for step in upstream.walk())
            if (combined or reshapes(upstream)) and all(isinstance(step, Filter | Scan) for step in between):
                return self.rows(upstream, row, 0)
            spans = upstream.trace(row, 0)
        cut = (isinstance(step, Packed) or _saved_reshaped(step) for step in cache.child.walk())
        if len(spans) > 1 or cache.traits.batched or any(cut):
            return self._beginnings(spans, "cache()")
        return self._measured([[Piece(spans[0])]], cache, item, 0)

    def _beginnings(self, spans: list[Span], store: str) -> list[Row]:
        self.notes[f"{store} keeps only where a packed row or a batch begins: for ranges, put {store} earlier."] = None
        return [[Piece(span, None) for span in spans]]

    def _partition(self, cache: Cache, item: int) -> Node:
        if cache not in self._partitions:
            self._partitions[cache] = cache.child.partitions()
        segments, _ = cache.segments.locate(np.array([item]))
        return self._partitions[cache][cache.segments.place(int(segments[0]))[0]]


def _saved_reshaped(node: Node) -> bool:
    """Whether `node` is a saved folder whose rows were joined or cut. Only the names of its steps tell."""
    steps = getattr(node, "manifest", {}).get("steps", ()) if isinstance(node, Parts) and not node.children else ()
    return any(step.startswith(("pack(", "crop(", "batch(", "bucket(")) for step in steps)


def _stands_in(row: Row, ids: Array | None) -> bool:
    return all(
        piece.ids is None
        or piece.at is None
        or (ids is not None and np.array_equal(ids[piece.at : piece.at + len(piece.ids)], piece.ids))
        for piece in row
    )


def _unplaced(row: Row) -> Row:
    return [piece._replace(at=None) for piece in row]


def _named(name: str, rows: list[Row]) -> list[Row]:
    return [[p._replace(source=f"{name}/{p.source}" if p.source else name) for p in row] for row in rows]
