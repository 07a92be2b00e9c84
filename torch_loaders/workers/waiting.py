"""Background threads that their consumer can end, even while they are themselves waiting for workers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

POLL_SECONDS = 0.1

_thread = threading.local()


class Abandoned(BaseException):
    """Unwinds a thread whose results nobody wants any more."""


def start_thread(name: str, stop: threading.Event, target: Callable[..., None], *arguments: Any) -> threading.Thread:
    """A daemon thread whose waits end once `stop` is set, and in which "cuda" is the caller's current device."""
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        _thread.stop = stop
        if device is not None:
            torch.cuda.set_device(device)
        target(*arguments)

    thread = threading.Thread(target=run, name=f"torch_loaders-{name}", daemon=True)
    thread.start()
    return thread


def check_wanted() -> None:
    if (stop := getattr(_thread, "stop", None)) and stop.is_set():
        raise Abandoned


def join_threads(threads: Iterable[threading.Thread], seconds: float) -> None:
    """A thread that is stuck in the user's code for longer ends by itself once that returns."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
