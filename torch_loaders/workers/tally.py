"""Bringing what workers skip, repair or cut into the `counts` of their parent's pipe."""

from __future__ import annotations

from typing import Any

from ..core.node import Node, all_counters


class Tally:
    def __init__(self, node: Node, in_worker: bool = False) -> None:
        self.counters = all_counters(node)
        for counts in self.counters if in_worker else ():
            counts.journal = []

    def news(self) -> list[tuple[int, Any]]:
        news = []
        for index, counts in enumerate(self.counters):
            while counts.journal:
                news.append((index, counts.journal.pop()))
        return news

    def add(self, news: Any) -> None:
        for index, entry in news:
            self.counters[index].add(*entry)
