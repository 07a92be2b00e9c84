"""What both kinds of `read_webdataset` make of a shard."""

import bz2
import functools
import gzip
import lzma
import os
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image

import torch_loaders as tl
from tests.media.shards import classes, members_of, npy, picture, rows_of, tar_of, write_shards, write_tar
from tests.support import items, plain, through_json
from torch_loaders.testing import check_pipe


@pytest.fixture(params=[False, True], ids=["stream", "indexed"])
def read(request):
    return functools.partial(tl.read_webdataset, indexed=request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tar"


def varied(number):
    row = {
        "__key__": f"part.{number % 2}/{'long' * 25}/é{number}",
        "jpg": picture(8 + number, 8),
        "txt": "a line\r\nand 日本 " * number,
        "cls": number - 2,
        "json": [{"a": [1, {"b": None}]}, [0.5, 2.0], ["text"], 3, {}][number % 5],
        "latents.npy": np.full((number, 2), number, np.float16),
        "notes.txt.gz": f"packed {number}",
        "html": "<p>",
    }
    return row | ({"id": 2**40, "blob.bin.gz": b"\0\1"} if number % 3 else {})


@pytest.mark.parametrize("form", ["USTAR_FORMAT", "GNU_FORMAT", "PAX_FORMAT"])
def test_rows_equal_those_of_the_webdataset_package(read, form, tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%03d.tar"), maxcount=4, format=form, verbose=0) as writer:
        for number in range(10):
            writer.write(varied(number))
    theirs = webdataset.WebDataset(str(tmp_path / "{000..002}.tar"), shardshuffle=False).decode()
    expected = [{name: row[name] for name in row if name not in ("__url__", "__local_path__")} for row in theirs]
    found = list(read(tmp_path / "{000..002}.tar"))
    assert len(found) == 10 and plain(found) == plain(expected)
    assert {row["latents.npy"].dtype for row in found} == {np.dtype(np.float16)}


def test_it_keeps_the_promises(read, tmp_path):
    write_shards(tmp_path, [7, 0, 12])
    check_pipe(lambda: read(tmp_path).shuffle(0).shard(1, 2).batch(3))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_shard_streams_and_resumes_but_has_no_index(compress, path):
    path.write_bytes(compress(tar_of(members_of(range(40)))))
    rows = iter(pipe := tl.read_webdataset(path))
    first = [next(rows) for _ in range(23)]
    (resumed := tl.read_webdataset(path)).load_state_dict(through_json(pipe.state_dict()))
    assert first + list(resumed) == rows_of(range(40))
    with pytest.raises(tl.DataError, match=r"a\.tar: a compressed tar cannot be read in place"):
        len(tl.read_webdataset(path, indexed=True, on_error="skip"))


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names(read, form, path, caplog):
    long, latin = "d" * 200 + "/" + "n" * 150, os.fsdecode(b"caf\xe9")
    members = [
        ("./", "", tarfile.DIRTYPE),
        ("./._a.JPG", b"fork"),
        ("./a.JPG", b"1"),
        ("./._a.TXT", b"fork"),
        ("./a.TXT", b"one"),
        ("d.v1/", "", tarfile.DIRTYPE),
        ("d.v1/b.seg.png", b"2"),
        ("d.v1/._b.txt", b"fork"),
        ("d.v1/.DS_Store", b"view"),
        ("d.v1/README", b"words"),
        ("d.v1/b.txt", b"two"),
        ("__meta__/c.txt", b"meta"),
        ("./__MACOSX/d.v1/b.txt", b"fork"),
        (f"{long}.txt", b"three"),
        (f"{latin}.txt", b"four"),
        ("pipe.txt", "", tarfile.FIFOTYPE),
    ]
    pipe = read(write_tar(path, members, format=form))
    expected = [
        {"__key__": "./a", "jpg": b"1", "txt": "one"},
        {"__key__": "d.v1/b", "seg.png": b"2", "txt": "two"},
        {"__key__": long, "txt": "three"},
        {"__key__": latin, "txt": "four"},
    ]
    assert list(pipe) == expected == list(read(path).cache())
    assert pipe.counts == {"ignored_members": 8}
    assert "README" in caplog.text and "._" not in caplog.text


def test_joined_tars_are_all_read_and_may_repeat_keys(read, path):
    path.write_bytes(tar_of(members_of(range(3))) + tar_of([]) + tar_of(members_of(range(5))))
    assert classes(read(path)) == [0, 1, 2, 0, 1, 2, 3, 4]


def test_old_checksums_and_sizes_in_binary(read, path):
    data = bytearray(tar_of([("é.txt", b"one")], format=tarfile.GNU_FORMAT))
    data[124:136], data[148:156] = b"\x80" + (3).to_bytes(11, "big"), b" " * 8
    data[148:156] = b"%6o\0 " % np.frombuffer(data[:512], np.int8).sum()
    path.write_bytes(data)
    assert list(read(path)) == [{"__key__": "é", "txt": "one"}]


LINKS = [
    ("d/a.bin", "../e/c.bin", tarfile.SYMTYPE),
    ("d/a.txt", b"one"),
    ("d/b.bin", "a.bin", tarfile.SYMTYPE),
    ("d/b.txt", "d/a.txt", tarfile.LNKTYPE),
    ("e/c.bin", b"data"),
    ("e/c.txt", b"two"),
]


def test_links_are_followed_inside_a_plain_tar(read, path):
    rows = [tuple(row.values()) for row in read(write_tar(path, LINKS))]
    assert rows == [("d/a", b"data", "one"), ("d/b", b"data", "one"), ("e/c", b"data", "two")]


@pytest.mark.parametrize("target", ["/etc/hostname", "../outside.bin", "x.bin"])
def test_a_link_that_leads_nowhere_is_a_bad_sample(read, target, path):
    write_tar(path, [("x.bin", target, tarfile.SYMTYPE), ("x.txt", b"one"), ("y.bin", b"1"), ("y.txt", b"two")])
    with pytest.raises(tl.DataError, match=r"a\.tar, sample 1 \('x'\): 'x.bin' is a symbolic link .* --dereference"):
        list(read(path))
    assert [row["txt"] for row in read(path, on_error="skip")] == ["two"]
    assert [row["txt"] for row in read(path, columns=["txt"])] == ["one", "two"]


def test_a_link_in_a_compressed_tar_is_a_bad_sample(path):
    path.write_bytes(gzip.compress(tar_of(LINKS)))
    with pytest.raises(tl.DataError, match="only in plain tars"):
        list(tl.read_webdataset(path))


@pytest.mark.parametrize("form", ["--format=gnu", "--format=pax --sparse-version=0.1", "--format=pax"])
def test_a_sparse_member_is_a_bad_sample(read, form, tmp_path, path):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    with open(tmp_path / "a.bin", "wb") as file:
        for piece in range(30):  # more than a header can list
            file.seek(piece << 16)
            file.write(b"x")
    (tmp_path / "b.bin").write_bytes(b"whole")
    subprocess.run(["tar", "--sparse", *form.split(), "-cf", path, "a.bin", "b.bin"], cwd=tmp_path, check=True)
    if path.stat().st_size > 1 << 20:
        pytest.skip("the file system has no holes")
    with pytest.raises(tl.DataError, match=r"'a\.bin' is a sparse file"):
        list(read(path))
    assert list(read(path, on_error="skip")) == [{"__key__": "b", "bin": b"whole"}]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_pickles_stay_bytes(read, path):
    data, fields = pickle.dumps(Trap()), ("pkl", "pickle", "pyd", "pth", "npz")
    (row,) = read(write_tar(path, [(f"a.{field}", data) for field in fields]))
    assert row == {"__key__": "a"} | dict.fromkeys(fields, data)


@pytest.mark.parametrize(
    ("field", "data", "cause"),
    [
        ("txt", b"caf\xe9", "'txt' is not UTF-8 text"),
        ("meta.json", b'{"a": ', "'meta.json' is not JSON"),
        ("deep.json", b"[" * 5000, "'deep.json' is not JSON"),
        ("id", b"", "'id' is not an integer"),
        ("npy", npy(np.array([Trap()]), allow_pickle=True), "without pickle"),
        ("npy", npy(np.arange(9))[:-1], "'npy' is not an array"),
        ("txt.gz", gzip.compress(b"words")[:-1], "not gzip of UTF-8 text"),
        ("CLS", b"4", "'cls' is repeated, by 's4.CLS'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_or_skipped(read, field, data, cause, path, caplog):
    write_tar(path, [*members_of(range(5)), (f"s4.{field}", data), *members_of(range(5, 8))])
    found = []
    with pytest.raises(tl.DataError, match=rf"^{path}, sample 5 \('s4'\): .*{cause}"):
        found.extend(read(path))
    assert found == rows_of(range(4)) or (field == "CLS" and read.keywords["indexed"] and not found)
    pipe = read(path, on_error="skip")
    assert list(pipe) == list(pipe) == rows_of([0, 1, 2, 3, 5, 6, 7])
    assert pipe.counts == {"skipped_rows": 1} and "sample 5" in caplog.text
    assert pipe.cache().trace(4)[0].line == 6


def test_a_run_that_a_bad_sample_ended_goes_on_with_skip(path):
    write_tar(path, [*members_of(range(5)), ("s4.txt", b"\xff"), *members_of(range(5, 8))])
    with pytest.raises(tl.DataError):
        list(pipe := tl.read_webdataset(path))
    (resumed := tl.read_webdataset(path, on_error="skip")).load_state_dict(pipe.state_dict())
    assert classes(resumed) == [5, 6, 7]


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_cut_is_an_error_after_whole_samples_alone(read, form, path):
    folder = "f" * 120 + "/"
    data = tar_of([(folder + name, content) for name, content in members_of(range(2))], format=form)
    end = -(-len(data.rstrip(b"\0")) // 512) * 512
    rows = [row | {"__key__": folder + row["__key__"]} for row in rows_of(range(2))]
    for size in sorted({*range(0, end + 1, 512), *range(5, end + 512, 1536)}):
        path.write_bytes(data[:size])
        with pytest.raises(tl.DataError, match=rf"^{path}: .*cut off"):
            list(read(path))
        assert list(pipe := read(path, on_error="skip")) in ([], rows[:1]), size
        assert pipe.counts == {"damaged_files": 1}
    assert list(pipe) == rows[:1]


@pytest.mark.parametrize("columns", [None, ["cls"]])
def test_a_cut_inside_gzip(columns, path):
    members = [(name, os.urandom(999) if name.endswith("bin") else data) for name, data in members_of(range(30))]
    data = gzip.compress(tar_of(members))
    for size in (len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        found = []
        with pytest.raises(tl.DataError, match=rf"^{path}: the gzip data is cut off"):
            found.extend(tl.read_webdataset(path, columns=columns))
        assert len(found) > 10 and classes(found) == list(range(len(found))) and len(set(map(len, found))) == 1
    path.write_bytes(gzip.compress(tar_of(members)[:5000]))
    with pytest.raises(tl.DataError, match=r"cut off inside 's1\.bin'"):
        list(tl.read_webdataset(path, columns=columns))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:6144] + b"t" + data[6145:], "damaged at byte 6144: a header's checksum is wrong"),
        (lambda data: data[:6144] + bytes(512) + data[6656:], "damaged at byte 6144: a header is blank"),
        (lambda data: data[:6144] + bytes(5 << 20), "megabytes of zeros"),
        (lambda data: data + b"<html>" * 100, "damaged at byte"),
        (lambda data: b"<html>" * 100, "not a tar: it begins with b'<html>"),
    ],
)
def test_damage_is_no_end(read, damage, cause, path):
    path.write_bytes(damage(tar_of(members_of(range(4)))))
    with pytest.raises(tl.DataError, match=rf"^{path}: .*{cause}"):
        list(read(path))


APART = {
    "by field": sorted(members_of(range(300)), key=lambda member: member[0].partition(".")[2]),
    "one added later": [*members_of(range(5)), ("s0.txt", b"late")],
    "one replaced": [*members_of(range(5)), ("s0.cls", b"9")],
}


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("name", APART)
def test_members_that_lie_apart_give_no_partial_sample(read, name, on_error, path):
    with pytest.raises(tl.DataError, match=rf"^{path}: the members of sample 's0' lie apart"):
        next(iter(read(write_tar(path, APART[name]), on_error=on_error)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_resume_does_not_hide_members_that_lie_apart(pack, path):
    path.write_bytes(pack(tar_of([*members_of(range(300)), ("s0.txt", b"late")])))
    rows = iter(pipe := tl.read_webdataset(path))
    assert classes(next(rows) for _ in range(9)) == list(range(9))
    (resumed := tl.read_webdataset(path)).load_state_dict(through_json(pipe.state_dict()))
    with pytest.raises(tl.DataError, match="lie apart"):
        list(resumed)


def test_columns(read, path):
    write_tar(path, [*members_of(range(2)), ("s1.txt", b"\xff"), ("s2.bin", b""), *members_of([3])])
    with pytest.raises(tl.DataError, match=r"sample 3 \('s2'\): no field 'cls' \(it has \['bin'\]\)"):
        list(read(path, columns=["cls"]))
    pipe = read(path, columns=["cls", "__key__"], on_error="skip")
    assert [list(row.items()) for row in pipe] == [[("cls", n), ("__key__", f"s{n}")] for n in (0, 1, 3)]
    assert list(read(path, columns="__key__")) == [{"__key__": f"s{n}"} for n in range(4)]
    with pytest.raises(tl.DataError, match=r"a\.tar: no sample has the field 'jpeg'"):
        list(read(path, columns=["jpeg"], on_error="skip"))


def test_sizes(read, path):
    turned = Image.Exif()
    turned[0x0112] = 6
    members = [
        ("a.depth.png", picture(2, 2, "PNG")),
        ("a.jpg", picture(30, 20)),
        ("b.JPEG", picture(30, 20, exif=turned)),
        ("c.webp", picture(9, 7, "WEBP")),
        ("d.jpg", picture(30, 20)[:40]),
        ("e.txt", b"no image"),
    ]
    pipe = read(write_tar(path, members), sizes=True)
    expected = [(30, 20), (20, 30), (9, 7), (0, 0), (0, 0)]
    assert [(row["width"], row["height"]) for row in pipe] == expected
    assert pipe.counts == {"unreadable_headers": 2}
    assert list(read(path, sizes=True, columns=["height"])) == [{"height": h, "width": w} for w, h in expected]
    with pytest.raises(tl.DataError, match="would overwrite the field 'width'"):
        list(read(write_tar(path, [("a.width", b"1")]), sizes=True))


def test_side_files_are_left_out_and_others_are_not(read, tmp_path):
    for name in ("000.parquet", "000_stats.json", "000.tar.idx", "README.md"):
        (tmp_path / name).write_text("no tar")
    with pytest.raises(tl.DataError, match="not a tar by its name"):
        list(read(tmp_path))
    assert classes(read(write_shards(tmp_path, [2, 2]))) == [0, 1, 2, 3]
    (tmp_path / "002.tar.part").write_text("half")
    with pytest.raises(tl.DataError, match=r"002\.tar\.part: not a tar"):
        list(read(tmp_path))


def test_all_kinds_of_field_come_through_other_steps(read, tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%03d.tar"), maxcount=4, verbose=0) as writer:
        for number in range(6):
            writer.write(varied(number))
    source = functools.partial(read, tmp_path / "*.tar")
    rows = items(source())
    source().save(tmp_path / "saved")
    assert items(source().cache()) == items(tl.load(tmp_path / "saved")) == rows
    assert sorted(items(source().loader(num_workers=2)), key=lambda row: row["cls"]) == rows
    (batch,) = source().map(lambda row: {name: row[name] for name in row if "npy" not in name}).batch(6).to_torch()
    for name in ("__key__", "jpg", "json", "cls", "blob.bin.gz"):
        assert plain(batch[name]) == [row.get(name) for row in rows]


def test_errors_and_trace_name_the_shard_and_the_sample(read, tmp_path):
    pipe = read(write_shards(tmp_path, [3, 4]))
    with pytest.raises(ZeroDivisionError, match=r"001\.tar, line 3"):
        list(pipe.map(lambda row: 1 / (row["cls"] - 5)))
    for traced in [pipe.cache(), *[pipe] * read.keywords["indexed"]]:
        assert (traced.trace(5)[0].file, traced.trace(5)[0].line) == (str(tmp_path / "001.tar"), 3)
    assert "read_webdataset(" in repr(pipe) and "s0" in repr(pipe)


@pytest.mark.parametrize("options", [{"indexed": ["jpg"]}, {"sizes": "yes"}, {"on_error": "replace"}, {"columns": []}])
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tl.read_webdataset("a.tar", **options)
