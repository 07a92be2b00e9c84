"""What `tokenize` and `tokenize_chat` share."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ..core.columns import Columns
from ..core.counts import Counts
from ..core.errors import check_int
from ..core.node import Node, Traits
from ..core.ragged import Ragged
from ..core.role import Role
from ..core.stage import Stage
from .encoder import decode
from .forking import process
from .source import source_of

_SURROGATE = re.compile("[\ud800-\udfff]")
_INT64 = np.dtype(np.int64)


def check_name(argument: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a column's name, not {value!r}")
    return value


class TokenizerStage(Stage):
    """Replaces text by ids, and drops the columns that are not in `keep`."""

    method = ""  # the name that the user calls
    masked = False  # it follows shard(tail="mask"), whose column `valid` later labels need

    def __init__(
        self,
        tokenizer: Any,
        column: str,
        max_length: int | None,
        keep: str | Iterable[str],
        outputs: list[tuple[str, str]],
    ) -> None:
        self.column = check_name("column", column)
        self.max_length = None if max_length is None else check_int("max_length", max_length, 1)
        self.keep = tuple(check_name("keep", name) for name in ([keep] if isinstance(keep, str) else keep))
        self.outputs, names = dict(outputs), [name for name, _ in outputs]  # each one's kind of role; tokens first
        if clashes := [name for name in names if name in self.keep or names.count(name) > 1]:
            raise ValueError(f"{self.method} writes {clashes[0]!r}, so no other column can have that name")
        self.tokenizer = source_of(tokenizer)
        self.counts: Counts = Counts()

    @property
    def pad_id(self) -> int | None:
        return self.tokenizer.pad_id()

    @property
    def eos_id(self) -> int | None:
        return self.tokenizer.definition().eos_id

    def decoder(self) -> TokenizerStage:
        return self

    def decode(self, ids: Any) -> str:
        return decode(self.tokenizer, ids)

    def traits(self, upstream: Traits) -> Traits:
        drops = f"{self.method} keeps only the columns named in its `keep` argument: add the column there"
        return upstream.but(known_lengths=False, drops=drops)

    def source_of(self, name: str) -> str | None:
        return name if name in self.keep else None

    def bind(self, upstream: Node) -> Stage:
        return self.replaced(masked=True) if upstream.traits.tail == "mask" and not self.masked else self

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        if (kind := self.outputs.get(name)) is None:
            return super().declared(name, upstream, guess)
        return Role(kind, name if kind == "targets" else next(iter(self.outputs)), self.tokenizer.pad_id)

    def column_names(self, upstream: Node) -> Collection[str]:
        return [*self.outputs, *self.keep]

    def _result(self, columns: Columns, made: Mapping[str, Ragged]) -> Columns:
        for name in self.keep:
            if name not in columns:
                columns.require(name)
        tokens = Columns(dict(made), len(columns), dict.fromkeys(made, _INT64), columns.origin)
        kept = columns.keep([*self.keep, *(["valid"] if self.masked and "valid" in columns else [])])
        return tokens.updated(kept.stored, kept.dtypes)

    def _mended(self, text: str) -> str:
        """`text` with U+FFFD for each lone surrogate, which JSON can hold and no tokenizer takes."""
        if text.isascii() or not _SURROGATE.search(text):
            return text
        joined = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        mended, count = _SURROGATE.subn("\ufffd", joined)
        with process.loading:
            if count and not self.counts["lone surrogates"]:
                logging.getLogger("torch_loaders").warning("%s: replacing lone surrogates with U+FFFD", self.label())
            self.counts.add("lone surrogates", count)
        return mended
