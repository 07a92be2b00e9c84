"""What every way of packing shares: which columns to pack, and turning joined pieces into finished rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.column import Column, is_sequence, to_values
from ...core.columns import Columns, Reader
from ...core.errors import RowError, check_int
from ...core.indexed import Indexed, Span, check_aligned
from ...core.node import Node, lazy
from ...core.ragged import Array, Ragged, offsets_of
from ...core.tape import Pieces
from .labels import with_ignored
from .padding import fill_value, padded, sequence_names, token_column

_PROBED_ROWS = 256
LOSS_MASK = "loss_mask"  # never dropped, even if only late rows have it: the model would train on what it hides
_ALWAYS_PER_TOKEN = ("attention_mask", LOSS_MASK, "token_type_ids")
_LONG_PIECE = 200  # from this mean length on, copying a slice for each piece is quicker
_INT64 = np.dtype(np.int64)


def per_token_names(columns: Columns, boundaries: bool) -> list[str]:
    """The token column, and those as long as it in most of these rows. A later row that differs is then an error."""
    tokens = token_column(columns)
    lengths = columns.ragged(tokens).lengths
    replaced = ("attention_mask", "position_ids", "segment_ids") if boundaries else ()
    names = [tokens]
    for name in sequence_names(columns):
        if name != tokens and name not in replaced:
            found = np.array([len(row) if is_sequence(row) else -1 for row in to_values(columns.stored[name])])
            if name in _ALWAYS_PER_TOKEN or 2 * np.count_nonzero(found == lengths) > len(lengths):
                names.append(name)
    return names


def per_token_columns(columns: Columns, names: list[str]) -> dict[str, Ragged]:
    """The columns `names` of a stream's rows, which must fit the earlier rows that the names came from."""
    if LOSS_MASK in columns and LOSS_MASK not in names:
        raise RowError(f"earlier rows had no column {LOSS_MASK!r}: give it to all, or select() without it")
    raggeds = {name: columns.ragged(name) for name in names}
    check_aligned({name: ragged.lengths for name, ragged in raggeds.items()})
    return raggeds


class Packed(Node):
    """The options of `pack`, and the layout of its rows."""

    def __init__(self, child: Any, row_length: int, boundaries: bool, may_pad: bool) -> None:
        self.child, self.row_length = child, check_int("length", row_length, 1)
        self.boundaries, self.may_pad = boundaries, may_pad
        self.traits = child.traits.but(
            sources=1, sized=False, drops="pack() keeps only the columns that have one value for each token"
        )

    def finish(self, joined: Columns, piece_lengths: Array, piece_offsets: Array) -> Columns:
        """Dense rows from ragged ones, where row i is made of pieces `piece_offsets[i]:piece_offsets[i + 1]`."""
        tokens = next(iter(joined))
        first = joined.ragged(tokens)
        if self.boundaries:
            joined = self._with_boundaries(joined, first, piece_lengths, piece_offsets)
        elif self.may_pad and "attention_mask" not in joined:
            mask = first.with_values(np.ones(len(first.values), np.uint8))
            joined = joined.updated({"attention_mask": mask}, {"attention_mask": _INT64})
        full = len(first.values) == len(joined) * self.row_length
        dense: dict[str, Column] = {}
        for name in joined:
            ragged = joined.ragged(name)
            if full:
                dense[name] = ragged.values.reshape(len(joined), self.row_length, *ragged.values.shape[1:])
            else:
                fill = fill_value(name, tokens, self.pad_id)
                dtype = ragged.values.dtype if fill == 0 else joined.dtype(name)
                dense[name] = padded(ragged, self.row_length, fill, dtype, name)
        return Columns(dense, len(joined), joined.dtypes, joined.origin)

    def _with_boundaries(self, joined: Columns, tokens: Ragged, lengths: Array, offsets: Array) -> Columns:
        narrow = np.uint16 if self.row_length < 2**16 else np.uint32
        starts = offsets_of(lengths)[:-1]
        if narrow is np.uint16 and len(tokens.values) > _LONG_PIECE * len(lengths):
            counting = _UINT16_RANGE.data  # slices of a memoryview join at a third of the cost of an array's
            positions = np.frombuffer(bytearray().join([counting[:length] for length in lengths.tolist()]), narrow)
        else:  # the count wraps around in the narrow type, and the subtraction wraps it back
            positions = _counting(len(tokens.values), narrow) - np.repeat(starts.astype(narrow), lengths)
        numbers = np.arange(offsets[0] + 1, offsets[-1] + 1) - offsets[:-1].repeat(offsets[1:] - offsets[:-1])
        segments = numbers.astype(narrow).repeat(lengths)
        added = {"position_ids": tokens.with_values(positions), "segment_ids": tokens.with_values(segments)}
        joined = joined.updated(added, dict.fromkeys(added, _INT64))
        has_ids = "labels" in joined and joined.ragged("labels").values.dtype.kind in "iu"
        return with_ignored(joined, "labels", starts) if has_ids else joined


def _counting(count: int, dtype: Any) -> Array:
    """0, 1, 2, ... modulo the range of `dtype`."""
    return np.resize(_UINT16_RANGE, count) if dtype is np.uint16 else np.arange(count).astype(dtype)


_UINT16_RANGE = np.arange(2**16, dtype=np.uint16)


class IndexedPacked(Packed, Indexed):
    """Packed rows that are planned from lengths. Subclasses say which pieces make up each row."""

    child: Indexed

    def pieces(self, rows: Array, epoch: int) -> Pieces:
        raise NotImplementedError

    def probed_rows(self) -> Array:
        """From all over the data, unless it has no end, or is in parts that each read would have to open."""
        count = min(self.child.length, _PROBED_ROWS)
        if self.traits.endless or self.child.stored_names():
            return np.arange(count)
        return np.linspace(0, self.child.length - 1, count).astype(np.int64)

    @lazy
    def names(self) -> list[str]:
        """The per-token columns, judged by `probed_rows`. Empty if there are none to judge by."""
        rows = self.probed_rows()
        if not len(rows):
            return []
        try:
            names = per_token_names(self.child.take(rows, 0), self.boundaries)
        except RowError as error:
            raise self.child.fault(error, rows, 0) from None
        return names + [LOSS_MASK] * (LOSS_MASK in self.child.stored_names() and LOSS_MASK not in names)

    def finishing(self, read_joined: Reader, pieces: Pieces | None) -> Reader:
        """A reader of finished rows. Only boundaries need the `pieces`."""
        if pieces is None:
            nothing = np.zeros(0, np.int64)
            return lambda start, stop: self.finish(read_joined(start, stop), nothing, nothing)
        lengths, offsets = pieces.stops - pieces.starts, pieces.offsets
        return lambda start, stop: self.finish(
            read_joined(start, stop), lengths[offsets[start] : offsets[stop]], offsets[start : stop + 1]
        )

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        return np.full(len(rows), self.row_length) if name in self.names else super().lengths(rows, epoch, name)

    def trace(self, row: int, epoch: int) -> list[Span]:
        pieces = self.pieces(np.array([row]), epoch)
        return [
            span
            for document, start, stop in zip(*(part.tolist() for part in pieces[:3]), strict=True)
            for span in narrow_spans(self.child.trace(document, epoch), start, stop)
        ]


def narrow_spans(spans: list[Span], start: int, stop: int) -> list[Span]:
    """The spans behind tokens `start:stop` of a row whose tokens are `spans`, end to end."""
    narrowed: list[Span] = []
    for span in spans:
        if span.start is None or span.stop is None:
            return [*narrowed, span._replace(start=max(start, 0), stop=stop)] if stop > 0 else narrowed
        size = span.stop - span.start
        if start < size and stop > 0:
            narrowed.append(span._replace(start=span.start + max(start, 0), stop=span.start + min(stop, size)))
        start, stop = start - size, stop - size
    return narrowed
