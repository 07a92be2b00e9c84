"""`pack`: documents end to end, cut into rows of one length."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.columns import Columns, Reader
from ...core.errors import DataError, check_choice
from ...core.indexed import Indexed
from ...core.mapped import as_stream
from ...core.node import Node, lazy
from ...core.ragged import Array, Ragged
from ...core.stream import Chunk, Context, Stream
from ...core.tape import Offsets, Pieces, cut
from ..rules import check_known_lengths, check_rows, unsharded
from ..shuffle import Shuffle
from .fit import pack_fit
from .packed_rows import IndexedPacked, Packed, StreamColumns

_MOST_BARREN_CHUNKS = 10_000


def pack(
    node: Node, length: int, method: str, boundaries: bool | None, drop_last: bool, overflow: str, columns: Any
) -> Node:
    check_choice("method", method, ["concat", "fit"])
    if method == "fit":
        return pack_fit(node, length, boundaries, overflow, columns)
    check_choice('overflow, with method="concat",', overflow, ["split"])
    check_rows(node, "pack()")
    node = unsharded(node, "pack()")
    if isinstance(node, Indexed):
        check_known_lengths(node, "pack()")
        # Otherwise the number of rows would change with the epoch, or the plan would never end.
        if node.traits.same_rows and (not node.traits.endless or node.has_endless_tape):
            return Pack(node, length, bool(boundaries), not drop_last, columns)
    return StreamPack(as_stream(node), length, bool(boundaries), not drop_last, columns)


class _Concatenated(Packed):
    def spec(self) -> str:
        return f"pack({self.row_length}{', boundaries=True' * self.boundaries}{', drop_last=False' * self.may_pad})"

    def order(self) -> str:
        return f"pack({self.row_length}{', drop_last=False' * self.may_pad})"


class Pack(_Concatenated, IndexedPacked, stored_as="Pack"):
    """Row j is tokens `j * length` to `(j + 1) * length`."""

    prepared_in = "tokens"
    in_order = True

    @lazy
    def tokens(self) -> int:
        return self.child.total_tokens(self.names) if self.names else 0

    @property
    def length(self) -> int:
        return -(-self.tokens // self.row_length) if self.may_pad else self.tokens // self.row_length

    def to_measure(self, reading: bool) -> Indexed | None:
        rows = self.child
        while not reading and isinstance(rows, Shuffle):  # the number of tokens is the same before it
            rows = rows.child
        return None if rows.stores_tape else rows

    def child_position(self, position: Any, epoch: int) -> Any:
        begun = position["rows"] and self.links(position["rows"] - 1, epoch)[-1].row + 1
        return self.child.advance(None, begun, epoch) if self.traits.endless else None

    def _ranges(self, rows: Array) -> tuple[Array, Array]:
        starts = rows * self.row_length
        return starts, np.minimum(starts + self.row_length, self.tokens)

    def pieces(self, rows: Array, epoch: int) -> Pieces:
        return self.child.tape(epoch, self.names).pieces(*self._ranges(rows))

    def plan(self, rows: Array, epoch: int) -> Reader:
        if not self.may_pad and not self.traits.endless:
            self.counts.add("dropped_tokens", self.tokens % self.row_length, ("epoch", epoch))
        if self.watched.is_due():
            return self.plan_watched(self.pieces(rows, epoch), epoch)
        read_joined = self.child.tape(epoch, self.names).plan(*self._ranges(rows))
        return self.finishing(read_joined, self.pieces(rows, epoch) if self.boundaries else None)


class StreamPack(_Concatenated, Stream, stored_as="StreamPack"):
    """A mark is the position of the document in which a row starts, its tokens already used, and the columns."""

    child: Stream

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        position, used, *chosen = mark or (None, 0)
        packed = StreamColumns(self, *chosen)
        held: list[Columns] = []
        tokens, barren = -used, 0
        for chunk in self.child.read(context, position):
            documents, names = packed.documents_of(chunk.columns), packed.names
            held.append(documents)
            offsets = documents.ragged(names[0]).offsets
            tokens += int(offsets[-1])
            barren = 0 if offsets[-1] else barren + 1
            if barren > _MOST_BARREN_CHUNKS and self.traits.endless:
                raise DataError(
                    f"{self.label()} finds no tokens: {names[0]!r} is empty in every row of an endless pipe"
                )
            if tokens < self.row_length:
                continue
            whole, tokens = tokens - tokens % self.row_length, tokens % self.row_length
            yield Chunk(self._rows(Columns.concat(held), used, whole, packed), [position, used, *packed.mark])
            # The cut falls in this chunk, because less than a row was held before it.
            end = int(offsets[-1]) - tokens
            first = int(np.searchsorted(offsets, end, "right")) - 1
            position, used = chunk.position(first), end - int(offsets[first])
            held = [held[-1].slice(first, len(documents))]
        if self.may_pad and tokens > 0:
            yield Chunk(self._rows(Columns.concat(held), used, tokens, packed), [position, used, *packed.mark])
        elif tokens > 0:
            self.counts.add("dropped_tokens", tokens, (f"reader {context.reader}", context.epoch))

    def _rows(self, documents: Columns, used: int, tokens: int, packed: StreamColumns) -> Columns:
        bounds = np.append(np.arange(0, tokens, self.row_length), tokens)
        pieces = cut(bounds[:-1] + used, bounds[1:] + used, Offsets(documents.ragged(next(iter(documents))).offsets))
        return self.joined(
            documents, pieces, lambda ragged: Ragged(ragged.values[used : used + tokens].copy(), bounds), packed.types
        )
