"""`tokenize_completion`, `tokenize_alpaca` and `tokenize_preference`: a prompt, and answers that carry the loss.

The rules are TRL's. Prompt and answer are encoded as one text, and the loss begins where its ids part from those of
the prompt alone. A text that does not end with the EOS token gets it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from ...core.columns import Columns
from ...core.errors import RowError
from ...core.node import lazy
from ...core.ragged import Array, Ragged, spread
from ..encoders import BatchEncoder, ReferenceEncoder, RowForm, make_encoder
from .marks import Marked
from .spelling import Conversation, holds_messages, plain, read_conversation
from .stage import MaskStage, Row, Sequences, check_roles, required, unused_system
from .template import Span
from .transcript import Transcriber
from .turns import Turns


class _Example(NamedTuple):
    prompt: str
    wholes: list[str]  # the prompt with each answer
    is_templated: bool = False
    muted: Sequence[Sequence[Span]] = ()  # for each of `wholes`, its turns of weight 0
    omissions: tuple[str, ...] = ()


class _PromptStage(MaskStage):
    names: tuple[str, ...]  # the columns that it reads

    def _arguments(self) -> list[Any]:
        return list(self.names)

    def _example(self, row: Row) -> _Example:
        raise NotImplementedError

    def _checked(self, row: Row) -> _Example:
        example = self._example(row)
        return example._replace(omissions=example.omissions + unused_system(row, example.prompt))

    @lazy
    def text_encoder(self) -> BatchEncoder | ReferenceEncoder:
        return make_encoder(self.tokenizer, RowForm(1, None, None), reference=False)

    @lazy
    def _eos(self) -> str:
        return getattr(self.tokenizer.object(), "eos_token", None) or ""

    def prepare(self) -> None:
        _ = self.text_encoder, self._eos

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        examples = self._each_row(columns, self.names, self._checked)
        prompts = self._ids(examples, [example.prompt for example in examples])
        sides = range(len(self.prefixes))
        wholes = [self._ids(examples, [example.wholes[side] for example in examples]) for side in sides]
        starts = np.min([_common_lengths(prompts, ids) for ids in wholes], axis=0)
        sequences = []
        for side, ids in enumerate(wholes):
            mask = np.zeros(len(ids.values), np.uint8)
            mask[spread(ids.offsets[:-1] + starts, ids.lengths - starts)] = 1
            for row, example in enumerate(examples):
                if example.muted and example.muted[side]:
                    _, muted = self.encoder.masked([example.wholes[side]], [example.muted[side]])
                    mask[ids.offsets[row] : ids.offsets[row + 1]] &= 1 - muted.values
            sequences.append(Sequences(ids, ids.with_values(mask)))
        return self._finished(columns, sequences, [example.omissions for example in examples])

    def _ids(self, examples: list[_Example], texts: list[str]) -> Ragged:
        """A template writes the special tokens itself, and plain text gets the tokenizer's."""
        rows: list[Array] = [np.zeros(0, np.uint32)] * len(texts)
        for is_templated in {example.is_templated for example in examples}:
            own = [row for row, example in enumerate(examples) if example.is_templated == is_templated]
            some = [texts[row] for row in own]
            try:
                ids = self.encoder.ids(some) if is_templated else self.text_encoder(some)[0]
            except RowError as error:
                error.index = own[error.index]
                raise
            if len(own) == len(texts):
                return ids
            for row, values in zip(own, ids.tolist(), strict=True):
                rows[row] = values
        return Ragged.from_arrays(rows)

    def _of_texts(self, prompt: str, answers: list[str]) -> _Example:
        ended = [answer if answer.endswith(self._eos) else answer + self._eos for answer in answers]
        return _Example(self._mended(prompt), [self._mended(prompt + answer) for answer in ended])

    def _messages(self, row: Row, name: str, role: str) -> Conversation:
        """A column's messages. Plain text, beside columns that hold messages, is one message of `role`."""
        value = required(row, name)
        if not holds_messages(value):
            value = {"role": role, "content": value}
        system = row.get("system") if role == "user" else None
        return read_conversation([value] if isinstance(value, Mapping) else value, name, self._mended, system)

    def _of_messages(self, prompt: Conversation, answers: list[Conversation], row: Row) -> _Example:
        count = len(prompt.messages)
        wholes, muted, asked = [], [], set()
        omissions: set[str] = set()
        for answer in answers:
            if not answer.answers():
                check_roles(answer)
            whole, transcriber = self._fitted(prompt.then(answer), row)
            self._check_control_tokens(transcriber, whole)
            skipped = tuple(number for number in whole.answers() if number >= count and number in whole.muted)
            text, spans, left_out = transcriber(whole, skipped)
            wholes.append(text)
            muted.append(spans if skipped else [])
            omissions.update(left_out)
            asked.add(_prompt_in(text, whole, count, transcriber))
        return _Example(min(sorted(asked), key=len), wholes, True, muted, tuple(sorted(omissions)))


def _prompt_in(text: str, whole: Conversation, count: int, transcriber: Transcriber) -> str:
    """The prompt of the first `count` messages. If `text` renders one of them otherwise, the start of `text`."""
    prompt = transcriber.template.render(whole.messages[:count], whole.tools, True)
    if text.startswith(prompt):
        return prompt
    agreed, marked = len(commonprefix([prompt, text])), Marked(transcriber.template, whole, False, text)  # noqa: RUF071
    end = max((place.stop for place in marked.whole.places if marked.pieces[place.piece].message < count), default=0)
    if end <= agreed:
        return prompt
    spans = Turns(marked, transcriber.framing).spans(count) if count in whole.answers() else []
    return text[: spans[0][0] if spans else end].rstrip(" ")  # a space belongs to the token that follows it


def _common_lengths(first: Ragged, second: Ragged) -> Array:
    """For each row, how many ids both begin with."""
    lengths = np.minimum(first.lengths, second.lengths)
    one, other = (ids.spans(np.zeros_like(lengths), lengths) for ids in (first, second))
    differences = np.append(np.flatnonzero(one.values != other.values), len(one.values))
    return np.minimum(differences[differences.searchsorted(one.offsets[:-1])] - one.offsets[:-1], lengths)


def _check_names(**names: Any) -> tuple[str, ...]:
    for argument, name in names.items():
        if not isinstance(name, str):
            raise TypeError(f"{argument} must be a column's name, not {name!r}")
    return tuple(names.values())


def _check_present(row: Row, names: Iterable[str]) -> None:
    for name in names:
        if not isinstance(value := required(row, name), str | list | tuple | Mapping | np.ndarray):
            raise RowError(
                f"column {name!r} must hold text or messages, found {'null' if value is None else repr(value):.60}"
            )


class TokenizeCompletion(_PromptStage):
    method = "tokenize_completion"

    def __init__(self, tokenizer: Any, prompt: str, completion: str, *shared: Any) -> None:
        self.names = _check_names(prompt=prompt, completion=completion)
        super().__init__(tokenizer, prompt, *shared)

    def _example(self, row: Row) -> _Example:
        prompt, completion = self.names
        _check_present(row, self.names)
        if not (holds_messages(row[prompt]) or holds_messages(row[completion])):
            return self._of_texts(row[prompt], [row[completion]])
        return self._of_messages(
            self._messages(row, prompt, "user"), [self._messages(row, completion, "assistant")], row
        )


class TokenizeAlpaca(_PromptStage):
    method = "tokenize_alpaca"
    names = ("instruction", "input", "output", "system", "history")

    def __init__(self, tokenizer: Any, *shared: Any) -> None:
        super().__init__(tokenizer, "instruction", *shared)

    def _example(self, row: Row) -> _Example:
        instruction, output = (_text(required(row, name), name) for name in ("instruction", "output"))
        context, system = (_text(row[name], name) if row.get(name) is not None else "" for name in ("input", "system"))
        history = plain(row.get("history"), str) or []
        if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
            raise RowError(f"column 'history' must hold pairs of a question and its answer, found {history!r:.60}")
        if not self.has_template:
            return self._of_texts(_alpaca_prompt(system, history, instruction, context), [output])
        turns = [("system", system)] if system else []
        turns += [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True)]
        turns += [("user", "\n".join(filter(None, (instruction, context)))), ("assistant", output)]
        messages = [{"role": role, "content": self._mended(text)} for role, text in turns]
        return self._of_messages(Conversation(messages[:-1]), [Conversation(messages[-1:])], row)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise RowError(f"column {name!r} must hold text, found {'null' if value is None else repr(value):.60}")
    return value


def _alpaca_prompt(system: str, history: list[list[str]], instruction: str, context: str) -> str:
    """The format that Alpaca was trained in, word for word, since models and evaluations expect it."""
    paired = ", paired with an input that provides further context" if context else ""
    opening = f"Below is an instruction that describes a task{paired}. "
    blocks = [system or f"{opening}Write a response that appropriately completes the request."]
    blocks += [f"### Instruction:\n{question}\n\n### Response:\n{answer}" for question, answer in history]
    blocks += [f"### Instruction:\n{instruction}", *([f"### Input:\n{context}"] if context else []), "### Response:\n"]
    return "\n\n".join(blocks)


_QUESTIONS = ("question", "instruction", "query", "input")


class TokenizePreference(_PromptStage):
    method = "tokenize_preference"
    prefixes = ("chosen_", "rejected_")

    def __init__(self, tokenizer: Any, prompt: str, chosen: str, rejected: str, *shared: Any) -> None:
        self.names = (*_check_names(prompt=prompt, chosen=chosen, rejected=rejected), "conversations", *_QUESTIONS)
        super().__init__(tokenizer, prompt, *shared)

    def _example(self, row: Row) -> _Example:
        name, sides = self.names[0], self.names[1:3]
        if name != "prompt":
            required(row, name)
        elif row.get(name) is None:
            name = "conversations"  # ShareGPT's spelling
        given = [*([name] if row.get(name) is not None else []), *sides]
        _check_present(row, given)
        if not any(holds_messages(row[each]) for each in given):
            chosen, rejected = (row[side] for side in sides)
            if name in given:
                return self._of_texts(row[name], [chosen, rejected])
            count = _common_start(chosen, rejected)
            example = self._of_texts(chosen[:count], [chosen[count:], rejected[count:]])
            questions = [row[other].strip() for other in _QUESTIONS if isinstance(row.get(other), str)]
            is_elsewhere = any(question not in chosen for question in questions)
            lacks_prompt = is_elsewhere or self.names[0] in row or not example.prompt.strip()
            return example._replace(omissions=("rows_without_prompt",) * lacks_prompt)
        answers = [self._messages(row, side, "assistant") for side in sides]
        if name in given:
            prompt = self._messages(row, name, "user")
            # Many data sets give the question as text, and again at the start of both answers.
            is_repeated = all(
                answer.messages[: len(prompt.messages)] == prompt.messages
                or (not holds_messages(row[name]) and answer.messages[0]["role"] in ("system", "user"))
                for answer in answers
            )
            if not is_repeated:
                return self._of_messages(prompt, answers, row)
        if not (count := _common_start(answers[0].messages, answers[1].messages)):
            raise RowError(f"there is no column {self.names[0]!r}, and {sides[0]!r} and {sides[1]!r} begin differently")
        return self._of_messages(answers[0].cut(0, count), [answer.cut(count) for answer in answers], row)


def _common_start(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """The length of a prompt that is not given. It leaves each answer something, and a text its leading space."""
    for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            return at - 1 if at and chosen[at - 1] == " " else at
    return max(min(len(chosen), len(rejected)) - 1, 0)
