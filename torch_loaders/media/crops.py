"""Which part of an image is kept, and at what size. Sizes here are Pillow's: (width, height)."""

from __future__ import annotations

import math
from collections.abc import Sequence

Size = tuple[int, int]
Box = tuple[float, float, float, float]  # left, top, right, bottom

_TRIES = 10
DRAWS = 2 + 2 * _TRIES
"""How many uniform numbers `random_box` needs."""


def with_shorter_side(size: Size, side: int) -> Size:
    width, height = size
    return (side, side * height // width) if width <= height else (side * width // height, side)


def center_box(size: Size, target: Size) -> Box:
    """The largest box of the target's shape, in the middle."""
    width, height = size
    kept = min(width, height * target[0] / target[1]), min(height, width * target[1] / target[0])
    left, top = (width - kept[0]) / 2, (height - kept[1]) / 2
    if kept == target:  # half a pixel would blur an image that needs no scaling
        left, top = round(left), round(top)
    return left, top, left + kept[0], top + kept[1]


def random_box(size: Size, target: Size, scale: Sequence[float], ratio: Sequence[float], draws: Sequence[float]) -> Box:
    """A box with a share `scale` of the image's area, whose aspect ratio is `ratio` times the target's.

    If ten such boxes do not fit, it is the largest one whose ratio is allowed. Either lies anywhere in the image.
    """
    width, height = size
    narrowest, widest = (bound * target[0] / target[1] for bound in ratio)
    for share, shape in zip(draws[2::2], draws[3::2], strict=True):
        area = width * height * (scale[0] + share * (scale[1] - scale[0]))
        aspect = narrowest * (widest / narrowest) ** shape
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            break
    else:
        across, down = min(width, max(round(height * widest), 1)), min(height, max(round(width / narrowest), 1))
    left, top = int(draws[0] * (width - across + 1)), int(draws[1] * (height - down + 1))
    return left, top, left + across, top + down


def as_stored(box: Box, size: Size, orientation: int) -> Box:
    """Where a box of the upright image, which has this size, lies in pixels stored with that EXIF orientation."""
    left, top, right, bottom = box
    if orientation in (2, 3, 6, 7):
        left, right = size[0] - right, size[0] - left
    if orientation in (3, 4, 7, 8):
        top, bottom = size[1] - bottom, size[1] - top
    return (top, left, bottom, right) if orientation > 4 else (left, top, right, bottom)
