"""`summary`: lengths, the mixture, and the shares of padding and loss; and the command's surveys of a source."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.column import MISSING, Column, is_sequence, to_values, values_of
from ..core.columns import Columns
from ..core.errors import DataError
from ..core.indexed import Indexed
from ..core.node import Node, reshaped
from ..core.ragged import Ragged
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed, Start
from ..io.file_format import SKIPS
from .accounts import token_mixture
from .display import Bar, Block, Line, Report, Table, counted, shortened
from .thumbnails import picture_of
from .tokens import rows_of, token_groups, tokens_of
from .tree import chunks_of, first_items, knows_lengths, named_children, private_copy, sample_rows

_KNOWN_ROWS = 2_000_000  # where lengths are known without reading
_READ_ROWS = 2_000
_PADDED_ROWS = 2_000
_IMAGE_ROWS = 256  # each may be fetched and decoded
_PRINTED_SIZES = 8
_PRINTED_COLUMNS = 100
_BINS = 16


class Lengths(Counter[int]):
    """How many rows have each length."""

    def add(self, lengths: Any) -> None:
        values, counts = np.unique(np.asarray(lengths, np.int64), return_counts=True)
        self.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    @property
    def sum(self) -> int:
        return sum(length * count for length, count in self.items())

    def quantile(self, share: float) -> int:
        """The least length that `share` of the rows do not exceed."""
        lengths = sorted(self)
        return lengths[int(np.searchsorted(np.cumsum([self[length] for length in lengths]), share * self.total()))]

    def histogram(self) -> list[tuple[range, int]]:
        """Ranges that double, as lengths of text are spread; of equal width where they are close together."""
        low, high = min(self), max(self)
        if high >= 16 * max(low, _BINS):
            edges = [low, *(2**power for power in range(max(low.bit_length(), 2), high.bit_length()))]
        else:
            edges = list(range(low, high + 1, -(-(high + 1 - low) // _BINS)))
        counts = np.bincount(np.searchsorted(edges, list(self), "right") - 1, list(self.values()), len(edges))
        return list(zip(map(range, edges, [*edges[1:], high + 1]), map(int, counts), strict=True))

    def blocks(self, unit: str) -> Iterator[Block]:
        if not self:
            return
        yield Line(
            f"least {min(self):,}, median {self.quantile(0.5):,}, mean {self.sum / self.total():,.1f}, "
            f"99th percentile {self.quantile(0.99):,}, most {max(self):,}"
        )
        bins = self.histogram()
        tallest = max(count for _, count in bins)
        rows: list[list[str | Bar]] = [
            [f"{span[0]:,}" + f" to {span[-1]:,}" * (len(span) > 1), f"{count:,}", Bar(count / tallest)]
            for span, count in bins
        ]
        yield Table([f">{unit}", ">rows", ""], rows)


class ImageSizes(Counter[tuple[int, int] | None]):
    """How many images have each width and height. None stands for those whose size cannot be read."""

    def blocks(self) -> Iterator[Block]:
        known = Counter({size: count for size, count in self.items() if size})
        for axis, name in enumerate(["width", "height"] if len(known) > 1 else []):
            sides = Lengths(size[axis] for size in known.elements())
            yield Line(f"{name}: least {min(sides):,}, median {sides.quantile(0.5):,}, most {max(sides):,}")
        shown = [(f"{w:,} × {h:,}", count) for (w, h), count in known.most_common(_PRINTED_SIZES)]
        others = known.total() - sum(count for _, count in shown)
        shown += [pair for pair in [("other sizes", others), ("not readable", self[None])] if pair[1]]
        yield Table([">size", ">rows", ""], [[name, f"{count:,}", Bar(count / self.total())] for name, count in shown])


@dataclasses.dataclass
class ColumnSurvey:
    types: Counter[str] = dataclasses.field(default_factory=Counter)
    lengths: Lengths = dataclasses.field(default_factory=Lengths)
    images: ImageSizes = dataclasses.field(default_factory=ImageSizes)  # among the first rows

    def add(self, column: Column, dtype: Any) -> None:
        if (wanted := _IMAGE_ROWS - self.types.total()) > 0 and (isinstance(column, list) or dtype == np.uint8):
            self.images.update(each.size() for each in map(picture_of, to_values(column)[:wanted]) if each)
        if isinstance(column, list):
            values = [value for value in column if value is not MISSING]
            self.types.update(map(_type_name, values))
            self.lengths.add([len(x) for x in values if isinstance(x, str | bytes | list) or is_sequence(x)])
        elif isinstance(column, Ragged) or column.ndim > 1:
            self.types[f"list of {dtype}"] += len(column)
            self.lengths.add(column.lengths if isinstance(column, Ragged) else [column.shape[1]] * len(column))
        else:
            self.types[_type_name(to_values(values_of(column)[:1].astype(dtype))[0])] += len(column)

    @property
    def holds_images(self) -> bool:
        return 2 * self.images.total() > min(self.types.total() - self.types["null"], _IMAGE_ROWS)

    @property
    def unit(self) -> str:
        return "characters" if "str" in self.types else "bytes" if "bytes" in self.types else "values"


def _type_name(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"list of {value.dtype}"
    return "null" if value is None else type(value).__name__


class Survey(Report):
    def __init__(self) -> None:
        self.rows = 0
        self.columns: dict[str, ColumnSurvey] = {}

    def add(self, columns: Columns) -> None:
        self.rows += len(columns)
        for name, column in columns.stored.items() if len(columns) else ():
            self.columns.setdefault(name, ColumnSurvey()).add(column, columns.dtype(name))

    def longest(self) -> str | None:
        """The column that holds the most text or numbers. Beside images that is a caption, not a key or a size."""
        sized = [name for name, column in self.columns.items() if column.lengths and not column.holds_images]
        if self.images():
            sized = [name for name in sized if "str" in self.columns[name].types and not name.startswith("__")]
        return max(sized, key=lambda name: self.columns[name].lengths.sum, default=None)

    def images(self) -> dict[str, ImageSizes]:
        return {name: column.images for name, column in self.columns.items() if column.holds_images}

    def _blocks(self) -> Iterator[Block]:
        rows = []
        for name, column in list(self.columns.items())[:_PRINTED_COLUMNS]:
            kinds = [kind + f" ({count:,})" * (len(column.types) > 1) for kind, count in column.types.most_common()]
            sizes = [f"{column.lengths.quantile(share):,}" if column.lengths else "" for share in (0, 0.5, 1)]
            rows.append([shortened(name, 40), ", ".join(kinds), f"{self.rows - column.types.total():,}", *sizes])
        if rows:
            yield Table(["column", "type", ">missing", ">shortest", ">median", ">longest"], rows)
        if len(self.columns) > _PRINTED_COLUMNS:
            yield Line(f"… and {len(self.columns) - _PRINTED_COLUMNS:,} more columns")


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
    loss: float | None = None  # the share of their tokens, padding aside, that carry loss; None without masks or labels
    rows_without_loss: int = 0  # among them
    token_mixture: list[tuple[int, dict[str, float]]] = dataclasses.field(default_factory=list)  # of the tokens
    token_mixture_estimated: bool = False  # from a sample of the rows
    images: dict[tuple[str, str], ImageSizes] = dataclasses.field(default_factory=dict)  # by source and column

    def _blocks(self) -> Iterator[Block]:
        for (name, column), sizes in self.images.items():
            yield Line(f"Sizes of {column}{name and f' in {name}'}: {counted(sizes.total(), 'image')} looked at", True)
            yield from sizes.blocks()
        for name, (column, unit, lengths, complete) in self.documents.items():
            rows = counted(lengths.total(), "row")
            extent = f"{rows}, {lengths.sum:,} {unit}" if complete else f"a sample of {rows}"
            yield Line(f"Lengths of {column}{name and f' in {name}'}: {extent}", True)
            yield from lengths.blocks(unit)
        if self.mixture:
            yield Line("Mixture", True)
            yield self._mixture_table()
        if self.padding is not None:
            yield Line(f"Padding, in {counted(self.padding_rows, 'row')}", True)
            shares = {"tokens": 1 - self.padding, "padding": self.padding}
            yield Table(["positions", ">share", ""], [[name, f"{s:.2%}", Bar(s)] for name, s in shares.items()])
        elif not (self.documents or self.images):
            yield Line("The rows hold no text and no tokens.")
        if self.loss is not None:
            yield Line(f"Loss, in {counted(self.padding_rows, 'row')}", True)
            shares = {"with loss": self.loss, "without": 1 - self.loss}
            yield Table(["tokens", ">share", ""], [[name, f"{s:.2%}", Bar(s)] for name, s in shares.items()])
            if self.rows_without_loss:
                yield Line(f"No token carries loss in {counted(self.rows_without_loss, 'row')}.")

    def _mixture_table(self) -> Table:
        tokens, about = dict(self.token_mixture), "about " * self.token_mixture_estimated
        rows: list[list[str | Bar]] = []
        for first, shares in self.mixture:
            for number, (name, share) in enumerate(shares.items()):
                rows.append(["" if number else f"{first:,}", name, f"{share:.1%}", Bar(share)])
                if tokens:
                    rows[-1] += [f"{about}{tokens[first][name]:.1%}", Bar(tokens[first][name])]
        return Table([">from row", "source", ">of the rows", "", *[">of the tokens", ""] * bool(tokens)], rows)


def summary(feed: Feed, cursor: Cursor) -> Summary:
    node = private_copy(feed.node)
    node.prepare()
    surveys = {name: _surveyed(source, cursor.epoch) for name, source in _sources(node)}
    documents = {name: found for name, (found, _) in surveys.items() if found}
    images = {(name, column): sizes for name, (_, found) in surveys.items() for column, sizes in found.items()}
    phases = [(), *(step.mixture for step in node.walk() if step.mixture)][-1]  # of the outermost mix
    mixture = [(first, {name: float(share) for name, share in shares.items()}) for first, shares in phases]
    of_tokens = token_mixture(node, cursor.epoch) if mixture else ([], False)
    return Summary(
        documents, mixture, *_shares(node, cursor.epoch, _IMAGE_ROWS if images else _PADDED_ROWS), *of_tokens, images
    )


def _sources(node: Node, name: str = "") -> Iterator[tuple[str, Node]]:
    """For each input, the last step whose rows are still its documents, each once and on all ranks."""
    mixed = any(step.mixture for step in node.walk())
    repeated = (node.traits.endless or node.traits.epochs > 1) and node.child is not None
    if not (node.children and (mixed or repeated or node.traits.tail or node.traits.shuffled or reshaped(node))):
        yield name, node
    elif node.child is not None:
        yield from _sources(node.child, name)
    else:
        for own, child in named_children(node):
            yield from _sources(child, f"{name}/{own}" if name else own)


def _some_rows(node: Node, most: int, epoch: int) -> Generator[Columns, None, None]:
    """A random sample, or a stream's first rows."""
    if not isinstance(node, Indexed):
        yield from chunks_of(node, most, epoch)
        return
    node = node.resumed(None, epoch)
    read, step = node.plan(rows := sample_rows(node, most), epoch), max(32 // node.traits.rows_per_item, 1)
    yield from (read(start, min(start + step, len(rows))) for start in range(0, len(rows), step))


def _surveyed(node: Node, epoch: int) -> tuple[Documents | None, dict[str, ImageSizes]]:
    sampled = node.for_sample() if isinstance(node, Indexed) and knows_lengths(node) else node  # a row may be huge
    first = list(first_items(sampled, Start(epoch), 1))
    tokens = next((tokens_of(row, node) for row in first), None)
    has_images = any(picture_of(value) for row in first if isinstance(row, Mapping) for value in row.values())
    if isinstance(node, Indexed) and tokens and knows_lengths(node) and not has_images:
        rows, lengths = sample_rows(node, _KNOWN_ROWS), Lengths()
        lengths.add(node.lengths(rows, epoch, tokens.name))
        return Documents(tokens.name, "tokens", lengths, len(rows) == node.length), {}
    survey, most = Survey(), _IMAGE_ROWS if has_images else _READ_ROWS
    for columns in _some_rows(node, most, epoch):
        survey.add(columns)
    if (name := tokens.name if tokens else survey.longest()) is None:
        return None, survey.images()
    complete = survey.rows == node.length if isinstance(node, Indexed) else survey.rows < most
    column = survey.columns[name]
    return Documents(name, "tokens" if tokens else column.unit, column.lengths, complete), survey.images()


def _shares(node: Node, epoch: int, most: int) -> tuple[float | None, int, float | None, int]:
    """The four fields of a `Summary` from `padding` on."""
    rows = positions = padding = judged = in_loss = without_loss = 0
    with contextlib.closing(_some_rows(node, max(most // node.traits.rows_per_item, 16), epoch)) as chunks:
        for row in (row for chunk in chunks for item in chunk.rows() for row in rows_of(item, node.traits.batched)):
            if not (groups := token_groups(row, node)):
                break
            rows, positions = rows + 1, positions + len(groups[0].ids)
            padding += int(np.count_nonzero(~groups[0].filled()))
            masks = [mask[tokens.filled()] for tokens in groups if (mask := tokens.in_loss()) is not None]
            judged += sum(map(len, masks))
            in_loss += sum(int(mask.sum()) for mask in masks)
            without_loss += not all(mask.any() for mask in masks)
    return padding / positions if positions else None, rows, in_loss / judged if judged else None, without_loss


Test = Callable[[Columns], Iterable[tuple[int, str]]]
"""Gives the place of each bad row, and the cause."""


def check_source(node: Node, tests: Sequence[Test], fault: Callable[[str], None], warn: Callable[[str], None]) -> int:
    """Read all of a source, call `fault` for each bad line or file, and return the number of good rows.

    `warn` hears of what a reader repairs. A row that fails one of `tests` is bad too.
    """
    good, said = 0, ""

    def listen(kind: str, message: str) -> None:
        nonlocal said
        if message != said:  # an overlong line is met once for each block of it
            (fault if kind in SKIPS else warn)(said := message)

    for part in node.partitions():
        said = ""
        try:
            for columns in chunks_of(part.uncounted(listen, skip_faults=True)):
                bad = sorted(found for test in tests for found in test(columns))
                good += len(columns) - len(dict(bad))
                for index, cause in bad:
                    fault(f"{columns.source.describe(index)}: {cause}")
        except DataError as error:
            fault(str(error))
    return good


def without_text(name: str, columns: Columns) -> Iterator[tuple[int, str]]:
    for index, value in enumerate(to_values(columns[name]) if name in columns else [MISSING] * len(columns)):
        if value is MISSING:
            yield index, f"no column {name!r}"
        elif not isinstance(value, str):
            yield index, f"column {name!r} must hold text, found {_type_name(value)}"
