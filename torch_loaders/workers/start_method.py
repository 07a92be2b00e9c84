"""How worker processes start: as the user or the platform says, except that a process running JAX is never forked."""

from __future__ import annotations

import contextlib
import importlib._bootstrap
import importlib.machinery
import multiprocessing
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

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


def can_start_processes() -> bool:
    """A worker process cannot, and does the work itself."""
    return not multiprocessing.current_process().daemon


def jax_has_started() -> bool:
    bridge, distributed = sys.modules.get("jax._src.xla_bridge"), sys.modules.get("jax._src.distributed")
    if getattr(getattr(distributed, "global_state", None), "client", None) is not None:
        return True
    return bridge is not None and bool(getattr(bridge, "_backends", True))  # if we cannot tell, assume so


@contextlib.contextmanager
def starting(context: Any) -> Iterator[Any]:
    """The multiprocessing context to start workers with inside this block, given the one asked for, or None."""
    if context is None or isinstance(context, str):
        default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        context = multiprocessing.get_context(context or default)
    if forks := context.get_start_method() == "fork":
        wait_for_imports()
    if not forks or not jax_has_started():
        yield context
        return
    # A script written for fork may lack a __main__ guard, so it must not run again in the workers. They do not need
    # it, as its functions reach them by value. multiprocessing leaves alone a main module with this spec.
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), importlib.machinery.ModuleSpec("__main__", None)
    try:
        yield multiprocessing.get_context("spawn")
    finally:
        main.__spec__ = spec
