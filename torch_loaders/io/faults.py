"""What happens to bad input: an error that names it, or under `on_error="skip"` a count and a log line."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any

from ..core.errors import DataError, check_choice
from .file_format import FileFormat

logger = logging.getLogger("torch_loaders")

_PAGE_LINES = 4096
_LOGGED_IN_FULL = 10


class CountingFormat(FileFormat):
    """A format that counts what it skips or repairs. A line counts once, however often it is read."""

    def __init__(self, on_error: str = "raise") -> None:
        check_choice("on_error", on_error, ("raise", "skip"))
        self.on_error = on_error
        self.counts: Counter[str] = Counter()
        self._seen: dict[tuple[str, str, int], int] = {}  # one bit a line

    def note(self, kind: str, path: str, line: int, message: str) -> None:
        page, bit = divmod(line, _PAGE_LINES)
        seen = self._seen.get((kind, path, page), 0)
        if seen >> bit & 1:
            return
        self._seen[kind, path, page] = seen | 1 << bit
        self.counts.setdefault(kind, 0)  # `__missing__` is Python code, inside which another thread could run
        self.counts[kind] += 1
        count = self.counts[kind]
        if count <= _LOGGED_IN_FULL or count & (count - 1) == 0:
            logger.warning("%s (%s: %d so far)", message, kind, count)

    def bad_row(self, path: str, line: int, cause: str) -> None:
        """Raise, or count the row as skipped."""
        if self.on_error == "raise":
            raise DataError(f"{path}, line {line}: {cause}")
        self.note("skipped_rows", path, line, f"skipped {path}, line {line}: {cause}")

    def bad_file(self, path: str, cause: str, where: str = "") -> None:
        """Raise, or count the rest of the file as skipped."""
        if self.on_error == "raise":
            raise DataError(f"{path}{where}: {cause}")
        self.note("damaged_files", path, 0, f"skipped the rest of {path}{where}: {cause}")


def check_columns(columns: Any, name: str = "columns") -> list[str] | None:
    """The `columns` argument of a reader, as a list of distinct names."""
    if columns is None:
        return None
    names = [columns] if isinstance(columns, str) or not hasattr(columns, "__iter__") else list(columns)
    if not all(isinstance(column, str) for column in names):
        raise TypeError(f"{name} must be a list of column names, not {columns!r}")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{name} must name at least one column, and each only once, not {columns!r}")
    return sorted(names) if isinstance(columns, set | frozenset) else names


def changed_options(**pairs: tuple[Any, Any]) -> dict[str, Any]:
    """Of `name=(value, default)` pairs, the values that differ from their default."""
    return {name: value for name, (value, default) in pairs.items() if value != default}
