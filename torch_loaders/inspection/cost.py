"""What can be shown of a pipe at once: without a build, a download, a long read or a call to the user's code."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ..cache.node import Cache
from ..cache.parts import Parts
from ..core.errors import DataError
from ..core.indexed import Indexed
from ..core.mapped import Mapped
from ..core.node import Node
from ..core.role import TOKENS
from ..core.stream import Stream
from ..io.file_format import FileFormat
from ..io.paths import is_url
from ..io.source_file import SourceFile
from ..tokenize import files
from ..transforms.limit import StreamRange
from ..transforms.shuffle import BufferShuffle, Reorder, Shuffle
from ..transforms.tokens.bucket import Bucket, StreamBucket
from ..transforms.tokens.by_length import STREAM_RUN
from ..transforms.tokens.fit import StreamFit
from ..transforms.tokens.pack import Pack
from ..transforms.tokens.packed_rows import IndexedPacked
from .tokens import tokenizers_in
from .tree import knows_lengths

_MOST_FILES = 256  # of an indexed source, which opens each one to learn its length
_MOST_ROWS = 4096  # read for a look
_MOST_PLANNED = 500_000  # rows of a cache, whose lengths are known without reading them
_LARGEST_BATCH = 1024
_MOST_BYTES = 4 << 20
_MOST_FAULTS = 100


def untouched(node: Any) -> Any:
    """A copy of `node` that can be looked at without fixing the pipe's list of files or adding to its counts."""
    if isinstance(node, Cache):
        return node if node.manifest is not None else node.replaced(child=untouched(node.child))
    if isinstance(getattr(node, "format", None), FileFormat):
        return node.replaced(format=node.format.replaced(note=_Impatient()))
    unopened = getattr(node, "listed", ()) is None or getattr(node, "opened", ()) is None
    return node.replaced() if unopened else node.with_children(untouched)


class _Impatient:
    """In place of counting skipped lines, gives up on a file that seems to hold nothing else."""

    faults = 0

    def __call__(self, kind: str, path: str, line: int, message: str) -> None:
        self.faults += kind in ("skipped_rows", "damaged_files")
        if self.faults > _MOST_FAULTS:
            raise DataError(f"more than {_MOST_FAULTS} faults at the start of the data; the last: {message}")


class Costs:
    """Answers why a node's length or first rows cannot be had at once, or None if they can."""

    def __init__(self) -> None:
        self._of_length: dict[Node, str | None] = {}

    def of_length(self, node: Node) -> str | None:
        if node not in self._of_length:
            self._of_length[node] = self._opening(node)
        return self._of_length[node]

    def _opening(self, node: Node) -> str | None:
        if isinstance(node, Cache):
            return self._opening_cache(node)
        if reason := next(filter(None, map(self.of_length, node.children)), None) or _remote(node):
            return reason
        if isinstance(node, Indexed) and len(node.source_files()) > _MOST_FILES:
            return f"{len(node.source_files()):,} files would be opened"
        if isinstance(node, Reorder) and callable(node.indices):
            return "your function would run"
        if _plans_from_lengths(node):
            below = node.child
            while isinstance(node, Pack) and isinstance(below, Shuffle):  # the number of tokens is the same before it
                below = below.child
            return self.of_rows(node.child) or _planning(node, below)
        return None

    def _opening_cache(self, cache: Cache) -> str | None:
        if cache.manifest is not None:
            return None
        for step in cache.child.walk():
            if reason := _remote(step) or (self._opening_cache(step) if isinstance(step, Cache) else None):
                return reason
        if cache.child.traits.user_code:
            return "opening the cache would run your code"
        in_memory = [step for step in cache.child.running() if not (step.children or step.paths)]
        if any(isinstance(s, Indexed) and not isinstance(s, Parts) and s.length > _MOST_ROWS for s in in_memory):
            return "finding the cache would hash all rows"
        return _downloading(cache) or (None if cache.is_built() else "the cache is not built yet")

    def of_rows(self, node: Node) -> str | None:
        if reason := self.of_length(node):
            return reason
        if node.traits.user_code:
            return "your code would run"
        for step in node.running():
            if isinstance(step, Stream) and not step.children and not hasattr(step, "format"):
                return f"{step.label()} may be slow to start"
            if getattr(getattr(step, "format", None), "by", None) == "file" and _is_large(step.source_files()[:4]):
                return "its rows are large files"
            if _rows_before_first(step) > _MOST_ROWS or step.traits.rows_per_item > _LARGEST_BATCH:
                return f"{step.label()} reads many rows for its first"
            if isinstance(step, Pack) and (reason := _planning(step, step.child)):
                return reason
        return _downloading(node)


def _plans_from_lengths(node: Node) -> bool:
    return isinstance(node, IndexedPacked | Bucket) and not {"whole_plan", "batches"} & vars(node).keys()


def _planning(node: Node, rows: Any) -> str | None:
    """Whether `node` would measure too many of `rows`. Packing straight from a token file measures none."""
    while isinstance(rows, Mapped) and rows.stage.source_of(TOKENS):
        rows = rows.child
    sources = [step for step in rows.running() if isinstance(step, Parts) or not step.children]
    if isinstance(node, Pack) and sources == [rows] and type(rows).make_tape is not Indexed.make_tape:
        return None
    stored = all(map(knows_lengths, rows.running()))
    count = sum(step.length for step in sources) if rows.traits.endless else rows.length
    return f"{node.label()} would plan {count:,} rows" if count > (_MOST_PLANNED if stored else _MOST_ROWS) else None


def _rows_before_first(node: Node) -> int:
    if isinstance(node, BufferShuffle):
        return node.buffer
    if isinstance(node, StreamFit | StreamBucket):
        return STREAM_RUN
    return node.start if isinstance(node, StreamRange) else 0


def _is_large(some: Sequence[SourceFile]) -> bool:
    return sum(file.size for file in some) > _MOST_BYTES


def _remote(node: Node) -> str | None:
    paths = node.paths or [getattr(getattr(node, "folder", None), "path", "")]
    return "the files are remote" if any(map(is_url, paths)) else None


def _downloading(node: Node) -> str | None:
    for name in {stage.tokenizer.name for stage in tokenizers_in(node)}:
        # An object's name is its class's, in angle brackets.
        if not (name.startswith("<") or os.path.exists(os.path.expanduser(name)) or files.in_hub_cache(name)):
            return f"the tokenizer {name} is not on this machine"
    return None
