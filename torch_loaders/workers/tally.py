"""Bringing what workers skip, repair or cut into the `counts` of their parent's pipe."""

from __future__ import annotations

import threading
from collections import Counter
from typing import Any

from ..core.node import Node
from ..io.faults import CountingFormat


class Tally:
    """The counting steps of `node`. A worker sends its tally's `news`, and the parent calls `add` on its own."""

    def __init__(self, node: Node) -> None:
        found = (getattr(each, "stage", getattr(each, "format", each)) for each in node.walk())
        self.holders: list[Any] = list({id(each): each for each in found if _counts(each)}.values())
        self.told = [holder.counts.copy() for holder in self.holders]
        self.told_lines: list[dict[Any, int]] = [{} for _ in self.holders]
        self.lock = threading.Lock()

    def news(self) -> dict[int, Any]:
        """What was counted since the last call. A file format names the lines, as each counts only once."""
        news: dict[int, Any] = {}
        for index, holder in enumerate(self.holders):
            if not holder.counts or (counts := holder.counts.copy()) == self.told[index]:
                continue
            if isinstance(holder, CountingFormat):
                told, self.told_lines[index] = self.told_lines[index], holder._seen.copy()
                news[index] = {page: bits for page, bits in self.told_lines[index].items() if told.get(page) != bits}
            else:
                news[index] = counts - self.told[index]
            self.told[index] = counts
        return news

    def add(self, news: dict[int, Any]) -> None:
        with self.lock:
            for index, counted in news.items():
                if not isinstance(holder := self.holders[index], CountingFormat):
                    holder.counts.update(counted)
                    continue
                for page, bits in counted.items():
                    known = holder._seen.get(page, 0)
                    holder._seen[page] = known | bits
                    holder.counts[page[0]] += (bits & ~known).bit_count()


def _counts(holder: Any) -> bool:
    return isinstance(getattr(holder, "counts", None), Counter)
