import io
import json
import logging
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import torch_loaders as tl
from tests.s3 import FaultyProxy, bucket  # noqa: F401
from torch_loaders.media import folder_sizes
from torch_loaders.testing import check_pipe

# ruff: noqa: F811 (the fixture is imported)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def picture(width=4, height=3, kind="PNG", **options):
    Image.new("RGB", (width, height)).save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "my [data] {1,2}").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TORCH_LOADERS_CACHE", str(tmp_path / "cache"))


def write(*images, **files):
    for name, data in {**dict.fromkeys(images, picture()), **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def rows_of(paths, **options):
    return [row | {"image": os.path.relpath(row["image"])} for row in tl.read_images(paths, **options)]


def column(name, paths, **options):
    return [row.get(name) for row in tl.read_images(paths, **options)]


# Classes


def test_classes_are_numbered_by_plain_sorted_names():
    names = ["d/10/a.jpg", "d/2/a.JPG", "d/2/deep/er/b.webp", "d/Z/c.jfif", "d/a/2.png", "d/a/10.avif", "d/é/1.tiff"]
    write(*names, "d/a/._2.png", "d/.thumbs/1.png", "d/__MACOSX/1.png")
    Path("d/empty").mkdir()
    classes = ["10", "2", "Z", "a", "empty", "é"]
    assert tl.image_classes("d") == classes
    expected = [
        {"image": name, "label": classes.index(name.split("/")[1])} for name in names[1:3] + names[:1] + names[3:]
    ]
    assert rows_of("d") == rows_of("d/") == rows_of(Path("d")) == expected
    pipe = tl.read_images("d").batch(7)
    assert next(iter(pipe))["label"].dtype == np.int64 and pipe.counts == {"empty_classes": 1}


@pytest.mark.parametrize(
    "paths", ["d/*/*.{jpg,png}", "d/{a,b}", "d/*", "d/**/*g", ["d/a", "d/b"], ["d/a/1.jpg", "d/b/1.png"]]
)
def test_patterns_and_lists_give_labels_too(paths):
    write("d/a/1.jpg", "d/b/1.png")
    assert column("label", paths) == [0, 1]


def test_several_roots_share_one_numbering():
    write("x/dog/1.jpg", "y/z/cat/1.jpg", "y/z/dog/1.jpg")
    assert column("label", ["x", "y/z"]) == [1, 0, 1]


def test_a_flat_folder_or_one_class_gives_no_label():
    write("d/images/1.jpg")
    assert rows_of("d") == rows_of("d/images") == rows_of("d/images/1.jpg") == [{"image": "d/images/1.jpg"}]
    assert column("label", "d", classes=["other", "images"]) == [1]
    with pytest.raises(tl.DataError, match="two or more class folders"):
        tl.image_classes("d")


def test_an_image_outside_the_class_folders_is_kept_and_named():
    write("d/a/1.jpg", "d/b/1.jpg", "d/stray.jpg")
    with pytest.warns(UserWarning, match=r"stray\.jpg lies in no class folder"):
        assert column("label", "d") == [None] * 3
    assert column("label", "d", classes=False) == [None] * 3
    with pytest.raises(tl.DataError, match=r"stray\.jpg lies in no folder that is among the 2 classes"):
        column("label", "d", classes=["a", "b"])


def test_split_folders_are_no_classes_and_cannot_silently_disagree():
    write("d/train/ant/1.jpg", "d/train/bee/1.jpg", "d/train/cat/1.jpg", "d/val/bee/1.jpg", "d/val/cat/1.jpg")
    for paths in ("d", "d/{train,val}", "d/*/*/*.jpg"):
        assert column("label", paths) == [0, 1, 2, 1, 2]
        assert column("split", paths) == ["train"] * 3 + ["val"] * 2
    assert rows_of("d/train")[2] == {"image": "d/train/cat/1.jpg", "label": 2}
    with pytest.warns(UserWarning, match="val has no class 'ant', which .*train has, so their labels disagree"):
        column("label", "d/val")
    assert column("label", "d/val", classes=tl.image_classes("d")) == [1, 2]
    with pytest.raises(tl.DataError, match=r"ant/1\.jpg lies in the folder 'ant', which is not among"):
        column("label", "d/train", classes=["bee", "cat"])


def test_a_class_may_be_called_train():
    write("d/tank/1.jpg", "d/train/1.jpg")
    assert rows_of("d")[1] == {"image": "d/train/1.jpg", "label": 1}


def test_two_levels_of_folders_get_a_warning_and_classes_choose():
    write("d/photo/cat/1.jpg", "d/photo/dog/1.jpg", "d/sketch/cat/1.jpg", "d/sketch/dog/1.jpg")
    with pytest.warns(UserWarning, match="each of them holds folders"):
        assert column("label", "d") == [0, 0, 1, 1]
    assert column("label", "d", classes=["dog", "cat"]) == [1, 0, 1, 0]


@pytest.mark.parametrize("classes", ["cat", {"a", "b"}, [0, 1], True, [], ["a", "a"]])
def test_classes_must_be_an_ordered_list_of_names(classes):
    with pytest.raises((TypeError, ValueError), match="classes must"):
        tl.read_images("d", classes=classes)


def test_what_is_left_out_is_counted_and_images_among_it_are_named(caplog):
    write("d/1.jpg", "d/2.HEIC", "d/3.jxl", "d/4.heic", "d/README.txt", "d/LICENSE", "e/a.heic")
    pipe = tl.read_images("d")
    with caplog.at_level(logging.WARNING):
        assert [list(row) for row in [*pipe, *pipe]] == [["image"]] * 2
    assert pipe.counts == {"unsupported_images": 3, "other_files": 2}
    assert "2.HEIC is left out" in caplog.text and "2 more" in caplog.text
    with pytest.raises(tl.DataError, match=r"none of the files is an image, such as .*a\.heic"):
        len(tl.read_images("e"))


# Captions


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_captions_read_alike_however_they_were_saved(encoding, end):
    write("a.jpg", **{"a.txt": f"a café,{end}猫 {end}{end}".encode(encoding)})
    assert column("text", ".") == ["a café,\n猫"]


@pytest.mark.parametrize(
    "paths", ["d", "d/*.{jpg,png}", [f"d/{n}" for n in ("a.b.jpg", "a.jpg", "a.png", "c.jpg", "d.png", "e.jpg")]]
)
def test_each_image_gets_its_own_caption_even_if_the_pattern_leaves_it_out(paths):
    texts = {"d/a.b.TXT": "ab", "d/a.txt": "a", "d/a.caption": "no", "d/c.caption": "c", "d/d.png.txt": "d"}
    write("d/a.b.jpg", "d/a.jpg", "d/a.png", "d/c.jpg", "d/d.png", "d/e.jpg", **texts, **{"d/._e.txt": "no"})
    pipe = tl.read_images(paths)
    assert {Path(row["image"]).name: row["text"] for row in pipe} == {
        "a.b.jpg": "ab",
        "a.jpg": "a",
        "a.png": "a",
        "c.jpg": "c",
        "d.png": "d",
        "e.jpg": "",
    }
    assert pipe.counts["missing_captions"] == 1


def test_a_caption_in_another_encoding_is_an_error_with_a_remedy():
    write("a.jpg", "b.jpg", **{"a.txt": "é".encode("utf-8-sig"), "b.txt": "café".encode("cp1252")})
    with pytest.raises(tl.DataError, match=r"b\.jpg.*b\.txt is not utf-8 at byte 3.*encoding="):
        column("text", ".")
    assert column("text", ".", encoding="cp1252") == ["é", "café"]


# Metadata

TABLE = [{"file_name": "x/2.png", "text": "two, too", "score": 2}, {"file_name": "./1.png", "text": "one", "score": 1}]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_metadata_gives_the_columns_in_place_of_labels_and_captions(kind):
    write("d/1.png", "d/x/2.png", "d/y/3.png", **{"d/1.txt": "no"})
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(TABLE), "d/metadata.parquet")
    else:
        as_excel = '\ufefffile_name;text;score\r\nx\\2.png;"two, too";2\r\n1.png;one;1\r\n'
        write(**{f"d/metadata.{kind}": lines(*TABLE) if kind == "jsonl" else as_excel})
    expected = [{"image": "d/1.png", "text": "one", "score": 1}, {"image": "d/x/2.png", "text": "two, too", "score": 2}]
    assert rows_of("d") == rows_of("d/**/*.png") == expected
    assert len(pipe := tl.read_images("d")) == 2 and pipe.counts == {"images_without_metadata": 1, "other_files": 1}
    assert len(pipe := tl.read_images("d/*/2.png")) == 1 and pipe.counts == {"unused_metadata_lines": 1}
    assert column("text", "d", metadata=False, classes=False) == ["no", "", ""]


@pytest.mark.parametrize("name", ["metadata.CSV", "Metadata.csv", "METADATA.JSONL"])
def test_metadata_is_found_in_any_case(name):
    table = lines({"file_name": "1.png", "text": "one"}) if "JSONL" in name else "file_name,text\n1.png,one\n"
    write("d/1.png", **{f"d/{name}": table})
    assert rows_of("d") == rows_of("d/*.png") == [{"image": "d/1.png", "text": "one"}]


def test_metadata_may_name_further_images_and_rows_share_nothing():
    table = [{"file_name": "1.png", "mask_file_name": "m/1.png", "tags": ["a"]}, {"file_name": "2.png", "n": 1}]
    write("1.png", "2.png", "m/1.png", **{"metadata.jsonl": lines(*table)})
    pipe = tl.read_images(".")
    pipe[0]["tags"].clear()
    assert list(pipe) == [
        {"image": os.path.abspath("1.png"), "mask": os.path.abspath("m/1.png"), "tags": ["a"], "n": None},
        {"image": os.path.abspath("2.png"), "mask": None, "tags": None, "n": 1},
    ]
    assert not pipe.counts and list(pipe.cache(rows_per_part=1)) == list(pipe)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"file_name": "3.png"}', r"'3\.png' is not among the images"),
        ('{"file_name": "./1.png"}', r"'1\.png' has a line already, at .*metadata\.jsonl, line 1"),
        ('{"text": "a"}', "no column 'file_name'"),
        ('{"file_name": null}', "file_name must be text"),
        ('{"file_name": "../e/1.png"}', "file_name must be a path below"),
        ('{"file_name": "2.png", "image": 1}', "the column 'image' would be lost"),
        ('{"file_name": "2.png", "mask_file_name": "3.png"}', r"mask_file_name is '3\.png', which is not among"),
        ('{"file_name": "2.png"', ""),
    ],
)
def test_a_bad_line_of_metadata_is_named(line, cause):
    write("d/1.png", "d/2.png", "e/1.png", **{"d/metadata.jsonl": f'{{"file_name": "1.png"}}\n\n{line}\n'})
    with pytest.raises(tl.DataError, match=rf"metadata\.jsonl, line 3: {cause}"):
        len(tl.read_images(["d", "e"]))


@pytest.mark.parametrize("described", [False, True])
def test_rows_equal_those_of_the_datasets_package(described, tmp_path):
    datasets = pytest.importorskip("datasets")
    os.chdir(tmp_path)
    names = [f"{folder}/{number}.png" for folder in ("b", "B", "10", "9") for number in range(2)]
    table = [{"file_name": name, "text": name, "box": {"x": 1, "names": [name]}} for name in names[:0:-1]]
    write(*(f"d/train/{name}" for name in names), **({"d/train/metadata.jsonl": lines(*table)} if described else {}))
    theirs = datasets.load_dataset("imagefolder", data_dir="d", split="train", cache_dir="theirs")
    theirs = theirs.cast_column("image", datasets.Image(decode=False))
    expected = {row["image"]["path"]: row | {"image": row["image"]["path"]} for row in theirs}
    assert {row["image"]: row for row in tl.read_images("d")} == expected and len(expected) == 8 - described


# Sizes, and the promises


@pytest.fixture
def opened(monkeypatch):
    """The images whose headers are read."""
    seen, image_size = [], folder_sizes.image_size
    monkeypatch.setattr(folder_sizes, "image_size", lambda source: seen.append(source) or image_size(source))
    monkeypatch.setattr(folder_sizes, "_GROUP", 8)
    return seen


def write_many(count=60):
    files = {f"d/{'ab'[n % 2]}/{n}.png": picture(n + 1, 7) for n in range(count)}
    write(**files, **{name.replace("png", "txt"): name for name in files})
    return files


def test_sizes_are_as_displayed_and_zero_where_there_is_none():
    exif = Image.Exif()
    exif[0x0112] = 6
    write(**{"1.jpg": picture(8, 6, "JPEG", exif=exif), "2.jpg": picture(5, 9), "3.jpg": b"<html>", "4.png": b""})
    pipe = tl.read_images(".", sizes=True)
    assert [(row["width"], row["height"]) for row in pipe] == [(6, 8), (5, 9), (0, 0), (0, 0)]
    assert pipe.counts == {"unreadable_headers": 2}


def test_headers_are_read_once_and_only_for_sizes(opened):
    def wide():
        return len(tl.read_images("d", sizes=True).where(lambda columns: columns["width"] > 50, ["width"]))

    write_many()
    assert len(tl.read_images("d", sizes=True).where(lambda columns: columns["label"] == 1, ["label"])) == 30
    assert not opened
    assert wide() == wide() == 10 and len(opened) == 60
    write(**{"d/a/0.png": picture(99, 7), "d/a/new.png": picture(99, 7)})
    assert wide() == 12 and len(opened) < 120


def test_an_image_that_has_gone_is_left_to_the_decoder(opened):
    write_many()
    pipe = tl.read_images("d", sizes=True)
    rows = iter(pipe)
    next(rows)
    os.remove("d/b/59.png")
    assert [row["width"] for row in rows][-2:] == [58, 0]


def test_an_image_that_goes_during_a_pass_is_replaced():
    write_many()
    pipe = tl.read_images("d").shard().decode_images(size=4, on_error="replace").batch(4)
    batches = iter(pipe)
    texts = next(batches)["text"]
    os.remove("d/b/59.png")
    texts += [text for batch in batches for text in batch["text"]]
    assert len(texts) == 60 and len(set(texts)) == 59 and "d/b/59.png" not in texts


def test_the_promises_hold():
    write_many(24)
    check_pipe(lambda: tl.read_images("d", sizes=True).shuffle(0).shard().batch(2))


def test_errors_trace_and_find_name_the_image():
    write_many(10)
    pipe = tl.read_images("d").shuffle(0).batch(2)
    images = [batch["image"] for batch in pipe]
    assert [[span.file for span in pipe.trace(step, epoch=0)] for step in range(5)] == images
    (found,) = pipe.find("d/b/3.png", 1, epoch=0)
    assert images[found.step][found.slot].endswith("d/b/3.png")
    with pytest.raises(ZeroDivisionError) as caught:
        list(tl.read_images("d").map(lambda row: {"x": 1 / (row["text"] != "d/b/3.png")}))
    assert "d/b/3.png" in str(caught.value) + "".join(getattr(caught.value, "__notes__", ()))


def test_a_state_survives_a_move_and_not_other_labels():
    write_many(10)
    pipe = tl.read_images("d").shuffle(0)
    rows = iter(pipe)
    next(rows)
    state, rest = pipe.state_dict(), [row["text"] for row in rows]
    shutil.copytree("d", "e")
    moved = pickle.loads(pickle.dumps(tl.read_images("e").shuffle(0)))
    moved.load_state_dict(state)
    assert [row["text"] for row in moved] == rest
    with pytest.raises(tl.StateError):
        other = tl.read_images("e", classes=["b", "a"]).shuffle(0)
        other.load_state_dict(state)
        next(iter(other))


def with_content(row):
    with open("log", "a") as log:
        log.write(".")
    return row | {"image": Path(row["image"]).read_bytes()}


@pytest.mark.parametrize("rows_per_part", [None, 8])
def test_a_cache_is_never_stale_and_keeps_the_parts_that_did_not_change(rows_per_part):
    def made():
        Path("log").write_text("")
        pipe = tl.read_images("d", sizes=True).map(with_content)
        cached, count = list(pipe.cache(rows_per_part=rows_per_part)), len(Path("log").read_text())
        assert cached == list(pipe)
        return count

    write_many(300)
    assert made() >= 300 and made() < 100  # a sample is always computed again
    before = os.stat("d/a/0.png")
    write(**{"d/a/0.png": picture(1, 7)[:-1] + b"?"})
    os.utime("d/a/0.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    counts = [made()]
    for change in ({"d/a/0.txt": "d/a/0.PNG"}, {"d/a/1.png": picture()}):
        write(**change)
        counts.append(made())
    assert rows_per_part is None or max(counts) < 150
    Path("d/Empty").mkdir()
    made()


def test_a_look_at_many_images_shows_rows_and_writes_nothing(tmp_path):
    write(*(f"d/{n}.png" for n in range(300)))
    pipe = tl.read_images("d", sizes=True)
    assert "300 rows" in repr(pipe) and pipe._repr_html_().count("<img") == 3
    assert not (tmp_path / "cache").exists()
    assert {name: column.role for name, column in pipe.schema().items()} == dict.fromkeys(pipe[0], "other")
    assert pipe.summary().images == {("", "image"): {(4, 3): 256}}


# Remote files


def test_a_bucket_gives_bytes_and_sizes_cost_only_the_headers(bucket):
    files = {f"d/{'ab'[n % 2]}/{n}.png": picture(n + 1, 7) + bytes(100_000) for n in range(12)}
    bucket.put(files | {name.replace("png", "txt"): name.encode() for name in files})
    with FaultyProxy(bucket.endpoint) as proxy:
        pipe = tl.read_images(f"{bucket.url}/d/*/*.{{png,jpg}}", sizes=True, storage_options=proxy.options)
        assert len(pipe.where(lambda columns: columns["label"] == 0, ["label"])) == 6 and not proxy.ranges
        assert len(pipe.where(lambda columns: columns["width"] > 9, ["width"])) == 3
        assert proxy.ranges == [(0, 32 << 10)] * 12
        rows = list(pipe)
    assert {row["text"]: row["image"] for row in rows} == files
    assert [(row["label"], row["width"]) for row in rows] == [
        (n % 2, n + 1) for n in [*range(0, 12, 2), *range(1, 12, 2)]
    ]
    assert list(tl.read_images(f"{bucket.url}/d", sizes=True, storage_options=bucket.options)) == rows


@pytest.mark.parametrize("inner", ["", "*/*.png"])
def test_an_archive_is_a_folder(inner, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in {"a/1.png": picture(), "b/1.png": picture(), "b/1.txt": "bee"}.items():
            archive.writestr(name, data)
    rows = list(tl.read_images(f"zip://{inner}::file://{tmp_path}/a.zip"))
    assert rows == [{"image": picture(), "text": "", "label": 0}, {"image": picture(), "text": "bee", "label": 1}]


@pytest.mark.parametrize("paths", ["v", "v/*/*/*.png", "v/{train,val}", ["v/train", "v/val"]])
@pytest.mark.parametrize("classes", [None, ["bus", "train"]])
def test_a_class_may_have_the_name_of_a_split(paths, classes):
    write(*(f"v/{split}/{name}/1.png" for split in ("train", "val") for name in ("bus", "train")))
    found = [(row["split"], row["label"]) for row in tl.read_images(paths, classes=classes)]
    assert found == [("train", 0), ("train", 1), ("val", 0), ("val", 1)]
    assert [row["label"] for row in tl.read_images("v/train", classes=classes)] == [0, 1]


@pytest.mark.parametrize("classes", [None, ["cat", "e\u0301meu"]])
def test_both_spellings_of_an_accent_are_one_class(classes):
    write("d/train/cat/1.png", "d/train/\u00e9meu/1.png", "d/val/cat/1.png", "d/val/e\u0301meu/1.png")
    assert [row["label"] for row in tl.read_images("d", classes=classes)] == [0, 1, 0, 1]


def test_a_file_servers_thumbnails_are_no_rows():
    write("d/cat/1.png", "d/dog/1.png", "d/cat/@eaDir/1.png/THUMB.png", "d/#recycle/2.png")
    pipe = tl.read_images("d")
    assert [row["label"] for row in pipe] == [0, 1] and pipe.counts == {"other_files": 2}
    assert len(tl.read_images("d/#recycle")) == 1


def test_a_split_by_name_outlasts_a_move_and_new_files():
    write(*(f"d/{name}/{number}.png" for name in ("cat", "dog") for number in range(20)))

    def held_out(folder):
        return {row["name"] for row in tl.read_images(folder, names=True).split_by("name", a=0.7, b=0.3)["b"]}

    before = held_out("d")
    shutil.copytree("d", "copy")
    write("copy/bird/0.png")
    assert before and all(Path("d", name).exists() for name in before)
    assert held_out("copy") - {"bird/0.png"} == before
    with pytest.warns(UserWarning, match="whole paths"):
        len(tl.read_images("d").split_by("image", a=0.7, b=0.3)["b"])


@pytest.mark.parametrize(
    "pick",
    [
        lambda pipe: pipe.split(a=0.5, b=0.5)["b"],
        lambda pipe: pipe[:5],
        lambda pipe: pipe[5:],
        lambda pipe: pipe.reorder([7, 2]),
        lambda pipe: pipe.resample([0, 1] * 5),
        lambda pipe: tl.zip([pipe, tl.from_arrays({"score": range(10)})]),
    ],
)
def test_rows_that_are_picked_by_number_stay_when_files_come_and_go(pick):
    write(*(f"d/{number}.png" for number in range(1, 11)))
    pipe = pick(tl.read_images("d"))
    before = list(pipe)
    Path("d/10.png").rename("d/0.png")
    with pytest.warns(UserWarning, match="keeps the files that it first saw"):
        assert list(pipe.take(99)) == before
