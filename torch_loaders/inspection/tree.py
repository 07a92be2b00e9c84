"""Reading a tree of nodes, and making changed copies of it, apart from any pipe's position."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Any

from ..core.indexed import Indexed
from ..core.mapped import Mapped
from ..core.node import Node
from ..core.role import TOKENS
from ..core.state.feed import Feed, Start, in_turn
from ..core.stream import Lane
from ..transforms.mix.indexed import Mixed
from ..transforms.tokens.crop import Crop
from ..transforms.tokens.packed_rows import Packed
from ..transforms.tokens.pad import Pad


def reshapes(node: Node) -> bool:
    """Whether some step up to `node` joins, cuts or pads rows."""
    return node.traits.batched or any(
        isinstance(step, Packed) or isinstance(getattr(step, "stage", None), Crop | Pad) for step in node.walk()
    )


def knows_lengths(node: Node) -> bool:
    """Whether this step tells its rows' lengths without reading the rows."""
    if isinstance(node, Mapped):
        return node.stage.source_of(TOKENS) is not None
    return isinstance(node, Indexed) and type(node).lengths is not Indexed.lengths


def named_children(node: Node) -> list[tuple[str, Node]]:
    """The inputs of a step that has several: a mix's by name, others by number."""
    names = node.names if isinstance(node, Mixed) else map(str, range(len(node.children)))
    return list(zip(names, node.children, strict=True))


def outline(node: Node, children: Callable[[Node], bool] = lambda _: True) -> Iterator[tuple[str, Node]]:
    """Each step's label, sources first, indented under the name of its input. `children` says where to look further."""
    if children(node) and node.child is not None:
        yield from outline(node.child, children)
    elif children(node):
        for name, child in named_children(node):
            for number, (label, step) in enumerate(outline(child, children)):
                yield f"{' ' * (len(name) + 2) if number else f'{name}: '}{label}", step
    if label := node.label():
        yield label, node


def first_items(node: Node, start: Start, count: int | None) -> Generator[Any, None, None]:
    """The first `count` items of a pass from `start`, or all, made in this thread."""
    if isinstance(node, Indexed):
        node = node.resumed(start.position, start.epoch)
        for columns in node.scan(range(node.length)[:count], start.epoch):
            yield from columns.rows()
        return
    lanes = len((start.position or {}).get("lanes", [None]))
    with contextlib.closing(in_turn([Feed(node).open(start, Lane(lane, lanes)) for lane in range(lanes)])) as pairs:
        yield from (item for item, _ in islice(pairs, count))
