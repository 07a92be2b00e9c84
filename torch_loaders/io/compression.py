"""A file's content in pieces of bounded size, decompressed according to its first bytes."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any, BinaryIO

from isal import igzip_lib

PIECE_BYTES = 1 << 20
MAX_WINDOW_LOG = 31  # zstd's own maximum: 2 GiB
MAX_EXPANSION = 2000  # gzip cannot reach it, and real data does not come near
EXPANSION_FREE_BYTES = 256 << 20
MAGIC_BYTES = 10

_INPUT_BYTES = 1 << 18
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}


class Damaged(Exception):
    """The rest of the file cannot be read. `TextFormat` reports it, at `line` if that is known."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


def detect_codec(head: bytes) -> str | None:
    return next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)


def _decompressor(codec: str) -> Any:
    """For one member of a file. Python can be built without bz2 or lzma, so they are imported on demand."""
    if codec == "gzip":
        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
    if codec == "bzip2":
        return import_module("bz2").BZ2Decompressor()
    if codec == "xz":
        return import_module("lzma").LZMADecompressor(memlimit=1 << MAX_WINDOW_LOG)
    zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG})


def plain_pieces(raw: BinaryIO, offset: int = 0) -> Iterator[bytes]:
    """The bytes from `offset` on, cut at multiples of `PIECE_BYTES` wherever reading began."""
    raw.seek(offset)
    while piece := raw.read(PIECE_BYTES - offset % PIECE_BYTES):
        offset += len(piece)
        yield piece


def decompressed_pieces(raw: BinaryIO, codec: str) -> Iterator[bytes]:
    """The content of every member, `PIECE_BYTES` at a time. What precedes damage is yielded before it is raised."""
    parts: list[bytes] = []
    try:
        for part, ends_piece in _decompress(raw, codec):
            parts.append(part)
            if ends_piece:
                piece, parts = b"".join(parts), []
                yield piece
    except Damaged:
        if parts:
            yield b"".join(parts)
        raise
    if parts:
        yield b"".join(parts)


def _decompress(raw: BinaryIO, codec: str) -> Iterator[tuple[bytes, bool]]:
    """Decompressed bytes as they come, and whether they end at a multiple of `PIECE_BYTES`.

    `bz2.open` and `lzma.open` would take a damaged later member for trailing bytes, and end without an error.
    """
    raw.seek(0)
    produced, data = 0, b""
    while data := _next_member(raw, data, codec):
        member = _decompressor(codec)
        while not member.eof:
            data = data or (raw.read(_INPUT_BYTES) if member.needs_input else b"")
            starved = member.needs_input and not data
            try:
                part, data = member.decompress(data, PIECE_BYTES - produced % PIECE_BYTES), b""
            except Exception as error:  # each library has its own class
                if "memory" in repr(error).lower():
                    cause = f"the {codec} window is over the limit of 2 GiB, or does not fit in memory"
                    raise Damaged(f"{cause} ({error})") from error
                raise Damaged(f"the {codec} data is damaged ({error})") from error
            produced += len(part)
            if produced > max(EXPANSION_FREE_BYTES, MAX_EXPANSION * raw.tell()):
                raise Damaged(
                    f"the {codec} data expands over {MAX_EXPANSION} times, which is the limit; "
                    "if the file is sound, decompress it first"
                )
            if part:
                yield part, produced % PIECE_BYTES == 0
            elif starved and not member.eof:
                raise Damaged(f"the {codec} data is cut off")
        data = member.unused_data


def _next_member(raw: BinaryIO, data: bytes, codec: str) -> bytes:
    """Input that starts at the next member, past any zero padding; empty at the end of the file."""
    data = data.lstrip(b"\0")
    while len(data) < MAGIC_BYTES and (more := raw.read(_INPUT_BYTES)):
        data = (data + more).lstrip(b"\0")
    if data and detect_codec(data) != codec:
        raise Damaged(f"bytes that are not {codec} follow the compressed data")
    return data


def skip_bytes(pieces: Iterable[bytes], count: int) -> Iterator[bytes]:
    for piece in pieces:
        if count < len(piece):
            yield piece[count:]
        count = max(count - len(piece), 0)
    if count:
        raise Damaged("the file is shorter than the position to resume from")
