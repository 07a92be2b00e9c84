"""Giving a module the import name of SageMaker's model-parallel library, in this process alone."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ..distributed.topology import SMP_MODULE

NO_MODELS = (
    "belongs to the model side of SageMaker's library. torch_loaders.smp gives ranks, groups and messages for loading "
    "data, and does no model partitioning: use the real library, or torch.distributed.pipelining"
)


class _NoSubmodules:
    """Explains why `smdistributed.modelparallel.torch.nn` and the like are not there."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith(f"{SMP_MODULE}."):
            raise ModuleNotFoundError(f"{name} {NO_MODELS}", name=name)


def alias(shim: ModuleType) -> bool:
    """Make the library's name import `shim`, unless the library is there. Returns whether the name is the shim's."""
    if SMP_MODULE in sys.modules:
        return sys.modules[SMP_MODULE] is shim
    if _exists(SMP_MODULE):
        return False
    top, middle, last = SMP_MODULE.split(".")
    parent = _package(top)  # may be real: the data-parallel library shares this name
    package = _package(f"{top}.{middle}")
    setattr(parent, middle, package)
    setattr(package, last, shim)
    shim.__path__ = []
    sys.modules[SMP_MODULE] = shim
    sys.meta_path.append(_NoSubmodules)
    return True


def _exists(name: str) -> bool:
    try:
        return name in sys.modules or importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def _package(name: str) -> ModuleType:
    if not _exists(name):
        sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
    return importlib.import_module(name)
