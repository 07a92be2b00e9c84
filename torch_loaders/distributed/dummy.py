"""Stand-ins for a pipe on the pipeline stages that read no data. The first stage builds them and sends them over."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.columns import Columns
from ..core.indexed import Indexed
from ..core.node import Node
from ..core.ragged import Array
from ..core.stage import Stage
from ..core.state.feed import Feed, Start
from ..core.stream import Chunk, Context, Lane, Position, Stream, make_origin

_LABEL = "dummy_stage()"


def dummy_of(node: Node) -> Node:
    """A small, picklable node with `node`'s length, layout and states, which opens no file. Reads one item."""
    with contextlib.closing(Feed(node).open(Start(), Lane())) as items:
        layout = _layout(next(items, (None, None))[0])
    if isinstance(node, Indexed):
        return Dummy(_skeleton(node), layout)
    assert isinstance(node, Stream)
    return DummyStream(node, layout)


class _Zeros(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


def _layout(value: Any) -> Any:
    """An item's containers, shapes and types, without its content."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return _Zeros(tuple(value.shape), value.dtype)
    if isinstance(value, Mapping):
        return {key: _layout(field) for key, field in value.items()}
    if isinstance(value, list | tuple):
        fields = [_layout(field) for field in value]
        return fields if isinstance(value, list) else tuple(fields)
    return type(value)() if type(value) in (str, bytes, int, float, bool) or isinstance(value, np.number) else None


def _blank(layout: Any) -> Any:
    if isinstance(layout, _Zeros):
        return (torch.zeros if isinstance(layout.dtype, torch.dtype) else np.zeros)(layout.shape, dtype=layout.dtype)
    if isinstance(layout, dict):
        return {key: _blank(field) for key, field in layout.items()}
    return type(layout)(map(_blank, layout)) if isinstance(layout, list | tuple) else layout


class _Blanks(Node):
    layout: Any

    def label(self) -> str:
        return _LABEL

    def key(self) -> Any:
        return _LABEL, self.signature(), self.layout

    def blanks(self, count: int) -> Columns:
        items = [_blank(self.layout) for _ in range(count)]
        return Columns.of_items(items) if self.traits.batched else Columns.from_rows(items)


class Dummy(_Blanks, Indexed, stored_as="Dummy"):
    """Counts positions through the real pipe's own shard, batch, mix and repeat, so its states are the real ones."""

    def __init__(self, skeleton: Indexed, layout: Any) -> None:
        self.skeleton, self.layout, self.traits = skeleton, layout, skeleton.traits

    @property
    def length(self) -> int:
        return self.skeleton.length

    def take(self, rows: Array, epoch: int) -> Columns:
        return self.blanks(len(rows))

    def resumed(self, position: Any, epoch: int) -> Indexed:
        return self.replaced(skeleton=self.skeleton.resumed(position, epoch))

    def advance(self, position: Any, count: int, epoch: int) -> Any:
        return self.skeleton.advance(position, count, epoch)

    def signature(self) -> list[Any]:
        return self.skeleton.signature()

    def resume_signature(self) -> list[Any]:
        return self.skeleton.resume_signature()

    def check_signature(self, saved: list[Any]) -> None:
        self.skeleton.check_signature(saved)


class DummyStream(_Blanks, Stream, stored_as="DummyStream"):
    """For an endless stream. It counts on from the position that it began at, so its states hold for the real one too.

    They differ from the real stream's own, which can name a nearer place to start reading.
    """

    def __init__(self, node: Stream, layout: Any) -> None:
        self.layout, self.traits = layout, node.traits
        self.signatures = node.signature(), node.resume_signature()
        self.stride = next(node.read(Context())).stride

    def read(self, context: Context, position: Position = None) -> Iterator[Chunk]:
        (mark, first), origin = position or (None, 0), make_origin(None, 0, np.zeros(1, np.int64))
        for skip in itertools.count(first, self.stride):
            yield Chunk(self.blanks(1).with_origin(origin), mark, skip, self.stride)

    def signature(self) -> list[Any]:
        return self.signatures[0]

    def resume_signature(self) -> list[Any]:
        return self.signatures[1]


class _Hollow(Indexed):
    """All that the nodes above `node` ask of it in order to count."""

    def __init__(self, node: Indexed) -> None:
        self.traits = node.traits
        self.facts = node.length, node.signature(), node.resume_signature()

    @property
    def length(self) -> int:
        return self.facts[0]

    def signature(self) -> list[Any]:
        return self.facts[1]

    def resume_signature(self) -> list[Any]:
        return self.facts[2]


class _HollowStage(Stage):
    def __init__(self, stage: Stage) -> None:
        self.text = stage.order()

    def order(self) -> str | None:
        return self.text


def _skeleton(root: Indexed) -> Indexed:
    """A copy of the nodes that pass positions on, without the data and the functions below and in them."""
    replacements: dict[int, Any] = {}

    def visit(node: Any) -> None:
        if type(node).advance is Indexed.advance:
            replacements[id(node)] = _Hollow(node)
            return
        for value in filter(callable, node.__getstate__().values()):
            replacements[id(value)] = _HollowStage(value) if isinstance(value, Stage) else None
        for child in node.children:
            visit(child)

    visit(root)
    return copy.deepcopy(root, replacements)
