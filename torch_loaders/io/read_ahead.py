"""Seekable files over ranged requests, which run in threads before their bytes are asked for."""

from __future__ import annotations

import bisect
import errno
import io
import os
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import Any

FIRST_REQUEST_BYTES = 1 << 18
REQUEST_BYTES = 8 << 20
REQUESTS_AHEAD = 3

_WORTH_SKIPPING = 1 << 16  # a smaller gap costs less to fetch than another request

Fetch = Callable[[int, int, Event | None], bytes]
"""Bytes `start:stop`. It stops retrying once the event is set."""


class _RangedFile(io.RawIOBase):
    def __init__(self, fetch: Fetch, size: int) -> None:
        self.fetch, self.size = fetch, size
        self.position = 0
        self.pool: ThreadPoolExecutor | None = None
        self._forget_requests()

    def _forget_requests(self) -> None:
        self.pid, self.pool, self.cancelled = os.getpid(), None, Event()

    def _request(self, start: int, stop: int) -> Future[bytes]:
        self.pool = self.pool or ThreadPoolExecutor(REQUESTS_AHEAD, "torch_loaders-read-ahead")
        return self.pool.submit(self.fetch, start, stop, self.cancelled)

    def _next_bytes(self, wanted: int) -> memoryview:
        """From one to `wanted` bytes at the position."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self.pid != os.getpid():  # threads do not survive a fork
            self._forget_requests()
        target = memoryview(buffer).cast("B")
        done = 0
        while done < len(target) and self.position < self.size:
            part = self._next_bytes(len(target) - done)
            target[done : done + len(part)] = part
            done += len(part)
            self.position += len(part)
        return done

    def readall(self) -> bytes:
        return self.read(max(self.size - self.position, 0)) or b""

    def close(self) -> None:
        if self.pool and self.pid == os.getpid():
            self.cancelled.set()
            self.pool.shutdown(wait=False, cancel_futures=True)  # a request under way ends by itself
        self._forget_requests()
        super().close()


class SequentialFile(_RangedFile):
    """While reading is sequential, requests grow and run ahead. A seek elsewhere starts small again."""

    def _forget_requests(self) -> None:
        super()._forget_requests()
        self.ahead: deque[tuple[int, int, Future[bytes]]] = deque()
        self.start, self.data = -1, b""
        self.request_bytes = FIRST_REQUEST_BYTES

    def _next_bytes(self, wanted: int) -> memoryview:
        if not 0 <= self.position - self.start < len(self.data):
            self._load(wanted)
        return memoryview(self.data)[self.position - self.start :][:wanted]

    def _load(self, wanted: int) -> None:
        while self.ahead and not self.ahead[0][0] <= self.position < self.ahead[0][1]:
            self.ahead.popleft()[2].cancel()
        if self.ahead:
            start, stop, future = self.ahead.popleft()
            self._run_ahead(stop)
            self.start, self.data = start, future.result()
            return
        sequential = self.position == self.start + len(self.data)
        if not sequential:
            self.request_bytes = FIRST_REQUEST_BYTES
        stop = self.position + min(max(wanted, self.request_bytes), REQUEST_BYTES)
        if sequential:
            self._run_ahead(stop)
        self.start, self.data = self.position, self.fetch(self.position, stop, None)

    def _run_ahead(self, start: int) -> None:
        start = self.ahead[-1][1] if self.ahead else start
        while len(self.ahead) < REQUESTS_AHEAD and start < self.size:
            self.request_bytes = min(2 * self.request_bytes, REQUEST_BYTES)
            stop = start + self.request_bytes
            self.ahead.append((start, stop, self._request(start, stop)))
            start = stop


class PlannedFile(_RangedFile):
    """For a reader that says which ranges it will read, each once but several side by side, as Parquet's columns are.

    Nothing outside them is fetched ahead, and a request's bytes are dropped when all have been read.
    """

    def __init__(self, fetch: Fetch, size: int) -> None:
        super().__init__(fetch, size)
        self.plan([])

    def _forget_requests(self) -> None:
        super()._forget_requests()
        self.requests: dict[int, Future[bytes]] = {}

    def plan(self, spans: list[tuple[int, int]]) -> None:
        self.ranges: list[list[int]] = []
        self.unread: Counter[int] = Counter()
        for first, last in sorted(spans):
            first = max(first, self.ranges[-1][1]) if self.ranges else first
            for start in range(first, min(last, self.size), REQUEST_BYTES):
                stop = min(start + REQUEST_BYTES, last, self.size)
                before = self.ranges[-1] if self.ranges else None
                if before and start - before[1] < _WORTH_SKIPPING and stop - before[0] <= REQUEST_BYTES:
                    before[1] = stop
                else:
                    self.ranges.append([start, stop])
                self.unread[len(self.ranges) - 1] += stop - start

    def _next_bytes(self, wanted: int) -> memoryview:
        index = bisect.bisect_right(self.ranges, self.position, key=lambda pair: pair[0]) - 1
        if index < 0 or self.position >= self.ranges[index][1] or self.unread[index] <= 0:
            return memoryview(self.fetch(self.position, self.position + min(wanted, REQUEST_BYTES), None))
        for later in range(index, min(index + REQUESTS_AHEAD, len(self.ranges))):
            if later not in self.requests and self.unread[later] > 0:
                self.requests[later] = self._request(*self.ranges[later])
        part = memoryview(self.requests[index].result())[self.position - self.ranges[index][0] :][:wanted]
        self.unread[index] -= len(part)
        if self.unread[index] <= 0:
            del self.requests[index]
        return part
