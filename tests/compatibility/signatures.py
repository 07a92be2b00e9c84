"""The public names and the command line, as data."""

import contextlib
import enum
import functools
import importlib
import inspect
import io
import os
import re
import runpy
import sys
from unittest import mock

import torch_loaders as tl

PROTOCOLS = ["__iter__", "__next__", "__len__", "__getitem__", "__call__", "__enter__", "__exit__"]
SMP_VALUES = ["CommGroup", "RankType", "WORLD", "PP_GROUP", "TP_GROUP", "RDP_GROUP", "DP_GROUP", "MP_GROUP", "state"]
RECIPES = ["arrays", "causal_lm", "features", "pretraining", "seq2seq"]
OWNERS = ["tl", "loader", "sagemaker", "smp", "huggingface", *(f"recipes.{name}" for name in RECIPES)]


def owner(name):
    if name == "loader":
        return type(tl.from_iterable([1]).loader())
    if name in ("tl", "sagemaker"):
        return tl if name == "tl" else tl.sagemaker
    module = importlib.import_module(f"torch_loaders.{name}")
    assert module is functools.reduce(getattr, name.split("."), tl)
    return module


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("torch_loaders")


def parameters(function):
    """Each as `[name, kind]`, or `[name, kind, default]`."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def members(kind):
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def public_names(name):
    """Dotted names within an owner: its own, and the members of its classes."""
    holder = owner(name)
    if name == "loader":
        return members(holder)
    if name == "smp":
        functions = (each for each, value in vars(holder).items() if inspect.isfunction(value) and each[0] != "_")
        names = [each for each in functions if getattr(holder, each).__module__ == holder.__name__] + SMP_VALUES
    else:
        names = holder.__all__
    found = []
    for each in names:
        value = getattr(holder, each)
        inner = list(value.__members__) if isinstance(value, enum.EnumType) else []
        inner = inner or (members(value) if inspect.isclass(value) else [])
        found += [each, *(f"{each}.{member}" for member in inner)]
    return found


def find(holder, dotted):
    return functools.reduce(getattr, dotted.split("."), holder)


def describe(value, dotted):
    """A call's parameters, or None where the name need only exist."""
    if inspect.isclass(value):
        # Pipe's constructor takes internal classes; test_extending.py has the one form that the manual shows.
        has_own = is_ours(value.__init__) and not issubclass(value, enum.Enum) and dotted != "Pipe"
        return parameters(value) if has_own else None
    return parameters(value) if inspect.isroutine(value) and callable(value) and "__" not in dotted else None


def breaks(old, new):
    """The ways in which a call that bound to the parameters `old` would fail, or mean another thing, with `new`."""
    now = {name: (place, kind, default) for place, (name, kind, *default) in enumerate(new)}
    problems, matched = [], set()
    for place, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            if not any(each[1] == kind and (kind == "VAR_KEYWORD" or at == place) for at, each in enumerate(new)):
                problems.append(f"*{name} is gone or has moved")
            continue
        if (kind == "POSITIONAL_ONLY" or name in ("self", "cls")) and place < len(new):
            name = new[place][0]
        if name not in now:
            problems.append(f"{name} is gone")
            continue
        matched.add(name)
        new_place, new_kind, new_default = now[name]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            problems.append(f"{name} has become {new_kind}")
        elif kind != "KEYWORD_ONLY" and new_place != place:
            problems.append(f"{name} has moved")
        if default and new_default != default:
            problems.append(f"{name} has lost its default {default[0]}")
    added = (name for name, kind, *default in new if name not in matched and not default and "VAR_" not in kind)
    return problems + [f"{name} is new and required" for name in added]


def help_of(command):
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["torch-loaders", *command.split(), "--help"]),
        mock.patch.dict(os.environ, COLUMNS="1000", NO_COLOR="1"),
        contextlib.redirect_stdout(output),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("torch_loaders", run_name="__main__")
    return output.getvalue()


def command_line(command=""):
    """For each command, its forms: `--flag`, `--flag VALUE`, `--flag choice`, and `...` for any number of operands."""
    text = help_of(command)
    usage, forms = text.partition("\n")[0], []
    for flag, value in re.findall(r"\[(--[\w-]+)(?: ([^\]]+))?\]", usage):
        values = value.strip("{}").split(",") if value.startswith("{") else ["VALUE" if value else ""]
        forms += [f"{flag} {each}".strip() for each in values]
    found = {command: forms + ["..."] * bool(re.search(r"\[\w+ \.\.\.\]", usage))}
    for name in re.findall(r"^    (\w[\w-]*)", text, re.MULTILINE) if "COMMAND" in usage else ():
        found |= command_line(f"{command} {name}".strip())
    return found
