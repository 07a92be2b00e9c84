"""Writing files so that neither a kill, a full disk nor later damage can be mistaken for content."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from ..core.errors import LoaderError

_DISK_FAULTS = ("ENOSPC", "EDQUOT", "EFBIG", "EROFS", "EACCES", "EPERM", "ENOTDIR", "EEXIST", "ENOLCK")
_JSON_HEAD = b'{"xxh3":"%s","content":'


class CannotWrite(LoaderError):
    pass


@contextlib.contextmanager
def writing(what: str, remedy: str) -> Iterator[None]:
    """Turns a full or read-only disk into an error that says so."""
    try:
        yield
    except OSError as error:
        # An error with notes comes from a user's function.
        if errno.errorcode.get(error.errno or 0) not in _DISK_FAULTS or hasattr(error, "__notes__"):
            raise
        raise CannotWrite(f"cannot write {what}: {error.strerror}. {remedy}") from error


@contextlib.contextmanager
def drafting(draft: Path) -> Iterator[Path]:
    """A draft is a file that is renamed once it is complete. If the block does not rename it, it is removed."""
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with drafting(path.with_suffix(f".{uuid.uuid4().hex}.tmp")) as draft:
        draft.write_bytes(data)
        os.replace(draft, path)


def dump_checked(content: Any) -> bytes:
    """JSON that carries its own checksum."""
    text = json.dumps(content, separators=(",", ":")).encode()
    return _JSON_HEAD % xxhash.xxh3_64_hexdigest(text).encode() + text + b"}"


def load_checked(data: bytes) -> Any:
    """None if the data is damaged."""
    text = data.rstrip()[len(_JSON_HEAD % bytes(16)) : -1]
    return json.loads(text) if data.startswith(_JSON_HEAD % xxhash.xxh3_64_hexdigest(text).encode()) else None


def read_checked(path: Path) -> Any:
    """None if the file is absent or damaged: all that a cache holds can be made again."""
    try:
        return load_checked(path.read_bytes())
    except OSError:
        return None


def write_if_possible(path: Path, content: Any) -> None:
    """Checked JSON that only spares later work, so that a read-only folder can do without it."""
    with contextlib.suppress(OSError):
        write_atomically(path, dump_checked(content))
