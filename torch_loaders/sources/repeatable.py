"""Noticing a source that gives other rows, or another order, each time it starts."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from ..cache.values import dump_value
from ..core.errors import DataError

_GLANCE = 8
_CLOSE_LOOK = 1024  # two looks into a shuffle buffer of 100,000 rows still have ten in common
_MOVED = 8  # fewer might be chance


def check_repeatable(start: Callable[[], Iterator[Any]], name: str, ranks_only: bool) -> None:
    """Raise if two starts give rows in different orders, and warn if they differ otherwise, as noise would.

    Ranks that seed the global generators alike draw the same order from them, so with `ranks_only` that just warns.
    """
    generators = _global_generators()
    if _digests(start, _GLANCE) == _digests(start, _GLANCE):
        return
    first, second = _digests(start, _CLOSE_LOOK), _digests(start, _CLOSE_LOOK)
    places = {digest: place for place, digest in enumerate(first)}
    moved = sum(places.get(digest, place) != place for place, digest in enumerate(second))
    why = "Workers, ranks and resumes each read it from its start and skip rows"
    remedy = "Turn its own shuffling off, and use from_iterable(source).shuffle(seed)"
    if (first != second and sorted(first) == sorted(second)) or (moved >= _MOVED and len(places) > 0.9 * len(first)):
        if not ranks_only or generators == _global_generators():
            raise DataError(f"{name} shuffles itself. {why}, so some would be repeated and others lost. {remedy}")
        fault = "unless all ranks seed the global generators alike, some are repeated and others lost"
        warnings.warn(f"{name} shuffles itself. {why}, so {fault}. {remedy}", stacklevel=2)
        return
    warnings.warn(
        f"{name} gives other rows each time it starts. {why}, so if its order changes, some are repeated and others "
        f"lost. {remedy}; for random changes to rows use random_map()",
        stacklevel=2,
    )


def _global_generators() -> tuple[Any, ...]:
    return (
        random.getstate(),
        [np.asarray(part).tolist() for part in np.random.get_state()],
        torch.get_rng_state().tolist(),
    )


def _digests(start: Callable[[], Iterator[Any]], count: int) -> list[bytes]:
    digests = []
    with contextlib.suppress(Exception):  # the pass itself will raise it, after the rows before it
        for row in islice(start(), count):
            digests.append(xxhash.xxh3_64_digest(_as_text(row).encode()))
    return digests


def _as_text(value: Any) -> str:
    """An object that has no stored form, such as an image, counts by its type alone."""
    try:
        return dump_value(value)
    except TypeError:
        if isinstance(value, Mapping | list | tuple):
            return str([_as_text(each) for each in (value.values() if isinstance(value, Mapping) else value)])
        return type(value).__name__
