"""The progress bar of a cache build or a save."""

from __future__ import annotations

import sys
import threading
from typing import Any

from ..workers.info import is_first_process


class BuildProgress:
    """Counts source bytes in finished parts, whoever built them. One process shows it, on a terminal or notebook."""

    def __init__(self, title: str, sizes: list[int]) -> None:
        self.title = title
        self.in_bytes = any(sizes)
        self.sizes = sizes if self.in_bytes else [1] * len(sizes)
        self.finished: set[int] = set()
        self.rows = 0
        self.bar: Any = None
        self.lock = threading.Lock()

    def show(self) -> None:
        in_notebook = hasattr(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)(), "kernel")
        if self.bar is None and (in_notebook or (sys.stderr and sys.stderr.isatty())) and is_first_process():
            from tqdm import tqdm

            with self.lock:
                self.bar = type("Bar", (tqdm,), {"monitor_interval": 0})(  # no monitor: its thread would never end
                    desc=self.title,
                    total=sum(self.sizes),
                    initial=sum(self.sizes[part] for part in self.finished),
                    unit="B" if self.in_bytes else "part",
                    unit_scale=self.in_bytes,
                    miniters=0,
                    file=sys.stdout if in_notebook else sys.stderr,
                )

    def add_rows(self, count: int) -> None:
        with self.lock:
            self.rows += count
            self._update(0)

    def done(self, part: int) -> None:
        with self.lock:
            if part not in self.finished:
                self.finished.add(part)
                self._update(self.sizes[part])

    def _update(self, size: int) -> None:
        if self.bar is not None:
            self.bar.set_postfix_str(f"{len(self.finished)}/{len(self.sizes)} files, {self.rows:,} rows", refresh=False)
            self.bar.update(size)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
