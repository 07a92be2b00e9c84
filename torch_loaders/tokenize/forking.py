"""Keeping tokenizers, which run thread pools and take locks of their own, safe across `fork`."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator


class _Process:
    """This process's locks. A forked child gets new ones, since the threads that held them do not follow it."""

    def __init__(self, forked: bool = False) -> None:
        self.forked = forked
        self.loading = threading.RLock()  # so that threads which start together load a tokenizer once
        self.own_call = threading.RLock()  # a transformers tokenizer changes its own settings as it runs
        self.large_text = threading.Lock()  # `tokenizers` needs a hundred times a text's size while it works
        self._changed = threading.Condition()
        self._calls = 0
        self._forks = 0
        self._last_call = 0.0

    @contextlib.contextmanager
    def native_call(self) -> Iterator[None]:
        """A fork waits for this block to end: a child would inherit the locks that native code holds in it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                self._last_call = time.monotonic()
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._calls)
        if time.monotonic() - self._last_call < 0.01:
            time.sleep(0.01)  # pool threads look for more work before they sleep

    def in_parent(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def in_child(self) -> None:
        vars(self).update(vars(_Process(forked=True)))


process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=process.before_fork, after_in_parent=process.in_parent, after_in_child=process.in_child)
