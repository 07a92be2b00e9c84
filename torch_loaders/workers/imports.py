"""A module that another thread is importing at a fork stays locked in the child, where importing it would hang."""

from __future__ import annotations

import importlib._bootstrap
import threading
import time

import numpy.random  # noqa: F401 (numpy would load it on first use, in a prefetching thread; every worker needs it)

_PATIENCE_SECONDS = 10
_lasting: set[str] = set()  # such as a module that runs the training as it is imported


def _in_other_threads() -> set[str]:
    locks = dict(getattr(importlib._bootstrap, "_module_locks", {}))
    owners = {name: getattr(lock(), "owner", None) for name, lock in locks.items() if callable(lock)}
    return {name for name, owner in owners.items() if owner not in (None, threading.get_ident())}


def wait_for_imports() -> None:
    """Before a fork. An import that another thread begins between this wait and the fork is not guarded against."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while names := _in_other_threads() - _lasting:
        if time.monotonic() > deadline:
            _lasting.update(names)
        time.sleep(0.005)
