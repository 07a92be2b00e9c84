"""`find`: the steps and ranks that see a document.

`Indexed.holding` narrows the steps down by arithmetic, and `Tracer` then says what stands where in each of them.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..core.errors import check_int
from ..core.indexed import Indexed, Link
from ..core.node import Node
from ..core.ragged import Array
from ..core.search import all_of
from ..core.state.cursor import Cursor
from ..core.state.feed import Feed
from ..io.paths import check_paths, is_url
from .display import counted
from .trace import Trace, Traced, Tracer, ranges_of, ranks_of, start_of
from .tree import private_copy


def find(
    feed: Feed,
    cursor: Cursor,
    file: Any,
    line: int,
    epoch: int | None,
    steps: int | range | None,
    world_size: int | None,
    state: Mapping[str, Any] | None,
) -> Trace:
    if not isinstance(file, str | os.PathLike | None):
        raise TypeError(f"find() needs the path of one file, or None for rows from memory, not {file!r:.80}")
    finder = Finder(None if file is None else os.fsdecode(file), check_int("line", line))
    start = start_of("find()", feed.node, cursor, epoch, state, finder)
    if steps is None and feed.node.traits.endless:
        raise TypeError("this pipe is endless: give find() the number of steps to search, as steps=")
    node = private_copy(feed.node)
    node.prepare()
    wanted = steps if isinstance(steps, range) else range(2**62 if steps is None else check_int("steps", steps))
    finder.settle_file(node)
    found: list[Traced] = []
    for rank, tree in ranks_of(node, "all", world_size):
        # Resuming makes new nodes, for which all that the ranks share would be searched again.
        tree = tree.resumed(start.position, start.epoch) if start.position else tree
        low, high = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
        for step in finder.within(tree, range(low, high + 1), start.epoch).tolist():
            if step in wanted:
                found += filter(finder.is_document, ranges_of(finder, tree, step, start, "step", rank))
    if not found:
        finder.explain_absence(node)
    for replacing in (each for each in node.running() if each.replaces_rows):
        finder.note(f"{replacing.label()} leaves out a row that fails, and may use this one for another in any step.")
    return Trace(sorted(found, key=lambda each: (each.step, each.rank)), finder.notes)


class Finder(Tracer):
    """The `Search` for a document. As a tracer, it passes over the other rows of a batch."""

    def __init__(self, file: str | None, line: int) -> None:
        super().__init__(replays=True)
        self.file, self.line = file, line
        self._files: dict[str | None, None] = {}  # all that nodes have asked about
        self._found: dict[tuple[Any, ...], Array] = {}
        self._has: dict[Indexed, bool] = {}
        self._holders: dict[tuple[Indexed, int], set[int]] = {}

    def is_file(self, file: str | None) -> bool:
        self._files[file] = None
        return file == self.file

    def is_document(self, each: Traced) -> bool:
        return each.file == self.file and self.line == (each.row if each.line is None else each.line)

    def settle_file(self, node: Indexed) -> None:
        """Spell the file as the pipe does."""
        self.has(node)
        if self.file not in self._files:
            listed = [file.path for step in node.walk() for file in step.source_files()]
            self.file = _spelled(self.file, [*self._files, *listed])
            self._found, self._has = {}, {}

    def has(self, node: Indexed) -> bool:
        """Whether the document is in any source of `node`."""
        if node not in self._has:
            if node.stores_rows or not node.children:
                self._has[node] = bool(len(self._in_source(node)))
            else:  # every input, so that all files become known
                self._has[node] = sum(self.has(child) for child in node.children if isinstance(child, Indexed)) > 0
        return self._has[node]

    def within(self, node: Indexed, rows: range, epoch: int) -> Array:
        rows = range(max(rows.start, 0), min(rows.stop, node.length)) if self.has(node) else range(0)
        if not rows:
            return all_of([])
        if (key := (node, rows, epoch)) not in self._found:
            is_source = node.stores_rows or not node.children
            found = self._in_source(node) if is_source else np.unique(node.holding(rows, epoch, self))
            self._found[key] = found = found[(rows.start <= found) & (found < rows.stop)]
            self._holders.setdefault((node, epoch), set()).update(found.tolist())
        return self._found[key]

    def _in_source(self, node: Indexed) -> Array:
        if (node,) not in self._found:
            if not node.length:
                found = all_of([])
            elif node.stores_rows:
                found = all_of([node.holding(range(node.length), 0, self), self._in_replay(node)])
            else:
                found = self._by_trace(node) if (sought := node.sought_rows(self)) is None else sought
            self._found[node,] = np.unique(found)
        return self._found[node,]

    def _in_replay(self, cache: Indexed) -> Array:
        """A cache of a stream with several inputs does not note which of them a row came from."""
        if not cache.children or isinstance(cache.child, Indexed) or not self.may_replay(cache):
            return all_of([])
        unknown = (row for row in range(cache.length) if not cache.links(row, 0))
        pairs = ((row, link) for row in unknown for link in self.replay(cache, row))
        return np.array([row for row, link in pairs if self._holds(link)], np.int64)

    def _holds(self, link: Link) -> bool:
        return bool(len(self.within(link.node, range(link.row, link.row + 1), link.epoch)))

    def _by_trace(self, source: Indexed) -> Array:
        """From the last row back. Our sources number the rows of each file, so one row tells where its file begins."""
        found, row, jumps = [], source.length - 1, source.is_ours and not source.traits.user_code
        while row >= 0:
            first = row
            for span in source.trace(row, 0):
                number = span.row if span.line is None else span.line
                first = row - number if jumps and span.line is None else row
                if self.is_file(span.file) and first <= row - number + self.line <= row:
                    found.append(row - number + self.line)
            row = first - 1
        return np.array(found, np.int64)

    def links(self, node: Indexed, item: int, epoch: int) -> list[Link]:
        links = super().links(node, item, epoch)
        slots = {link.slot for link in links if link.row in self._holders.get((link.node, link.epoch), ())}
        return [link for link in links if link.slot in slots] or links

    def explain_absence(self, node: Indexed) -> None:
        document = f"row {self.line}" if self.file is None else f"line {self.line} of {self.file}"
        for store in (step for step in node.walk() if step.stores_rows and not isinstance(step.child, Indexed)):
            if _joins_unnoted(store):
                verb = "cache()" if store.children else "save()"
                raise ValueError(
                    f"{verb} keeps only where a packed row or a batch begins, so find() cannot tell whether "
                    f"{document} is inside one: put {verb} before pack() and batch()"
                )
        if any(self.has(step) for step in node.walk() if isinstance(step, Indexed)):
            self.note(f"The data has {document}, but none of these steps sees it: it comes later, or is left out.")
        else:
            self.note(f"No row comes from {document}: there is none, it is blank, or a filter dropped it.")


def _spelled(given: str | None, known: Collection[str | None]) -> str:
    """The one of `known` that is the same file as `given`; if there is no such file here, the one that ends so."""
    files = list(dict.fromkeys(filter(None, known)))
    if given is not None:
        (path,) = check_paths(given)
        if path in files:
            return path
        if os.path.exists(path):
            real = os.path.realpath(path)
            matches = [file for file in files if not is_url(file) and os.path.realpath(file) == real]
        else:
            matches = [file for file in files if file.replace(os.sep, "/").endswith(f"/{given}")]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ValueError(f"{given!r} could be {matches[0]} or {matches[1]}: give find() the whole path")
    if not files:
        raise ValueError(f"this pipe's rows name no files, so none is {given!r}: use find(None, row)")
    raise ValueError(f"this pipe does not read {given!r}: it reads {counted(len(files), 'file')}, such as {files[0]}")


def _joins_unnoted(store: Node) -> bool:
    """Whether its rows were joined by a step that cannot be asked how."""
    streams = [step for step in store.child.running() if not isinstance(step, Indexed)] if store.children else [store]
    return any("joined" in step.reshapes for step in streams)
