"""Finding the images among a row's values, and drawing them small. Whatever cannot be drawn is described instead."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core.column import is_tensor
from .display import Thumbnail, in_bytes

SIDE = 128
_MOST_PIXELS = 40_000_000  # that are decoded for one thumbnail
_MOST_FILE_BYTES = 64 << 20
_PAGE_BYTES = 1 << 20
_PAGE_SECONDS = 3.0

# Raster formats alone: Pillow would hand some others to another program.
_FORMATS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavi[fs]",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM....\0\0\0\0",
    "PPM": rb"P[1-6]\s+[#0-9]",
}
_IMAGE_NAME = re.compile(r"\.(jpe?g|jpe|jfif|png|gif|webp|avif|tiff?|bmp|p[bgnp]m)\Z", re.IGNORECASE)
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class Picture:
    """A value that is an image: encoded bytes, a local file, a PIL image, or an array of height, width and 3."""

    def __init__(self, content: Any, kind: str, name: str = "", stored_bytes: int | None = None) -> None:
        self.content, self.kind, self.name, self.stored_bytes = content, kind, name, stored_bytes

    def size(self) -> tuple[int, int] | None:
        """Width and height as it is displayed. No pixel is decoded."""
        if hasattr(self.content, "shape"):
            return self.content.shape[1], self.content.shape[0]
        with contextlib.suppress(Exception), self._opened() as (image, orientation):
            return image.size[::-1] if orientation > 4 else image.size
        return None

    def description(self) -> str:
        if hasattr(self.content, "shape"):
            return self.kind
        size = self.size()
        facts = [self.kind, size and "{} × {}".format(*size), in_bytes(self.stored_bytes) if self.stored_bytes else ""]
        return f"{self.name} <{', '.join(filter(None, facts))}>".removeprefix(" ")

    def thumbnail(self) -> Thumbnail:
        """Always encoded anew, so that no byte of the user's reaches the page."""
        from PIL import Image

        with self._opened() as (image, orientation):
            if image is not self.content:
                image.draft("RGB", (2 * SIDE, 2 * SIDE))
            if image.width * image.height > _MOST_PIXELS:
                raise _TooLarge
            scale = min(SIDE / max(image.size), 1)
            size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
            small = _in_colour(image).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
        small = small.transpose(Image.Transpose[_TURNS[orientation]]) if orientation in _TURNS else small
        small.info.clear()
        is_tiny = max(small.size) <= SIDE // 2  # it is shown enlarged, where JPEG's blocks would show
        small.save(encoded := io.BytesIO(), kind := "png" if small.mode == "RGBA" or is_tiny else "jpeg", quality=85)
        zoom = max(SIDE // 2 // max(small.size), 1)
        return Thumbnail(kind, base64.b64encode(encoded.getvalue()).decode(), small.width * zoom, small.height * zoom)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, int]]:
        """The image and its EXIF orientation. What is decoded already is shown as the model would get it."""
        from PIL import Image

        if isinstance(self.content, Image.Image):
            yield self.content, 1
        elif hasattr(self.content, "shape"):
            step = max(max(self.content.shape) // (4 * SIDE), 1)
            pixels = self.content[::step, ::step]
            yield Image.fromarray(np.ascontiguousarray(pixels.cpu() if is_tensor(pixels) else pixels)), 1
        elif (self.stored_bytes or 0) > _MOST_FILE_BYTES:
            raise _TooLarge
        else:
            source = self.content if isinstance(self.content, str) else io.BytesIO(self.content)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of odd metadata, and of sizes that are refused here anyway
                with Image.open(source, formats=[self.kind]) as image:
                    yield image, _orientation(image)


class _TooLarge(Exception):
    pass


def _orientation(image: Any) -> int:
    with contextlib.suppress(Exception):
        # Pillow turns a TIFF by itself, and PNG's own getexif would decode the pixels.
        tag = image.format != "TIFF" and sys.modules["PIL.Image"].Image.getexif(image).get(_ORIENTATION)
        return int(tag) if tag in _TURNS else 1
    return 1


def _in_colour(image: Any) -> Any:
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip
        image = sys.modules["PIL.Image"].fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return image.convert("RGBA" if image.mode.endswith(("A", "a")) or "transparency" in image.info else "RGB")


def picture_of(value: Any) -> Picture | None:
    """None unless `value` is an image. A URL is never fetched."""
    if isinstance(value, bytes | bytearray | memoryview):
        return Picture(value, kind, "", len(value)) if (kind := _format_of(bytes(value[:32]))) else None
    if isinstance(value, str | os.PathLike):
        return _of_file(os.fsdecode(value))
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # as Hugging Face stores one
        picture = picture_of(value["path"] if value["bytes"] is None else value["bytes"])
        if picture and isinstance(value["path"], str):
            picture.name = value["path"]
        return picture
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return Picture(value, f"{value.mode} image")
    return _of_array(value)


def _format_of(start: bytes) -> str | None:
    return next((name for name, magic in _FORMATS.items() if re.match(magic, start, re.DOTALL)), None)


def _of_file(path: str) -> Picture | None:
    if _IMAGE_NAME.search(path[-8:]) and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return Picture(path, _format_of(file.read(32)) or "unknown format", path, os.path.getsize(path))
    return None


def _of_array(value: Any) -> Picture | None:
    shape = tuple(value.shape) if str(getattr(value, "dtype", "")).removeprefix("torch.") == "uint8" else ()
    if len(shape) != 3 or 0 in shape:
        return None
    kind = f"{value.dtype}{list(shape)}"
    if shape[2] == 3:
        return Picture(value, kind)
    if shape[0] == 3 and min(shape[1:]) > 4:  # as torchvision has them
        return Picture(value.permute(1, 2, 0) if is_tensor(value) else value.transpose(1, 2, 0), kind)
    return None


class Page:
    """Draws thumbnails until they have taken their share of bytes or time."""

    def __init__(self) -> None:
        self.bytes, self.seconds = 0, 0.0

    def draw(self, picture: Picture) -> Thumbnail | str:
        """The thumbnail, or why there is none."""
        if self.bytes > _PAGE_BYTES or self.seconds > _PAGE_SECONDS:
            return "not drawn, to keep this page small and quick"
        began = time.monotonic()
        try:
            thumbnail = picture.thumbnail()
        except ImportError:
            return "install Pillow to see it"
        except Exception as error:  # Pillow reports damage with errors of many classes
            is_large = isinstance(error, _TooLarge | sys.modules["PIL.Image"].DecompressionBombError)
            return "too large to draw" if is_large else "cannot be decoded"
        finally:
            self.seconds += time.monotonic() - began
        self.bytes += len(thumbnail.base64)
        return thumbnail
