"""`Transcriber`: a conversation's text and the spans to train, checked against what the conversation says."""

from __future__ import annotations

import contextlib
import functools
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from ...core.errors import RowError
from ...core.node import lazy
from .marks import CONTROL, Marked, Piece, rewritten
from .spelling import REASONING, ROLES, Conversation, Message
from .template import Span, Template
from .turns import Framing, Turns

_STAND_IN = "x"
_LAYOUTS = 4096

Shape = tuple[Any, ...]
"""The messages of a conversation, each as pairs of a field and its value, with a stand-in for every piece."""


class Transcript(NamedTuple):
    text: str
    spans: list[Span]  # in order, and apart
    omissions: tuple[str, ...] = ()  # the kinds of counts for what the template has left out


class _Layout(NamedTuple):
    """What a template makes of every conversation of one shape, unless it looks at the words."""

    literals: list[str]  # the text before, between and behind the pieces
    pieces: list[int]
    bounds: list[tuple[int, int]]  # of the spans: how many pieces come before, and how many other characters
    omissions: tuple[str, ...]

    def filled(self, texts: list[str]) -> Transcript:
        shown = [texts[piece] for piece in self.pieces]
        parts = [""] * (2 * len(shown) + 1)
        parts[::2], parts[1::2] = self.literals, shown
        sizes = [0, *accumulate(map(len, shown))]
        bounds = [sizes[count] + others for count, others in self.bounds]
        return Transcript("".join(parts), list(zip(bounds[::2], bounds[1::2], strict=True)), self.omissions)


class Transcriber:
    """Finding the spans takes several renderings, so it is done once for each shape of conversation.

    A row is still rendered by the template itself, and the layout is used only if it gives that very text.
    """

    def __init__(self, template: Template) -> None:
        self.template = template
        self._layout = functools.lru_cache(_LAYOUTS)(self._make_layout)

    @lazy
    def framing(self) -> Framing:
        return Framing.of(self.template)

    def __call__(self, conversation: Conversation, trained: tuple[int, ...], prompt: bool = False) -> Transcript:
        """`trained` are the numbers of the answers whose spans are wanted."""
        text = self.template.render(conversation.messages, conversation.tools, prompt)
        shaped = None if conversation.tools else _shape_of(conversation.messages)
        layout = shaped and self._layout(shaped[0], trained, prompt)
        if shaped and layout and (expected := layout.filled(shaped[1])).text == text:
            return expected
        return self._transcribed(Marked(self.template, conversation, prompt, text), trained)

    def _make_layout(self, shape: Shape, trained: tuple[int, ...], prompt: bool) -> _Layout | None:
        messages = [dict(fields) for fields in shape]
        try:
            marked = Marked(self.template, Conversation(messages), prompt, self.template.render(messages, None, prompt))
            text, spans, omissions = self._transcribed(marked, trained)
        except RowError:  # the row itself decides
            return None
        places = marked.whole.places
        stops = [place.stop for place in places]
        literals = [text[a:b] for a, b in zip([0, *stops], [*(place.start for place in places), None], strict=True)]
        counted = [(bisect_right(stops, bound), bound) for span in spans for bound in span]
        bounds = [(count, bound - count * len(_STAND_IN)) for count, bound in counted]
        return _Layout(literals, [place.piece for place in places], bounds, omissions)

    def _transcribed(self, marked: Marked, trained: tuple[int, ...]) -> Transcript:
        omissions = list(dict.fromkeys(_omissions(marked)))
        spans = _merged(self._spans(marked, trained))
        ends = [place.stop for place in marked.whole.places if marked.pieces[place.piece].message in trained]
        if self.template.has_markers and not all(any(start < end <= stop for start, stop in spans) for end in ends):
            omissions.append("rows_with_unmarked_answers")
        return Transcript(marked.whole.text, spans, tuple(omissions))

    def _spans(self, marked: Marked, trained: tuple[int, ...]) -> list[Span]:
        generated = None
        if self.template.has_markers:
            generated = self.template.generated(marked.messages, marked.tools, marked.prompt, marked.whole.text)
            if trained == Conversation(marked.messages).answers():
                return generated
        if not trained:
            return []
        turns = Turns(marked, self.framing)
        found = [span for number in trained for span in turns.spans(number)]
        if generated is None:
            return found
        return [(start, stop) for start, stop in generated if any(start < end and at < stop for at, end in found)]


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        elif start < stop:
            merged.append((start, stop))
    return merged


def _shape_of(messages: list[Message]) -> tuple[Shape, list[str]] | None:
    """The shape and the pieces of a conversation that holds nothing but text."""
    shape: list[Any] = []
    texts: list[str] = []

    def stand_in(piece: Piece) -> str:
        texts.append(piece.text)
        return _STAND_IN

    for message in messages:
        if type(content := message["content"]) is not str:
            return None
        if len(message) == 2 and content and content == content.strip() and not _has_control(content):
            shape.append((("role", message["role"]), ("content", _STAND_IN)))
            texts.append(content)
        elif all(type(value) is str for value in message.values()) and sum(name in message for name in REASONING) < 2:
            shape.append(tuple(rewritten([message], stand_in)[0].items()))
        else:
            return None
    return tuple(shape), texts


def _has_control(text: str) -> bool:
    return ("<" in text or "/" in text) and CONTROL.search(text) is not None


def _omissions(marked: Marked) -> Iterator[str]:
    """What the template has left out, as kinds of counts. A text that is lost for no known reason is an error."""
    messages, placed = marked.messages, {place.piece for place in marked.whole.places}
    answers = Conversation(messages).answers()
    for index, (number, kind, text) in enumerate(marked.pieces):
        if index in placed:
            continue
        role = messages[number]["role"]
        if kind == "call":
            yield "rows_with_unrendered_calls"
        elif kind == "reasoning":
            if number == len(messages) - 1:
                yield "rows_with_unrendered_reasoning"
        elif role == "system" and answers and _is_shown(marked, index, answers[-1], True):
            yield "rows_with_unrendered_system"  # Mistral's puts it into a question only while that is the last message
        elif "tool_calls" in messages[number] and _is_shown(marked, index, number + 1, False):
            yield "rows_with_unrendered_call_text"  # gpt-oss takes it for reasoning, and so drops it later
        else:
            raise RowError(
                f"the chat template lost or changed the text of message {number}, of role {role!r}: {text!r:.60}. "
                "Pass a chat_template that renders such messages, or rewrite them in a map()"
            )
    if any(message["role"] not in ROLES for message in messages):
        yield "rows_with_unknown_roles"
    if marked.tools and not _shows_tools(marked):
        yield "rows_with_unrendered_tools"


def _is_shown(marked: Marked, piece: int, count: int, prompt: bool) -> bool:
    with contextlib.suppress(RowError):
        return marked.first(count, prompt).after(piece) is not None
    return False


def _shows_tools(marked: Marked) -> bool:
    functions = [tool.get("function") for tool in marked.tools or () if isinstance(tool, dict)]
    names = [str(function.get("name", "")) for function in functions if isinstance(function, dict)]
    return marked.template.reads_tools and all(name in marked.whole.text for name in names)
