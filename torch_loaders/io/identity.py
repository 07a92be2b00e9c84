"""A cheap identity of source data, by which a saved state recognises it under any name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xxhash

from .source_file import SourceFile

_WHOLE_UP_TO = 1 << 18
_SAMPLE = 1 << 14
_MOST_SAMPLED = 64


def evenly(count: int, most: int) -> list[int]:
    """Up to `most` numbers below `count`, from the first to the last."""
    picked = min(count, most)
    return [step * (count - 1) // max(picked - 1, 1) for step in range(picked)]


def describe_files(files: Sequence[SourceFile]) -> str:
    """From every file's size, and from the start, middle and end of some: reading all could take hours."""
    hasher = xxhash.xxh3_64(np.array([file.size for file in files], "<i8").tobytes())
    for file in (files[index] for index in evenly(len(files), _MOST_SAMPLED)):
        if file.size <= _WHOLE_UP_TO:
            hasher.update(file.read_range(0, file.size))
        else:
            for start in (0, file.size // 2, file.size - _SAMPLE):
                hasher.update(file.read_range(start, start + _SAMPLE))
    return f"{len(files)} files, {sum(file.size for file in files)} bytes, content {hasher.hexdigest()[:8]}"
