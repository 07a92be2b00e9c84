import math

import numpy as np
import pytest

import torch_loaders as tl
from tests.media.photos import encoded, images, photo
from tests.media.shards import write_tar
from tests.support import plain
from torch_loaders.media import aspect, decode
from torch_loaders.media.aspect import sizes_around

SIZES = [(8, 16), (12, 12), (16, 8)]
WIDE, SQUARE, TALL = (encoded(photo(width, height), "JPEG") for width, height in [(40, 20), (30, 30), (20, 40)])


def sizes_of(pipe):
    return [tuple(row["size"].tolist()) for row in pipe]


def of_sides(*sides):
    return tl.from_iterable([{"width": width, "height": height} for width, height in sides])


def test_the_nearest_ratio_by_its_logarithm():
    sides, sizes = np.random.default_rng(0).integers(1, 3000, (500, 2)).tolist(), sizes_around(512)
    expected = [min(sizes, key=lambda size: abs(math.log(w / h) - math.log(size[1] / size[0]))) for w, h in sides]
    assert sizes_of(of_sides(*sides).aspect_buckets()) == expected


@pytest.mark.parametrize("sizes", [[(2, 3), (3, 2)], [(3, 2), (2, 3)], [(8, 8), (4, 4)], [(7, 10), (30, 21)]])
def test_a_tie_goes_to_the_first_size(sizes):
    assert sizes_of(of_sides((1, 1), (333, 333)).aspect_buckets(sizes)) == sizes[:1] * 2


def test_the_default_sizes():
    wide = [(256, 832), (256, 896), (256, 960), (256, 1024), (320, 704), (320, 768), (384, 640), (448, 576)]
    assert set(sizes_around(512)) == {*wide, (512, 512), *(size[::-1] for size in wide)}


@pytest.mark.parametrize(("side", "step"), [(16, 8), (64, 8), (224, 16), (256, 32), (768, 64), (1024, 64)])
def test_sizes_around_a_resolution(side, step):
    sizes = np.array(sizes_around(side))
    assert not (sizes % step).any() and (sizes.min(), sizes.max()) == (side // 2, 2 * side)
    assert 0.75 * side**2 <= sizes.prod(axis=1).min() <= sizes.prod(axis=1).max() == side**2
    assert sizes_of(of_sides((5, 5)).aspect_buckets(side)) == [(side, side)]


def test_without_those_columns_the_header_is_read(tmp_path):
    (tmp_path / "a.jpg").write_bytes(WIDE)
    turned = encoded(photo(20, 40), "JPEG", 6)
    forms = [WIDE[:-100], turned, tmp_path / "a.jpg", {"bytes": WIDE}, photo(40, 20), np.asarray(photo(40, 20))]
    assert sizes_of(images([*forms, TALL]).aspect_buckets(SIZES)) == [(8, 16)] * 6 + [(16, 8)]
    samples = tl.from_iterable([{"__key__": "a", "jpg": TALL}, {"__key__": "b", "png": WIDE}, {"__key__": "c"}])
    assert sizes_of(samples.aspect_buckets(SIZES)) == [(16, 8), (8, 16), (12, 12)]
    assert sizes_of(tl.from_iterable([{"photo": TALL}]).aspect_buckets(SIZES, column="photo")) == [(16, 8)]


def test_an_unknown_size_goes_to_the_squarest_bucket():
    assert set(sizes_of(of_sides((0, 0), (None, 9), (9, 0), (-1, 9), (math.nan, 1)).aspect_buckets(SIZES))) == {
        (12, 12)
    }
    assert set(sizes_of(images([b"junk", None, "no/such.jpg"]).aspect_buckets(SIZES))) == {(12, 12)}


def test_a_pipe_with_neither_is_an_error():
    with pytest.raises(tl.DataError, match="no column 'image'"):
        tl.from_iterable([{"text": "a"}]).aspect_buckets()[0]


def test_sides_spare_the_images_and_each_is_decoded_to_its_size(monkeypatch):
    monkeypatch.setattr(aspect, "image_size", lambda _: pytest.fail("read a header"))
    rows = [{"image": WIDE, "width": 40, "height": 20}, {"image": TALL, "width": 20, "height": 40}]
    pipe = tl.from_iterable(rows).aspect_buckets(SIZES).decode_images(size="size")
    assert [row["image"].shape for row in pipe] == [(8, 16, 3), (16, 8, 3)]


@pytest.mark.parametrize("sized_first", [True, False])
def test_rows_with_and_without_sides_are_planned_as_they_are_read(sized_first):
    sized = [{"image": WIDE, "width": 40, "height": 20}] * 2 + [{"image": TALL, "width": None, "height": None}] * 2
    parts = [tl.from_iterable(sized), tl.from_iterable([{"image": TALL}, {"image": WIDE}, {"image": SQUARE}] * 2)]
    pipe = tl.concat(parts if sized_first else parts[::-1]).aspect_buckets(SIZES)
    expected = [SIZES[[WIDE, SQUARE, TALL].index(row["image"])] for row in pipe]
    assert sizes_of(pipe) == sizes_of(pipe[row] for row in range(10)) == expected
    batches = pipe.decode_images(size="size").select("image", "size").bucket(size=4, by="size")
    assert sorted(batch["image"].shape for batch in batches) == [(2, 12, 12, 3), (4, 8, 16, 3), (4, 16, 8, 3)]


@pytest.mark.parametrize("sides", [True, False])
def test_decoding_before_or_after_bucket_gives_the_same_and_plans_without_pixels(sides, monkeypatch):
    shapes = [(20 + 7 * n % 25, 20 + 11 * n % 25) for n in range(20)]
    rows = [{"image": encoded(photo(w, h))} | ({"width": w, "height": h} if sides else {}) for w, h in shapes]
    pipe, options = tl.from_iterable(rows).aspect_buckets(SIZES).shuffle(0), {"size": "size"}
    before = pipe.decode_images(**options).bucket(size=3, by="size").shard(1, 2)
    after = pipe.bucket(size=3, by="size").shard(1, 2).decode_images(**options)
    with monkeypatch.context() as patch:
        calls, render = [], decode.render
        patch.setattr(decode, "render", lambda *given, own: calls.append(1) or render(*given, own))
        assert len(before) == len(after) >= 3
        assert len(calls) <= 1
    assert plain(list(before)) == plain(batches := list(after))
    assert all(batch["image"].shape[1:3] == tuple(size) for batch in batches for size in batch["size"])


def test_any_number_of_ranks_sees_the_same_crops_and_stand_ins():
    shapes = [(20 + 7 * n % 25, 20 + 11 * n % 25) for n in range(48)]
    rows = [
        {"image": encoded(photo(w, h))[: -200 if n % 16 == 5 else None], "id": n} for n, (w, h) in enumerate(shapes)
    ]

    def steps(rank, ranks):
        pipe = tl.from_iterable(rows).aspect_buckets(SIZES).shuffle(0).bucket(size=2, by="size").shard(rank, ranks)
        return plain(list(pipe.decode_images(size="size", crop="random", flip=True, on_error="replace")))

    alone = steps(0, 1)
    assert {id for batch in alone for id in batch["id"]} == set(range(48)) - {5, 21, 37}
    assert all(list(np.shape(batch["image"])[1:3]) == size for batch in alone for size in batch["size"])
    together = [batch for step in zip(*(steps(rank, 3) for rank in range(3)), strict=True) for batch in step]
    assert together == alone[: len(alone) // 3 * 3]


@pytest.mark.parametrize("sizes", [True, False])
def test_from_a_tar_with_several_formats_and_a_corrupt_image(sizes, tmp_path):
    members = [(f"{n}.{'png' if n % 4 else 'jpg'}", (WIDE, SQUARE, TALL)[n % 3]) for n in range(12)]
    write_tar(tmp_path / "a.tar", [*members, ("12.jpg", b"junk")])
    pipe = tl.read_webdataset(tmp_path / "a.tar", indexed=True, sizes=sizes).aspect_buckets(SIZES).shuffle()
    batches = list(pipe.bucket(size=5, by="size").shard().decode_images(size="size", on_error="replace"))
    assert sorted(batch["image"].shape for batch in batches) == [(4, 8, 16, 3), (4, 16, 8, 3), (5, 12, 12, 3)]
    assert {key for batch in batches for key in batch["__key__"]} == set(map(str, range(12)))
    assert not any(batch.keys() & {"jpg", "png"} for batch in batches)


def test_the_size_is_not_taken_for_tokens():
    pipe = tl.from_iterable([{"image": WIDE, "input_ids": [1, 2]}]).aspect_buckets(SIZES).pad(5)
    assert sizes_of(pipe) == [(8, 16)]


@pytest.mark.parametrize("sizes", [[], (512, 512), [(8, 0)], [(8, 8.5)], 500, 0, "512", 512.0], ids=str)
def test_bad_sizes_are_refused(sizes):
    with pytest.raises((TypeError, ValueError), match="must be"):
        images([]).aspect_buckets(sizes)


def test_padding_does_not_take_the_size_for_a_sequence():
    rows = [{"width": 40, "height": 30, "audio": np.ones(length, np.float32)} for length in (3, 5)]
    sized = tl.from_iterable(rows).aspect_buckets(64)
    assert sized.batch(2, pad="longest")[0]["attention_mask"].sum(axis=1).tolist() == [3, 5]
    assert list(sized.select("size").batch(2, pad="longest")[0]) == ["size"]


def test_a_plan_says_which_column_is_missing():
    with pytest.raises(tl.DataError, match="no column 'image'"):
        len(tl.from_arrays({"id": [1, 2]}).aspect_buckets().bucket(size=2, by="size"))
