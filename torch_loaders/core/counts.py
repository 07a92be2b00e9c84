"""`Counts`: what a step has dropped, cut or repaired."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

_PAGE = 4096
_LOGGED_IN_FULL = 10
Place = tuple[str, int]
"""Where something happened, such as a file and a line."""
Listener = Callable[[str, str], None]
"""Is told the kind of each thing that a reader skips or repairs, and a message with its place and cause."""


class Counts(Counter[str]):
    """Totals by kind. What happens at a known place counts once, however often that place is read.

    A worker process sets `journal` to a list and sends its entries to the parent, which passes each to `add`.
    """

    def __init__(self, *totals: Any) -> None:
        super().__init__(*totals)
        self.journal: list[tuple[str, int, Place | None, str, str]] | None = None
        self._seen: dict[tuple[str, str, int], int] = {}  # one bit a place
        self._warned: dict[str, object] = {}

    def apart(self) -> Counts:
        """Counts from zero, for a look at the rows that is no pass. A warning that either gives holds for both."""
        counts = Counts()
        counts._warned = self._warned
        return counts

    def add(self, kind: str, count: int = 1, place: Place | None = None, warning: str = "", log: str = "") -> bool:
        """Count, and say whether it was news. Of each kind, one `warning` is given, and a few `log`s are loud."""
        if not count:
            return False
        if (tally := _tally.get()) and id(self) in tally.counters:
            tally.counters[id(self)].add_quietly(kind, count, place)
        if not self.add_quietly(kind, count, place):
            return False
        if self.journal is not None:
            self.journal.append((kind, count, place, warning, log))
        elif log:
            is_loud = (total := self[kind]) <= _LOGGED_IN_FULL or total & (total - 1) == 0
            level = logging.WARNING if is_loud else logging.INFO
            logging.getLogger("torch_loaders").log(level, "%s (%s: %d so far)", log, kind, total)
        elif warning and self._warned.setdefault(kind, mine := object()) is mine:  # one step, so one thread wins
            warnings.warn(warning, stacklevel=2)
        return True

    def add_quietly(self, kind: str, count: int, place: Place | None) -> bool:
        if place is not None:
            page, bit = (kind, place[0], place[1] // _PAGE), 1 << place[1] % _PAGE
            if (seen := self._seen.get(page, 0)) & bit:
                return False
            self._seen[page] = seen | bit
        self.setdefault(kind, 0)  # `__missing__` is Python code, inside which another thread could run
        self[kind] += count
        return True

    def rewinder(self) -> Callable[[], None]:
        """A function that forgets what is counted from now on, for work that has to be done again."""
        totals, seen = dict(self), dict(self._seen)

        def rewind() -> None:
            self.clear()
            self.update(totals)
            self._seen = seen

        return rewind


class Tally:
    """What one task adds to some counters, whatever they held before and whatever other threads add."""

    def __init__(self, counters: Iterable[Counts]) -> None:
        self.counters = {id(counts): Counts() for counts in counters}
        self.elsewhere = Counter[str]()  # what other processes did for the task

    @property
    def totals(self) -> Counter[str]:
        return sum(self.counters.values(), self.elsewhere)

    @contextlib.contextmanager
    def running(self) -> Iterator[Tally]:
        token = _tally.set(self)
        try:
            yield self
        finally:
            _tally.reset(token)


_tally = ContextVar[Tally | None]("tally", default=None)
