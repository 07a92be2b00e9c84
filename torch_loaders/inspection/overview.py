"""A pipe's `repr`: its steps, kind, length, columns and first rows, as far as they can be had at once.

That means without a build, a download, a long read or a call to the user's code.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

from ..core.counts import Listener
from ..core.errors import DataError, LoaderError
from ..core.indexed import Indexed
from ..core.node import Node
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed, Start
from ..io.file_format import SKIPS
from ..io.paths import is_url
from ..tokenize import files
from .display import Block, Line, Table, counted, shortened
from .head import columns_table, item_blocks
from .tokens import decoders_in
from .tree import first_items, knows_lengths, outline, private_copy

_ROWS = 3
_MOST_FILES = 256  # of an indexed source, which opens each one to learn its length
_MOST_ROWS = 4096  # read for a look
_MOST_PLANNED = 500_000  # rows of a cache, whose lengths are known without reading them
_LARGEST_BATCH = 1024
_MOST_BYTES = 4 << 20
_MOST_FAULTS = 100


def overview(feed: Feed, cursor: Cursor) -> list[Block]:
    """Never raises: a fault in the data is shown in place of the rows."""
    blocks: list[Block] = []
    try:
        node, costs = private_copy(feed.node, _giving_up(), may_prepare=False), _Costs()
        with contextlib.suppress(LoaderError):  # a job whose rank is not known: shown where the rows would be
            node = node.current(relist=False)
        size = _size(node, costs) or ("length not known yet" if isinstance(node, Indexed) else "no length")
        blocks.append(Line(f"Pipe: {_kind(node)}, {size}, epoch {cursor.epoch}", True))
        steps = [[shortened(label, 100), _kind(step), _size(step, costs)] for label, step in outline(node)]
        blocks.append(Table(["step", "kind", ">length"], steps + [[name, "delivery", ""] for name in feed.labels()]))
        blocks += _first_rows(node, costs, Start(cursor.epoch))
    except Exception as error:
        blocks.append(Line(shortened(f"Reading this pipe fails: {type(error).__name__}: {error}", 600)))
    return blocks


def _kind(node: Node) -> str:
    return "indexed" if isinstance(node, Indexed) else "stream"


def _size(node: Node, costs: _Costs) -> str:
    with contextlib.suppress(Exception):  # shown once, where the rows would be
        if isinstance(node, Indexed) and not node.traits.endless and not costs.of_length(node):
            return counted(node.length, "batch" if node.traits.batched else "row")
    return "endless" if node.traits.endless else ""


def _first_rows(pipe: Node, costs: _Costs, start: Start) -> Iterator[Block]:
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


def _giving_up() -> Listener:
    """A listener that gives up on a file which seems to hold nothing but bad lines."""
    faults = 0

    def listen(kind: str, message: str) -> None:
        nonlocal faults
        if (faults := faults + (kind in SKIPS)) > _MOST_FAULTS:
            raise DataError(f"more than {_MOST_FAULTS} faults at the start of the data; the last: {message}")

    return listen


class _Costs:
    """Answers why a node's length or first rows cannot be had at once, or None if they can."""

    def __init__(self) -> None:
        self.of_length = functools.cache(self._of_length)

    def _of_length(self, node: Node) -> str | None:
        if node.stores_rows and node.children:
            return None if node.is_prepared else self._of_cache(node)
        if reason := next(filter(None, map(self.of_length, node.children)), None) or _remote(node):
            return reason
        if not isinstance(node, Indexed):
            return None
        if node.opens_every_file and len(node.source_files()) > _MOST_FILES:
            return f"{len(node.source_files()):,} files would be opened"
        if node.opens_slowly():
            return "the files would be indexed"
        if node.runs_user_code and node.children and not node.keeps_positions:
            return "your function would run"
        return None if node.is_prepared or not node.child else self.of_rows(node.child) or _planning(node, False)

    def _of_cache(self, cache: Node) -> str | None:
        steps = list(cache.child.running())
        for step in steps:
            if reason := self.of_length(step) if step.stores_rows else _remote(step):
                return reason
        if _runs_user_code(cache.child):
            return "opening the cache would run your code"
        if any(isinstance(s, Indexed) and not (s.children or s.paths) and s.length > _MOST_ROWS for s in steps):
            return "finding the cache would hash all rows"
        return _downloading(cache) or (None if cache.is_built() else "the cache is not built yet")

    def of_rows(self, node: Node) -> str | None:
        if reason := self.of_length(node):
            return reason
        if _runs_user_code(node):
            return "your code would run"
        for step in node.running():
            if not (isinstance(step, Indexed) or step.children or step.paths):
                return f"{step.label()} may be slow to start"
            if step.first_row_bytes() > _MOST_BYTES:
                return "its rows are large files"
            if step.rows_before_first > _MOST_ROWS or step.traits.rows_per_item > _LARGEST_BATCH:
                return f"{step.label()} reads many rows for its first"
            if isinstance(step, Indexed) and (reason := _planning(step, True)):
                return reason
        return _downloading(node)


def _runs_user_code(node: Node) -> bool:
    return any(step.traits.user_code or step.runs_user_code for step in node.running())


def _planning(node: Indexed, reading: bool) -> str | None:
    if (rows := node.to_measure(reading)) is None:
        return None
    count, most = rows.lap_rows(), _MOST_PLANNED if knows_lengths(rows) else _MOST_ROWS
    return f"{node.label()} would plan {count:,} rows" if count > most else None


def _remote(node: Node) -> str | None:
    return "the files are remote" if any(map(is_url, node.paths)) else None


def _downloading(node: Node) -> str | None:
    for name in {stage.tokenizer.name for stage in decoders_in(node)}:
        # An object's name is its class's, in angle brackets.
        if not (name.startswith("<") or os.path.exists(os.path.expanduser(name)) or files.in_hub_cache(name)):
            return f"the tokenizer {name} is not on this machine"
    return None
