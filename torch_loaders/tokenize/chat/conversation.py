"""`tokenize_chat`: conversations through the tokenizer's chat template, with a loss mask of the assistant's turns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ...core.columns import Columns
from ...core.errors import check_choice
from ...core.ragged import Array
from .spelling import read_conversation
from .stage import MaskStage, Row, Sequences, check_roles, required, unused_system
from .transcript import Transcript


class TokenizeChat(MaskStage):
    method = "tokenize_chat"

    def __init__(
        self,
        tokenizer: Any,
        column: str = "messages",
        max_length: int | None = None,
        keep: str | Iterable[str] = (),
        chat_template: str | None = None,
        tools: str | None = "tools",
        template_options: Mapping[str, Any] | None = None,
        train_on: str = "assistant",
        add_generation_prompt: bool = False,
    ) -> None:
        check_choice("train_on", train_on, ("assistant", "last", "all"))
        check_choice("add_generation_prompt", add_generation_prompt, (False, True))
        self.train_on, self.add_generation_prompt = train_on, bool(add_generation_prompt)
        super().__init__(tokenizer, column, max_length, keep, chat_template, tools, template_options)

    def _arguments(self) -> list[Any]:
        return [self.train_on, self.add_generation_prompt]

    def prepare(self) -> None:
        self._template_text([])
        _ = self.encoder

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        self.prepare()
        rows = self._each_row(columns, [self.column, "conversations"], self._checked)
        sequences = Sequences(*self.encoder.masked([row.text for row in rows], [row.spans for row in rows]))
        cuts_left = self.tokenizer.definition().truncates_left
        omissions = [row.omissions for row in rows]
        return self._finished(columns, [sequences], omissions, cuts_left, not self.add_generation_prompt)

    def _checked(self, row: Row) -> Transcript:
        text, spans, omissions = self._transcript(row)
        return Transcript(text, spans, omissions + unused_system(row, text))

    def _transcript(self, row: Row) -> Transcript:
        name = self.column
        if name == "messages" and row.get(name) is None and "conversations" in row:
            name = "conversations"
        given = read_conversation(required(row, name), name, self._mended, row.get("system"))
        conversation, transcriber = self._fitted(given, row)
        self._check_control_tokens(transcriber, conversation)
        answers, muted = conversation.answers(), conversation.muted
        if self.train_on == "all":
            skipped = tuple(number for number in answers if number in muted)
            text, spans, omissions = transcriber(conversation, skipped, self.add_generation_prompt)
            bounds = [0, *(bound for span in spans if skipped for bound in span), len(text)]
            spans = [(start, stop) for start, stop in zip(bounds[::2], bounds[1::2], strict=True) if start < stop]
            return Transcript(text, spans, omissions)
        trained = answers[-1:] if self.train_on == "last" else answers
        if muted:
            trained = tuple(number for number in trained if number not in muted)
        transcript = transcriber(conversation, trained, self.add_generation_prompt)
        if not transcript.spans and not self.add_generation_prompt:
            check_roles(conversation)
        return transcript
