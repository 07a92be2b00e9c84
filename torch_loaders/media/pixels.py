"""From an opened image to upright RGB pixels of a given box and size."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .crops import Box, Size, as_stored
from .headers import ON_ITS_SIDE, displayed_size, orientation_of, pillow

if TYPE_CHECKING:
    from PIL.Image import Image

INTERPOLATIONS = ("bilinear", "bicubic", "lanczos")

_TO_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_MIRRORED = {1: 2, 2: 1, 3: 4, 4: 3, 5: 6, 6: 5, 7: 8, 8: 7}  # the orientation that also flips the upright image
_BITS_PER_SAMPLE = 258
_REDUCING_GAP = 2.0  # whole blocks of pixels are averaged first, while twice the target's size remains


def render(image: Image, box: Box, target: Size, flip: bool, interpolation: str, draft: bool, own: bool) -> np.ndarray:
    """`box` of the upright image at size `target`. `draft` allows short cuts, which change an image that is our `own`.

    The image is turned and flipped last, when it is small.
    """
    upright, orientation = displayed_size(image), orientation_of(image)
    if image.format == "TIFF":  # Pillow turns these as it decodes them
        image.load()
        orientation = 1
    box = as_stored(box, upright, orientation)
    if orientation in ON_ITS_SIDE:
        target = target[1], target[0]
    if draft and own:
        box = _drafted(image, box, target)
    image.load()
    method = pillow().Resampling[interpolation.upper()]
    image = _grey_or_rgb(image).resize(target, method, box, _REDUCING_GAP if draft else None)
    if turn := _TO_UPRIGHT.get(_MIRRORED[orientation] if flip else orientation):
        image = image.transpose(pillow().Transpose[turn])
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _drafted(image: Image, box: Box, target: Size) -> Box:
    """Has a JPEG decoded at a half, a quarter or an eighth, if the box still covers the target, and moves the box."""
    spare = min((box[2] - box[0]) / target[0], (box[3] - box[1]) / target[1])
    factor = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
    width, height = image.size
    if factor > 1 and (drafted := image.draft(image.mode, (width // factor, height // factor))):
        factor = round(width / drafted[1][2])
        return box[0] / factor, box[1] / factor, box[2] / factor, box[3] / factor
    return box


def _grey_or_rgb(image: Image) -> Image:
    """Eight bits a channel, on white."""
    if image.mode[0] in "IF":
        return _in_eight_bits(image)
    has_alpha = image.mode[-1] in "Aa" or (image.mode == "P" and image.im.getpalettemode() == "RGBA")
    if has_alpha or "transparency" in image.info:
        image = image.convert("RGBA")
        white = pillow().new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")


def _in_eight_bits(image: Any) -> Image:
    """Pillow's own conversion would turn all above 255 white. The range is widened if values lie outside it."""
    stored = np.asarray(image)
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
    white = 1 if image.mode == "F" else 2 ** min(bits, 16) - 1
    known = stored[np.isfinite(stored)] if image.mode == "F" else stored
    black, white = float(known.min(initial=0)), max(float(known.max(initial=0)), white)
    values = np.nan_to_num(stored.astype(np.float32), copy=False, nan=black, posinf=white, neginf=black)
    scale = 255 / (white - black)
    grey = np.rint(values * scale - black * scale).astype(np.uint8)
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return pillow().fromarray(grey)
