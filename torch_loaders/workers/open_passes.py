"""`OpenPasses`: a pipe's iterators, which end when it is closed, and at the latest when the program exits.

Later, Python empties modules in an order of its own, and a pass that it closes only then cannot run its clean-up.
"""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Generator
from typing import Any

Pass = Generator[Any, None, None]

_begun_by: weakref.WeakKeyDictionary[Pass, threading.Thread] = weakref.WeakKeyDictionary()


class OpenPasses:
    def __init__(self) -> None:
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()

    def add(self, iterator: Pass) -> None:
        self._passes.add(iterator)
        _begun_by[iterator] = threading.current_thread()

    def close(self) -> None:
        for iterator in list(self._passes):
            iterator.close()


@atexit.register
def _close_all() -> None:
    for reference in _begun_by.keyrefs():
        if (iterator := reference()) is None or iterator.gi_running:  # type: ignore[attr-defined]
            continue
        thread = _begun_by[iterator]
        if not (thread.daemon and thread.is_alive()):  # which would take this for the end of its data
            iterator.close()
