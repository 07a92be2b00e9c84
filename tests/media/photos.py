"""Images for the tests, and Pillow's full-size route to compare with."""

import functools
import io

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import torch_loaders as tl


@functools.cache
def photo(width, height, seed=0):
    """Like a photograph: shapes with sharp edges, under texture at every scale."""
    rng = np.random.default_rng(seed)
    scene = Image.new("RGB", (width, height), "grey")
    for _ in range(30):
        corners = rng.random((3, 2)) * (width, height)
        ImageDraw.Draw(scene).polygon(corners.ravel().tolist(), tuple(rng.integers(30, 226, 3).tolist()))
    pixels = np.asarray(scene, np.float32)
    for cell in (1, 3, 9, 27):
        noise = rng.normal(0, 6, (height // cell + 1, width // cell + 1)).astype(np.float32)
        pixels = pixels + np.asarray(Image.fromarray(noise).resize((width, height)))[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encoded(image, format="PNG", orientation=None, **options):
    if orientation is not None:
        exif = Image.Exif()
        exif[0x0112] = orientation
        options["exif"] = exif.tobytes()
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def upright(data):
    image = Image.open(io.BytesIO(data))  # a TIFF is turned as it loads, and older versions would turn it twice
    return (image if image.format == "TIFF" else ImageOps.exif_transpose(image)).convert("RGB")


def images(values):
    return tl.from_iterable([{"id": id, "image": value} for id, value in enumerate(values)])


def decoded(value, **options):
    return images([value]).decode_images(**options)[0]["image"]


def distance(found, expected):
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, np.uint8)
    return np.abs(found.astype(int) - expected)
