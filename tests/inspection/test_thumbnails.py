import base64
import io
import pickle
import re
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import torch_loaders as tl
from tests.inspection.corpus import Page, assert_harmless_text
from torch_loaders.inspection import thumbnails

PIXELS = np.zeros((200, 400, 3), np.uint8)
PIXELS[:, :200, 0] = PIXELS[:, 200:, 2] = 255  # red, then blue


def encoded(kind="JPEG", image=None, **options):
    (image or Image.fromarray(PIXELS)).save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def drawn(shown):
    html = shown._repr_html_()
    found = re.findall(r'src="data:image/(?:jpeg|png);base64,([\w+/=]+)"', html)
    assert len(found) == html.count("<img")
    return [Image.open(io.BytesIO(base64.b64decode(text))) for text in found]


def head_of(*values):
    return tl.from_dataset([{"image": value} for value in values]).head(len(values))


def assert_is_the_picture(image):
    assert image.size == (128, 64)
    corners = np.asarray(image.convert("RGB"))[[0, -1], [0, -1]].astype(int)
    assert np.abs(corners - [[255, 0, 0], [0, 0, 255]]).max() < 20


def test_every_form_of_an_image_is_drawn(tmp_path):
    (path := tmp_path / "a.JPG").write_bytes(encoded())
    tensor = torch.from_numpy(PIXELS)
    values = [
        *map(encoded, ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"]),
        encoded(image=Image.fromarray(PIXELS).convert("CMYK")),
        *(path, str(path), {"bytes": encoded(), "path": None}, {"bytes": None, "path": str(path)}, [encoded()]),
        *(Image.fromarray(PIXELS), PIXELS, tensor, tensor.permute(2, 0, 1), PIXELS.transpose(2, 0, 1)),
    ]
    images = drawn(head_of(*values))
    assert len(images) == len(values)
    for image in images:
        assert_is_the_picture(image)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, 270)])
def test_a_photo_is_shown_upright(kind, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    shown = head_of(encoded(kind, Image.fromarray(PIXELS).rotate(turn, expand=True), exif=exif))
    assert_is_the_picture(*drawn(shown))
    assert "400 × 200" in repr(shown)


def test_sixteen_bits_and_transparency_survive():
    grey, clear = Image.fromarray(np.full((9, 9), 0x8000, np.uint16)), Image.new("RGBA", (200, 200), (1, 2, 3, 0))
    first, second = drawn(head_of(encoded("PNG", grey), encoded("PNG", clear)))
    assert first.getpixel((0, 0)) == (128, 128, 128) and second.getpixel((0, 0))[3] == 0


def test_rows_of_batches_and_tuples_are_drawn():
    pipe = tl.from_dataset([{"image": PIXELS, "label": 1}] * 40).batch(20)
    assert len(drawn(pipe.head(1))) == len(drawn(pipe.to_torch().head(1))) == 16
    assert "… and 16 more rows in batch 0" in repr(pipe.head(1))
    assert len(drawn(tl.from_dataset([(PIXELS, 1)] * 4).batch(2).head())) == 4
    assert len(drawn(tl.from_iterable([{"image": encoded()}] * 9))) == 3


def test_other_values_are_not_taken_for_images(tmp_path):
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"><script>alert(1)</script></svg>'
    for name in ("a.svg", "b.png"):
        (tmp_path / name).write_bytes(svg)
    (tmp_path / "c.jpg").mkdir()
    arrays = [PIXELS.astype(np.float32), PIXELS.astype(np.int64), np.zeros((4, 32, 32), np.uint8), PIXELS[..., 0]]
    names = [*map(str, tmp_path.iterdir()), "missing.jpg", "nul\0.jpg", "x" * 9999 + ".jpg", "memory://a.jpg"]
    shown = head_of(*arrays, torch.zeros(3, 32, 32), np.arange(99, dtype=np.uint8), svg, b"BMW", *names)
    assert not drawn(shown) and not Page(shown._repr_html_()).tags & {"svg", "script"}


def test_captions_and_names_stay_text(tmp_path):
    hostile = '"><img src=x onerror=alert(1)>\x1b[31m'
    (path := tmp_path / f"{hostile}.jpg").write_bytes(encoded(comment=hostile))
    row = {hostile: str(path), "text": hostile, "other": {"bytes": encoded(), "path": hostile}}
    shown = tl.from_dataset([row]).head()
    assert [b"onerror" in image.fp.getvalue() for image in drawn(shown)] == [False, False]
    page = Page(shown._repr_html_())
    assert page.attributes == {"style", "class", "dir", "src", "alt"}
    for text in (page.text, repr(shown)):
        assert_harmless_text(text)
        assert text.count("<img src=x onerror=alert(1)>") == 5


def test_a_terminal_gets_descriptions_and_no_pixel_is_decoded(monkeypatch):
    data = encoded()
    monkeypatch.setattr(thumbnails.Picture, "thumbnail", None)
    shown = head_of(
        data, {"bytes": data, "path": "a.jpg"}, {"in": [data]}, bytes(2000), b"word", Image.new("L", (3, 2))
    )
    about = f"<JPEG, 400 × 200, {len(data) / 1000:.1f} kB>"
    lines = [line.partition("[image] ")[2] for line in repr(shown).splitlines()[-6:]]
    assert lines == [about, f"a.jpg {about}", f"{{'in': [{about}]}}", "<binary, 2.0 kB>", "b'word'", "<L image, 3 × 2>"]
    assert pickle.loads(pickle.dumps(shown))[0] == {"image": data}


def png_that_claims(side):
    data = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("error")
def test_what_cannot_be_drawn_is_described():
    shown = head_of(encoded()[:900], encoded()[:9], *map(png_that_claims, [7000, 11_000, 90_000]), encoded())
    text = Page(shown._repr_html_()).text
    assert len(drawn(shown)) == 1
    assert (text.count("cannot be decoded"), text.count("too large to draw")) == (2, 3)


def test_without_pillow_images_are_described(monkeypatch):
    shown = head_of(encoded(), PIXELS)
    for name in ("PIL", "PIL.Image"):
        monkeypatch.setitem(sys.modules, name, None)
    assert not drawn(shown) and shown._repr_html_().count("install Pillow") == 2
    assert "<JPEG, " in repr(shown)


def test_a_page_stays_small_and_quick(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    shown = tl.from_dataset([{"image": noise}] * 320).batch(16).head(20)
    assert len(html := shown._repr_html_()) < 1_200_000 and "not drawn" in html
    monkeypatch.setattr(thumbnails, "_PAGE_SECONDS", 0)
    assert len(drawn(shown)) == 1


def test_a_summary_gives_the_sizes_of_images_and_the_lengths_of_captions():
    small = encoded(image=Image.new("RGB", (30, 20)))
    rows = [{"__key__": "k" * 99, "jpg": data, "txt": "a cat"} for data in [encoded(), small, small, small[:9]]]
    summary = tl.from_dataset(rows).batch(2).summary()
    assert summary.images == {("", "jpg"): {(400, 200): 1, (30, 20): 2, None: 1}}
    assert summary.documents[""].column == "txt" and "not readable" in repr(summary)
    decoded = tl.from_arrays({"image": np.zeros((300, 4, 8, 3), np.uint8)}).summary()
    assert decoded.images == {("", "image"): {(8, 4): 256}} and not decoded.documents
    assert "no text" not in repr(decoded)


def test_the_size_of_a_bucket_is_not_taken_for_tokens():
    pipe = tl.from_dataset([{"image": encoded(), "width": 400, "height": 200}] * 2).aspect_buckets([(32, 64)])
    pipe = pipe.bucket(size=2, by="size").decode_images(size="size")
    assert "token" not in f"{pipe.head()}{pipe.summary()}" and "[size] 32 64" in repr(pipe.head())
    assert {column.role for column in pipe.schema().values()} == {"other"}
