"""What an executor asks of a worker and gets back, and how a worker answers, be it a thread or a process."""

from __future__ import annotations

import math
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from ..core.columns import size_of
from ..distributed.failure import Failure

Function = Callable[..., Iterable[Any]]


class Limit(NamedTuple):
    """A reply is sent once it has reached any of these."""

    values: int = 1
    nbytes: float = math.inf
    seconds: float = math.inf


class Request(NamedTuple):
    """Asks for the next values of a job."""

    job: int
    limit: Limit
    call: tuple[int, tuple[Any, ...]] | None = None  # at first: the function's number, and its arguments
    dropped: Sequence[int] = ()  # jobs that nobody reads any more


class Reply(NamedTuple):
    values: list[Any]
    last: bool = True
    failure: Failure | None = None  # comes after the values
    seconds: float = 0.0


Inbox = queue.SimpleQueue[Reply]


class Responder:
    """Lives in a worker, where it keeps each unfinished job paused between requests."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self.functions = functions
        self.jobs: dict[int, Iterator[Any]] = {}

    def __call__(self, request: Request) -> Reply:
        job, limit, call, dropped = request
        for number in dropped:
            self.jobs.pop(number, None)
        values, nbytes, began = [], 0, perf_counter()
        try:
            source = iter(self.functions[call[0]](*call[1]) if call else self.jobs.pop(job, ()))
            for value in source:
                values.append(value)
                nbytes, seconds = nbytes + (size_of(value) if limit.values > 1 else 0), perf_counter() - began
                if len(values) >= limit.values or nbytes >= limit.nbytes or seconds > limit.seconds:
                    self.jobs[job] = source
                    return Reply(values, False, None, seconds)
        except BaseException as error:
            return Reply(values, failure=Failure(error))
        return Reply(values, seconds=perf_counter() - began)
