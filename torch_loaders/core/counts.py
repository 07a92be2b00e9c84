"""`Counts`: what a step has dropped, cut or repaired."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

_PAGE = 4096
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
        self.journal: list[tuple[str, int, Place | None, str]] | None = None
        self._seen: dict[tuple[str, str, int], int] = {}  # one bit a place
        self._warned: dict[str, object] = {}

    def apart(self) -> Counts:
        """Counts from zero, for a look at the rows that is no pass. A warning that either gives holds for both."""
        counts = Counts()
        counts._warned = self._warned
        return counts

    def add(self, kind: str, count: int = 1, place: Place | None = None, warning: str = "") -> bool:
        """Count, and say whether it was news. Of each kind, only the first `warning` is given."""
        if not count:
            return False
        if place is not None:
            page, bit = (kind, place[0], place[1] // _PAGE), 1 << place[1] % _PAGE
            if (seen := self._seen.get(page, 0)) & bit:
                return False
            self._seen[page] = seen | bit
        self.setdefault(kind, 0)  # `__missing__` is Python code, inside which another thread could run
        self[kind] += count
        if self.journal is not None:
            self.journal.append((kind, count, place, warning))
        elif warning and self._warned.setdefault(kind, mine := object()) is mine:  # one step, so one thread wins
            warnings.warn(warning, stacklevel=2)
        return True
