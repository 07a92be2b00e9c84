"""`tokenize_chat`: conversations through the tokenizer's chat template, with a loss mask of the assistant's turns."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from os.path import commonprefix
from typing import Any

import numpy as np

from ..core.column import to_values
from ..core.columns import Columns
from ..core.errors import RowError
from ..core.node import lazy
from ..core.ragged import Array, Ragged
from .definition import digest
from .forking import process
from .stage import TokenizerStage

_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")

Message = dict[str, Any]
Render = Callable[[list[Message], bool], str]
"""The text of some messages; if the flag is set, followed by the prompt for an answer."""


class _UnknownTurn(ValueError):
    def __init__(self, number: int, reason: str) -> None:
        super().__init__(
            f"cannot tell where the chat template puts message {number}, the assistant's: {reason}. Pass a "
            "chat_template that has {% generation %} and {% endgeneration %} around the assistant's turns"
        )


class TokenizeChat(TokenizerStage):
    method = "tokenize_chat"

    def __init__(
        self,
        tokenizer: Any,
        column: str = "messages",
        max_length: int | None = None,
        keep: str | Iterable[str] = (),
        chat_template: str | None = None,
    ) -> None:
        if chat_template is not None and not isinstance(chat_template, str):
            raise TypeError(f"chat_template must be the text of a Jinja template, not {chat_template!r:.80}")
        self.chat_template = chat_template
        super().__init__(tokenizer, column, max_length, keep, [("input_ids", "tokens"), ("loss_mask", "loss_mask")])

    @lazy
    def template(self) -> str:
        tokenizer = self.tokenizer.object()
        if not hasattr(tokenizer, "apply_chat_template"):
            raise TypeError(f"tokenize_chat needs a transformers tokenizer, which {self.tokenizer.name} is not")
        if self.chat_template is None and not tokenizer.chat_template:
            raise ValueError(f"the tokenizer {self.tokenizer.name} has no chat template: pass one as chat_template")
        return tokenizer.get_chat_template(self.chat_template)

    def prepare(self) -> None:
        _ = self.template

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        self.prepare()
        rows = []
        for index, value in enumerate(to_values(columns.require(self.column)) if len(columns) else []):
            messages = self._messages(value, index)
            try:
                with process.own_call, process.native_call():
                    rows.append(self._encode(messages))
            except _UnknownTurn as error:
                raise RowError(str(error), index) from None
            except Exception as error:  # templates raise on conversations that they do not allow
                raise RowError(f"the chat template failed: {error}", index) from error
        ids = Ragged.from_arrays([ids for ids, _ in rows])
        mask = Ragged.from_arrays([mask for _, mask in rows])
        return self._result(columns, {"input_ids": ids, "loss_mask": mask})

    def _messages(self, value: Any, index: int) -> list[Message]:
        messages = list(value) if isinstance(value, list | tuple | np.ndarray) else []
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            expected = 'a list of messages, each like {"role": "user", "content": "..."}'
            raise RowError(f"column {self.column!r} must hold {expected}, found {value!r:.80}", index)
        return self._all_mended(messages)

    def _all_mended(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._all_mended(item) for key, item in value.items()}
        if isinstance(value, list | np.ndarray):  # a row holds a list of numbers as an array
            return [self._all_mended(item) for item in (value if isinstance(value, list) else value.tolist())]
        return self._mended(value) if isinstance(value, str) else value

    def _encode(self, messages: list[Message]) -> tuple[Array, Array]:
        tokenizer = self.tokenizer.object()
        apply = functools.partial(tokenizer.apply_chat_template, chat_template=self.template)

        def render(messages: list[Message], prompt: bool) -> str:
            return apply(messages, tokenize=False, add_generation_prompt=prompt)

        quiet = {"return_dict": True, "tokenizer_kwargs": {"verbose": False}}
        if _MARKER.search(self.template) and tokenizer.is_fast:
            encoded = apply(messages, return_assistant_tokens_mask=True, **quiet)
            ids, mask = encoded["input_ids"], np.array(encoded["assistant_masks"], np.uint8)
        else:
            text = render(messages, False)
            answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
            ids, mask = _mask_spans(tokenizer, text, [_answer_span(messages, each, text, render) for each in answers])
        if getattr(tokenizer, "sanitize_control_tokens", False) and apply(messages, **quiet)["input_ids"] != ids:
            raise ValueError("a message holds a control token, which this tokenizer is set to treat as text")
        limit = self.max_length or len(ids)
        kept = slice(-limit, None) if tokenizer.truncation_side == "left" else slice(limit)
        return np.array(ids[kept], np.uint32), mask[kept]

    def label(self) -> str:
        return f"tokenize_chat({self.tokenizer!r})"

    def order(self) -> str:
        return f"tokenize_chat({digest(self.tokenizer.identity(), self.column, self.max_length)[:8]})"

    def key(self) -> Any:
        arguments = [self.column, self.max_length, self.keep, self.chat_template]
        return ["tokenize_chat", self.tokenizer.key(), self.tokenizer.chat_key(), *arguments]


def _mask_spans(tokenizer: Any, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], Array]:
    """The ids of `text`, and 1 for each that ends inside a span of characters."""
    options = {"add_special_tokens": False, "verbose": False}
    if tokenizer.is_fast:
        encoded = tokenizer(text, return_offsets_mapping=True, **options)
        ids = encoded["input_ids"]
        ends = np.array([end for _, end in encoded["offset_mapping"]], np.int64)
        bounds = np.maximum.accumulate(ends).searchsorted(np.array(spans, np.int64).reshape(-1, 2), "right").tolist()
    else:
        ids = tokenizer(text, **options)["input_ids"]
        before = [[tokenizer(text[:end], **options)["input_ids"] for end in span] for span in spans]
        bounds = [[len(commonprefix([ids, prefix])) for prefix in pair] for pair in before]  # noqa: RUF071 (of lists)
    mask = np.zeros(len(ids), np.uint8)
    for start, stop in bounds:
        mask[start:stop] = 1
    return ids, mask


def _answer_span(messages: list[Message], number: int, text: str, render: Render) -> tuple[int, int]:
    """For a template without markers: what a model writes of `text` after its prompt, up to the end of the turn."""
    content = messages[number].get("content")
    content = content.strip() if isinstance(content, str) else ""
    through = text if number == len(messages) - 1 else render(messages[: number + 1], False)
    if number:
        prompt = render(messages[:number], True)
        if not text.startswith(prompt.rstrip()):
            raise _UnknownTurn(number, "it renders the messages before it differently once that message follows")
        start = len(prompt if text.startswith(prompt) else prompt.rstrip())
    elif content and through.count(content) == 1:  # no prompt can be rendered for an opening message
        start = through.index(content)
    else:
        raise _UnknownTurn(number, "it opens the conversation")
    # A template may drop the reasoning of earlier answers, so their last line has to do as evidence.
    evidence = content.rpartition("\n")[2].rpartition("</think>")[2].strip()
    if evidence not in through[start:]:
        raise _UnknownTurn(number, "its content does not follow the prompt")
    if text.startswith(through):
        return start, len(through)
    # The template treats a conversation's last turn specially. The turn ends with the words that close it both ways.
    answer = content.rpartition("</think>")[2].strip()
    if not answer or not text[start:].lstrip().startswith(answer):
        raise _UnknownTurn(number, "it is rendered differently once more messages follow")
    stop = text.index(answer, start) + len(answer)
    closing = through[through.rindex(evidence) + len(evidence) :]
    return start, stop + len(commonprefix([closing, text[stop:]]))  # noqa: RUF071 (by character is meant)
