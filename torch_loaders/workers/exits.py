"""How a worker process ends: with its parent, or in a way that the parent must put into words."""

from __future__ import annotations

import multiprocessing
import os
import signal


def end_with_parent() -> None:
    """The DataLoader looks for its parent only between items, and the user's code may never return."""
    parent, started_by = multiprocessing.parent_process(), os.getppid()
    assert parent
    while parent.is_alive() and os.getppid() == started_by:
        parent.join(0.5)
    os._exit(1)


def describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return "stopped answering" if code is None else f"exited unexpectedly, with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")
