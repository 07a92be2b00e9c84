"""`split`: parts that never overlap. A row's part depends on its number and the seed alone, so appending moves none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core.errors import check_int
from ..core.indexed import Indexed, Route, View
from ..core.node import Node, lazy
from ..core.permutation import derive
from ..core.ragged import Array
from ..core.search import Search
from ..core.stream import Chunk, Context, Stream, keep_lane
from .mix.interleave import Interleaving, Weights, exact, shares
from .rules import check_same_every_epoch, unsharded


def checked_fractions(step: str, fractions: Mapping[str, Any]) -> Weights:
    given = {name: exact(f"the fraction {name}", fraction) for name, fraction in fractions.items()}
    if abs(float(sum(given.values())) - 1) > 1e-6:
        raise ValueError(
            f"{step} needs fractions that sum to 1, such as train=0.9, validation=0.1, not {dict(fractions)}"
        )
    return given


def split(node: Node, seed: int, fractions: Mapping[str, Any]) -> dict[str, Node]:
    seed, given = check_int("seed", seed, None), checked_fractions("split()", fractions)
    check_same_every_epoch(node, "split()")
    if any(step.traits.endless or step.traits.epochs > 1 for step in node.walk()):
        raise ValueError("split() after repeat() or mix() would put copies of a row in several parts: split first")
    node = unsharded(node, "split()")
    kind = Part if isinstance(node, Indexed) else StreamPart
    return {name: kind(node, name, shares(given), seed) for name in given}


class _Part(Node):
    picks_by_number = True

    def __init__(self, child: Any, name: str, fractions: Weights, seed: int) -> None:
        self.child, self.name, self.fractions, self.seed = child, name, fractions, seed
        self.traits = child.traits

    @lazy
    def interleaving(self) -> Interleaving:
        return Interleaving(self.fractions, derive("split", self.seed))

    def count_before(self, rows: Array) -> Array:
        return self.interleaving.counts(rows).get(self.name, np.zeros_like(rows))

    def spec(self) -> str:
        fractions = ", ".join(f"{name}={float(fraction)}" for name, fraction in self.fractions.items())
        return f"split(seed={self.seed}, {fractions})[{self.name!r}]"


class Part(_Part, View, stored_as="Part"):
    child: Indexed

    @lazy
    def length(self) -> int:
        return int(self.count_before(np.array([self.child.length]))[0])

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        return [Route(self.child, epoch, self.interleaving.rows_of(self.name, rows, self.child.length))]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        found = search.within(self.child, range(self.child.length), epoch)
        return self.count_before(found[self.count_before(found + 1) > self.count_before(found)])


class StreamPart(_Part, Stream, stored_as="StreamPart"):
    """Every reader counts the rows of the whole stream, so a row is in the same part under any number of workers."""

    child: Stream
    keeps_columns = True

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        seen, position = mark or (0, None)
        for chunk in self.child.read(context.undivided(), position):
            before = self.count_before(np.arange(seen, seen + len(chunk.columns) + 1))
            rows = chunk.columns.take(np.flatnonzero(np.diff(before)))
            yield Chunk(keep_lane(rows, int(before[0]), context.reader), [seen, chunk.position()])
            seen += len(chunk.columns)
