"""A file's content in pieces of bounded size, decompressed according to its first bytes."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

PIECE_BYTES = 1 << 20
MAX_WINDOW_LOG = 31  # zstd's own maximum: 2 GiB
MAX_EXPANSION = 2000  # gzip cannot reach it, and real data does not come near
EXPANSION_FREE_BYTES = 256 << 20
MAGIC_BYTES = 10

_INPUT_BYTES = 1 << 18


class Damaged(Exception):
    """The rest of the file cannot be read. Whoever counts lines turns this into a `DataError`."""


class Codec(NamedTuple):
    name: str
    magic: re.Pattern[bytes]
    start: Callable[[], Any]  # a decompressor for one member, with the interface of `bz2.BZ2Decompressor`


def _gzip() -> Any:
    from isal import igzip_lib

    return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG})


def _bzip2() -> Any:
    import bz2

    return bz2.BZ2Decompressor()


def _xz() -> Any:
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=1 << MAX_WINDOW_LOG)


_CODECS = (
    Codec("gzip", re.compile(rb"\x1f\x8b"), _gzip),
    Codec("zstd", re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _zstd),
    Codec("bzip2", re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)"), _bzip2),
    Codec("xz", re.compile(rb"\xfd7zXZ\x00"), _xz),
)


def detect_codec(head: bytes) -> Codec | None:
    return next((codec for codec in _CODECS if codec.magic.match(head)), None)


def plain_pieces(raw: BinaryIO, offset: int = 0) -> Iterator[bytes]:
    """The bytes from `offset` on, cut at multiples of `PIECE_BYTES` wherever reading began."""
    raw.seek(offset)
    while piece := raw.read(PIECE_BYTES - offset % PIECE_BYTES):
        offset += len(piece)
        yield piece


def inflated_pieces(raw: BinaryIO, codec: Codec) -> Iterator[bytes]:
    """The content of every member, `PIECE_BYTES` at a time. What precedes damage is yielded before it is raised."""
    parts: list[bytes] = []
    try:
        for part in _inflate(raw, codec):
            if part is None:
                piece, parts = b"".join(parts), []
                yield piece
            else:
                parts.append(part)
    except Damaged:
        if parts:
            yield b"".join(parts)
        raise
    if parts:
        yield b"".join(parts)


def _inflate(raw: BinaryIO, codec: Codec) -> Iterator[bytes | None]:
    """Decompressed bytes as they come, and None after every `PIECE_BYTES` of them."""
    raw.seek(0)
    produced = 0
    data = b""
    while data := _next_member(raw, data, codec):
        member = codec.start()
        while not member.eof:
            starved = False
            if member.needs_input and not data:
                data = raw.read(_INPUT_BYTES)
                starved = not data
            try:
                part = member.decompress(data, PIECE_BYTES - produced % PIECE_BYTES)
            except Exception as error:  # each library has its own class
                raise Damaged(_explain(codec, error)) from error
            data = b""
            if part:
                produced += len(part)
                if produced > EXPANSION_FREE_BYTES and produced > MAX_EXPANSION * raw.tell():
                    raise Damaged(
                        f"the {codec.name} data expands over {MAX_EXPANSION} times, which is the limit; "
                        "if the file is sound, decompress it first"
                    )
                yield part
                if produced % PIECE_BYTES == 0:
                    yield None
            elif starved and not member.eof:
                raise Damaged(f"the {codec.name} data is cut off")
        data = member.unused_data


def _next_member(raw: BinaryIO, data: bytes, codec: Codec) -> bytes:
    """Input that starts at the next member, past any zero padding; empty at the end of the file."""
    data = data.lstrip(b"\0")
    while len(data) < MAGIC_BYTES and (more := raw.read(_INPUT_BYTES)):
        data = (data + more).lstrip(b"\0")
    if data and not codec.magic.match(data):
        raise Damaged(f"bytes that are not {codec.name} follow the compressed data")
    return data


def _explain(codec: Codec, error: Exception) -> str:
    if isinstance(error, MemoryError) or re.search("memory", str(error), re.IGNORECASE):
        return f"the {codec.name} window is over the limit of 2 GiB, or does not fit in memory ({error})"
    return f"the {codec.name} data is damaged ({error})"


def skip_bytes(pieces: Iterable[bytes], count: int) -> Iterator[bytes]:
    for piece in pieces:
        if count < len(piece):
            yield piece[count:]
        count = max(count - len(piece), 0)
    if count:
        raise Damaged("the file is shorter than the position to resume from")
