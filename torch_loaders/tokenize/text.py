"""`tokenize`: text to the ids that the transformers tokenizer gives."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..core.column import to_values
from ..core.columns import ITEM, Columns
from ..core.errors import RowError, check_choice, check_int
from ..core.node import lazy
from ..core.ragged import Array
from .definition import digest
from .encoder import Encoded, Form, FromDefinition, OwnCall, make_encoder
from .stage import TokenizerStage, check_name

Encoder = FromDefinition | OwnCall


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
    ) -> None:
        check_choice("backend", backend, ("auto", "reference"))
        if isinstance(eos, str) and eos != "auto":
            raise ValueError(f"eos must be 'auto', True, False or a token's id, not {eos!r}")
        self.eos = eos or False if eos is None or isinstance(eos, str | bool) else check_int("eos", eos)
        self.output = check_name("output", output)
        self.pair = None if pair is None else check_name("pair", pair)
        self.target = None if target is None else check_name("target", target)
        self.backend = backend
        outputs = [(output, "tokens")] + [("token_type_ids", "per_token")] * (pair is not None)
        outputs += [("labels", "targets")] * (target is not None)
        super().__init__(tokenizer, column, max_length, keep, outputs)

    @property
    def eos_id(self) -> int | None:
        return self.eos if type(self.eos) is int else super().eos_id

    @lazy
    def encoder(self) -> Encoder:
        return self._make_encoder(1 if self.pair is None else 2, target=False)

    @lazy
    def target_encoder(self) -> Encoder:
        return self._make_encoder(1, target=True)

    def _make_encoder(self, texts: int, target: bool) -> Encoder:
        if self.eos is True and self.eos_id is None:
            raise ValueError(f"eos=True, but the tokenizer {self.tokenizer.name} has no EOS token: pass an id as eos")
        form = Form(texts, None if self.eos is False else self.eos_id, self.max_length, target)
        return make_encoder(self.tokenizer, form, reference=self.backend == "reference")

    def prepare(self) -> None:
        _ = self.encoder, self.target is not None and self.target_encoder

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        names = [self.column] if self.pair is None else [self.column, self.pair]
        encoded = self._encode(self.encoder, columns, names)
        made = {self.output: encoded.ids}
        if encoded.type_ids is not None:
            made["token_type_ids"] = encoded.type_ids
        if self.target is not None:
            made["labels"] = self._encode(self.target_encoder, columns, [self.target]).ids
        return self._result(columns, made)

    def _encode(self, encoder: Encoder, columns: Columns, names: list[str]) -> Encoded:
        texts = [_texts(columns, name) for name in names]
        if encoder.name == "fastokens":
            try:  # it refuses surrogates, so the search for them, which is slower than it, can wait for that
                return encoder(*texts)
            except (UnicodeError, TypeError):
                pass
        return encoder(*([self._mended(text) for text in column] for column in texts))

    def _arguments(self) -> dict[str, Any]:
        """Those that decide the ids and differ from their defaults."""
        given = {name: getattr(self, name) for name in ("column", "eos", "max_length", "pair", "target")}
        defaults = {"column": "text", "eos": "auto"}
        return {name: value for name, value in given.items() if value != defaults.get(name)}

    def label(self) -> str:
        name = self.tokenizer.name
        shown = self._arguments() | ({"keep": list(self.keep)} if self.keep else {})
        arguments = [name if name.startswith("<") else repr(name), *(f"{k}={v!r}" for k, v in shown.items())]
        return f"tokenize({', '.join(arguments)})"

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
