"""The library's errors, and the argument checks that raise the built-in ones."""

from __future__ import annotations

import importlib
import operator
import sys
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

from packaging.version import Version


class LoaderError(Exception):
    """Base of every error that torch_loaders raises while it reads."""


class DataError(LoaderError, ValueError):
    """The input is bad. The message names the file and line, or the row, and the cause."""


class StateError(LoaderError, ValueError):
    """A state cannot be loaded into this pipe, or the position is not known."""


class WorkerError(LoaderError, RuntimeError):
    """A worker died."""


class RowError(DataError):
    """A fault in row `index` of a chunk. The node that ran the stage adds where that row came from.

    `finished` may hold the columns made of the rows before it, which then need not be made again.
    """

    def __init__(self, message: str, index: int = 0, finished: Any = None) -> None:
        super().__init__(message)
        self.index, self.finished = index, finished


class MissingColumn(RowError):
    def __init__(self, name: str, index: int = 0, present: Collection[str] = ()) -> None:
        super().__init__(f"no column {name!r}" + (f" (it has {list(present)})" if present else ""), index)


class UserFailure(Exception):
    """Carries an exception from the user's function, as its cause, to the node that knows where row `index` is from."""

    def __init__(self, index: int = 0, results: Sequence[Any] = ()) -> None:
        self.index, self.results = index, list(results)
        self.finished: Any = None  # the `results` as columns, so that the function need not see those rows twice


class Note(Exception):
    """On Python 3.10, the notes of the error that has this as its cause."""


def annotate(error: BaseException, context: str) -> None:
    """Add `context` to an error from the user's code, keeping its type and traceback."""
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error} ({context})",)
    else:
        add_note(error, context)


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`. Python 3.10 has no notes, but its tracebacks show an error's cause."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
        return
    notes = vars(error).setdefault("__notes__", [])
    notes.append(note)
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    error.__cause__ = Note("\n".join(notes))
    error.__cause__.__cause__ = earlier.__cause__ if isinstance(earlier, Note) else earlier


def check_int(name: str, value: Any, minimum: int | None = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} needs a function, not {value!r}")


def import_extra(module: str, extra: str, at_least: str | None = None, feature: str | None = None) -> ModuleType:
    """Import an optional dependency, or say which extra brings it, or that `feature` needs version `at_least` of it.

    The extras admit old versions, so that installing one replaces nothing in a vendor's container.
    """
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        wanted = f"{module} {at_least} or later" if at_least else module
        raise ImportError(f"{feature or 'this'} needs {wanted}: install the extra torch_loaders[{extra}]") from error
    if at_least:
        require_version(module, at_least, feature or "this")
    return imported


def is_at_least(module: str, version: str) -> bool:
    """Whether the package of `module`, which this imports, is that release or later. 2.1.0.dev3 counts as 2.1."""
    found = importlib.import_module(module.partition(".")[0]).__version__
    return Version(Version(found).base_version) >= Version(version)


def require_version(module: str, at_least: str, feature: str) -> None:
    package = module.partition(".")[0]
    if not is_at_least(package, at_least):
        raise ImportError(
            f"{feature} needs {package} {at_least} or later, and {sys.modules[package].__version__} is installed: "
            f"pip install '{package}>={at_least}'"
        )
