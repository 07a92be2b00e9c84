"""What the steps with a loss mask share: a row's template and tools, cutting to length, and counting what is amiss."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...core.column import MISSING, to_values
from ...core.columns import Columns
from ...core.errors import MissingColumn, RowError, import_extra
from ...core.node import Node, lazy
from ...core.ragged import Array, Ragged
from ...core.role import TOKENS, Role
from ..definition import digest
from ..forking import process
from ..stage import TokenizerStage
from .encoding import SpanEncoder
from .spelling import ROLES, Conversation, plain, read_tools
from .template import Template
from .transcript import Transcriber

T = TypeVar("T")
Row = dict[str, Any]

_OWN_ARGUMENTS = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
    *("return_assistant_tokens_mask", "sanitize_control_tokens"),
}
_WARNINGS = {
    "rows_without_loss": "a row has no token that carries loss: it holds no answer to train, or max_length cut it off",
    "truncated_rows": "a row was longer than max_length, and was cut",
    "doubled_bos": "a row holds the BOS token twice in a row: its text has one, and gets another",
    "doubled_eos": "a row holds the EOS token twice in a row: its text has one, and gets another",
    "rows_with_unmarked_answers": "the template's {% generation %} markers leave text of an answer without loss",
    "rows_with_unknown_roles": "a message has an unknown role, so it is not taken for an answer: rename it in a map()",
    "rows_with_unused_system_column": "the text of a row's `system` column is left out: put it among the messages",
    "rows_without_prompt": "a pair is trained without its question: pass prompt=, the column that holds it",
    "rows_with_unrendered_call_text": "the chat template leaves out the text beside a tool call",
    "rows_without_tools_column": "a row lacks the column that tools= names",
    "rows_with_unrendered_tools": "the chat template leaves out a row's tools: pass a chat_template that renders them",
    "rows_with_unrendered_calls": "the chat template leaves out a tool call: pass a chat_template that renders it",
    "rows_with_unrendered_reasoning": "the chat template leaves out the reasoning of a row's last answer",
    "rows_with_unrendered_system": "the chat template leaves out the system text of a conversation that ends with an "
    "answer, though it is in the prompt: move it into the question",
}


class Sequences(NamedTuple):
    ids: Ragged
    mask: Ragged


class MaskStage(TokenizerStage):
    """Gives `<prefix>input_ids` and `<prefix>loss_mask` for each of its `prefixes`."""

    prefixes: tuple[str, ...] = ("",)

    def __init__(
        self,
        tokenizer: Any,
        column: str,
        max_length: int | None = None,
        keep: str | Iterable[str] = (),
        chat_template: str | None = None,
        tools: str | None = "tools",
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        if chat_template is not None and not isinstance(chat_template, str):
            raise TypeError(f"chat_template must be the text of a Jinja template, not {chat_template!r:.80}")
        if tools is not None and not isinstance(tools, str):
            raise TypeError(f"tools must be a column's name or None, not {tools!r:.80}: add the column in a map()")
        if template_options is not None and not isinstance(template_options, Mapping):
            raise TypeError(f"template_options must be a dict, not {template_options!r:.80}")
        self.chat_template, self.tools = chat_template, tools
        self.template_options: dict[str, Any] = plain(template_options or {}, str)
        if own := sorted(_OWN_ARGUMENTS.intersection(self.template_options)):
            raise ValueError(f"template_options are variables of the template, and cannot hold {own[0]!r}")
        kinds = ((TOKENS, "tokens"), ("loss_mask", "loss_mask"))
        outputs = [(prefix + name, kind) for prefix in self.prefixes for name, kind in kinds]
        super().__init__(tokenizer, column, max_length, keep, outputs)

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        role = super().declared(name, upstream, guess)
        return role._replace(group=name.replace("loss_mask", TOKENS)) if role and name in self.outputs else role

    def _arguments(self) -> list[Any]:
        """What the rows depend on, besides the arguments that all of these steps have."""
        return []

    def label(self) -> str:
        return f"{self.method}({self.tokenizer!r})"

    def order(self) -> str:
        return f"{self.method}({digest(self.tokenizer.identity(), self.column, self.max_length)[:8]})"

    def key(self) -> Any:
        shared = [self.column, self.max_length, self.keep, self.chat_template, self.tools, self.template_options]
        return [self.method, self.tokenizer.key(), self.tokenizer.chat_key(), *shared, *self._arguments()]

    @lazy
    def encoder(self) -> SpanEncoder:
        return SpanEncoder(self.tokenizer)

    @property
    def has_template(self) -> bool:
        return self.chat_template is not None or bool(getattr(self.tokenizer.object(), "chat_template", None))

    def _template_text(self, tools: list[Any] | None) -> str:
        import_extra("transformers", "huggingface", "4.52", self.method)
        tokenizer = self.tokenizer.object()
        if not hasattr(tokenizer, "apply_chat_template"):
            raise TypeError(f"{self.method} needs a transformers tokenizer, which {self.tokenizer.name} is not")
        if not self.has_template:
            raise ValueError(f"the tokenizer {self.tokenizer.name} has no chat template: pass one as chat_template")
        return tokenizer.get_chat_template(self.chat_template, tools)  # which may have another for tools

    @lazy
    def _transcribers(self) -> Callable[[bool, str], Transcriber]:
        """For rows with or without tools, and with options of their own."""

        @functools.lru_cache(32)
        def transcriber(has_tools: bool, options: str) -> Transcriber:
            text = self._template_text([] if has_tools else None)
            return Transcriber(Template(self.tokenizer.object(), text, self.template_options | json.loads(options)))

        return transcriber

    def _fitted(self, conversation: Conversation, row: Row) -> tuple[Conversation, Transcriber]:
        """The conversation with the row's tools, in the form that the row's template takes."""
        name = "functions" if self.tools == "tools" and row.get("tools") is None else self.tools
        if name is not None and row.get(name) is not None:
            conversation = conversation._replace(tools=read_tools(row[name], name, self._mended))
        options = row.get("chat_template_kwargs")
        transcriber = self._transcribers(conversation.tools is not None, "{}" if options is None else _as_json(options))
        return transcriber.template.fitted(conversation), transcriber

    def _each_row(self, columns: Columns, names: Iterable[str], make: Callable[[Row], T]) -> list[T]:
        """`make` of each row, which holds those of the named columns that it has, and what templates need."""
        extra = ["system", "chat_template_kwargs", *([self.tools, "functions"] if self.tools else [])]
        values = {name: to_values(columns[name]) for name in (*names, *extra) if name in columns}
        made: list[T] = []
        for index in range(len(columns)):
            try:
                made.append(make({name: each[index] for name, each in values.items() if each[index] is not MISSING}))
            except _Absent as absent:
                present = [name for name in columns if to_values(columns[name])[index] is not MISSING]
                raise MissingColumn(absent.name, index, present) from None
            except RowError as error:
                error.index = index
                raise
        return made

    def _check_control_tokens(self, transcriber: Transcriber, conversation: Conversation) -> None:
        if getattr(self.tokenizer.object(), "sanitize_control_tokens", False):
            apply = functools.partial(transcriber.template.apply, conversation.messages, conversation.tools)
            with process.own_call, process.native_call():
                ids = [apply(return_dict=False, sanitize_control_tokens=flag) for flag in (True, False)]
            if ids[0] != ids[1]:
                raise RowError("a message holds a control token, which this tokenizer is set to treat as text")

    def _finished(
        self,
        columns: Columns,
        sequences: Sequence[Sequences],
        omissions: Iterable[Iterable[str]],
        cuts_left: bool = False,
        expects_loss: bool = True,
    ) -> Columns:
        """The step's result, cut to length. What is amiss is counted, once for a row."""
        made: dict[str, Any] = {}
        found: dict[str, Array] = {}
        bos_id = self._bos_id
        for prefix, (ids, mask) in zip(self.prefixes, sequences, strict=True):
            flags = {"doubled_eos": _doubles(ids, self.eos_id)}
            flags["doubled_bos"] = _doubles(ids, None if bos_id == self.eos_id else bos_id)
            if self.max_length is not None and (too_long := ids.lengths > self.max_length).any():
                kept = np.minimum(ids.lengths, self.max_length)
                starts = (ids.lengths - kept) * cuts_left
                ids, mask, flags["truncated_rows"] = (
                    ids.spans(starts, starts + kept),
                    mask.spans(starts, starts + kept),
                    too_long,
                )
            if expects_loss:
                flags["rows_without_loss"] = ~mask.holds_other_than(0)
            found |= {kind: rows | found.get(kind, False) for kind, rows in flags.items()}
            made |= {prefix + TOKENS: ids, f"{prefix}loss_mask": mask}
        if self.tools not in (None, "tools"):
            given = to_values(columns[self.tools]) if self.tools in columns else [MISSING] * len(columns)
            found["rows_without_tools_column"] = np.array([value is MISSING for value in given], bool)
        result = self._result(columns, made)
        for row, kinds in enumerate(omissions):
            for kind in kinds:
                found.setdefault(kind, np.zeros(len(columns), bool))[row] = True
        for kind, rows in found.items():
            if rows.any():
                where = f" ({columns.origin.describe(int(rows.argmax()))})" if columns.origin else ""
                warning = f"{self.method}{where}: {_WARNINGS[kind]}. pipe.counts[{kind!r}] counts such rows"
                self.counts.add(kind, int(rows.sum()), warning=warning)
        return result

    @lazy
    def _bos_id(self) -> int | None:
        return getattr(self.tokenizer.object(), "bos_token_id", None)


class _Absent(Exception):
    def __init__(self, name: str) -> None:
        self.name = name


def required(row: Row, name: str) -> Any:
    if name not in row:
        raise _Absent(name)
    return row[name]


def unused_system(row: Row, text: str) -> tuple[str, ...]:
    """The kind of count, if the row has a `system` column whose text is not in `text`."""
    system = row.get("system")
    return ("rows_with_unused_system_column",) * (isinstance(system, str) and system.strip() not in text)


def check_roles(conversation: Conversation) -> None:
    """For a conversation that trains nothing."""
    for number, message in enumerate(conversation.messages):
        if message["role"] not in ROLES:
            raise RowError(
                f"message {number} has the unknown role {message['role']!r}, and no token of the row would be trained: "
                "name the roles system, user, assistant and tool in a map()"
            )


def _as_json(options: Any) -> str:
    try:
        given = json.loads(options or "{}") if isinstance(options, str) else plain(options, str)
        if own := _OWN_ARGUMENTS.intersection(given):
            raise ValueError(f"it cannot set {min(own)!r}")
        return json.dumps({name: value for name, value in given.items() if value is not None})
    except (AttributeError, TypeError, ValueError) as error:
        raise RowError(f"column 'chat_template_kwargs' must hold the template's variables: {error}") from None


def _doubles(ids: Ragged, token: int | None) -> Array:
    """For each row, whether `token` follows itself."""
    rows = np.zeros(len(ids), bool)
    if token is not None:
        places = np.flatnonzero(ids.values == token)
        seconds = places[1:][np.diff(places) == 1]
        owners = ids.offsets.searchsorted(seconds, "right") - 1
        rows[owners[ids.offsets[owners] != seconds]] = True
    return rows
