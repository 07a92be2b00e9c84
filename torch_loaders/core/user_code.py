"""Telling a user's functions from a library's, and running one on a sample without disturbing what it remembers."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import sys
import types
from collections import deque
from typing import Any

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def is_installed(module_name: str | None) -> bool:
    """Whether a module is a library, known by its version, or the user's own, known by its code."""
    name = module_name or "__main__"
    if name.partition(".")[0] in (*sys.stdlib_module_names, "torch_loaders"):
        return True
    is_script = name in ("__main__", "__mp_main__")
    return not is_script and is_library_file(getattr(sys.modules.get(name), "__file__", None))


def is_library_file(path: str | None) -> bool:
    return path is not None and not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))


def names_used(code: types.CodeType) -> list[str]:
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in names_used(const)]
    return list(dict.fromkeys([*code.co_names, *inner]))


def detached(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A function that has its own copies of the sets, dicts and lists that `value` keeps between calls."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    copies[id(value)] = value  # for a function that calls itself
    if isinstance(value, set | dict | list | deque | bytearray):
        copies[id(value)] = copy.copy(value)
    elif isinstance(value, types.MethodType):
        return types.MethodType(detached(value.__func__, copies), _detached_object(value.__self__, copies))
    elif isinstance(value, functools.partial):
        keywords = {name: detached(each, copies) for name, each in value.keywords.items()}
        return functools.partial(
            detached(value.func, copies), *(detached(each, copies) for each in value.args), **keywords
        )
    elif isinstance(value, types.FunctionType):
        copies[id(value)] = _detached_function(value, copies)
    elif callable(value):
        copies[id(value)] = _detached_object(value, copies)
    return copies[id(value)]


def _detached_function(fn: types.FunctionType, copies: dict[int, Any]) -> Any:
    if is_installed(fn.__module__):
        return fn
    used = {name: detached(fn.__globals__[name], copies) for name in names_used(fn.__code__) if name in fn.__globals__}
    cells = [types.CellType() for _ in fn.__closure__ or ()]
    for cell, old in zip(cells, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            cell.cell_contents = detached(old.cell_contents, copies)
    defaults = tuple(detached(each, copies) for each in fn.__defaults__ or ())
    clone = types.FunctionType(fn.__code__, fn.__globals__ | used, fn.__name__, defaults, tuple(cells))
    clone.__kwdefaults__, clone.__dict__ = fn.__kwdefaults__, fn.__dict__
    return clone


def _detached_object(value: Any, copies: dict[int, Any]) -> Any:
    """Not one with a finalizer, whose copy would release what the original still uses."""
    kind = type(value)
    if is_installed(kind.__module__) or isinstance(value, type) or hasattr(kind, "__del__"):
        return value
    try:
        clone = object.__new__(kind)
        vars(clone).update({name: detached(each, copies) for name, each in vars(value).items()})
    except TypeError:  # it has slots, or a built-in base
        return value
    return clone
