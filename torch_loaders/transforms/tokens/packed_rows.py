"""What every way of packing shares: which columns to pack, and turning joined pieces into finished rows."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from typing_extensions import Self

from ...core.column import Column
from ...core.columns import Columns, Reader
from ...core.counts import Counts
from ...core.errors import DataError, RowError, check_int
from ...core.indexed import Indexed, Link
from ...core.mapped import blaming
from ...core.node import Node, lazy
from ...core.permutation import hash_rows
from ...core.ragged import Array, Ragged, offsets_of
from ...core.role import IGNORED, SHIFTED, SUPERVISION, Role, is_shifted, ragged_beside
from ...core.tape import Pieces, plan_pieces
from .groups import Group, Grouping, check_whole_rows, has_boundaries, is_null
from .late_columns import Watched, check_late_columns
from .number_types import Types, common_types, in_types, other_typed
from .pad import INT64, Padding, padded, with_value

_LONG_PIECE = 200  # from this mean length on, copying a slice for each piece is quicker


_TARGETS = (
    "pack() would drop `labels`, which are targets with a length of their own: join prompt and answer into one text "
    "with a loss_mask, use bucket() or pad(), or select() without them"
)
_SHIFTED = "pack() takes no shifted labels: write pack(length + 1, overlap=1).with_labels(shift=True)"


class Packed(Node):
    """The options of `pack`, and the layout of its rows."""

    state_advice = (
        "pack() takes another length where a position is a place in the tokens: in a stream, or in the order "
        'shuffle().pack(), with method="concat", the same overlap and drop_last, and no later shuffle() or filter(). '
        "Otherwise change it at the start of an epoch, with set_epoch() in place of the state"
    )

    def __init__(self, child: Any, row_length: int, boundaries: bool, may_pad: bool, columns: Any) -> None:
        self.child, self.row_length = child, check_int("length", row_length, 1)
        self.boundaries, self.may_pad = boundaries, may_pad
        self.reshapes = ("joined", "padded") if may_pad else ("joined",)
        self.grouping, self.counts = Grouping(child, columns), Counts()
        drops = "pack() keeps only the columns that have one value for each token"
        self.traits = child.traits.but(sources=1, sized=False, drops=drops)
        if (role := child.declared("labels", guess=False)) and role.kind == "targets":
            raise ValueError(_TARGETS)
        if is_shifted(role):
            raise ValueError(_SHIFTED)
        check_whole_rows(child, "pack()")

    def over(self, *children: Any) -> Self:
        return self.replaced(child=children[0], grouping=Grouping(children[0], self.grouping.chosen))

    def for_sample(self) -> Node:
        if isinstance(self, Indexed):
            return self
        return self.replaced(child=self.child.for_sample(), counts=self.counts.apart())

    def declared(self, name: str, guess: bool) -> Role | None:
        return Role("labels") if name == "labels" else self.grouping.passed_on(name, guess)

    def names_to_pack(self, rows: Columns) -> list[str]:
        """The main group's columns. Other tokens come along: if they do not line up, that is an error and no loss."""
        main, *others = self.grouping.required_groups(rows)
        if any(group.kind in ("targets", "labels") for group in others):
            raise RowError(_TARGETS)
        if any(group.named(SHIFTED) for group in (main, *others)):
            raise RowError(_SHIFTED)
        names = [name for group in (main, *others) if group is main or group.kind == "tokens" for name in group.roles]
        if "labels" in rows and "labels" not in names and not is_null(rows, "labels"):
            warnings.warn(
                "pack() drops `labels`, as it holds a class: select() the other columns to say so", stacklevel=2
            )
        replaced = ("position_ids", "segment_ids") if self.boundaries and not has_boundaries(names) else ()
        return [name for name in names if name not in replaced]

    def key(self) -> Any:
        """The first release's key holds unless rows are padded, or come with padding that the step must mask."""
        if self.may_pad or self.grouping.chosen:
            return self.spec(), Padding(self.grouping.node, self.grouping.chosen).key()
        names = set(self.grouping.node.column_names() or self.grouping.sample)
        if "labels" in names and len(self.grouping.sample):
            self.names_to_pack(self.grouping.sample)  # refuses targets, which a cache of the first release lacks
        masked = self.boundaries or not names.isdisjoint(set(SUPERVISION) - {"attention_mask"})
        revised = masked and ("attention_mask" in names or has_boundaries(names))
        revised = revised or any(name.endswith(("_labels", "_attention_mask")) for name in names)
        return (self.spec(), self.grouping.key()) if revised else self.spec()

    def finish(self, joined: Columns, piece_lengths: Array, piece_offsets: Array, types: Types) -> Columns:
        """Dense rows from ragged ones, where row i is made of pieces `piece_offsets[i]:piece_offsets[i + 1]`."""
        if (typed := in_types(joined, types)) is not None:
            return self._finish(typed, piece_lengths, piece_offsets)
        rows = []
        for row in range(len(joined)):
            offsets = piece_offsets[row : row + 2] - piece_offsets[:1]
            lengths = piece_lengths[slice(*offsets)] if self.boundaries else piece_lengths
            rows.append(self.finish(joined.slice(row, row + 1), lengths, offsets - offsets[:1], types))
        return Columns.concat(rows)

    def _finish(self, joined: Columns, piece_lengths: Array, piece_offsets: Array) -> Columns:
        tokens = next(iter(joined))
        first = joined.ragged(tokens)
        groups = self.grouping.groups(joined) if len(joined.stored) > 1 else []
        paddings = [group.padding(joined) for group in groups]
        for group, padding in zip(groups, paddings, strict=True):
            if padding is not None or self.may_pad:  # even if none is padding, as the labels' type may change
                joined = _without_loss(joined, group, padding, "labels", "loss_mask")
        if self.boundaries:
            padding = paddings[0] if groups and np.any(paddings[0]) else None
            joined, starts = self._with_boundaries(joined, first, piece_lengths, piece_offsets, padding)
            for group in groups:
                joined = _without_loss(joined, group, starts, "labels")
        elif self.may_pad and "attention_mask" not in joined and not has_boundaries(joined):
            mask = first.with_values(np.ones(len(first.values), np.uint8))
            joined = joined.updated({"attention_mask": mask}, {"attention_mask": INT64})
        full = len(first.values) == len(joined) * self.row_length
        dense: dict[str, Column] = {}
        for name in joined:
            ragged = joined.ragged(name)
            if full:
                dense[name] = ragged.values.reshape(len(joined), self.row_length, *ragged.values.shape[1:])
            else:
                role = self.grouping.role_here(name, guess=False) or Role("sequence")
                fill = Padding(self.child).fill(name, role, name == tokens)
                dtype = ragged.values.dtype if fill == 0 else joined.dtype(name)
                dense[name] = padded(ragged, self.row_length, fill, dtype, name)
        return Columns(dense, len(joined), joined.dtypes, joined.origin)

    def _with_boundaries(
        self, joined: Columns, tokens: Ragged, lengths: Array, offsets: Array, padding: Array | None
    ) -> tuple[Columns, Array]:
        """The rows with positions and segments, and the tokens at which segments start."""
        if padding is not None or has_boundaries(joined):
            lengths, offsets = _divided(joined, lengths, tokens.offsets, padding)
        narrow = np.uint16 if self.row_length < 2**16 else np.uint32
        starts = offsets_of(lengths)[:-1]
        if narrow is np.uint16 and len(tokens.values) > _LONG_PIECE * len(lengths):
            counting = _UINT16_RANGE.data  # slices of a memoryview join at a third of the cost of an array's
            positions = np.frombuffer(bytearray().join([counting[:length] for length in lengths.tolist()]), narrow)
        else:  # the count wraps around in the narrow type, and the subtraction wraps it back
            positions = _counting(len(tokens.values), narrow) - np.repeat(starts.astype(narrow), lengths)
        numbers = np.arange(offsets[0] + 1, offsets[-1] + 1) - offsets[:-1].repeat(offsets[1:] - offsets[:-1])
        segments = numbers.astype(narrow).repeat(lengths)
        if padding is not None:
            counted = np.cumsum(~padding[starts])  # runs of padding take no number
            numbers = counted - np.append(0, counted)[offsets[:-1]].repeat(np.diff(offsets))
            segments = numbers.astype(narrow).repeat(lengths)
            positions[padding] = segments[padding] = 0
            starts = starts[~padding[starts]]
        added = {"position_ids": tokens.with_values(positions), "segment_ids": tokens.with_values(segments)}
        if "attention_mask" in joined:  # beside the segments, it would let documents attend to each other
            joined = joined.keep(name for name in joined if name != "attention_mask")
        return joined.updated(added, dict.fromkeys(added, INT64)), starts

    def joined(self, documents: Columns, pieces: Pieces, join: Callable[[Ragged], Ragged], types: Types) -> Columns:
        """For a stream: the finished rows that `join` makes of each column. A row's origin is its first document's."""
        firsts = pieces.offsets[:-1]
        origin = documents.source.take(pieces.rows[firsts])
        origin = origin._replace(ids=hash_rows(origin.ids, pieces.starts[firsts]))
        rows = Columns(
            {name: join(documents.ragged(name)) for name in documents}, len(firsts), documents.dtypes, origin
        )
        return self.finish(rows, pieces.stops - pieces.starts, pieces.offsets, types)


class StreamColumns:
    """The columns that one pass over a stream packs, and their types. Its marks end with `mark`."""

    def __init__(self, step: Packed, names: list[str] | None = None, types: dict[str, str] | None = None) -> None:
        self.step, self.names = step, names or []
        self.types: Types = {name: np.dtype(dtype) for name, dtype in (types or {}).items()}
        self.mixed = bool(types)

    @property
    def mark(self) -> list[Any]:
        """While all documents are alike, the one at the mark shows the types."""
        return [self.names, *[{name: dtype.name for name, dtype in self.types.items()}] * self.mixed]

    def documents_of(self, rows: Columns) -> Columns:
        """Those columns of `rows`, all ragged."""
        step, sample = self.step, []
        with blaming(step, rows.source.describe):
            if not self.names:  # not by `rows` alone: they may be a single one, and differ by worker and epoch
                known = step.child.column_names() is not None or any(each.reads_once for each in step.child.running())
                sample = [] if known else [step.grouping.sample]
                self.names = step.names_to_pack(Columns.concat([rows, *sample]))
            check_late_columns(rows, self.names, step.grouping, step.counts)
            raggeds = ragged_beside(rows, self.names)
        dtypes = {name: rows.dtypes[name] for name in self.names if name in rows.dtypes}
        documents = Columns(dict(raggeds), len(rows), dtypes, rows.origin)
        if len(raggeds[self.names[0]].values):
            if not self.types:
                first = rows.take(np.flatnonzero(raggeds[self.names[0]].lengths)[:1])
                self.types = common_types(step.child, Columns.concat([first, *sample]), self.names)
            self.mixed = self.mixed or bool(other_typed(documents, self.types))
        return documents


def _without_loss(joined: Columns, group: Group, where: Array | None, *kinds: str) -> Columns:
    """Labels that are floats stay, as they have no value that means "ignore"."""
    for name in group.named(*kinds):
        if (is_mask := group.roles[name].kind == "loss_mask") or joined.ragged(name).values.dtype.kind in "iu":
            joined = with_value(joined, name, name, where, 0 if is_mask else IGNORED)
    return joined


def _divided(joined: Columns, lengths: Array, row_offsets: Array, padding: Array | None) -> tuple[Array, Array]:
    """The pieces' lengths and offsets, once they are also cut at padding and at boundaries that they came with."""
    begins = np.zeros(row_offsets[-1], bool)
    begins[offsets_of(lengths)[:-1]] = True
    if has_boundaries(joined):
        begins |= joined.ragged("position_ids").values == 0
    if padding is not None:
        begins[1:] |= padding[1:] != padding[:-1]
    starts = np.flatnonzero(begins)
    return np.diff(starts, append=len(begins)), starts.searchsorted(row_offsets)


def _counting(count: int, dtype: Any) -> Array:
    """0, 1, 2, ... modulo the range of `dtype`."""
    return np.resize(_UINT16_RANGE, count) if dtype is np.uint16 else np.arange(count).astype(dtype)


_UINT16_RANGE = np.arange(2**16, dtype=np.uint16)


class IndexedPacked(Packed, Indexed):
    """Packed rows that are planned from lengths. Subclasses say which pieces make up each row."""

    child: Indexed
    stores_lengths = True

    def packed_pieces(self, rows: Array, epoch: int) -> Pieces:
        raise NotImplementedError

    @lazy
    def names(self) -> list[str]:
        """The columns to pack. Empty if there are no rows to judge by."""
        sample = self.grouping.sample
        try:
            names = self.names_to_pack(sample) if len(sample) else []
        except RowError as error:
            raise DataError(f"{self.child.describe(0, 0)}: {error}") from None
        late = [name for name in SUPERVISION if name not in sample and self.child.is_known_to_have(name)]
        return names + late if names else []

    @lazy
    def types(self) -> Types:
        return common_types(self.child, self.grouping.sample, self.names)

    @lazy
    def watched(self) -> Watched:
        return Watched(self.child, self.names, self.grouping, self.counts)

    def plan_watched(self, pieces: Pieces, epoch: int) -> Reader:
        return self.finishing(plan_pieces(self.watched, pieces, epoch, self.names), pieces)

    def column_names(self) -> Collection[str]:
        if self.boundaries:
            return [*(name for name in self.names if name != "attention_mask"), "position_ids", "segment_ids"]
        return self.names + ["attention_mask"] * (self.may_pad and not has_boundaries(self.names))

    def finishing(self, read_joined: Reader, pieces: Pieces | None) -> Reader:
        """A reader of finished rows. Only boundaries need the `pieces`."""
        if pieces is None:
            nothing = np.zeros(0, np.int64)
            return lambda start, stop: self.finish(read_joined(start, stop), nothing, nothing, self.types)
        lengths, offsets = pieces.stops - pieces.starts, pieces.offsets
        return lambda start, stop: self.finish(
            read_joined(start, stop), lengths[offsets[start] : offsets[stop]], offsets[start : stop + 1], self.types
        )

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        return np.full(len(rows), self.row_length) if name in self.names else super().lengths(rows, epoch, name)

    def links(self, row: int, epoch: int) -> list[Link]:
        documents, starts, stops, _ = self.packed_pieces(np.array([row]), epoch)
        windows = zip(starts.tolist(), stops.tolist(), offsets_of(stops - starts).tolist(), strict=False)
        return [Link(self.child, each, epoch, window) for each, window in zip(documents.tolist(), windows, strict=True)]
