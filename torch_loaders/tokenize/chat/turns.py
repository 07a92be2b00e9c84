"""Where an answer begins and ends, in a template without `{% generation %}` markers.

It begins behind the generation prompt, as far as the text agrees with that, and ends with what closes its turn. Both
are measured from the nearest piece of a message, so it does not matter what the template does to earlier turns.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...core.errors import RowError
from .marks import CONTROL, Marked, Rendering
from .spelling import Conversation
from .template import Span, Template

_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_UNIT = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_CLOSING_TAG = re.compile(rf"\s*(?:{_TAG})(\s*)")


class UnknownTurn(RowError):
    def __init__(self, number: int, reason: str) -> None:
        super().__init__(
            f"cannot tell where the chat template puts message {number}, the assistant's: {reason}. Pass a "
            "chat_template that has {% generation %} and {% endgeneration %} around the assistant's turns"
        )


def _shared(expected: str, found: str) -> int:
    """The length of the common start, in whole tags and words: `<|end|>` and `<|user|>` share nothing."""
    if found.startswith(expected):
        return len(expected)
    pairs = zip(_UNIT.finditer(expected), _UNIT.finditer(found), strict=False)
    return next((one.start() for one, other in pairs if one[0] != other[0]), min(len(expected), len(found)))


class Framing(NamedTuple):
    """What a template writes around a plain answer."""

    header: str = ""  # announces every answer
    unprompted: str = ""  # the header, where the generation prompt lacks it
    closer: str = ""  # ends an answer that a question follows
    closes: bool = True  # if not, a model stops by writing the tag that opens the next turn
    epilogue: str = ""  # follows the closer at the end of the text, such as an EOS token
    trailer: str = ""  # a generation prompt that is written though none was asked for
    prompt_fits: bool = True
    prefills: bool = True  # the generation prompt goes on behind the header, as with <think>

    @classmethod
    def of(cls, template: Template) -> Framing:
        turns = [{"role": role, "content": f"Turn {n}"} for n, role in enumerate(["user", "assistant"] * 2)]
        for opening in ([], [{"role": "system", "content": ""}]):  # some insist on a system message
            with contextlib.suppress(RowError):
                probe = template.fitted(Conversation([*opening, *turns]))
                marked = Marked(template, probe, False, template.render(probe.messages))
                if [place.piece for place in marked.whole.places] == [0, 1, 2, 3]:
                    return cls._measured(marked, len(opening))
        return cls()

    @classmethod
    def _measured(cls, marked: Marked, skipped: int) -> Framing:
        asked, unasked = (marked.first(skipped + 1, prompt).after(0) or "" for prompt in (True, False))
        tail, gap = marked.first(skipped + 2, False).after(1) or "", marked.whole.gap(1)
        before_earlier, before_last = marked.whole.gap(0), marked.whole.gap(2)
        always = before_earlier[: _shared(before_earlier, before_last)]
        asked, unasked = _without_remark(asked, unasked, always)
        prompt_at, reach = _shared(asked, unasked), _shared(asked, always)
        has_prompt = prompt_at < len(asked)
        unprompted = "" if has_prompt else always[reach:]
        header = CONTROL.split(asked[prompt_at:reach] + unprompted)[0]
        if not header.strip():
            header = ["", *re.findall(_TAG, CONTROL.split(asked[:reach])[0])][-1]
        last_reach = _shared(asked, before_last)
        fits = not has_prompt or last_reach > prompt_at or not CONTROL.sub("", before_last[last_reach:]).strip()
        prefills = not (header.strip() and (asked + unprompted).endswith(header))
        trailer = ""
        if not has_prompt and tail.endswith(asked) and (tag := _CLOSING_TAG.match(asked)):
            trailer = asked[tag.end() :]
            tail = tail.removesuffix(trailer)
        closer = tail[: _shared(tail, gap)]
        if closer.strip() or (closer and closer == tail):
            return cls(header, unprompted, closer, True, tail[len(closer) :], trailer, fits, prefills)
        return cls(header, unprompted, gap[: _tag_end(gap, 0, bool(tail))], bool(tail), "", trailer, fits, prefills)


def _without_remark(asked: str, unasked: str, answered: str) -> tuple[str, str]:
    """The first two of these endings of a question, without what a template adds to it while it is the last message."""
    common = asked[: _shared(asked, unasked)]
    if common[: _shared(common, answered)].strip():
        return asked, unasked
    size = next(at for at in range(len(common) + 1) if answered.startswith(common[at:]))
    return asked[size:], unasked[size:]


def _tag_end(text: str, at: int, with_space: bool) -> int:
    tag = _CLOSING_TAG.match(text, at)
    return at if tag is None else tag.end() if with_space else tag.start(1)


class Turns:
    """The answers of one conversation."""

    def __init__(self, marked: Marked, framing: Framing) -> None:
        self.marked, self.framing = marked, framing
        self.text, self.places = marked.whole
        self.owners = [marked.pieces[place.piece].message for place in self.places]

    def spans(self, number: int) -> list[Span]:
        """What the model writes of message `number`: one span, or two if a tool's result stands in between."""
        if not self.framing.prompt_fits:
            raise UnknownTurn(number, "it does not follow the generation prompt")
        if "tool_responses" in self.marked.messages[number]:
            raise UnknownTurn(number, "it holds the results of tools, which should be messages of their own")
        if not (runs := list(self._runs(number))):
            return self._blank(number)
        first = runs[0][0]
        if any(
            self._is_turn(at) and (owner > number) != (at > first)
            for at, owner in enumerate(self.owners)
            if owner != number
        ):
            raise UnknownTurn(number, "the messages are not rendered in their order")
        if (start := self._start(number, first - 1, blank=False)) is None:
            raise UnknownTurn(number, "it does not follow the generation prompt")
        starts = [start, *(self.places[first].start for first, _ in runs[1:])]
        return [(start, self._stop(number, last)) for start, (_, last) in zip(starts, runs, strict=True)]

    def _is_turn(self, index: int) -> bool:
        """Whether this place is of a message that stays where it is in the conversation."""
        return self.marked.messages[self.owners[index]]["role"] in ("user", "assistant")

    def _runs(self, number: int) -> Iterator[tuple[int, int]]:
        """The first and last place of each stretch of the text that belongs to the message."""
        own = [index for index, owner in enumerate(self.owners) if owner == number]
        is_call = {index: self.marked.pieces[self.places[index].piece].kind == "call" for index in own}
        has_result = any(message["role"] == "tool" for message in self.marked.messages[number + 1 : number + 2])
        first = 0
        for at, index in enumerate(own):
            if index + 1 not in is_call or (has_result and is_call[index] and not is_call[index + 1]):
                yield own[first], index
                first = at + 1

    def _gap(self, index: int) -> Span:
        """What lies between place `index`, which is -1 for the start of the text, and the next."""
        start = self.places[index].stop if index >= 0 else 0
        return start, self.places[index + 1].start if index + 1 < len(self.places) else len(self.text)

    def _first(self, count: int, prompt: bool) -> Rendering | None:
        with contextlib.suppress(RowError):  # a template may refuse the beginning of a conversation that it takes
            return self.marked.first(count, prompt) if count else None
        return None

    def _start(self, number: int, before: int, blank: bool) -> int | None:
        """Where the generation prompt ends, in the gap behind place `before`."""
        (start, stop), header = self._gap(before), self.framing.header
        gap = self.text[start:stop]
        follows = before >= 0 and self.owners[before] == number - 1
        if follows and not (blank or self.framing.prefills) and gap.count(header) == 1:  # which spares a rendering
            return start + gap.index(header) + len(header)
        if (asked := self._first(number, True)) is None:
            at = gap.rfind(header) if header else -1
            return start + at + len(header) if at >= 0 else None if blank else stop
        lead = asked.after(self.places[before].piece) if before >= 0 else None
        lead = (asked.text if lead is None else lead) + self.framing.unprompted
        agreed, header_at = _shared(lead, gap), lead.rfind(header) if header else -1
        if header_at < 0:  # after a tool's result, the prompt may lack a header that the answer has
            return start + agreed + len(header) * gap.startswith(header, agreed)
        if agreed >= header_at + len(header):
            return start + agreed
        # The message before is closed in another way while it is the last.
        if (at := gap.find(header, min(agreed, header_at))) >= 0:
            return start + at + _shared(lead[header_at:], gap[at:])
        return start + agreed if agreed >= header_at and not blank else None  # a call may get no header, or another

    def _ends_text(self, number: int, last: int) -> bool:
        return number == len(self.marked.messages) - 1 and last == len(self.places) - 1 and not self.marked.prompt

    def _stop(self, number: int, last: int) -> int:
        """Where the turn ends, in the gap behind place `last`."""
        framing, (start, stop) = self.framing, self._gap(last)
        gap = self.text[start:stop]
        if self._ends_text(number, last):
            return start + len(gap.removesuffix(framing.trailer))
        ending = None if "tool_calls" in self.marked.messages[number] else self._closer_end(gap)
        if ending is not None:
            return start + ending
        alone = self._first(number + 1, False)
        own = [at for at, place in enumerate(alone.places if alone else ()) if place.piece == self.places[last].piece]
        if alone is None or not own:
            raise UnknownTurn(number, "it is not rendered when it ends the conversation")
        tail = alone.gap(own[-1]).removesuffix(framing.trailer).removesuffix(framing.epilogue)
        agreed = _shared(tail, gap)
        is_interrupted = own[-1] + 1 < len(alone.places) and number in self.owners[last + 1 :]  # by a tool's result
        is_open = tail[agreed:].strip() or is_interrupted or not framing.closes
        if is_open and not (framing.header and gap.startswith(framing.header, agreed)):  # the next tag ends the turn
            agreed = _tag_end(gap, agreed, framing.closes)
        return start + agreed

    def _closer_end(self, gap: str) -> int | None:
        closer = self.framing.closer
        at = gap.find(closer) if closer.strip() else -1
        return at + len(closer) if at >= 0 and not gap[:at].strip() else None

    def _blank(self, number: int) -> list[Span]:
        """An answer without text still teaches to end the turn, unless it is what remains of a tool call."""
        before = max((at for at, owner in enumerate(self.owners) if owner < number), default=-1)
        if "tool_calls" in self.marked.messages[number] or (start := self._start(number, before, blank=True)) is None:
            return []
        gap, closer = self.text[start : self._gap(before)[1]], self.framing.closer
        if self._ends_text(number, before):
            return [(start, start + len(gap.removesuffix(self.framing.trailer)))]
        return [(start, start + gap.index(closer) + len(closer))] if closer in gap else []
