"""A pipe's `repr`: its steps, kind, length, columns and first rows, as far as they can be had at once."""

from __future__ import annotations

from collections.abc import Iterator

from ..core.indexed import Indexed
from ..core.node import Node
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed, Start
from .cost import Costs, untouched
from .display import Block, Line, Table, as_html, as_text, counted, shortened
from .items import columns_table, item_blocks
from .tree import first_items, outline

_ROWS = 3


def overview_text(feed: Feed, cursor: Cursor) -> str:
    return as_text(_blocks(feed, cursor))


def overview_html(feed: Feed, cursor: Cursor) -> str:
    return as_html(_blocks(feed, cursor))


def _blocks(feed: Feed, cursor: Cursor) -> list[Block]:
    """Never raises: a fault in the data is shown in place of the rows."""
    blocks: list[Block] = []
    try:
        node, costs = untouched(feed.node.current(False)), Costs()
        kind = "indexed" if isinstance(node, Indexed) else "stream"
        size = _size(node, costs) or ("length not known yet" if isinstance(node, Indexed) else "no length")
        blocks.append(Line(f"Pipe: {kind}, {size}, epoch {cursor.epoch}", True))
        steps = [
            [shortened(label, 100), "indexed" if isinstance(step, Indexed) else "stream", _size(step, costs)]
            for label, step in outline(node)
        ]
        blocks.append(Table(["step", "kind", ">length"], steps + [[name, "delivery", ""] for name in feed.labels()]))
        blocks += _first_rows(node, costs, Start(cursor.epoch))
    except Exception as error:
        blocks.append(Line(shortened(f"Reading this pipe fails: {type(error).__name__}: {error}", 600)))
    return blocks


def _size(node: Node, costs: Costs) -> str:
    if node.traits.endless:
        return "endless"
    try:
        if isinstance(node, Indexed) and not costs.of_length(node):
            return counted(node.length, "batch" if node.traits.batched else "row")
    except Exception:  # shown once, where the rows would be
        pass
    return ""


def _first_rows(pipe: Node, costs: Costs, start: Start) -> Iterator[Block]:
    node, reason = pipe, costs.of_rows(pipe)
    while costs.of_rows(node) or not node.label():
        if not node.children:
            yield Line(f"No rows are shown, because {reason}; head() reads them.")
            return
        node = node.children[0]
    items = list(first_items(node, start, 1 if node.traits.batched else _ROWS))
    if node is not pipe:
        yield Line(f"These rows are from {shortened(node.label(), 70)}, because {reason}; head() shows the pipe's own.")
    if items:
        yield columns_table(items)
        yield from item_blocks(items, node, start, quick=True)
    else:
        yield Line("There are no rows.")
