"""Where a template puts each text of a conversation.

The conversation is rendered once more with a numbered mark behind each text. Nothing is searched for by its words, so
a message may repeat another or quote the template.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from .spelling import REASONING, Conversation, Message
from .template import Template

CONTROL = re.compile(r"(</?think>|</?tool_response>|<\|channel>thought|<channel\|>|/(?:no_?)?think\b)")
"""Words in a message that are addressed to the template, which may act on them or remove them."""
_ENDS_REASONING = ("</think>", "<channel|>")
_CONTEXT = 12


class Piece(NamedTuple):
    """A text that a template should copy whole. It neither begins nor ends with white space."""

    message: int
    kind: str  # "content", "reasoning", or "call" for the name of a tool that is called
    text: str


class Place(NamedTuple):
    piece: int
    start: int
    stop: int


class Rendering(NamedTuple):
    text: str
    places: list[Place]  # in the order of the text

    def after(self, piece: int) -> str | None:
        """All that follows the piece's last place, or None if it has none."""
        return next((self.text[place.stop :] for place in reversed(self.places) if place.piece == piece), None)

    def gap(self, index: int) -> str:
        """The text between place `index` and the next."""
        stop = self.places[index + 1].start if index + 1 < len(self.places) else len(self.text)
        return self.text[self.places[index].stop : stop]


def rewritten(messages: list[Message], replace: Callable[[Piece], str]) -> list[Message]:
    """The messages with `replace(piece)` for each of their pieces."""

    def rewrite(text: str, number: int, kind: str, may_reason: bool = False) -> str:
        parts = CONTROL.split(text)
        reasons = max((at for at, part in enumerate(parts) if may_reason and part in _ENDS_REASONING), default=0)
        for at in range(0, len(parts), 2):
            if core := parts[at].strip():
                piece = Piece(number, "reasoning" if at < reasons else kind, core)
                parts[at] = parts[at].replace(core, replace(piece), 1)
        return "".join(parts)

    copies = []
    for number, message in enumerate(messages):
        copy, content, answers = dict(message), message["content"], message["role"] == "assistant"
        thoughts = {name: message[name] for name in REASONING if isinstance(message.get(name), str)}
        marked = {text: rewrite(text, number, "reasoning") for text in dict.fromkeys(thoughts.values())}
        copy |= {name: marked[text] for name, text in thoughts.items()}
        if isinstance(content, str):
            copy["content"] = rewrite(content, number, "content", answers)
        elif isinstance(content, list):
            copy["content"] = [
                part | {"text": rewrite(part["text"], number, "content", answers)} if _is_text(part) else part
                for part in content
            ]
        if "tool_calls" in message:
            copy["tool_calls"] = [
                call
                | {"function": call["function"] | {"name": replace(Piece(number, "call", call["function"]["name"]))}}
                for call in message["tool_calls"]
            ]
        copies.append(copy)
    return copies


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


class Marked:
    """A conversation and its `text`, with the places of its pieces in that, or in the text of its first messages."""

    def __init__(self, template: Template, conversation: Conversation, prompt: bool, text: str) -> None:
        self.template, self.messages, self.tools, self.prompt = (
            template,
            conversation.messages,
            conversation.tools,
            prompt,
        )
        self.pieces: list[Piece] = []
        self._sign = "~73"  # digits pass through JSON and changes of case
        while self._sign in text:
            self._sign += "01"
        self._mark = re.compile(rf"{self._sign}_(\d+)~")
        self._marked = rewritten(self.messages, self._with_mark)
        self._renderings: dict[tuple[int, bool], Rendering] = {}
        whole = self._read(template.render(self._marked, self.tools, prompt))
        self._is_disturbed = whole.text != text  # the template looks at a text's end, its length or the like
        self.whole = self._renderings[len(self.messages), prompt] = _carried_over(whole, text)

    def _with_mark(self, piece: Piece) -> str:
        self.pieces.append(piece)
        return f"{piece.text}{self._sign}_{len(self.pieces) - 1}~"

    def first(self, count: int, prompt: bool) -> Rendering:
        """Of the first `count` messages."""
        if (count, prompt) not in self._renderings:
            found = self._read(self.template.render(self._marked[:count], self.tools, prompt))
            if self._is_disturbed:
                found = _carried_over(found, self.template.render(self.messages[:count], self.tools, prompt))
            self._renderings[count, prompt] = found
        return self._renderings[count, prompt]

    def _read(self, marked: str) -> Rendering:
        """A piece has a place where its mark follows its text, as it is or escaped for JSON."""
        parts = self._mark.split(marked)
        places, at, called = [], 0, set()
        for before, number in zip(parts[::2], map(int, parts[1::2]), strict=False):
            at += len(before)
            if number >= len(self.pieces) or number in called:  # a tool's name may be repeated above its result
                continue
            piece = self.pieces[number]
            forms = (
                piece.text if ascii is None else json.dumps(piece.text, ensure_ascii=ascii)[1:-1]
                for ascii in (None, False, True)
            )
            if (shown := next((form for form in forms if before.endswith(form)), None)) is not None:
                places.append(Place(number, at - len(shown), at))
                if piece.kind == "call":
                    called.add(number)
        return Rendering("".join(parts[::2]), places)


def _carried_over(found: Rendering, text: str) -> Rendering:
    """The places in `text`, from a rendering that the marks have changed: the nth occurrence there is the nth here."""
    if found.text == text:
        return found
    places: list[Place] = []
    for piece, start, stop in found.places:
        for before, behind in ((_CONTEXT, _CONTEXT), (_CONTEXT, 0), (0, _CONTEXT), (0, 0)):
            first = max(start - before, 0)
            there, here = (_occurrences(found.text[first : stop + behind], each) for each in (found.text, text))
            if len(there) == len(here):
                shift = here[there.index(first)] - first
                if not places or places[-1].stop <= start + shift:
                    places.append(Place(piece, start + shift, stop + shift))
                    break
    return Rendering(text, places)


def _occurrences(needle: str, text: str) -> list[int]:
    found, at = [], -1
    while (at := text.find(needle, at + 1)) >= 0:
        found.append(at)
    return found
