"""`decode_images` in a pipe: what it takes, what it refuses, and where it may stand."""

import errno
import io
import os
import socket
import struct
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageFile

import torch_loaders as tl
from tests.media.photos import decoded, encoded, images, photo, upright
from tests.support import plain
from torch_loaders.media import decode
from torch_loaders.testing import check_pipe

PIXELS = np.asarray(photo(45, 31))
PNG, JPEG = encoded(photo(45, 31)), encoded(photo(45, 31), "JPEG")
SOME = [encoded(photo(20 + n, 30 - n, n), ("JPEG", "PNG")[n % 2]) for n in range(12)]


def test_every_form_of_an_image_gives_the_same(tmp_path):
    (path := tmp_path / "misnamed.jpg").write_bytes(PNG)
    turned = Image.open(io.BytesIO(encoded(Image.fromarray(np.rot90(PIXELS)), "PNG", 6)))
    forms = [path, str(path), PNG, bytearray(PNG), photo(45, 31), turned, PIXELS, torch.tensor(PIXELS)]
    forms += [{"bytes": PNG, "path": "elsewhere.png"}, {"bytes": None, "path": str(path)}]
    assert [row["image"].tolist() for row in images(forms).decode_images()] == [PIXELS.tolist()] * len(forms)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_a_pil_image_gives_the_same_each_time_and_is_not_reduced(format):
    data = encoded(photo(45, 31), format, 6)
    image = Image.open(io.BytesIO(data))
    expected = np.asarray(upright(data).resize((3, 4), Image.BILINEAR, reducing_gap=2))
    first, second = (decoded(image, size=(4, 3), crop=None) for _ in range(2))
    assert (first == second).all() and np.abs(first.astype(int) - expected).max() < 12
    assert sorted(image.size) == [31, 45]


def test_arrays_of_one_and_four_channels():
    assert (decoded(PIXELS[..., :1]) == PIXELS[..., :1].repeat(3, 2)).all()
    assert (decoded(PIXELS[..., 0]) == PIXELS[..., :1].repeat(3, 2)).all()
    assert (decoded(np.zeros((2, 2, 4), np.uint8)) == 255).all()


@pytest.mark.parametrize("route", ["parquet", "cache", "datasets", "datasets, undecoded", "datasets, cached"])
def test_hugging_faces_image_columns(route, tmp_path):
    (tmp_path / "b.png").write_bytes(SOME[1])
    cells = [{"bytes": SOME[0], "path": "a.jpg"}, {"bytes": None, "path": str(tmp_path / "b.png")}]
    cells.append({"bytes": SOME[2], "path": None})
    pq.write_table(pa.table({"image": cells}), tmp_path / "a.parquet")
    if route.startswith("datasets"):
        datasets = pytest.importorskip("datasets")
        feature = datasets.Image(decode=route == "datasets")
        pipe = tl.from_huggingface(datasets.Dataset(pa.table({"image": cells})).cast_column("image", feature))
    else:
        pipe = tl.read_parquet(tmp_path / "a.parquet")
    pipe = pipe.cache() if "cache" in route else pipe
    assert [row["image"].tolist() for row in pipe.decode_images()] == [np.array(upright(x)).tolist() for x in SOME[:3]]


def test_a_samples_image_field_becomes_the_image():
    rows = [{"__key__": "a", "jpg": JPEG, "txt": "x"}, {"__key__": "b", "png": PNG, "seg.png": PNG}]
    pipe = tl.from_iterable(rows).decode_images()
    for found in (list(pipe), [pipe[0], pipe[1]]):
        assert [set(row) for row in found] == [{"__key__", "image", "txt"}, {"__key__", "image", "seg.png"}]
        assert (found[0]["image"] == upright(JPEG)).all() and (found[1]["image"] == PIXELS).all()


def test_a_named_column_is_decoded_in_place_and_the_others_stay():
    row = {"image": JPEG, "png": PNG}
    assert plain(tl.from_iterable([row]).decode_images("png")[0]) == {"image": JPEG, "png": PIXELS.tolist()}
    assert tl.from_iterable([row]).decode_images()[0]["png"] == PNG


def test_a_cache_of_decoded_images_is_cropped_anew():
    small = images(SOME).decode_images(size=16, crop=None)
    pipe, direct = (each.decode_images(size=8, crop="random", flip=True) for each in (small.cache(), small))
    first = plain(list(pipe))
    assert first == plain(list(direct))
    pipe.set_epoch(1)
    assert plain(list(pipe)) != first


def test_each_option_has_its_own_cache():
    options = [{}, {"size": 8}, {"size": 9}, {"size": 8, "crop": None}, {"size": 8, "interpolation": "lanczos"}]
    options.append({"size": 8, "draft": False})
    for each in options:
        pipe = images(SOME[:2]).decode_images(**each)
        assert plain(list(pipe.cache())) == plain(list(pipe))


def test_draws_depend_on_the_seed_and_the_row_and_not_on_the_order():
    def crops(pipe, seed=0):
        return {row["id"]: row["image"].tobytes() for row in pipe.decode_images(size=8, crop="random", seed=seed)}

    pipe = images([PNG] * 10)
    assert len(set(crops(pipe).values())) == 10
    assert crops(pipe) == crops(pipe.shard(0, 2)) | crops(pipe.shard(1, 2))
    assert not set(crops(pipe).values()) & set(crops(pipe, seed=1).values())


@pytest.mark.parametrize("crop", ["center", "random"])
@pytest.mark.parametrize("source", [images(SOME), images(SOME).filter(bool)], ids=["indexed", "stream"])
def test_the_same_batches_after_batch_and_in_workers(source, crop):
    options = {"size": (6, 8), "crop": crop}
    expected = plain(list(source.decode_images(**options).batch(5)))
    assert plain(list(source.batch(5).decode_images(**options))) == expected
    assert plain(list(source.decode_images(**options, workers=2).batch(5))) == expected
    assert plain(list(source.batch(5).decode_images(**options, workers=2, processes=True))) == expected


def test_the_promises_hold():
    check_pipe(lambda: images(SOME).shuffle(0).decode_images(size=8, crop="random", flip=True).batch(2))


def test_images_are_never_padded():
    rows = [{"image": PIXELS[:height], "input_ids": [1] * height} for height in (3, 5)]
    pipe = tl.from_iterable(rows).decode_images()
    assert [row["image"].shape for row in pipe.pad(8)] == [(3, 45, 3), (5, 45, 3)]
    with pytest.raises(tl.DataError, match="shape"):
        list(pipe.batch(2, pad="longest"))


def test_a_column_gives_each_row_its_size():
    pipe = tl.from_iterable([{"image": PNG, "to": size} for size in ([4, 6], (6, 4), 5)]).decode_images(size="to")
    assert [row["image"].shape[:2] for row in pipe] == [(4, 6), (6, 4), (5, 5)]


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "starts with b'<html>"),
        (encoded(photo(45, 31), "EPS"), "starts with b'%!PS"),
        (JPEG[:-200], "truncated"),
        (PNG[:60] + bytes(50) + PNG[110:], ""),
        (claiming(9000, 9000), "has 9000 x 9000 pixels, more than max_pixels=80000000"),
        (claiming(90_000, 90_000), "pixels"),
        (None, "the row has none"),
        ({"bytes": None, "path": None}, "the row has none"),
        ({"bytes": b"x", "path": "cat.jpg"}, "'cat.jpg'"),
        ("no/such.jpg", "'no/such.jpg': there is no such file"),
        ("x" * 5000, "no such file"),
        (".", "no such file"),
        (np.zeros((0, 4, 3), np.uint8), "no pixels"),
    ],
    ids=range(14),
)
def test_a_bad_image_is_named_or_skipped(value, cause):
    pipe = images([*SOME[:5], value, *SOME[5:]])
    with pytest.raises(tl.DataError, match=f"row 5: cannot decode the image.*{cause}.*in decode_images"):
        list(pipe.decode_images(size=8))
    assert [row["id"] for row in pipe.decode_images(size=8, on_error="skip")] == [0, 1, 2, 3, 4, *range(6, 13)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("forgiving", [False, True])
@pytest.mark.parametrize("format", ["JPEG", "progressive", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_a_truncated_file_is_bad_whatever_pillow_was_told(format, forgiving, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", forgiving)
    data = encoded(photo(45, 31), *["JPEG"] if format == "progressive" else [format], progressive=format != "JPEG")
    for share in (0.05, 0.6, 0.97):
        with pytest.raises(tl.DataError, match="cannot decode"):
            decoded(data[: int(share * len(data))], size=4)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is forgiving


def test_too_many_pixels_are_refused_before_any_is_decoded(monkeypatch):
    assert decoded(PNG, max_pixels=45 * 31).shape == (31, 45, 3)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(tl.DataError, match="has 45 x 31 pixels"):
        decoded(PNG, size=4, max_pixels=45 * 31 - 1)
    with pytest.raises(tl.DataError, match="would have 145 x 100 pixels"):
        decoded(PNG, size=100, crop=None, max_pixels=10_000)


def test_a_url_is_not_fetched_and_a_named_pipe_not_opened(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(tl.DataError, match="no such file"):
        decoded(tmp_path / "fifo")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.jpg"
        for value in (url, {"bytes": None, "path": url}):
            with pytest.raises(tl.DataError, match="URLs in rows are not fetched"):
                images([value]).aspect_buckets().decode_images()[0]
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_rows_before_a_bad_one_are_decoded_once(monkeypatch):
    calls, render = [], decode.render
    monkeypatch.setattr(decode, "render", lambda *given, own: calls.append(1) or render(*given, own))
    assert len(list(images([*SOME, b"bad", *SOME]).decode_images(on_error="skip"))) == len(calls) == 24


def test_a_sample_without_its_image_is_bad_alone_and_among_others():
    rows = [{"__key__": str(n), "txt": "x"} | ({"jpg": JPEG} if n % 9 else {}) for n in range(18)]
    for column in ("image", "jpg"):
        kept = tl.from_iterable(rows).decode_images(column, on_error="skip")
        assert [row["__key__"] for row in kept] == [str(n) for n in range(18) if n % 9]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"photo": PNG}, {}, r"no column 'image' \(it has \['photo'\]\)"),
        ({"__key__": "a", "jpg": JPEG}, {"column": "photo"}, "no column 'photo'"),
        ({"jpg": JPEG, "png": PNG}, {}, "several images"),
        ({"image": PNG}, {"size": "size"}, "aspect_buckets"),
        ({"image": PNG, "size": [0, 4]}, {"size": "size"}, "at least 1"),
        ({"image": 7}, {}, "must be a path"),
        ({"image": np.zeros((3, 8, 8), np.uint8)}, {}, "height by width"),
        ({"image": np.zeros((8, 8, 3), np.float32)}, {}, "uint8"),
    ],
)
def test_a_mistake_in_the_program_is_no_bad_sample(row, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(tl.from_iterable([row]).decode_images(on_error="skip", max_failed=1, **options))


def test_a_failing_disk_is_no_bad_sample(tmp_path, monkeypatch):
    def failing(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    (tmp_path / "a.png").write_bytes(PNG)
    monkeypatch.setattr("torch_loaders.media.image_column.open", failing, raising=False)
    with pytest.raises(OSError, match="Input/output"):
        list(images([tmp_path / "a.png"]).decode_images(on_error="skip", max_failed=1))


def test_a_missing_pillow_is_reported_when_the_pipe_is_built():
    code = "import sys; sys.modules['PIL'] = None; import torch_loaders as tl; tl.from_iterable([]).decode_images()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "install the extra torch_loaders[images]" in done.stderr


@pytest.mark.parametrize(
    "options",
    [{"column": 224}, {"size": 0}, {"size": 1.5}, {"size": (1, 2, 3)}, {"crop": "middle"}, {"crop": "random"},
     {"flip": 0.5}, {"scale": (0.5, 2)}, {"scale": 0.5}, {"ratio": (2, 1)}, {"interpolation": "sharp"},
     {"max_pixels": 0}, {"on_error": "ignore"}],
    ids=str,
)  # fmt: skip
def test_bad_options_are_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        images(SOME).decode_images(**options)


@pytest.mark.parametrize("on_error", ["replace", "skip"])
def test_columns_in_one_step_share_their_crop_flip_and_fate(on_error):
    rows = [{"id": n, "image": data, "edit": encoded(upright(data))} for n, data in enumerate(SOME)]
    rows[3]["image"], rows[2]["edit"] = b"", b""
    pipe = tl.from_iterable(rows).decode_images(
        ["image", "edit"], size=12, crop="random", flip=True, draft=False, on_error=on_error
    )
    found = list(pipe)
    assert {row["id"] for row in found} == set(range(12)) - {2, 3} and sum(pipe.counts.values()) == 2
    assert all(np.array_equal(row["image"], row["edit"]) for row in found)
    alone = tl.from_iterable(rows).decode_images(size=12, crop="random", flip=True, draft=False)
    assert np.array_equal(found[-1]["image"], alone[11]["image"])
    with pytest.raises(tl.DataError, match=r"row 2: column 'edit': .*empty, in decode_images\(\['image', 'edit'\]"):
        list(tl.from_iterable(rows).decode_images(["image", "edit"]))


def normalised(row):
    return {"pixels": row["image"] / 255, "input_ids": row["input_ids"]}


@pytest.mark.parametrize(
    "sizes",
    [[(8, 6), (6, 8)], [(6, 6), (6, 6)], [(6, 6), (8, 6), (6, 8)]],
    ids=["varied", "as high as the tokens are long", "mostly so"],
)
@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"on_error": "skip"}, {"column": ["image"]}], ids=str)
@pytest.mark.parametrize("kept", ["as it is", "cached", "saved", "changed after load", "saved twice"])
def test_token_steps_leave_images_alone_after_a_users_function(sizes, options, kept, tmp_path):
    rows = tl.from_iterable([{"image": encoded(photo(*size)), "input_ids": [1] * 6} for size in sizes])
    pipe = rows.decode_images(**options).map(normalised)
    if kept == "cached":
        pipe = pipe.cache(tmp_path)
    elif kept == "saved":
        pipe.save(tmp_path / "saved")
        pipe = tl.load(tmp_path / "saved")
    elif kept != "as it is":
        rows.decode_images(**options).save(tmp_path / "saved")
        if kept == "saved twice":
            tl.load(tmp_path / "saved").save(tmp_path / "again")
        pipe = tl.load(tmp_path / ("again" if kept == "saved twice" else "saved")).map(normalised)
    for changed, tokens in (pipe.pad(10), 10), (pipe.crop(4), 4):
        found = [(row["pixels"].shape, len(row["input_ids"])) for row in changed]
        assert found == [((height, width, 3), tokens) for width, height in sizes]


def test_save_runs_a_function_of_images_once_for_each_row(tmp_path):
    def logged(row):
        with open(tmp_path / "calls", "a") as calls:
            print(row["number"], file=calls)
        return {"pixels": row["image"] / 255}

    rows = tl.from_iterable([{"image": PNG, "number": number} for number in range(5)])
    rows.decode_images().map(logged).save(tmp_path / "saved")
    assert sorted((tmp_path / "calls").read_text().split()) == list("01234")


@pytest.mark.parametrize("saved", [False, True])
def test_frames_that_run_beside_the_tokens_are_no_image(saved, tmp_path):
    rows = tl.from_iterable([{"image": PNG, "input_ids": [1] * length} for length in (5, 6, 7)]).decode_images()
    pipe = rows.map(lambda row: row | {"frames": np.zeros((len(row["input_ids"]), 2, 3))})
    if saved:
        pipe.save(tmp_path / "saved")
        pipe = tl.load(tmp_path / "saved")
    assert [(row["frames"].shape, row["image"].shape) for row in pipe.crop(4)] == [((4, 2, 3), PIXELS.shape)] * 3
