"""The pixels that `decode_images` gives, beside Pillow's full-size route."""

import math
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from tests.media.photos import decoded, distance, encoded, images, photo, upright
from torch_loaders.media import decode
from torch_loaders.media.crops import DRAWS, random_box

MEAN, MOST = 3, 16  # docs/reference/images.md states these: on average, and for 99 of 100 values
FORMATS = {"JPEG": {"quality": 90}, "PNG": {"compress_level": 1}, "WEBP": {"method": 0}, "TIFF": {}}


@pytest.fixture
def boxes(monkeypatch):
    """The random boxes that were drawn."""
    drawn = []
    monkeypatch.setattr(decode, "random_box", lambda *given: drawn.append(random_box(*given)) or drawn[-1])
    return drawn


def assert_close(found, expected):
    errors = distance(found, expected)
    assert errors.mean() <= MEAN and np.percentile(errors, 99) <= MOST


def covering_box(image, height, width):
    zoom = min(image.width / width, image.height / height)
    left, top = (image.width - zoom * width) / 2, (image.height - zoom * height) / 2
    return max(left, 0), max(top, 0), min(image.width - left, image.width), min(image.height - top, image.height)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", FORMATS)
def test_without_a_size_the_pixels_are_pillows(format, orientation):
    data = encoded(photo(45, 31), format, orientation, **FORMATS[format])
    assert not distance(decoded(data), upright(data)).any()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_every_crop_is_close_to_the_full_size_route(format, orientation, boxes):
    data = encoded(photo(643, 485), format, orientation, **FORMATS[format])
    whole = upright(data)
    for height, width in [(48, 56), (112, 72), (150, 200), (400, 300)]:  # JPEGs at an eighth, a quarter, half and whole
        for crop, box in {"center": covering_box(whole, height, width), None: None, "random": "drawn"}.items():
            found = decoded(data, size=(height, width), crop=crop, seed=orientation + height)
            expected = whole.resize((width, height), Image.BILINEAR, boxes[-1] if box == "drawn" else box)
            assert_close(found, expected)
            if height == 48:
                found = decoded(data, size=(height, width), crop=crop, seed=orientation + height, draft=False)
                assert distance(found, expected).max() <= 1


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("factor", [1, 2, 4, 8])
def test_the_bound_holds_where_a_reduced_jpeg_barely_covers_the_target(factor, interpolation):
    data, side = encoded(photo(643, 485), "JPEG", quality=90), 485 // factor - 1
    expected = upright(data).resize((side, side), Image.Resampling[interpolation.upper()], (79, 0, 564, 485))
    found = decoded(data, size=side, interpolation=interpolation)
    assert_close(found, expected)
    assert distance(found, expected).any() == (factor > 1)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoding_at_a_reduced_size_moves_nothing(format, orientation):
    """The sides are no multiples of 8, so a reduced image has a last pixel that is partly beyond the edge."""
    across, down = np.meshgrid(np.arange(321), np.arange(273))
    spot = 255 * np.exp(-((across - 220) ** 2 + (down - 180) ** 2) / 600)
    data = encoded(Image.fromarray(spot.round().astype(np.uint8)), format, orientation, quality=95)

    def centre(pixels):
        return [(axis * pixels).sum() / pixels.sum() for axis in np.indices(pixels.shape)]

    expected = np.asarray(upright(data).resize((32, 32), Image.BILINEAR))
    assert centre(decoded(data, size=(32, 32), crop=None)[..., 0]) == pytest.approx(centre(expected[..., 0]), abs=0.03)


@pytest.mark.parametrize(("side", "size"), [(30, (40, 30)), (31, (80, 60)), (120, (160, 120)), (121, (320, 240))])
def test_a_jpeg_is_decoded_at_the_least_size_that_covers_the_target(side, size, monkeypatch):
    data, sizes, resize = encoded(photo(320, 240), "JPEG"), [], Image.Image.resize
    spy = lambda image, *given: sizes.append(image.size) or resize(image, *given)  # noqa: E731
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "resize", spy)
    decoded(data, size=side)
    assert sizes == [size]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_flip_mirrors_the_same_crop(orientation):
    pipe = images([encoded(photo(45, 31), "PNG", orientation)] * 24)
    plain, flipped = ([row["image"] for row in pipe.decode_images("image", (8, 12), "random", on)] for on in (0, 1))
    same = [np.array_equal(one, other) for one, other in zip(plain, flipped, strict=True)]
    assert same == [not np.array_equal(one[:, ::-1], other) for one, other in zip(plain, flipped, strict=True)]
    assert 4 < sum(same) < 20


def test_sizes():
    wide, tall = np.asarray(photo(45, 31)), np.asarray(photo(31, 45))
    assert decoded(wide, size=10).shape == (10, 10, 3)
    assert decoded(wide, size=[100, 7]).shape == decoded(wide, size=(100, 7), crop=None).shape == (100, 7, 3)
    assert [decoded(each, size=10, crop=None).shape for each in (wide, tall)] == [(10, 14, 3), (14, 10, 3)]
    for crop in ("center", "random", None):
        assert (decoded(np.full((1, 1), 9, np.uint8), size=(3, 50), crop=crop) == np.full((3, 50, 3), 9)).all()


def test_a_crop_that_needs_no_scaling_copies_pixels():
    pixels = np.asarray(photo(45, 31))
    assert (decoded(pixels, size=(31, 40)) == pixels[:, 2:42]).all()


@pytest.mark.parametrize(("size", "target"), [((500, 500), (224, 224)), ((1000, 250), (1024, 256))])
def test_random_boxes_spread_over_scale_and_ratio_relative_to_the_target(size, target):
    draws = np.random.default_rng(0).random((2000, DRAWS)).tolist()
    left, top, right, bottom = np.array([random_box(size, target, (0.1, 0.6), (0.75, 4 / 3), each) for each in draws]).T
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, *size)
    shares = (right - left) * (bottom - top) / math.prod(size)
    stretches = np.log((right - left) / (bottom - top) * target[1] / target[0]) / np.log(4 / 3)
    assert np.quantile(shares, [0, 0.25, 0.5, 1]) == pytest.approx([0.1, 0.225, 0.35, 0.6], abs=0.02)
    assert np.quantile(stretches, [0, 0.25, 0.5, 1]) == pytest.approx([-1, -0.5, 0, 1], abs=0.07)


def test_the_whole_scale_and_one_ratio_slide_a_covering_crop():
    pixels = np.asarray(photo(36, 31))
    pipe = images([pixels] * 60).decode_images(size=31, crop="random", scale=(1, 1), ratio=(1, 1))
    assert {row["image"].tobytes() for row in pipe} == {pixels[:, left : left + 31].tobytes() for left in range(6)}


@pytest.mark.parametrize("size", [None, 60])
@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("L", "JPEG"), ("L", "PPM"), ("P", "PNG"), ("P", "GIF"), ("P", "BMP"),
     ("1", "PNG"), ("1", "TIFF"), ("YCbCr", "JPEG"), ("RGB", "BMP"), ("RGB", "PPM")],
)  # fmt: skip
def test_other_colour_modes(mode, format, size):
    data = encoded(photo(160, 160).convert(mode), format)
    assert_close(decoded(data, size=size), upright(data).resize((size or 160,) * 2, Image.BILINEAR))


def test_ycck():
    """Pillow writes none, so a CMYK file is relabelled. Inverted on reading, these inks mean Y, Cb, Cr of red."""
    data = encoded(Image.new("CMYK", (32, 32), (255 - 76, 255 - 85, 0, 0)), "JPEG", quality=100)
    at = data.index(b"Adobe") + 11
    assert distance(decoded(data[:at] + b"\2" + data[at + 1 :], size=4), np.full((4, 4, 3), (0, 255, 255))).max() <= 2


def with_palette(transparency):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette([10, 10, 10, 0, 0, 0, 20, 20, 20])
    image.info["transparency"] = transparency
    return image


def row_of(*pixels):
    return Image.fromarray(np.array([pixels], np.uint8))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encoded(row_of([10, 10, 10, 0], [0, 0, 0, 128], [20, 20, 20, 255])), [255, 127, 20]),
        (encoded(row_of([10, 10, 10, 0], [0, 0, 0, 128], [20, 20, 20, 255]), "WEBP", lossless=True), [255, 127, 20]),
        (encoded(row_of([10, 0], [0, 128], [20, 255])), [255, 127, 20]),
        (encoded(with_palette(bytes([0, 128, 255]))), [255, 127, 20]),
        (encoded(with_palette(0)), [255, 0, 20]),
        (encoded(with_palette(0), "GIF"), [255, 0, 20]),
        (encoded(row_of(10, 0, 20), transparency=10), [255, 0, 20]),
        (encoded(row_of([10] * 3, [0] * 3, [20] * 3), transparency=(10, 10, 10)), [255, 0, 20]),
        (row_of([10, 10, 10, 0], [0, 0, 0, 255], [20, 20, 20, 255]).quantize(), [255, 0, 20]),
    ],
    ids=["RGBA", "WebP", "LA", "palette alphas", "palette", "GIF", "grey key", "RGB key", "quantized"],
)
def test_what_is_transparent_lies_on_white(data, expected):
    assert decoded(data).tolist() == [[[value] * 3 for value in expected]]


def png_of_16_bits(values, channels, *more):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", len(values), 1, 16, {1: 0, 3: 2}[channels], 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(b"\0" + np.repeat(values, channels).astype(">u2").tobytes())
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, *more, pixels, b"IEND"]))


def tiff_of(values, dtype):
    return encoded(Image.fromarray(np.array([values], dtype)), "TIFF")


DEEP = [0, 257, 100 * 257, 200 * 257]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png_of_16_bits(DEEP, 1), [0, 1, 100, 200]),
        (png_of_16_bits(DEEP, 3), [0, 1, 100, 200]),
        (png_of_16_bits(DEEP, 1, b"tRNS\1\1"), [0, 255, 100, 200]),
        (b"P5 4 1 65535\n" + np.array(DEEP, ">u2").tobytes(), [0, 1, 100, 200]),
        (tiff_of(DEEP, "<u2"), [0, 1, 100, 200]),
        (tiff_of(DEEP, ">u2"), [0, 1, 100, 200]),
        (tiff_of([-100_000, 0, 155_000], np.int32), [0, 100, 255]),
        (tiff_of([0, 0.2, 0.8], np.float32), [0, 51, 204]),
        (tiff_of([np.nan, -np.inf, 200, 510, np.inf], np.float32), [0, 0, 100, 255, 255]),
    ],
    ids=["PNG", "RGB", "key", "PGM", "TIFF", "big-endian", "32 bits", "floats", "large floats"],
)
def test_deep_pixels_are_scaled_and_never_clipped(data, expected):
    assert decoded(data).tolist() == [[[value] * 3 for value in expected]]


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    data = encoded(first, format, save_all=True, append_images=[second], lossless=True)
    assert not distance(decoded(data), first).any()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_broken_exif_is_upright(format, exif):
    assert (decoded(encoded(photo(45, 31), format, exif=exif)) == decoded(encoded(photo(45, 31), format))).all()


def test_other_tags_may_be_wrong():
    """Here the resolution is text. Pillow's exif_transpose fails on such tags when it writes them back."""
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    data = encoded(photo(45, 31), exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    assert (decoded(data) == np.rot90(photo(45, 31), -1)).all()
