"""A module that another thread is importing at a fork stays locked in the child, where importing it would hang."""

from __future__ import annotations

import importlib._bootstrap
import sys
import threading
import time

import numpy.random  # noqa: F401 (numpy would load it on first use, in a prefetching thread; every worker needs it)

_PATIENCE_SECONDS = 10
_lasting: set[str] = set()  # such as a module that runs the training as it is imported


def _locks() -> dict[str, object]:
    return getattr(importlib._bootstrap, "_module_locks", {})


def _in_other_threads() -> set[str]:
    owners = {name: getattr(lock(), "owner", None) for name, lock in _locks().copy().items() if callable(lock)}
    return {name for name, owner in owners.items() if owner not in (None, threading.get_ident())}


def wait_for_imports() -> None:
    """Before a fork."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while names := _in_other_threads() - _lasting:
        if time.monotonic() > deadline:
            _lasting.update(names)
        time.sleep(0.005)


def forget_unfinished_imports() -> None:
    """After a fork, in the child: what another thread began to import since the wait can be imported anew."""
    for name in _in_other_threads():
        del _locks()[name]
        if name not in _lasting:
            sys.modules.pop(name, None)
