"""JSON that is not one value a line: one big array, or indented objects one after another. Read without loading it."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...io import compression, text_file
from ...io.compression import Damaged
from ...io.text_file import TextFile, over_limit
from .rows import explain

_ARRAY = re.compile(rb"\s*\[\s*(?:\{|\]\s*\Z)")
_INDENTED = re.compile(rb'\s*\{[ \t\r]*\n\s*"')
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()
_LONGEST_TOKEN = 16  # an error this close to the end may only be a word or an escape that the next piece completes


class Value(NamedTuple):
    value: Any
    source: str  # undecodable bytes stand in it as `surrogateescape` leaves them
    line: int
    mark: list[int]  # of the first value that starts in the same piece of the file


def is_document(head: bytes) -> bool:
    return bool(_ARRAY.match(head) or _INDENTED.match(head))


class Document:
    """The values of a file that `is_document`. Bad JSON raises `Damaged`, as no line end shows where to go on."""

    def __init__(self, text: TextFile, mark: Any) -> None:
        self.text = text
        self.in_array = bool(_ARRAY.match(text.head))
        self.resumed = bool(mark)
        self.offset, text.line = text.start(mark)  # both describe `buffer[at]`
        self.pieces = text.pieces(self.offset)
        self.decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.damage: Damaged | None = None
        self.buffer = ""
        self.at = 0

    def __iter__(self) -> Iterator[Value]:
        if self.in_array and not self.resumed:
            self._peek()
            self._advance(self.at + 1)
        mark: list[int] = []
        while (next_char := self._peek()) and not (self.in_array and next_char == "]"):
            line = self.text.line
            if not mark or self.offset // compression.PIECE_BYTES > mark[0] // compression.PIECE_BYTES:
                mark = [self.offset, line]
            value, end = self._value()
            yield Value(value, self._advance(end), line, mark)
            if self.in_array and (next_char := self._peek()) not in ("]", ""):
                if next_char != ",":
                    raise Damaged(
                        f"invalid JSON: expected ',' or ']' in the array, found {next_char!r}", self.text.line
                    )
                self._advance(self.at + 1)
        if self.in_array:
            if not next_char:
                raise Damaged("the JSON array is cut off", self.text.line)
            self._advance(self.at + 1)
            if self._peek():
                cause = "more follows the JSON array: a file holds one array of objects, or one object a line"
                raise Damaged(cause, self.text.line)

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
                if type(value) is dict or end < len(self.buffer) - _LONGEST_TOKEN or not self._grow():
                    return value, end
            except json.JSONDecodeError as error:
                unfinished = error.pos >= len(self.buffer) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if not (unfinished and self._grow()):
                    if unfinished and self.damage:
                        raise self.damage from None
                    self._advance(error.pos)
                    raise Damaged(explain(error), self.text.line) from None
            except (ValueError, RecursionError) as error:
                raise Damaged(explain(error), self.text.line) from None

    def _grow(self) -> bool:
        """Double what is unread, so that a long value is parsed only a few times. False at the end of the file."""
        size = len(self.buffer) - self.at
        if size > text_file.MAX_LINE_BYTES:
            raise Damaged(f"the value is {over_limit()}", self.text.line)
        wanted = min(2 * size, text_file.MAX_LINE_BYTES)
        parts = []
        try:
            for piece in self.pieces:
                parts.append(self.decoder.decode(piece))
                size += len(parts[-1])
                if size > wanted:
                    break
            else:
                parts.append(self.decoder.decode(b"", final=True))
        except Damaged as error:  # the values before the damage come first
            self.damage = error
        if not any(parts):
            return False
        self.buffer, self.at = "".join([self.buffer[self.at :], *parts]), 0
        return True

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self.buffer, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.buffer):
                return self.buffer[self.at]
            if not self._grow():
                if self.damage:
                    raise self.damage
                return ""

    def _advance(self, end: int) -> str:
        passed = self.buffer[self.at : end]
        self.at = end
        self.text.line += passed.count("\n")
        self.offset += len(passed) if passed.isascii() else len(passed.encode(errors="surrogateescape"))
        return passed
