"""Messages between a worker and its parent: small ones through a socket, large ones through shared memory."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import tempfile
from itertools import accumulate
from multiprocessing import reduction
from typing import Any

import numpy as np

_HEADER = struct.Struct("<4q")  # messages received so far, offset in shared memory, parts, bytes
_IN_SOCKET = -1
_SHARED_FROM = 32 << 10
_ALIGNMENT = 64


class Channel:
    """One end. One thread at a time may send, and one receive.

    The shared memory is a file without a name, one for each direction, so it takes no room in /dev/shm and cannot
    outlive the processes. It is written and read, never mapped: when it is full the result is an error that can be
    caught, not a bus error, and the message takes the socket. What is received is a copy, which the receiver owns.
    """

    def __init__(self, connection: socket.socket, files: list[int]) -> None:
        self.connection, self.files = connection, files  # the file to write and the file to read, or neither
        self.sent = self.received = self.confirmed = 0
        self.unread: list[tuple[int, int, int]] = []  # start, stop and number of each message in the file

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        files: list[int] = []
        with contextlib.suppress(OSError):
            files = [_unnamed_file(), _unnamed_file()] if hasattr(os, "preadv") else []
        near, far = socket.socketpair()
        for end in (near, far):
            end.settimeout(None)  # whatever socket.setdefaulttimeout() says
        return cls(near, files), cls(far, [os.dup(file) for file in reversed(files)])

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (self.connection, [reduction.DupFd(file) for file in self.files])

    def send(self, parts: list[memoryview]) -> None:
        sizes = [part.nbytes for part in parts]
        table = memoryview(struct.pack(f"<{len(sizes)}q", *sizes))
        pieces: list[Any] = [piece for part in (table, *parts) for piece in (part, bytes(-part.nbytes % _ALIGNMENT))]
        size = sum(map(len, pieces))
        offset = self._share(pieces, size) if size >= _SHARED_FROM and self.files else _IN_SOCKET
        header = _HEADER.pack(self.received, offset, len(sizes), size)
        self.sent += 1
        if offset != _IN_SOCKET:
            self.connection.sendall(header)
        else:
            for piece in [b"".join([header, *pieces])] if size < _SHARED_FROM else [header, *pieces]:
                self.connection.sendall(piece)

    def _share(self, pieces: list[Any], size: int) -> int:
        """Write into the first gap between the messages that the other end may not have read yet."""
        self.unread = sorted(span for span in self.unread if span[2] >= self.confirmed)
        offset = 0
        for start, stop, _ in self.unread:
            if offset + size > start:
                offset = stop
        try:
            at = offset
            for piece in pieces:
                while len(piece):
                    count = os.pwrite(self.files[0], piece, at)
                    piece, at = piece[count:], at + count
        except OSError:
            return _IN_SOCKET
        self.unread.append((offset, offset + size, self.sent))
        return offset

    def receive(self) -> list[memoryview]:
        """Raises `EOFError` once either end has hung up."""
        header = memoryview(bytearray(_HEADER.size))
        self._fill(header, _IN_SOCKET)
        self.confirmed, offset, count, size = _HEADER.unpack(header)
        body = np.empty(size, np.uint8).data
        self._fill(body, offset)
        self.received += 1
        sizes = struct.unpack_from(f"<{count}q", body)
        starts = accumulate(length + -length % _ALIGNMENT for length in (8 * count, *sizes))
        return [body[start : start + length] for start, length in zip(starts, sizes, strict=False)]

    def _fill(self, memory: memoryview, offset: int) -> None:
        done = 0
        while done < len(memory):
            try:
                if offset == _IN_SOCKET:
                    count = self.connection.recv_into(memory[done:])
                else:
                    count = os.preadv(self.files[1], [memory[done:]], offset + done)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            done += count

    def hang_up(self) -> None:
        """Wake both ends, even if some forked process holds a copy of the socket."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.connection.close()
        while self.files:
            os.close(self.files.pop())


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("torch_loaders")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _inherited(connection: socket.socket, files: list[Any]) -> Channel:
    connection.settimeout(None)
    return Channel(connection, [file.detach() for file in files])
