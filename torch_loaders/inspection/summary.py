"""`summary`: the documents' lengths, the mixture and the share of padding."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.indexed import Indexed
from ..core.node import Node
from ..core.permutation import derive, permute
from ..core.ragged import Array
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed, Start
from ..transforms.mix.indexed import Mixed
from .display import Bar, Block, Line, Report, Table, counted
from .lengths import Lengths
from .survey import Survey, chunks_of
from .tokens import filled, rows_of, token_name
from .tree import first_items, knows_lengths, named_children, reshapes

_KNOWN_ROWS = 2_000_000  # where lengths are known without reading
_READ_ROWS = 2_000
_PADDED_ROWS = 2_000


class Documents(NamedTuple):
    """The lengths of one source's rows, before any packing, cropping or padding."""

    column: str
    unit: str
    lengths: Lengths
    complete: bool  # false for a sample


@dataclasses.dataclass(repr=False)
class Summary(Report):
    documents: dict[str, Documents]  # by the source's name, which is "" without a mix
    mixture: list[tuple[int, dict[str, float]]]  # each source's share of the rows, from a row on
    padding: float | None  # its share of all positions; None if the rows hold no tokens
    padding_rows: int  # how many rows that was measured on

    def _blocks(self) -> Iterator[Block]:
        for name, (column, unit, lengths, complete) in self.documents.items():
            rows = counted(lengths.total(), "row")
            extent = f"{rows}, {lengths.sum:,} {unit}" if complete else f"a sample of {rows}"
            yield Line(f"Lengths of {column}{name and f' in {name}'}: {extent}", True)
            yield from lengths.blocks(unit)
        if self.mixture:
            yield Line("Mixture", True)
            rows_of_table: list[list[str | Bar]] = [
                ["" if number else f"{first:,}", name, f"{share:.1%}", Bar(share)]
                for first, shares in self.mixture
                for number, (name, share) in enumerate(shares.items())
            ]
            yield Table([">from row", "source", ">of the rows", ""], rows_of_table)
        if self.padding is not None:
            yield Line(f"Padding, in {counted(self.padding_rows, 'row')}", True)
            shares = {"tokens": 1 - self.padding, "padding": self.padding}
            yield Table(["positions", ">share", ""], [[name, f"{s:.2%}", Bar(s)] for name, s in shares.items()])
        elif not self.documents:
            yield Line("The rows hold no text and no tokens.")


def summary(feed: Feed, cursor: Cursor) -> Summary:
    node = feed.node
    node.prepare()
    documents = {name: found for name, source in _sources(node) if (found := _documents(source, cursor.epoch))}
    mixes = [step for step in node.walk() if isinstance(step, Mixed)]
    phases = mixes[-1].schedule.phases if mixes else []
    mixture = [(first, {name: float(share) for name, share in shares.items()}) for first, shares in phases]
    return Summary(documents, mixture, *_padding(node, cursor.epoch))


def _sources(node: Node, name: str = "") -> Iterator[tuple[str, Node]]:
    """For each input, the last step whose rows are still its documents, each once and on all ranks."""
    mixed = any(isinstance(step, Mixed) for step in node.walk())
    repeated = (node.traits.endless or node.traits.epochs > 1) and node.child is not None
    if not (node.children and (mixed or repeated or node.traits.tail or node.traits.shuffled or reshapes(node))):
        yield name, node
    elif node.child is not None:
        yield from _sources(node.child, name)
    else:
        for own, child in named_children(node):
            yield from _sources(child, f"{name}/{own}" if name else own)


def _sample(node: Indexed, most: int) -> Array:
    """All rows, or `most` of them chosen at random: an even step could fall in with a pattern in the data."""
    if node.traits.endless or node.length <= most:
        return np.arange(min(node.length, most))
    return np.sort(permute(np.arange(most), node.length, derive("summary")))


def _read(node: Indexed, rows: Array, epoch: int) -> Iterator[Any]:
    read, step = node.plan(rows, epoch), max(32 // node.traits.rows_per_item, 1)
    return (read(start, min(start + step, len(rows))) for start in range(0, len(rows), step))


def _documents(node: Node, epoch: int) -> Documents | None:
    with contextlib.closing(first_items(node, Start(epoch), 1)) as first:
        name = token_name(next(first, None))
    if isinstance(node, Indexed) and name and all(map(knows_lengths, node.running())):
        rows, lengths = _sample(node, _KNOWN_ROWS), Lengths()
        lengths.add(node.lengths(rows, epoch, name))
        return Documents(name, "tokens", lengths, len(rows) == node.length)
    survey = Survey()
    indexed = isinstance(node, Indexed)
    for columns in _read(node, _sample(node, _READ_ROWS), epoch) if indexed else chunks_of(node, _READ_ROWS):  # type: ignore[arg-type]
        survey.add(columns)
    if (column := name or survey.longest()) is None:
        return None
    complete = survey.rows == node.length if isinstance(node, Indexed) else survey.rows < _READ_ROWS
    return Documents(
        column, "tokens" if name else survey.columns[column].unit, survey.columns[column].lengths, complete
    )


def _padding(node: Node, epoch: int) -> tuple[float | None, int]:
    count = max(_PADDED_ROWS // node.traits.rows_per_item, 16)
    if isinstance(node, Indexed):
        node = node.resumed(None, epoch)
        items: Any = (item for columns in _read(node, _sample(node, count), epoch) for item in columns.rows())
    else:
        items = first_items(node, Start(epoch), count)
    rows = positions = padding = 0
    with contextlib.closing(items):
        for row in (row for item in items for row in rows_of(item, node.traits.batched)):
            if (name := token_name(row)) is None:
                break
            mask = filled(row)
            rows, positions = rows + 1, positions + len(row[name])
            padding += 0 if mask is None else int(np.count_nonzero(~mask))
    return padding / positions if positions else None, rows
