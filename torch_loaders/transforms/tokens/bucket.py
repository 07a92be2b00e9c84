"""`bucket`: padded batches of rows of similar lengths, under a budget of tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from typing_extensions import Self

from ...core.columns import Columns, Reader
from ...core.errors import RowError, check_int
from ...core.indexed import Indexed, Link
from ...core.mapped import blaming
from ...core.node import Node, lazy
from ...core.ragged import Array, Ragged
from ...core.role import SUPERVISION, TOKENS, Role
from ...core.search import Search, among
from ...core.stream import Chunk, Context, Stream, in_runs
from ..batch import make_batches
from .by_length import STREAM_RUN, plannable
from .groups import sequence_names
from .pad import Padding

_TYPICAL_LENGTH = 128  # only sizes the reads
PEERS = 256
"""How far from a batch, in rows sorted by cost, stand-ins for its rows are looked for."""


def bucket(node: Node, max_tokens: int, columns: Any) -> Node:
    max_tokens = check_int("max_tokens", max_tokens, 1)
    node = plannable(node, "bucket()")
    return (Bucket if isinstance(node, Indexed) else StreamBucket)(node, max_tokens, columns)


def plan_buckets(lengths: Array, max_tokens: int) -> Ragged:
    """The rows of each batch, longest first: a batch takes as many as the budget holds at the length of its first."""
    if (longer := np.flatnonzero(lengths > max_tokens)).size:
        raise RowError(
            f"this row has {lengths[longer[0]]} tokens, more than max_tokens={max_tokens}: "
            "raise max_tokens, tokenize with max_length=, or filter it out",
            int(longer[0]),
        )
    order = np.argsort(-lengths, kind="stable")
    sizes = max_tokens // np.maximum(lengths[order], 1)
    firsts, row = [np.zeros(0, np.int64)], 0
    while row < len(sizes):  # once for each size of batch
        size = int(sizes[row])
        firsts.append(np.arange(row, sizes.searchsorted(size, "right"), size))
        row = int(firsts[-1][-1]) + size
    return Ragged(order, np.append(np.concatenate(firsts), len(order)))


def budgeted_names(padding: Padding, columns: Columns) -> list[str]:
    """The main tokens, and any others, such as a decoder's targets, which may be longer."""
    main, *others = padding.required_groups(columns)
    longer = [group.head for group in others if group.kind in ("tokens", "targets") or group.head == "labels"]
    return [main.head, *longer]


class _Bucketed(Node):
    reshapes = ("joined", "padded")

    def __init__(self, child: Any, max_tokens: int, columns: Any) -> None:
        self.child, self.max_tokens, self.padding = child, max_tokens, Padding(child, columns)
        self.traits = child.traits.but(batched=True, sized=False, rows_per_item=max(max_tokens // _TYPICAL_LENGTH, 1))

    def over(self, *children: Any) -> Self:
        return self.replaced(child=children[0], padding=self.padding.replaced(node=children[0]))

    def spec(self) -> str:
        return f"bucket({self.max_tokens})"

    def key(self) -> Any:
        return self.spec(), self.padding.key()

    def order(self) -> str:
        """The first release budgeted one column of tokens. Where there are more, its states are of another order."""
        if set(self.child.column_names() or ["unknown"]) <= {TOKENS, *SUPERVISION} or not len(self.padding.sample):
            return self.spec()
        names = budgeted_names(self.padding, self.padding.sample)
        released = {sequence_names(self.padding.sample)[0], "labels", "decoder_input_ids"}
        return self.spec() if released.issuperset(names) else f"{self.spec()} of {names}"

    def declared(self, name: str, guess: bool) -> Role | None:
        return self.padding.of(name, guess)

    def batch_of(self, rows: Columns) -> Any:
        """The batch that it makes of exactly these rows."""
        return make_batches(rows, [0, len(rows)], self.padding)[0]


class Bucket(_Bucketed, Indexed, stored_as="Bucket"):
    child: Indexed
    prepared_in = "batches"

    @lazy
    def batches(self) -> Ragged:
        rows = np.arange(self.child.length)
        with self.child.naming_faults(rows, 0):
            names = budgeted_names(self.padding, self.child.take(rows[:1], 0)) if len(rows) else []
            return plan_buckets(self.child.all_lengths(0, names), self.max_tokens)

    def prepare(self) -> None:
        super().prepare()
        self.batches  # noqa: B018

    @property
    def length(self) -> int:
        return len(self.batches)

    def links(self, row: int, epoch: int) -> list[Link]:
        members = self.batches.slice(row, row + 1).values.tolist()
        return [Link(self.child, member, epoch, slot=slot) for slot, member in enumerate(members)]

    def peers(self, row: int, epoch: int) -> Array:
        """The child's rows that could take the place of any member of batch `row`: those near it that are no longer."""
        start, stop = self.batches.offsets[row : row + 2].tolist()
        rows = self.batches.values[(first := max(start - PEERS, 0)) : stop + PEERS]
        names = budgeted_names(self.padding, self.child.take(np.arange(1), 0))
        lengths = np.max([self.child.lengths(rows, 0, name) for name in names], axis=0)
        return rows[lengths <= lengths[start - first]]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        members = np.flatnonzero(among(search, self.child, self.batches.values, epoch))
        return self.batches.offsets.searchsorted(members, "right") - 1

    def plan(self, rows: Array, epoch: int) -> Reader:
        members = self.batches.take(rows)
        read_rows = self.child.plan(members.values, epoch)

        def read(start: int, stop: int) -> Columns:
            bounds = members.offsets[start : stop + 1]
            columns = read_rows(int(bounds[0]), int(bounds[-1]))
            with blaming(self, lambda index: self.child.describe(int(members.values[bounds[0] + index]), epoch)):
                return Columns.of_items(make_batches(columns, (bounds - bounds[0]).tolist(), self.padding))

        return read


class StreamBucket(_Bucketed, Stream, stored_as="StreamBucket"):
    """Sorts each run of rows by itself. A mark is the run's position."""

    child: Stream
    rows_before_first = STREAM_RUN

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        for rows, start in in_runs(self.child.read(context, mark), STREAM_RUN):
            with blaming(self, rows.source.describe):
                lengths = np.max([rows.ragged(name).lengths for name in budgeted_names(self.padding, rows)], axis=0)
                batches = plan_buckets(lengths, self.max_tokens)
            for number, members in enumerate(batches.tolist()):
                columns = rows.take(members)
                with blaming(self, columns.source.describe):
                    batch = self.batch_of(columns)
                yield Chunk(Columns.of_items([batch], columns.slice(0, 1).origin), start, number)
