"""Python values between a worker process and its parent, over a socket.

`multiprocessing.Connection` copies a large message several times, and takes the GIL for each 64 KB of it. Here arrays
are sent from their own memory, and a message is read in one call into the memory that its arrays then keep.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from itertools import accumulate
from typing import Any

import numpy as np

from ..distributed.pickling import dumps

_HEADER = struct.Struct("<2q")  # parts, bytes
_ALIGNMENT = 64
_JOINED_BYTES = 32 << 10  # copying a smaller part is cheaper than a call to send it
_BUFFER_BYTES = 4 << 20  # the system may grant less


class Channel:
    """One end. One thread at a time may send, and one receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        connection.settimeout(None)  # whatever socket.setdefaulttimeout() says
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    def send(self, value: Any) -> bool:
        """False once either end has hung up. Raises if `value` cannot be pickled."""
        parts = dumps(value)
        table = memoryview(struct.pack(f"<{len(parts)}q", *map(len, parts)))
        blocks: list[Any] = [block for part in (table, *parts) for block in (part, bytes(-len(part) % _ALIGNMENT))]
        size = sum(map(len, blocks))
        blocks.insert(0, _HEADER.pack(len(parts), size))
        with contextlib.suppress(OSError):
            for block in [b"".join(blocks)] if size < _JOINED_BYTES * len(parts) else blocks:
                self.connection.sendall(block)
            return True
        return False

    def receive(self) -> list[memoryview] | None:
        """The next message, for `loads`; None once either end has hung up."""
        try:
            count, size = _HEADER.unpack(self._read(_HEADER.size))
            body = self._read(size)
        except (EOFError, OSError):
            return None
        sizes = struct.unpack_from(f"<{count}q", body)
        starts = accumulate(length + -length % _ALIGNMENT for length in (8 * count, *sizes))
        return [body[start : start + length] for start, length in zip(starts, sizes, strict=False)]

    def _read(self, size: int) -> memoryview:
        memory = missing = np.empty(size, np.uint8).data
        while missing:
            if not (count := self.connection.recv_into(missing, 0, socket.MSG_WAITALL)):
                raise EOFError
            missing = missing[count:]
        return memory

    def hang_up(self) -> None:
        """Wake both ends, even if some forked process holds a copy of the socket."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
