"""Leases tell `prune` what running processes need. They are locks of the operating system, so they die with them.

A lease is taken under the folder's gate, which `prune` holds alone. So either `prune` sees the lease, or it has
finished before the holder looks for its parts.
"""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .keys import hash_texts


def name_of_keys(keys: Sequence[str]) -> str:
    return hash_texts("\n".join(keys))


def _flock(descriptor: int, *flags: str) -> None:
    if sys.platform != "win32":  # which deletes no file that is mapped
        import fcntl

        fcntl.flock(descriptor, sum(getattr(fcntl, flag) for flag in flags))


def _open(path: Path) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:  # someone else's file can still be locked
        return os.open(path, os.O_RDONLY)


@contextlib.contextmanager
def gate(root: Path, alone: bool) -> Iterator[None]:
    descriptor = _open(root / "gate.lock")
    try:
        _flock(descriptor, "LOCK_EX" if alone else "LOCK_SH")
        yield
    finally:
        with contextlib.suppress(OSError):  # closing is not enough if another thread has forked meanwhile
            _flock(descriptor, "LOCK_UN")
        os.close(descriptor)


class Lease:
    """Holds `keys` for as long as it lives. Where it cannot be written, it holds nothing."""

    def __init__(self, root: Path, keys: Sequence[str]) -> None:
        path, text = root / "leases" / f"{name_of_keys(keys)}.lock", "\n".join(keys).encode()
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with gate(root, alone=False):
                descriptor = _open(path)
                weakref.finalize(self, os.close, descriptor)
                _flock(descriptor, "LOCK_SH")
                if os.read(descriptor, len(text)) != text:
                    os.lseek(descriptor, 0, os.SEEK_SET)
                    os.write(descriptor, text)  # every holder writes the same

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a worker is covered by its parent's


def leased(path: Path) -> list[str] | None:
    """The keys of a lease file, or None if nobody holds it."""
    descriptor = _open(path)
    try:
        _flock(descriptor, "LOCK_EX", "LOCK_NB")
    except BlockingIOError:
        return path.read_text(errors="replace").split()
    finally:
        os.close(descriptor)
    return None
