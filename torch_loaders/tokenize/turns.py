"""Finding the assistant's turns in a rendered conversation, for templates that do not mark them."""

from __future__ import annotations

from collections.abc import Callable
from os.path import commonprefix
from typing import Any

Message = dict[str, Any]
Render = Callable[[list[Message], bool], str]
"""The text of some messages; if the flag is set, followed by the prompt for an answer."""


class UnknownTurns(ValueError):
    def __init__(self, number: int, reason: str) -> None:
        super().__init__(
            f"cannot tell where the chat template puts message {number}, the assistant's: {reason}. Pass a "
            "chat_template that has {% generation %} and {% endgeneration %} around the assistant's turns"
        )


def assistant_spans(messages: list[Message], text: str, render: Render) -> list[tuple[int, int]]:
    """For each answer, the characters of `text` that a model writes after its prompt, up to the end of the turn."""
    return [
        _span(messages, number, text, render)
        for number, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def _span(messages: list[Message], number: int, text: str, render: Render) -> tuple[int, int]:
    content = messages[number].get("content")
    content = content.strip() if isinstance(content, str) else ""
    through = text if number == len(messages) - 1 else render(messages[: number + 1], False)
    if number:
        prompt = render(messages[:number], True)
        if not text.startswith(prompt.rstrip()):
            raise UnknownTurns(number, "it renders the messages before it differently once that message follows")
        start = len(prompt if text.startswith(prompt) else prompt.rstrip())
    elif content and through.count(content) == 1:  # no prompt can be rendered for an opening message
        start = through.index(content)
    else:
        raise UnknownTurns(number, "it opens the conversation")
    # A template may drop the reasoning of earlier answers, so their last line has to do as evidence.
    evidence = content.rpartition("\n")[2].rpartition("</think>")[2].strip()
    if evidence not in through[start:]:
        raise UnknownTurns(number, "its content does not follow the prompt")
    if text.startswith(through):
        return start, len(through)
    # The template treats a conversation's last turn specially. The turn ends with the words that close it both ways.
    answer = content.rpartition("</think>")[2].strip()
    if not answer or not text[start:].lstrip().startswith(answer):
        raise UnknownTurns(number, "it is rendered differently once more messages follow")
    stop = text.index(answer, start) + len(answer)
    closing = through[through.rindex(evidence) + len(evidence) :]
    return start, stop + len(commonprefix([closing, text[stop:]]))  # noqa: RUF071 (by character is meant)
