"""The members of a tar: ustar, pax and GNU.

`tarfile` takes a tar that is cut off between members, or has a damaged header, for one that has ended. It also spends
ten times as long on a header.
"""

from __future__ import annotations

import contextlib
import posixpath
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ..extend import DamagedFile, DataError, SourceFile, lazy, open_content

BLOCK = 512
FILE, HARD_LINK, SYMLINK, SPARSE, SPECIAL = "file", "hard link", "symbolic link", "sparse file", "special file"

_ZEROS = bytes(BLOCK)
_KINDS = {b"0": FILE, b"\0": FILE, b"7": FILE, b"1": HARD_LINK, b"2": SYMLINK, b"S": SPARSE}
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")
_FOLDERS = (b"5", b"D")
_ABOUT_THE_NEXT = (b"x", b"X", b"L", b"K")
_ABOUT_THE_TAR = (b"g", b"V")
_PIECE_BYTES = 1 << 24
_MOST_ZEROS = 1 << 22  # no writer pads as much
_MOST_LINKS = 40
_ADLER = 65521


class Member(NamedTuple):
    name: str
    kind: str
    begin: int  # of its first header
    start: int  # of its data
    size: int
    target: str = ""  # of a link


@contextlib.contextmanager
def open_tar(file: SourceFile, offset: int = 0) -> Iterator[Tar]:
    """`offset` is where a member begins."""
    with open_content(file, offset) as content:
        yield Tar(file, content, offset)


class Tar:
    """An open tar. A compressed one can only be read forwards."""

    def __init__(self, file: SourceFile, content: BinaryIO, offset: int) -> None:
        self.file, self.is_plain = file, content.seekable()
        self._content, self._position = content, offset

    def read(self, start: int, size: int) -> bytes:
        """Short only at the end."""
        if start != self._position:
            self._go_to(start)
        data = self._content.read(size) if self.is_plain or size <= _PIECE_BYTES else b"".join(self._pieces(size))
        self._position += len(data)
        return data

    def _go_to(self, start: int) -> None:
        if self.is_plain:
            self._position = self._content.seek(start)
        else:
            self._position += sum(map(len, self._pieces(start - self._position)))

    def _pieces(self, size: int) -> Iterator[bytes]:
        """A header may claim any size, so room is made only for what has come."""
        while size > 0 and (piece := self._content.read(min(size, _PIECE_BYTES))):
            size -= len(piece)
            yield piece

    def data(self, member: Member) -> bytes:
        if len(data := self.read(member.start, member.size)) < member.size:
            raise self._cut_off(f"inside {member.name!r}")
        return data

    def _cut_off(self, where: str) -> DamagedFile:
        return DamagedFile(f"{self.file.path}: the tar is cut off {where}")

    def _damaged(self, offset: int, cause: str) -> DamagedFile:
        return DamagedFile(f"{self.file.path}: the tar is damaged at byte {offset}: {cause}")

    def members(self) -> Iterator[Member]:
        """All but folders, also of further tars that were joined to this one. Read a member's data before the next."""
        begin = offset = self._position
        extra: dict[bytes, bytes] = {}  # what earlier headers say of the next member, under pax's names
        last = None
        while True:
            header = self.read(offset, BLOCK)
            if header == _ZEROS and not extra:
                header, offset = self._after_end(offset)
                if not header:
                    return
                begin = offset
            if len(header) < BLOCK:
                raise self._ends_early(header, offset, last)
            try:
                _check(header)
                flag, size = header[156:157], _number(header[124:136])
                if flag in _ABOUT_THE_NEXT:
                    extra |= self._extension(flag, offset + BLOCK, size)
                elif b"size" in extra:
                    size = _unsigned(extra[b"size"], 10)
            except DataError:
                raise
            except ValueError as error:
                if not offset:
                    raise DamagedFile(f"{self.file.path}: not a tar: it begins with {header[:16]!r}") from None
                raise self._damaged(offset, f"{error}" + (f", after {last.name!r}" if last else "")) from None
            start, size = offset + BLOCK, 0 if flag in _WITHOUT_DATA else size
            if flag == b"S" and header[482]:  # the map of its holes goes on in further blocks
                while self.read(start, BLOCK)[504:505].strip(b"\0"):
                    start += BLOCK
                start += BLOCK
            offset = start + size + -size % BLOCK
            if flag in _ABOUT_THE_NEXT:
                continue
            if flag not in _ABOUT_THE_TAR:
                last = _member(header, flag, extra, begin, start, size)
                if flag not in _FOLDERS and not last.name.endswith("/"):
                    yield last
            begin, extra = offset, {}

    def _ends_early(self, header: bytes, offset: int, last: Member | None) -> DamagedFile:
        end = self.file.size if self.is_plain else self._position
        if last and end < last.start + last.size:
            return self._cut_off(f"inside {last.name!r}")
        if not offset and header:
            return DamagedFile(f"{self.file.path}: not a tar, or cut off: it has only {len(header)} bytes")
        return self._cut_off(f"after {last.name!r}: its end marker is missing" if last else "before its first member")

    def _after_end(self, end: int) -> tuple[bytes, int]:
        """The first header of the next tar and its offset, past the zeros from `end` on."""
        offset = end + BLOCK
        while (header := self.read(offset, BLOCK)) and not header.strip(b"\0"):
            if (offset := offset + BLOCK) - end > _MOST_ZEROS:
                raise self._damaged(end, "megabytes of zeros follow, as in a download that was not finished")
        if header and offset == end + BLOCK:
            raise self._damaged(end, "a header is blank")
        return header, offset

    def _extension(self, flag: bytes, start: int, size: int) -> dict[bytes, bytes]:
        if size > _PIECE_BYTES:
            raise ValueError(f"a header has {size} bytes")
        if len(data := self.read(start, size)) < size:
            raise self._cut_off(f"inside the header at byte {start - BLOCK}")
        if flag in b"LK":
            return {b"path" if flag == b"L" else b"linkpath": data.partition(b"\0")[0]}
        return _pax_records(data)

    def linked(self, link: Member) -> Member | None:
        """The member of this plain tar that a link leads to."""
        member = link
        for _ in range(_MOST_LINKS):
            folder = posixpath.dirname(member.name) if member.kind == SYMLINK else ""
            named = self._by_name.get(posixpath.normpath(posixpath.join(folder, member.target)), [])
            earlier = [each for each in named if each.begin < member.begin]
            if not (found := earlier[-1:] or named[: member.kind == SYMLINK]):
                return None
            if (member := found[0]).kind not in (HARD_LINK, SYMLINK):
                return member
        return None

    @lazy
    def _by_name(self) -> dict[str, list[Member]]:
        found: dict[str, list[Member]] = {}
        with open_tar(self.file) as again, contextlib.suppress(DamagedFile):  # raised where this reading reaches it
            for member in again.members():
                if member.start + member.size <= self.file.size:
                    found.setdefault(posixpath.normpath(member.name), []).append(member)
        return found


class Window:
    """A member of a plain tar as a file of its own."""

    def __init__(self, tar: Tar, member: Member) -> None:
        self._tar, self._start, self._size, self._position = tar, member.start, member.size, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise ValueError("cannot seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        if (left := self._size - self._position) <= 0:
            return b""
        data = self._tar.read(self._start + self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data


def _check(header: bytes) -> None:
    """The checksum is the sum of the bytes, with spaces in its own place. Adler's lower half is such a sum."""
    stated, own = _number(header[148:156]), sum(header[148:156]) - 8 * ord(" ")
    if ((zlib.adler32(header, 0) & 0xFFFF) - own - stated) % _ADLER == 0 and stated:
        return
    if not stated or stated != sum(byte - 256 * (byte > 127) for byte in header) - own:  # old tars sum signed bytes
        raise ValueError("a header's checksum is wrong")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for sizes from 8 GiB
        return int.from_bytes(field[1:], "big")
    return _unsigned(field.partition(b"\0")[0].strip() or b"0", 8)


def _unsigned(digits: bytes, base: int) -> int:
    try:
        if digits.isdigit():
            return int(digits, base)
    except ValueError:
        pass
    raise ValueError(f"a header has {digits[:20]!r} in place of a number")


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is its length, a space, name=value and a line end."""
    records, at = {}, 0
    while at < len(data) and data[at]:
        digits = data[at : at + 20].partition(b" ")[0]
        stop = at + _unsigned(digits, 10)
        name, equals, value = data[at + len(digits) + 1 : stop].partition(b"=")
        if not equals or stop > len(data) or not value.endswith(b"\n"):
            raise ValueError("a pax header is malformed")
        records[name], at = value[:-1], stop
    return records


def _member(header: bytes, flag: bytes, extra: dict[bytes, bytes], begin: int, start: int, size: int) -> Member:
    name, kind = header[:100].partition(b"\0")[0], _KINDS.get(flag, SPECIAL)
    if header[345] and header[257:263] == b"ustar\0":  # GNU keeps times there
        name = header[345:500].partition(b"\0")[0] + b"/" + name
    if extra:
        name = extra.get(b"GNU.sparse.name") or extra.get(b"path") or name
        kind = SPARSE if b"GNU.sparse.size" in extra or b"GNU.sparse.realsize" in extra else kind
    target = "" if kind == FILE else as_text(extra.get(b"linkpath") or header[157:257].partition(b"\0")[0])
    return Member(as_text(name), kind, begin, start, size, target)


def as_text(name: bytes) -> str:
    """Bytes that are not UTF-8 become surrogates, as in `tarfile`, so that different names stay different."""
    return name.decode("utf-8", "surrogateescape")
