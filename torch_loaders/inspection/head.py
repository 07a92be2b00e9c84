"""`head`: the first items, shown as text with their documents' boundaries. A cache is built only if they need it."""

from __future__ import annotations

import contextlib
import functools
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..core.columns import Columns, Span
from ..core.errors import check_int
from ..core.indexed import Indexed, Link
from ..core.node import Node
from ..core.ragged import Array
from ..core.role import TOKENS, by_name
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed, Start
from ..tokenize.stage import TokenizerStage
from ..transforms.tokens.groups import has_boundaries
from .display import Block, Gallery, Illustrated, Line, Passages, Report, Runs, Table, counted, in_bytes, shortened
from .thumbnails import Page, Picture, picture_of
from .tokens import Tokens, decoded, decoder_of, rows_of, token_groups
from .trace import Tracer, shared_folder
from .tree import chunks_of, first_items, private_copy

_FEWEST_ROWS = 256  # as many as `pack` looks at to choose its columns
_MOST_BYTES = 64 << 20
_PRINTED = 20
_COLUMNS = 24
_CHARACTERS = 280
_MORE_IMAGES = 12  # of a list in one column, and of a batch's rows that are not printed
_FIRST_TOKENS, _LAST_TOKENS = 40, 10
_RUNS, _RUN_TOKENS = 12, 16  # of tokens with and without loss; and the tokens at each end of one
_BINARY = re.compile(rb"[^\t\n\r -~]")

Passage = tuple[str, str | Runs | Illustrated | None]


class Head(Report, list[Any]):
    """A list of items that prints as text."""

    def __init__(self, items: list[Any], node: Node, start: Start) -> None:
        super().__init__(items)
        self._node, self._start = node, start

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _row_blocks(self) -> Iterator[Block]:
        return item_blocks(self[:_PRINTED], self._node, self._start, quick=False)

    def _blocks(self) -> Iterator[Block]:
        yield Line(counted(len(self), "batch" if self._node.traits.batched else "row"), True)
        if self:
            yield columns_table(self)
            yield from self._row_blocks()
        if len(self) > _PRINTED:
            yield Line(f"… and {len(self) - _PRINTED:,} more, which this list holds")


def head(feed: Feed, cursor: Cursor, n: int = 5) -> Head:
    n, start = check_int("n", n), cursor.start
    node = private_copy(feed.node)
    node = (None if start.position else _without_cache(node, n)) or node
    items = [feed.converted(item) for item in first_items(node, start, n)] if n else []
    return Head(items, node, start)


class _FirstRows(Indexed):
    """Stands in for a cache that is not built, with the rows that it would begin with."""

    stores_rows = True

    def __init__(self, cache: Node, rows: Columns) -> None:
        self.child, self.traits, self.rows = cache.child, cache.traits, rows
        self.origin: Any = rows.origin

    def label(self) -> str:
        return "cache()"

    @property
    def length(self) -> int:
        return len(self.rows)

    def take(self, rows: Array, epoch: int) -> Columns:
        return self.rows.take(rows).with_origin(None)

    def links(self, row: int, epoch: int) -> list[Link]:
        return [found] if isinstance(found := self.origin.locate(row), Link) else []

    def trace(self, row: int, epoch: int) -> list[Span]:
        return super().trace(row, epoch) if self.links(row, epoch) else [self.origin.locate(row)]


def _without_cache(node: Any, count: int) -> Node | None:
    """A node with the same first `count` items that needs no build, if `node` needs one and there is such a node."""
    steps: list[Indexed] = []
    while isinstance(node, Indexed) and node.in_order:
        steps, node = [node, *steps], node.child
    if node.is_built():
        return None
    if isinstance(source := private_copy(node.child), Indexed):
        return _stacked(steps, source)[-1]
    # Until the end of the data is seen, a second lap would begin too early.
    first_lap = [step for step in steps if not _adds_laps(step)]
    held: list[Columns] = []
    enough = _FEWEST_ROWS
    with contextlib.closing(chunks_of(source)) as chunks:
        for columns in chunks:
            held.append(columns)
            if sum(map(len, held)) >= enough:
                held = [Columns.concat(held)]
                trial, enough = _stacked(first_lap, _FirstRows(node, held[0])), 2 * len(held[0])
                # One item more than is needed, since the last may be cut short.
                if trial[-1].length > count or any(step.child.length > step.item_limit for step in trial[1:]):
                    break
                if held[0].nbytes > _MOST_BYTES:
                    return None
    return _stacked(steps, _FirstRows(node, Columns.concat(held)))[-1]


def _adds_laps(step: Node) -> bool:
    return step.traits.epochs > step.child.traits.epochs or step.traits.endless > step.child.traits.endless


def _stacked(steps: list[Indexed], source: Indexed) -> list[Indexed]:
    """`source`, then each of `steps` over the one before it."""
    return list(accumulate(steps, lambda child, step: step.over(child), initial=source))


def type_of(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return str(value.dtype) + (str(list(value.shape)) if len(value.shape) else "")
    if isinstance(value, list | tuple) and value:
        return f"{type(value).__name__} of {len(value)} {type(value[0]).__name__}"
    return "null" if value is None else type(value).__name__


def columns_table(items: Sequence[Any]) -> Table:
    """The columns of these items, each with the types that it has in them."""
    types: dict[str, dict[str, None]] = {}
    for item in items:
        for name, value in item.items() if isinstance(item, Mapping) else [("(the item)", item)]:
            types.setdefault(shortened(str(name), 60), {})[type_of(value)] = None
    rows = [[name, ", ".join([*kinds][:3] + ["…"] * (len(kinds) > 3))] for name, kinds in types.items()]
    more = [[f"… {len(rows) - _COLUMNS:,} more", ""]] if len(rows) > _COLUMNS else []
    return Table(["column", "type"], rows[:_COLUMNS] + more)


def item_blocks(items: Sequence[Any], node: Node, start: Start, quick: bool) -> Iterator[Block]:
    """`items` are the first of a pass over `node`. A `quick` look shows fewer rows of a batch, and fewer documents."""
    batched, most, page = node.traits.batched, 2 if quick else 4, Page()
    traced: list[list[Span]] = [[] for _ in items]
    if isinstance(node, Indexed):
        tracer, node = Tracer(quick), node.resumed(start.position, start.epoch)
        traced = [tracer.spans(node, number, start.epoch) for number in range(len(items))]
    folder = shared_folder(span.file for spans in traced for span in spans)
    for number, (item, spans) in enumerate(zip(items, traced, strict=True)):
        rows = rows_of(item, batched)
        for slot, row in enumerate(rows[:most]):
            name = f"batch {number}, row {slot}" if batched else f"row {number}"
            in_one_row = isinstance(row, Mapping) and "seq_idx" in row  # the spans are of the rows before that
            own = [span for span in spans if span.slot == slot and not in_one_row]
            yield Passages(name, list(_passages(row, own, node, folder, 2 * most, page)))
        if len(rows) > most:
            more = f"  … and {counted(len(rows) - most, 'more row')} in batch {number}"
            pictures = [each for row in rows[most : most + _MORE_IMAGES] for each in _pictures_of_row(row)[:1]]
            yield Gallery(_illustrated(more, pictures, page)) if pictures else Line(more)


def _passages(row: Any, spans: list[Span], node: Node, folder: str, most: int, page: Page) -> Iterator[Passage]:
    if not isinstance(row, Mapping):
        for value in row[:_COLUMNS] if isinstance(row, tuple | list) and _pictures_of_row(row) else [row]:
            yield type(value).__name__, _with_images(value, page)
        return
    shown = []
    for number, tokens in enumerate(token_groups(row, node)):
        yield from _token_passages(tokens, [] if number else spans, decoder_of(node), folder, most)
        shown += [tokens.name, *(name for name in tokens.beside if by_name(name) and name != "token_type_ids")]
    for name in [name for name in row if name not in shown][:_COLUMNS]:
        yield shortened(str(name), 60), _with_images(row[name], page)


def _pictures(value: Any) -> list[Picture]:
    """The image that `value` is, or the first of a list of them."""
    values = value[:_MORE_IMAGES] if isinstance(value, list | tuple) else [value]
    return list(filter(None, map(picture_of, values)))


def _pictures_of_row(row: Any) -> list[Picture]:
    values = list(row.values())[:_COLUMNS] if isinstance(row, Mapping) else [row]
    return [picture for value in values for picture in _pictures(value)]


def _with_images(value: Any, page: Page) -> str | Illustrated:
    pictures = _pictures(value)
    return _illustrated(_shown(value), pictures, page) if pictures else _shown(value)


def _illustrated(text: str, pictures: list[Picture], page: Page) -> Illustrated:
    return Illustrated(text, [functools.partial(page.draw, picture) for picture in pictures])


def _token_passages(
    tokens: Tokens, spans: list[Span], decoder: TokenizerStage | None, folder: str, most: int
) -> Iterator[Passage]:
    documents = _traced_documents(spans, tokens, folder) or _marked_documents(tokens, decoder)
    in_loss = tokens.in_loss() if tokens.shifted_labels() is None else None  # these are printed after the text
    # Labels that leave out no more than each document's first token are those of plain text.
    if in_loss is not None and not tokens.masks("loss_mask") and all(in_loss[at[1:]].all() for _, at, _ in documents):
        in_loss = None
    for label, places, own in documents[:most]:
        if in_loss is None:
            yield label, decoded(tokens.ids[places], own or decoder, _FIRST_TOKENS, _LAST_TOKENS)
        else:
            yield label, _runs(tokens.ids[places], in_loss[places], own or decoder)
    if len(documents) > most:
        yield counted(len(documents) - most, "more document"), None
    if padding := int(np.count_nonzero(~tokens.filled())):
        yield f"{counted(padding, 'token')} of padding", None
    if in_loss is not None and not in_loss.any():
        yield "no token carries loss", None
    elif (targets := _targets(tokens)) is not None:
        yield "in the loss", decoded(targets, decoder, _FIRST_TOKENS, _LAST_TOKENS)


def _runs(ids: Array, in_loss: Array, decoder: TokenizerStage | None) -> Runs:
    """Long runs lose their middle, so that one sees where the loss begins and ends."""
    bounds = pairwise([0, *(np.flatnonzero(in_loss[1:] != in_loss[:-1]) + 1).tolist(), len(ids)] if len(ids) else [])
    spans: list[tuple[int, int] | None] = list(bounds)
    if len(spans) > _RUNS:
        spans[_RUNS - 2 : -2] = [None]
    runs = []
    for span in spans:
        if span is None:
            runs.append((" … ", False))
            continue
        if runs and decoder is None:
            runs.append((" ", False))
        runs.append((decoded(ids[slice(*span)], decoder, _RUN_TOKENS, _RUN_TOKENS), bool(in_loss[span[0]])))
    return Runs(runs)


def _targets(tokens: Tokens) -> Array | None:
    """The tokens that the model must predict, unless they are simply the row's own."""
    if (shifted := tokens.shifted_labels()) is not None:
        return shifted[shifted >= 0]
    if masks := tokens.masks("loss_mask"):
        return tokens.ids[np.all(masks, axis=0)]
    labels = next((values for kind, values in tokens.beside.values() if kind in ("labels", "targets")), tokens.ids)
    own = len(labels) == len(tokens.ids) and ((labels == tokens.ids) | (labels < 0)).all()
    return None if own else labels[labels >= 0]


_Documents = list[tuple[str, Array, TokenizerStage | None]]
"""For each a label, its places among the tokens, and its own decoder if it has one."""


def _traced_documents(spans: list[Span], tokens: Tokens, folder: str) -> _Documents:
    """Empty unless the spans lie end to end."""
    documents: _Documents = []
    at, places = 0, np.arange(len(tokens.ids))
    name = "" if tokens.name == TOKENS or tokens.in_loss() is None else f"{tokens.name}, "
    for span in spans:
        if span.at != at or span.start is None or span.stop is None:
            return []
        where = span._replace(file=span.file.removeprefix(folder)) if span.file else f"source {span}"
        label = f"{name}{f'{span.source}: ' if span.source else ''}{where}, tokens {span.start}:{span.stop}"
        documents.append((label, places[at : (at := at + span.stop - span.start)], span.decoder))
    return documents


def _marked_documents(tokens: Tokens, decoder: TokenizerStage | None) -> _Documents:
    """For a stream, which cannot be traced: by `position_ids`, failing that after each EOS token."""
    ids, places = tokens.ids[mask := tokens.filled()], np.flatnonzero(mask)
    marked = has_boundaries(tokens.beside) or {"seq_idx", "position_ids"} <= tokens.beside.keys()
    if marked and len(positions := tokens.beside["position_ids"][1]) == len(mask):
        cuts = np.flatnonzero(positions[mask] == 0)
    elif not all(
        each[mask].all() for each in tokens.masks("loss_mask")
    ):  # a conversation has an EOS token in every turn
        cuts = np.zeros(0, np.int64)
    else:
        cuts = np.flatnonzero(ids == (decoder and decoder.eos_id)) + 1
    bounds = pairwise(sorted({0, *cuts.tolist(), len(ids)}) if len(ids) else [0, 0])
    return [(f"{tokens.name}, {counted(stop - start, 'token')}", places[start:stop], None) for start, stop in bounds]


class _Short(reprlib.Repr):
    """Describes images and other binary data, wherever they lie in a value."""

    def repr1(self, value: Any, level: int) -> str:
        if not isinstance(value, str) and (picture := picture_of(value)):
            return picture.description()
        if isinstance(value, bytes | bytearray | memoryview):
            is_text = len(value) <= self.maxother and not _BINARY.search(value)
            return repr(bytes(value)) if is_text else f"<binary, {in_bytes(len(value))}>"
        return super().repr1(value, level)


def _shown(value: Any) -> str:
    if picture := picture_of(value):
        return shortened(picture.description(), _CHARACTERS)
    if isinstance(value, str):
        return shortened(value, _CHARACTERS)
    if getattr(value, "ndim", 0) > 1:
        return type_of(value)
    if getattr(value, "ndim", 0) == 1:
        return " ".join(map(str, value[:16].tolist())) + " …" * (len(value) > 16)
    short = _Short()
    short.maxstring = short.maxother = 80
    return shortened(short.repr(value.item() if getattr(value, "ndim", 1) == 0 else value), _CHARACTERS)
