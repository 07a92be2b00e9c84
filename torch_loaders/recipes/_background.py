"""The life cycle of a loader that is its own iterator, and whose work goes on in the background."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any


class BackgroundLoader(Iterator[Any], AbstractContextManager[Any]):
    """The work must hold no reference to the loader, so that dropping the loader ends it at once."""

    _work: Any = None  # a pipe, or another iterable with `close`; None while nothing runs
    _items: Any = None  # the iterator over `_work`
    _closed = False

    def _start(self, work: Any) -> None:
        self._work, self._items = work, iter(work)

    def _stop(self) -> None:
        work, self._work, self._items = self._work, None, None
        if work:
            work.close()

    def close(self) -> None:
        """End the background work and the iteration."""
        self._closed = True
        self._stop()

    def __exit__(self, *_: object) -> None:
        self.close()
