"""`read_megatron`: tokens in Megatron's `.bin` and `.idx` files, read in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.columns import Columns, Reader, Span
from ...core.indexed import Indexed
from ...core.node import Node, Traits, lazy
from ...core.ragged import Array, Ragged
from ...core.role import TOKENS
from ...core.tape import Tape
from ...io.source_file import SourceFile
from ...sources.files import FileSource
from .files import MegatronFiles


class Megatron(FileSource, Indexed, stored_as="Megatron"):
    traits = Traits(sized=True)
    stores_lengths = stores_tape = True

    def __init__(self, prefix: str, by: str) -> None:
        super().__init__([f"{prefix}.idx", f"{prefix}.bin"])
        self.prefix, self.by = prefix, by

    def list_now(self) -> list[SourceFile]:
        return list(map(SourceFile.local, self.paths))  # a prefix is no pattern

    @lazy
    def pair(self) -> MegatronFiles:
        return MegatronFiles(self.files[0], self.files[1], self.by == "sequence")

    def prepare(self) -> None:
        _ = self.pair

    def close(self) -> None:
        vars(self).pop("pair", None)

    @property
    def length(self) -> int:
        return self.pair.rows

    def column_names(self) -> list[str]:
        return [TOKENS]

    def read_ranges(self, starts: Array, stops: Array) -> Reader:
        """A reader whose row i is tokens `starts[i]:stops[i]` of the file."""
        tokens = self.pair.tokens
        dtypes = {TOKENS: np.dtype(np.int64)} if tokens.dtype.kind in "iu" else None
        return lambda start, stop: Columns(
            {TOKENS: Ragged.gather(tokens, starts[start:stop], stops[start:stop])}, stop - start, dtypes
        )

    def plan(self, rows: Array, epoch: int) -> Reader:
        return self.read_ranges(*self.pair.extents(rows))

    def lengths(self, rows: Array, epoch: int, name: str) -> Array:
        if name != TOKENS:
            return super().lengths(rows, epoch, name)
        starts, stops = self.pair.extents(rows)
        return stops - starts

    def row_bytes(self, rows: Array, epoch: int) -> Array:
        return 8 * self.lengths(rows, epoch, TOKENS)

    def plan_spans(self, rows: Array, starts: Array, stops: Array, epoch: int, names: Sequence[str]) -> Reader:
        if list(names) != [TOKENS]:
            return super().plan_spans(rows, starts, stops, epoch, names)
        firsts = self.pair.start_of(rows)
        return self.read_ranges(firsts + starts, firsts + stops)

    def make_tape(self, epoch: int, names: Sequence[str]) -> Tape:
        if list(names) != [TOKENS]:
            return super().make_tape(epoch, names)
        return _FileTape(self, epoch, names, len(self.pair.tokens))

    def trace(self, row: int, epoch: int) -> list[Span]:
        return [Span(self.paths[1], None, row)]

    def _options(self) -> str:
        return ", by='sequence'" * (self.by == "sequence")

    def label(self) -> str:
        return f"read_megatron({self.prefix!r}{self._options()})"

    def order(self) -> str:
        return f"read_megatron({self.identity}{self._options()})"

    def key(self) -> Any:
        return "read_megatron", self.by, self.files

    partitions = Node.partitions  # cached as a whole, not file by file


class _FileTape(Tape):
    """The `.bin` file is the tape already."""

    node: Megatron

    def row_at(self, tokens: Array) -> Array:
        return self.node.pair.row_at(tokens)

    def start_of(self, rows: Array) -> Array:
        return self.node.pair.start_of(rows)

    def plan(self, starts: Array, stops: Array) -> Reader:
        return self.node.read_ranges(starts, stops)
