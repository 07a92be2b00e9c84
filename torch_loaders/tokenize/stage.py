"""`tokenize`: text to the ids that the transformers tokenizer gives. Its base class also serves `tokenize_chat`."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import orjson

from ..core.column import to_values
from ..core.columns import ITEM, Columns
from ..core.counts import Counts
from ..core.errors import MissingColumn, RowError, check_choice, check_int
from ..core.node import Node, Traits, lazy
from ..core.ragged import Array
from ..core.role import Role
from ..core.stage import Stage
from .backends import standard
from .definition import digest
from .encoders import BatchEncoder, Encoded, ReferenceEncoder, RowForm, make_encoder
from .forking import process
from .source import TokenizerSource
from .special import special_ids

_SURROGATE = re.compile("[\ud800-\udfff]")


def _check_name(argument: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a column's name, not {value!r}")
    return value


class TokenizerStage(Stage):
    """Replaces text by ids, and drops the columns that are not in `keep`."""

    method = ""  # the name that the user calls
    masked = False  # it follows shard(tail="mask"), whose column `valid` later labels need

    def __init__(
        self, tokenizer: Any, column: str, max_length: int | None, keep: Iterable[str], outputs: list[tuple[str, str]]
    ) -> None:
        self.column = _check_name("column", column)
        self.max_length = None if max_length is None else check_int("max_length", max_length, 1)
        is_one = isinstance(keep, str) or not isinstance(keep, Iterable)
        self.keep = tuple(_check_name("keep", name) for name in ([keep] if is_one else keep))
        self.outputs, names = dict(outputs), [name for name, _ in outputs]  # each one's kind of role; tokens first
        if clashes := [name for name in names if name in self.keep or names.count(name) > 1]:
            raise ValueError(f"{self.method} writes {clashes[0]!r}, so no other column can have that name")
        self.tokenizer = TokenizerSource(tokenizer)
        self.counts: Counts = Counts()

    @property
    def pad_id(self) -> int | None:
        return self.tokenizer.pad_id()

    @property
    def eos_id(self) -> int | None:
        return self.tokenizer.definition().eos_id

    def decoder(self) -> TokenizerStage:
        return self

    def once_doubled(self) -> list[int]:
        """The EOS that an earlier release appended also to a text that ended in it, if any. Caches ask."""
        return []

    def decode(self, ids: Any) -> str:
        """The text of `ids`, with special tokens shown. Negative ids, as in labels, are left out."""
        kept = [id for id in np.asarray(ids).ravel().tolist() if id >= 0]
        if self.tokenizer.definition().json is not None:
            return standard(self.tokenizer.definition()).decode(kept)
        tokenizer = self.tokenizer.object()  # first, as loading takes its lock before this one
        with process.own_call:
            return tokenizer.decode(kept)

    def traits(self, upstream: Traits) -> Traits:
        drops = f"{self.method} keeps only the columns named in its `keep` argument: add the column there"
        return upstream.but(known_lengths=False, drops=drops)

    def source_of(self, name: str) -> str | None:
        return name if name in self.keep else None

    def bind(self, upstream: Node) -> Stage:
        return self.replaced(masked=True) if upstream.traits.tail == "mask" and not self.masked else self

    def for_sample(self) -> Stage:
        return self.replaced(counts=self.counts.apart())

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        if (kind := self.outputs.get(name)) is None:
            return super().declared(name, upstream, guess)
        return Role(kind, name if kind == "targets" else next(iter(self.outputs)), self.tokenizer.pad_id)

    def column_names(self, upstream: Node) -> Collection[str]:
        return [*self.outputs, *self.keep]

    def _result(self, columns: Columns, made: dict[str, Any]) -> Columns:
        if absent := [name for name in self.keep if name not in columns]:
            raise MissingColumn(absent[0], 0, columns.stored)
        tokens = Columns(made, len(columns), dict.fromkeys(made, np.dtype(np.int64)), columns.origin)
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


class Tokenize(TokenizerStage):
    method = "tokenize"

    def __init__(
        self,
        tokenizer: Any,
        column: str = "text",
        *,
        eos: str | bool | int | None = "auto",
        max_length: int | None = None,
        output: str = "input_ids",
        keep: str | Iterable[str] = (),
        pair: str | None = None,
        target: str | None = None,
        backend: str = "auto",
        add_special_tokens: bool = True,
    ) -> None:
        if not isinstance(add_special_tokens, bool):
            raise TypeError(f"add_special_tokens must be True or False, not {add_special_tokens!r}")
        check_choice("backend", backend, ("auto", "reference"))
        if isinstance(eos, str) and eos != "auto":
            raise ValueError(f"eos must be 'auto', True, False or a token's id, not {eos!r}")
        self.eos = eos or False if eos is None or isinstance(eos, str | bool) else check_int("eos", eos)
        self.output = _check_name("output", output)
        self.pair = None if pair is None else _check_name("pair", pair)
        self.target = None if target is None else _check_name("target", target)
        self.backend, self.add_special_tokens = backend, add_special_tokens
        outputs = [(output, "tokens")] + [("token_type_ids", "per_token")] * (pair is not None)
        outputs += [("labels", "targets")] * (target is not None)
        super().__init__(tokenizer, column, max_length, keep, outputs)

    @property
    def eos_id(self) -> int | None:
        return self.eos if type(self.eos) is int else super().eos_id

    @lazy
    def encoders(self) -> list[BatchEncoder | ReferenceEncoder]:
        """Of the input, and of the target if there is one."""
        if self.eos is True and self.eos_id is None:
            raise ValueError(f"eos=True, but the tokenizer {self.tokenizer.name} has no EOS token: pass an id as eos")
        bare = not self.add_special_tokens
        eos_id = None if self.eos is False or (self.eos == "auto" and bare) else self.eos_id
        form = RowForm(1 if self.pair is None else 2, eos_id, self.max_length, special_tokens=not bare)
        forms = [form] if self.target is None else [form, form._replace(texts=1, target=True)]
        return [make_encoder(self.tokenizer, each, reference=self.backend == "reference") for each in forms]

    @lazy
    def _eos_is_special(self) -> bool:
        """An ordinary token that the user gave as `eos`, such as a newline, is appended whatever the text ends in."""
        definition = self.tokenizer.definition()
        return self.eos_id == definition.eos_id or self.eos_id in special_ids(orjson.loads(definition.json or b"{}"))

    def once_doubled(self) -> list[int]:
        appends = self.eos is not False and any(encoder.appends for encoder in self.encoders)
        return [self.eos_id] if appends and self.eos_id is not None and self._eos_is_special else []

    def prepare(self) -> None:
        _ = self.encoders

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        ids, type_ids, cut = self._encode(self.encoders[0], columns, self.column, self.pair)
        made = {self.output: ids} | ({} if type_ids is None else {"token_type_ids": type_ids})
        if self.target is not None:
            made["labels"], _, more = self._encode(self.encoders[1], columns, self.target)
            cut = None if cut is None or more is None else cut + more
        if cut is not None and (rows := int(np.count_nonzero(cut))):
            warning = f"{self.label()} cuts long texts, as `counts` shows: to keep all, raise max_length or use pack()"
            self.counts.add("truncated_rows", rows, warning=warning)
            self.counts.add("truncated_tokens", int(cut.sum()))
        return self._result(columns, made)

    def _encode(self, encoder: BatchEncoder | ReferenceEncoder, columns: Columns, *names: str | None) -> Encoded:
        texts = [_texts(columns, name) for name in names if name is not None]
        if encoder.name == "fastokens":  # it refuses surrogates, so the search for them, which is slower, can wait
            with contextlib.suppress(UnicodeError, TypeError):
                return self._with_ends_checked(encoder, encoder(*texts))
        return self._with_ends_checked(encoder, encoder(*([self._mended(text) for text in column] for column in texts)))

    def _with_ends_checked(self, encoder: BatchEncoder | ReferenceEncoder, encoded: Encoded) -> Encoded:
        """Our own EOS gives way to a text's. What the tokenizer doubles stays, as the ids must be its own."""
        opening, ending, ids = encoder.opening, encoder.ending, encoded.ids
        if not (opening or ending or encoder.appends):
            return encoded
        rows = np.flatnonzero(ids.lengths > len(opening) + len(ending) + encoder.appends)  # those with some text
        last = ids.values[ids.offsets[rows + 1] - 1 - encoder.appends - len(ending)]
        if opening:
            self._count_doubled("bos", ids.values[ids.offsets[rows] + len(opening)] == opening[-1])
        if ending:
            self._count_doubled("eos", last == ending[0])
        elif encoder.appends and (ended := rows[last == self.eos_id]).size and self._eos_is_special:
            stops = ids.lengths
            stops[ended] -= 1
            starts, types = np.zeros_like(stops), encoded.type_ids
            return Encoded(ids.spans(starts, stops), types and types.spans(starts, stops), encoded.cut)
        return encoded

    def _count_doubled(self, token: str, rows: Array) -> None:
        if count := int(np.count_nonzero(rows)):
            warning = (
                f"{self.label()}: some texts have their {token.upper()} token already, and the tokenizer adds a "
                "second: pass add_special_tokens=False"
            )
            self.counts.add(f"doubled_{token}", count, warning=warning)

    def _arguments(self) -> dict[str, Any]:
        """Those that decide the ids and differ from their defaults."""
        names = "column", "eos", "max_length", "pair", "target", "add_special_tokens"
        given = {name: getattr(self, name) for name in names}
        defaults = {"column": "text", "eos": "auto", "add_special_tokens": True}
        return {name: value for name, value in given.items() if value != defaults.get(name)}

    def label(self) -> str:
        shown = self._arguments() | ({"keep": list(self.keep)} if self.keep else {})
        return f"tokenize({self.tokenizer!r}{''.join(f', {name}={value!r}' for name, value in shown.items())})"

    def order(self) -> str:
        return f"tokenize({digest(self.tokenizer.identity(), self._arguments())[:8]})"

    def key(self) -> Any:
        return ["tokenize", self.tokenizer.key(), repr(self._arguments()), self.output, self.keep, self.backend]


def _texts(columns: Columns, name: str) -> list[str]:
    if not len(columns):
        return []
    bare = ITEM in columns and name == "text"  # rows that are plain strings
    values = to_values(columns.require(ITEM if bare else name))
    if set(map(type, values)) != {str}:
        for index, value in enumerate(values):
            if not isinstance(value, str):
                found = "null" if value is None else f"{type(value).__name__} {value!r:.60}"
                raise RowError(f"{'the row' if bare else f'column {name!r}'} must hold text, found {found}", index)
        values = list(map(str.__str__, values))
    return values
