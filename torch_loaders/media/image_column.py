"""Where a row keeps its image, and in what form."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..extend import DataError
from .headers import IMAGE_EXTENSIONS, is_local_file, open_image, pillow, readable_formats

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE = "image"
_FIELDS = tuple(sorted(IMAGE_EXTENSIONS))


class BadImage(Exception):
    """The fault of one image, as opposed to one of the program or the machine."""


def places_of(column: str) -> tuple[str, ...]:
    """The columns that may hold the image: without `image`, a WebDataset row has it in `jpg`, `png` or the like."""
    return (IMAGE, *_FIELDS) if column == IMAGE else (column,)


def image_columns(columns: Mapping[str, Any], column: str) -> list[str | None]:
    """For each row the name of the column with its image, or None if it has none."""
    present = [name for name in places_of(column) if name in columns]
    # One sample of a shard may lack a field that the others have.
    is_field = "__key__" in columns and (column == IMAGE or column.rpartition(".")[2] in IMAGE_EXTENSIONS)
    if not present and not is_field:
        raise DataError(f"no column {column!r} (it has {list(columns)}): name the one with the images in column=")
    found: list[str | None] = []
    for row in range(len(next(iter(columns.values())))):
        names = [name for name in present if columns[name][row] is not None]
        if len(names) > 1 and names[0] != column:
            raise DataError(f"the row has several images, {names}: name one in column=")
        found.append(names[0] if names else None)
    return found


def path_of(value: Any) -> str | None:
    """The file that a row's image names, if any."""
    path = value.get("path") if isinstance(value, Mapping) else getattr(value, "filename", value)
    return (os.fspath(path) or None) if isinstance(path, str | os.PathLike) else None


def unwrapped(value: Any) -> Any:
    """Hugging Face keeps an image as its `bytes` and its `path`, of which one may be None."""
    if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:
        return value.get("path") if value.get("bytes") is None else value["bytes"]
    return value


def read_local(path: str | os.PathLike[str]) -> bytes:
    """A path in a row is data, so it is never fetched."""
    if not is_local_file(path):
        raise BadImage("URLs in rows are not fetched" if "://" in str(path) else "there is no such file")
    with open(path, "rb", buffering=0) as file:
        return file.read()


def as_image(value: Any) -> Image:
    """A PIL image of pixels that are already decoded."""
    if isinstance(value, pillow().Image):
        return value
    if not getattr(value, "ndim", 0):
        raise TypeError(f"an image must be a path, bytes, a PIL image or an array, not {value!r:.60}")
    array = np.asarray(value)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        found = f"{array.dtype} of shape {array.shape}"
        raise TypeError(f"an image as an array must be uint8, height by width by 1, 3 or 4 channels, not {found}")
    if not array.size:
        raise BadImage("it has no pixels")
    return pillow().fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def open_bytes(data: bytes) -> Image:
    """The image with its header read. Loading it fails if the bytes end early, whatever Pillow was told to forgive."""
    file = _MustNotEnd(data)
    try:
        image: Any = open_image(file)
    except pillow().UnidentifiedImageError:
        formats = ", ".join(readable_formats())
        cause = f"it starts with {bytes(data[:12])!r}, and has no whole header of {formats}"
        raise BadImage(cause if len(data) else "it is empty") from None
    file.decoding = True
    image.decodermaxblock = len(data)  # one call of the decoder, so a thread waits once for the interpreter's lock
    return image


class _MustNotEnd(io.BytesIO):
    decoding = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if self.decoding and size and not data:
            raise OSError("the file is truncated")
        return data
