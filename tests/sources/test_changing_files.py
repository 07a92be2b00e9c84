"""A local file that changes during a pass is an error, and no byte of the new one becomes a row."""

import os

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torch_loaders as tl
from tests.formats.reading import small_blocks  # noqa: F401

# ruff: noqa: F811 (the fixture is imported)

READERS = {"text": tl.read_text, "jsonl": tl.read_jsonl, "csv": tl.read_csv, "parquet": tl.read_parquet}


def write(path, name, word="old", count=2000):
    if name == "parquet":
        pq.write_table(pa.table({"text": [word] * count}), path, row_group_size=100)
    else:
        path.write_text(
            "text\n" * (name == "csv") + (f'{{"text": "{word}"}}\n' if name == "jsonl" else f"{word}\n") * count
        )


def replace(path, name):
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    write(draft := path.with_name(".draft"), name, "new")
    os.utime(draft, ns=times)
    draft.replace(path)


CHANGES = {
    "rewritten": lambda path, name: write(path, name, "new"),
    "cut": lambda path, name: os.truncate(path, 102),
    "emptied": lambda path, name: os.truncate(path, 0),
    "longer": lambda path, name: write(path, name, count=3000),
    "replaced": replace,
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_stream_stops_at_a_changed_file(name, change, tmp_path, small_blocks):
    for changed in "01":  # the open file, and one to come
        for number in "01":
            write(tmp_path / number, name)
            os.utime(tmp_path / number, (1, 1))
        pipe = READERS[name](tmp_path, on_error="skip")
        rows = iter(pipe)
        seen = [next(rows)]
        CHANGES[change](tmp_path / changed, name)
        with pytest.raises(tl.DataError, match=f"/{changed}: the file changed"):
            seen.extend(rows)
        assert {row["text"] for row in seen} == {"old"}


def test_new_permissions_and_links_are_no_change_and_the_next_pass_takes_a_new_file(tmp_path, small_blocks):
    write(path := tmp_path / "a", "text")
    pipe = tl.read_text(path)
    rows = iter(pipe)
    next(rows)
    path.chmod(0o600)
    os.link(path, tmp_path / "backup")
    assert len(list(rows)) == 1999
    write(path, "text", "new", 1)
    assert list(pipe) == [{"text": "new"}]


def test_mapped_records_are_not_read_once_their_file_is_cut(tmp_path):
    tl.write_records(tmp_path / "r", [{"text": "x" * 9000}] * 9)
    pipe = tl.read_records(tmp_path / "r")
    assert len(pipe[0]["text"]) == 9000
    os.truncate(tmp_path / "r/00000.data", 10)
    with pytest.raises(tl.DataError, match=r"00000\.data: the file changed"):
        pipe[8]


@pytest.mark.parametrize("name", ["a.h5", "a.npy"])
def test_arrays_that_are_rewritten_in_the_same_shape(name, tmp_path):
    def save(value):
        if name == "a.npy":
            return np.save(path, np.full(9, value))
        with h5py.File(path, "w") as file:
            file["x"] = np.full(9, value)

    path = tmp_path / name
    save(1)
    os.utime(path, (1, 1))
    pipe = tl.from_arrays({"x": path}) if name == "a.npy" else tl.read_hdf5(path)
    rows = iter(pipe)
    seen = [next(rows)]
    save(2)
    with pytest.raises(tl.DataError, match=f"{name}: the file changed"):
        seen.extend(rows)
    assert {row["x"] for row in seen} == {1} and [row["x"] for row in pipe] == [2] * 9
