import io

import pytest
from PIL import Image

from tests.media.photos import upright
from torch_loaders.media.headers import IMAGE_EXTENSIONS, image_size, readable_formats


def encoded(format, orientation=None, **options):
    if orientation is not None:
        exif = Image.Exif()
        exif[0x0112] = orientation
        options["exif"] = exif.tobytes()
    Image.new("RGB", (40, 24), "red").save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("extension", sorted(IMAGE_EXTENSIONS))
def test_every_extension_is_read_from_a_path_bytes_or_a_file(extension, tmp_path):
    format = Image.registered_extensions().get(f".{extension}")
    if format not in readable_formats():
        pytest.skip("this Pillow lacks the format")
    (path := tmp_path / f"a.{extension}").write_bytes(encoded(format))
    with path.open("rb") as file:
        assert [image_size(source) for source in (path, str(path), path.read_bytes(), file)] == [(40, 24)] * 4
        assert not file.closed


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_the_size_is_that_on_display(format, orientation):
    data = encoded(format, orientation)
    expected = (24, 40) if 5 <= orientation <= 8 else (40, 24)
    assert image_size(data) == upright(data).size == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM\0*\0\0\0\x08\xff"]
)
def test_broken_exif_is_upright(format, exif):
    assert image_size(encoded(format, exif=exif)) == (40, 24)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_pixels_are_not_needed(format):
    assert image_size(encoded(format)[:-25]) == (40, 24)


def test_what_is_no_raster_image_has_no_size(tmp_path):
    sources = [b"", b"<html>", encoded("JPEG")[:30], encoded("EPS"), tmp_path, tmp_path / "missing.jpg", "a\0b"]
    assert [image_size(source) for source in sources] == [None] * len(sources)


def test_a_failed_read_is_not_blamed_on_the_image():
    class Flaky(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 20:
                raise ConnectionResetError("lost")
            return super().read(size)

    with pytest.raises(ConnectionResetError):
        image_size(Flaky(encoded("JPEG")))
