"""Showing items: their columns, and their rows as text with the documents' boundaries."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..core.indexed import Indexed
from ..core.node import Node
from ..core.ragged import Array
from ..core.state.feed import Start
from ..tokenize.stage import TokenizerStage
from .display import Block, Line, Passages, Table, counted, shortened
from .provenance import Row, Tracer
from .tokens import as_ids, decoded, filled, rows_of, token_name, tokenizer_of, tokens_of
from .trace import shared_folder

_COLUMNS = 24
_CHARACTERS = 280
_FIRST_TOKENS, _LAST_TOKENS = 40, 10

Passage = tuple[str, str | None]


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
    tokenizer, batched, most = tokenizer_of(node), node.traits.batched, 2 if quick else 4
    traced: list[list[Row]] = [[] for _ in items]
    if isinstance(node, Indexed):
        tracer, node = Tracer(quick), node.resumed(start.position, start.epoch)
        traced = [tracer.rows(node, number, start.epoch) for number in range(len(items))]
    folder = shared_folder(piece.span.file for rows in traced for row in rows for piece in row)
    for number, (item, origins) in enumerate(zip(items, traced, strict=True)):
        rows = rows_of(item, batched)
        origins = origins if len(origins) == len(rows) else [[]] * len(rows)
        for index, (row, origin) in enumerate(zip(rows[:most], origins, strict=False)):
            name = f"batch {number}, row {index}" if batched else f"row {number}"
            yield Passages(name, list(_passages(row, origin, tokenizer, folder, 2 * most)))
        if len(rows) > most:
            yield Line(f"  … and {counted(len(rows) - most, 'more row')} in batch {number}")


def _passages(row: Any, origin: Row, tokenizer: TokenizerStage | None, folder: str, most: int) -> Iterator[Passage]:
    if not isinstance(row, Mapping):
        yield type(row).__name__, _shown(row)
        return
    ids, shown = tokens_of(row), {token_name(row)}
    if ids is not None:
        mask = filled(row)
        mask = mask if mask is not None and len(mask) == len(ids) else np.ones(len(ids), bool)
        documents = _traced_documents(origin, ids, folder) or _marked_documents(row, ids, mask, tokenizer)
        for label, some, own in documents[:most]:
            yield label, decoded(some, own or tokenizer, _FIRST_TOKENS, _LAST_TOKENS)
        if len(documents) > most:
            yield counted(len(documents) - most, "more document"), None
        if padding := int(np.count_nonzero(~mask)):
            yield f"{counted(padding, 'token')} of padding", None
        if (targets := _targets(row, ids)) is not None:
            yield "in the loss", decoded(targets, tokenizer, _FIRST_TOKENS, _LAST_TOKENS)
        shown |= {"attention_mask", "position_ids", "segment_ids"}
        shown |= {name for name in ("labels", "loss_mask") if as_ids(row.get(name)) is not None}
    for name in [name for name in row if name not in shown][:_COLUMNS]:
        yield shortened(str(name), 60), _shown(row[name])


def _targets(row: Any, ids: Array) -> Array | None:
    """The tokens that the model must predict, unless they are simply the row's own."""
    labels, mask = as_ids(row.get("labels")), as_ids(row.get("loss_mask"))
    if mask is not None and len(mask) == len(ids):
        return ids[mask != 0]
    if labels is None or (len(labels) == len(ids) and ((labels == ids) | (labels < 0)).all()):
        return None
    return labels[labels >= 0]


_Documents = list[tuple[str, Array, TokenizerStage | None]]


def _traced_documents(origin: Row, ids: Array, folder: str) -> _Documents:
    documents: _Documents = []
    for span, at, _, tokenizer, source, _ in origin:
        if at is None or span.start is None or span.stop is None or at != sum(len(each[1]) for each in documents):
            return []
        where = span._replace(file=span.file and span.file.removeprefix(folder))
        label = (
            f"{f'{source}: ' if source else ''}{'' if span.file else 'source '}{where}, tokens {span.start}:{span.stop}"
        )
        documents.append((label, ids[at : at + span.stop - span.start], tokenizer))
    return documents


def _marked_documents(row: Any, ids: Array, mask: Array, tokenizer: TokenizerStage | None) -> _Documents:
    """For a stream, which cannot be traced: by `position_ids`, failing that after each EOS token."""
    positions = np.asarray(row["position_ids"]) if "segment_ids" in row and "position_ids" in row else None
    if positions is not None and positions.shape == ids.shape:
        cuts = np.flatnonzero(positions[mask] == 0)
    else:
        cuts = np.flatnonzero(ids[mask] == (tokenizer and tokenizer.eos_id)) + 1
    ids = ids[mask]
    bounds = sorted({0, *cuts.tolist(), len(ids)}) if len(ids) else [0, 0]
    name = token_name(row)
    return [(f"{name}, {counted(stop - start, 'token')}", ids[start:stop], None) for start, stop in pairwise(bounds)]


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return shortened(value, _CHARACTERS)
    if getattr(value, "ndim", 0) > 1:
        return type_of(value)
    if getattr(value, "ndim", 0) == 1:
        return " ".join(map(str, value[:16].tolist())) + " …" * (len(value) > 16)
    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    return shortened(short.repr(value.item() if getattr(value, "ndim", 1) == 0 else value), _CHARACTERS)
