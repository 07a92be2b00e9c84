import json
import os
import pickle
import random
import shutil

import fsspec
import numpy as np
import psutil
import pytest

import torch_loaders as tl
from tests.data.make_formats import FEATURES, HERE, RECORDS
from tests.support import ids, items

EMPTY = {"name": "", "blob": b"", "score": 0.0, "caption": {"data": b"", "shape": []}}
EXPECTED = [*RECORDS[:5], {name: [] for name in FEATURES} | EMPTY | RECORDS[5]]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(HERE / "records", tmp_path / "records")


def test_it_reads_what_codewithgpu_wrote():
    pipe = tl.read_records(HERE / "records")
    assert len(pipe) == 6 and items(pipe) == EXPECTED
    row = pipe[3]
    assert (row["shape"].dtype, row["weights"].dtype, row["score"].dtype) == (np.int64, np.float32, np.float32)
    assert row["shape"].flags.writeable
    assert items(pipe.cache()) == items(pickle.loads(pickle.dumps(pipe))) == EXPECTED
    assert sorted(ids(pipe.shuffle().select("id").batch(2).loader(num_workers=2))) == sorted(ids(EXPECTED))


@pytest.mark.parametrize("size", [0, 1, 122, 126, 127, 128, 16_383, 16_384, 2**21])
def test_keys_and_values_of_any_length(tmp_path, size):
    row = {"k" * min(size, 300): bytes(size), "numbers": [0, 127, 128, size]}
    tl.write_records(tmp_path, [row])
    assert items(tl.read_records(tmp_path)) == [row]


def test_columns_picks_fields():
    assert items(tl.read_records(HERE / "records", columns=["name"])) == [{"name": row["name"]} for row in EXPECTED]
    with pytest.raises(tl.DataError, match="no column 'nme'"):
        tl.read_records(HERE / "records", columns=["nme"])[0]


def test_it_writes_what_codewithgpu_writes(tmp_path):
    assert tl.write_records(tmp_path, RECORDS, FEATURES, rows_per_file=4) == 6
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(HERE / "records"))
    # protobuf writes a map's entries in any order, so the data files agree in their bytes but not in their order.
    for name in os.listdir(tmp_path):
        ours, theirs = (tmp_path / name).read_bytes(), (HERE / "records" / name).read_bytes()
        assert sorted(ours) == sorted(theirs) if name.endswith(".data") else ours == theirs
    assert items(tl.read_records(tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    ("value", "features", "encoded"),
    [
        (1, None, "0a070a016112021801"),
        (-1, None, "0a100a0161120b18ffffffffffffffffff01"),
        ("hi", None, "0a090a016112040a026869"),
        (np.array([1.5]), None, "0a0e0a0161120922070a05150000c03f"),
        ([], {"a": ["int64"]}, "0a050a01611200"),
        ({"z": np.int8(2)}, None, "0a100a0161120b2a090a070a017a12021802"),
    ],
)
def test_known_encodings(tmp_path, value, features, encoded):
    tl.write_records(tmp_path, [{"a": value}], features)
    assert (tmp_path / "00000.data").read_bytes().hex() == encoded
    assert items(tl.read_records(tmp_path)) == items([{"a": value}])


@pytest.mark.parametrize(
    ("row", "message"),
    [({"a": 1.5}, "'a' is INT64"), ({"a": 2**63}, "cannot hold"), ({"b": 1}, "'b' is not among"), (3, "be a dict")],
)
def test_a_bad_row_is_named_and_leaves_nothing(tmp_path, row, message):
    with pytest.raises(tl.DataError, match=f"row 2: .*{message}"):
        tl.write_records(tmp_path, [{"a": 1}, {"a": 2}, row], rows_per_file=1)
    assert not os.listdir(tmp_path)


def test_writing_refuses_to_overwrite_or_to_guess(folder, tmp_path):
    with pytest.raises(FileExistsError):
        tl.write_records(folder, [{"a": 1}])
    assert items(tl.read_records(folder)) == EXPECTED
    with pytest.raises(tl.DataError, match="pass features="):
        tl.write_records(tmp_path / "a", [{"a": []}])
    with pytest.raises(ValueError, match="endless"):
        tl.write_records(tmp_path / "a", tl.read_records(folder).repeat())
    assert tl.write_records(tmp_path / "a", []) == len(tl.read_records(tmp_path / "a")) == 0


def edit_metadata(folder, **changes):
    (folder / "METADATA").write_text(json.dumps(json.loads((folder / "METADATA").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "METADATA").unlink(), "has no METADATA"),
        (lambda folder: (folder / "METADATA").write_text("[]"), "METADATA: expected a JSON object"),
        (lambda folder: (folder / "00001.data").unlink(), "00001.data: no such file"),
        (lambda folder: (folder / "00001.index").unlink(), "counts 6 records, but the indexes hold 4"),
        (lambda folder: os.truncate(folder / "00001.data", 705), "00001.index, line 2: .* cut off"),
        (lambda folder: (folder / "00001.index").write_text("0 5\n7 x\n"), "00001.index, line 2: expected"),
        (lambda folder: (folder / "00001.data").write_bytes(bytes(709)), "00001.data, row 0: the record is damaged"),
        (lambda folder: edit_metadata(folder, version=2), "version 2"),
        (lambda folder: edit_metadata(folder, features={"id": "STRING"}), "00000.data, row 0: .* features in METADATA"),
        (lambda folder: edit_metadata(folder, features={"a": [[], "int64", None]}), "TFRecord"),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    pipe = tl.read_records(folder)
    with pytest.raises(tl.DataError, match=message):
        list(pipe)


def test_a_changed_byte_gives_rows_or_a_data_error(folder):
    rng, whole, refused = random.Random(0), (folder / "00000.data").read_bytes(), 0
    for _ in range(200):
        at = rng.randrange(len(whole))
        (folder / "00000.data").write_bytes(whole[:at] + bytes([rng.randrange(256)]) + whole[at + 1 :])
        try:
            assert len(list(tl.read_records(folder))) == 6
        except tl.DataError as error:
            refused += "00000.data, row" in str(error)
    assert refused > 40


def test_a_damaged_tag_is_not_read_as_an_absent_value(tmp_path):
    tl.write_records(tmp_path, [{"a": 1}])
    whole = (tmp_path / "00000.data").read_bytes()
    for at in (0, 2, 5, 7):  # the tags of the entry, its key, its value and the number
        (tmp_path / "00000.data").write_bytes(whole[:at] + bytes([whole[at] | 0x70]) + whole[at + 1 :])
        with pytest.raises(tl.DataError, match="row 0: the record is damaged"):
            tl.read_records(tmp_path)[0]


def test_the_deepest_features_and_the_largest_floats(tmp_path):
    row = 1
    for _ in range(32):
        row = {"a": row}
    tl.write_records(tmp_path / "deep", [row])
    assert tl.read_records(tmp_path / "deep")[0] == row
    with pytest.raises(tl.DataError, match="cannot hold 1e"):
        tl.write_records(tmp_path / "large", [{"a": 1e39}])


def test_a_folder_saved_on_windows_or_in_a_bucket_reads_the_same(folder):
    state = tl.read_records(folder).state_dict(steps=2)
    for index in folder.glob("*.index"):
        index.write_bytes(index.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), "/test_records", recursive=True)
    for path in (folder, "memory://test_records"):
        pipe = tl.read_records(path)
        pipe.load_state_dict(state)
        assert items(pipe) == EXPECTED[2:]
    memory.rm("/test_records", recursive=True)


def test_many_files_hold_no_descriptors(tmp_path):
    tl.write_records(tmp_path, ({"id": number} for number in range(300)), rows_per_file=1)
    pipe, before = tl.read_records(tmp_path), psutil.Process().num_fds()
    assert ids(pipe) == list(range(300))
    assert psutil.Process().num_fds() <= before
