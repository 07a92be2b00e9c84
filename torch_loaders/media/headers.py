"""What an image's header says: its format, its size and which way up it is. No pixel is decoded here."""

from __future__ import annotations

import errno
import functools
import io
import os
import stat
from typing import IO, TYPE_CHECKING, Any

from ..extend import import_extra

if TYPE_CHECKING:
    from PIL.Image import Image

# Raster formats alone: for some others, such as EPS, Pillow would hand the file to another program.
_FORMATS = {
    "JPEG": ("jpg", "jpeg", "jpe", "jfif"),
    "PNG": ("png",),
    "WEBP": ("webp",),
    "GIF": ("gif",),
    "BMP": ("bmp",),
    "TIFF": ("tif", "tiff"),
    "PPM": ("ppm", "pgm", "pbm", "pnm"),
    "AVIF": ("avif",),
}
IMAGE_EXTENSIONS = frozenset(extension for extensions in _FORMATS.values() for extension in extensions)
"""In lower case, without the dot."""

_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_ORIENTATION, _TIFF_WIDTH, _TIFF_HEIGHT = 0x0112, 256, 257
ON_ITS_SIDE = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""


@functools.cache
def pillow() -> Any:
    """The module `PIL.Image`."""
    return import_extra("PIL.Image", "images")


@functools.cache
def readable_formats() -> tuple[str, ...]:
    """Those of our formats that the installed Pillow knows."""
    known = set(pillow().registered_extensions().values())
    return tuple(name for name in _FORMATS if name in known)


def open_image(file: IO[bytes]) -> Image:
    """The image with its header read. Its content decides the format, not its name."""
    return pillow().open(file, formats=readable_formats())


def orientation_of(image: Image) -> int:
    """The EXIF orientation, from 1 to 8. Upright is 1, which also stands for a tag that is absent or broken."""
    try:
        # PNG's own getexif would decode the pixels to look behind them.
        tag = pillow().Image.getexif(image).get(_ORIENTATION)
        return int(tag) if tag in range(1, 9) else 1
    except Exception:
        return 1


def displayed_size(image: Any) -> tuple[int, int]:
    """Width and height once the image is turned upright."""
    width, height = image.size
    if image.format == "TIFF":  # Pillow turns these as it loads them, and some versions swap `size` before that
        if not image.tile:
            return width, height
        width, height = image.tag_v2[_TIFF_WIDTH], image.tag_v2[_TIFF_HEIGHT]
    return (height, width) if orientation_of(image) in ON_ITS_SIDE else (width, height)


def is_local_file(path: str | os.PathLike[str]) -> bool:
    """False also for a pipe or a device, which might never end. A failing disk raises its error."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except ValueError:  # a null character
        return False
    except OSError as error:
        if error.errno in _NO_SUCH_FILE:
            return False
        raise


def image_size(source: str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]) -> tuple[int, int] | None:
    """The width and height of an image as it is displayed, or None if its header cannot be read.

    `source` is a local path, bytes, or a seekable binary file that holds the image from its start. A file that is
    missing gives None. A failing disk or connection raises its error, since that says nothing about the image.
    """
    if isinstance(source, str | os.PathLike):
        if not is_local_file(source):
            return None
        with open(source, "rb") as file:
            return image_size(file)
    readable_formats()  # a missing Pillow is no fault of the image
    watched = _Watched(io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else source)
    try:
        size = displayed_size(open_image(watched))  # type: ignore[arg-type]
    except MemoryError:
        raise
    except Exception:  # Pillow reports damage with errors of many classes
        size = None
    if watched.failure is not None:
        raise watched.failure
    return size


class _Watched:
    """A file that remembers a failed read, which Pillow would report like a damaged image."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell
        self.failure: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except Exception as error:
            self.failure = error
            raise
