"""`aspect_buckets`: each row gets the size, out of a few, whose shape is nearest to its image's."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from ..extend import Role, Transform, check_int
from .headers import displayed_size, image_size
from .image_column import BadImage, as_image, image_columns, places_of, unwrapped

_SIDES = ("width", "height")


class AspectBuckets(Transform):
    roles = MappingProxyType({"size": Role("other")})
    writes = ("size",)

    def __init__(self, sizes: int | Iterable[Sequence[int]] | None, column: str) -> None:
        self.column = column
        if isinstance(sizes, Iterable):
            self.sizes = _checked_sizes(list(sizes))
        else:
            self.sizes = sizes_around(512 if sizes is None else check_int("sizes", sizes, 16))

    def label(self) -> str:
        return f"aspect_buckets({len(self.sizes)} sizes)"

    def reads(self, present: Collection[str]) -> tuple[str, ...]:
        return _SIDES if all(side in present for side in _SIDES) else (*_SIDES, *places_of(self.column), "__key__")

    def __call__(self, columns: dict[str, Any], *_: Any) -> dict[str, Any]:
        count = len(next(iter(columns.values()), ()))
        stated = [columns.get(side, [None] * count) for side in _SIDES]
        sides = np.array(stated, float).T  # None becomes NaN
        has_images = columns.keys() & places_of(self.column) or not columns.keys() >= set(_SIDES)
        for row in np.flatnonzero(np.isnan(sides).any(axis=1)).tolist() if has_images else ():
            if stated[0][row] is None or stated[1][row] is None:
                sides[row] = self._from_header({name: values[row : row + 1] for name, values in columns.items()})
        sides[~(np.isfinite(sides) & (sides > 0)).all(axis=1)] = 1
        return columns | {"size": self._nearest(sides[:, :1], sides[:, 1:])}

    def _from_header(self, row: dict[str, Any]) -> tuple[int, int]:
        (place,) = image_columns(row, self.column)
        return (None if place is None else _size_of(unwrapped(row[place][0]))) or (0, 0)

    def _nearest(self, width: np.ndarray, height: np.ndarray) -> np.ndarray:
        """By the ratio of ratios, which orders like its logarithm but rounds alike on all machines. The first wins."""
        sizes = np.array(self.sizes, np.int64)
        own, theirs = width * sizes[:, 0], height * sizes[:, 1]
        return sizes[(np.maximum(own, theirs) / np.minimum(own, theirs)).argmin(axis=1)]


def sizes_around(side: int) -> tuple[tuple[int, int], ...]:
    """Sizes of at most `side` squared pixels, from 1:4 to 4:1, whose sides are in steps of 64, or less below 512."""
    step = next((step for step in (64, 32, 16) if side >= 8 * step), 8)
    if side % step:
        raise ValueError(f"a resolution of about {side} must be a multiple of {step}; or list the sizes")
    pairs = [(one, side * side // one // step * step) for one in range(step, 2 * side + 1, step)]
    pairs = [pair for pair in pairs if side <= 2 * min(pair) and max(pair) <= 2 * side]
    return tuple(sorted({*pairs, *((width, height) for height, width in pairs)}))


def _checked_sizes(sizes: list[Any]) -> tuple[tuple[int, int], ...]:
    if not sizes or any(np.shape(size) != (2,) for size in sizes):
        raise ValueError(f"sizes must be a resolution such as 512, or a list of (height, width), not {sizes!r:.80}")
    return tuple((check_int("a height", height, 1), check_int("a width", width, 1)) for height, width in sizes)


def _size_of(value: Any) -> tuple[int, int] | None:
    if isinstance(value, str | os.PathLike | bytes | bytearray | memoryview):
        return image_size(value)
    try:
        return None if value is None else displayed_size(as_image(value))
    except BadImage:
        return None
