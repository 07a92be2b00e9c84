import os
import pickle
import struct
import tracemalloc

import numpy as np
import pytest

import torch_loaders as tl
from tests.data.make_formats import DOCUMENTS, HERE
from tests.support import documents, items


def write(prefix, sequences, bounds=None, code=4, dtype="<i4"):
    sizes = np.array(list(map(len, sequences)), "<i4")
    pointers = (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    bounds = np.array(range(len(sizes) + 1) if bounds is None else bounds, "<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(sizes), len(bounds))
    prefix.with_suffix(".idx").write_bytes(header + sizes.tobytes() + pointers.tobytes() + bounds.tobytes())
    prefix.with_suffix(".bin").write_bytes(np.concatenate([[], *sequences]).astype(dtype).tobytes())
    return prefix


def tokens(pipe):
    return [row["input_ids"].tolist() for row in pipe]


@pytest.mark.parametrize("name", ["uint16", "int32_multimodal", "uint16.bin", "uint16.idx"])
def test_it_reads_what_megatron_wrote(name):
    pipe = tl.read_megatron(HERE / "megatron" / name)
    assert tokens(pipe) == [[token for sequence in document for token in sequence] for document in DOCUMENTS]
    assert pipe[0]["input_ids"].dtype == np.int64 and pipe[0]["input_ids"].flags.writeable
    assert tokens(pipe.cache()) == tokens(pickle.loads(pickle.dumps(pipe))) == tokens(pipe)
    by_sequence = tl.read_megatron(HERE / "megatron" / name, by="sequence")
    assert tokens(by_sequence) == [sequence for document in DOCUMENTS for sequence in document]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "steps",
    [
        lambda pipe: pipe.pack(7).shuffle().batch(3),
        lambda pipe: pipe.pack(7, boundaries=True, drop_last=False),
        lambda pipe: pipe.shuffle().pack(5, boundaries=True),
        lambda pipe: pipe.shuffle(window=16).pack(5),
        lambda pipe: pipe.repeat(3).pack(11, boundaries=True),
    ],
)
def test_packing_equals_that_of_rows_in_memory(tmp_path, seed, steps):
    rows = [row["input_ids"] for row in documents(40 + seed, seed, longest=6)]
    pipe = tl.read_megatron(write(tmp_path / "a", rows))
    assert items(steps(pipe)) == items(steps(tl.from_arrays({"input_ids": rows})))


def test_sequences_outside_any_document_are_kept(tmp_path):
    assert tokens(tl.read_megatron(write(tmp_path / "a", [[1], [2], [3], [4]], [0, 2]))) == [[1, 2], [3], [4]]
    assert tokens(tl.read_megatron(write(tmp_path / "b", [[1], [2]], [0]))) == [[1], [2]]
    assert len(tl.read_megatron(write(tmp_path / "c", [])).pack(4)) == 0


def test_packing_holds_nothing_for_each_document(tmp_path):
    count = 400_000
    write(tmp_path / "a", np.arange(4 * count).reshape(count, 4))
    tracemalloc.start()
    row = tl.read_megatron(tmp_path / "a").pack(6, boundaries=True)[200_001]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row["input_ids"].tolist() == list(range(1_200_006, 1_200_012))
    assert row["position_ids"].tolist() == [0, 1, 0, 1, 2, 3]
    assert peak < count


def overwrite(path, at, data):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index, data: data.unlink(), r"a\.bin: no such file"),
        (lambda index, data: os.truncate(data, 20), r"a\.bin: the index calls for 24 bytes"),
        (lambda index, data: os.truncate(index, 60), r"a\.idx: the header calls for"),
        (lambda index, data: os.truncate(index, 0), "not a Megatron index"),
        (lambda index, data: overwrite(index, 9, b"\2"), "version 2"),
        (lambda index, data: overwrite(index, 17, b"\11"), "dtype code 9"),
        (lambda index, data: overwrite(index, 34, b"\1"), r"a\.idx, row 1: the index is damaged"),
        (lambda index, data: overwrite(index, 78, b"\77"), r"a\.idx, row 1: the index is damaged"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    write(tmp_path / "a", [[1, 2], [3], [4, 5, 6]])
    damage(tmp_path / "a.idx", tmp_path / "a.bin")
    pipe = tl.read_megatron(tmp_path / "a")
    with pytest.raises(tl.DataError, match=message):
        list(pipe)


def test_a_state_follows_the_content(tmp_path):
    state = tl.read_megatron(write(tmp_path / "a", [[1], [2], [3]])).state_dict(steps=1)
    moved = tl.read_megatron(write(tmp_path / "b", [[1], [2], [3]]))
    moved.load_state_dict(state)
    assert tokens(moved) == [[2], [3]]
    with pytest.raises(tl.StateError):
        tl.read_megatron(write(tmp_path / "c", [[1], [2], [4]])).load_state_dict(state)


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_file_that_is_cut_after_mapping_is_an_error(suffix, tmp_path):
    pipe = tl.read_megatron(write(tmp_path / "a", [[1] * 9] * 2000))
    packed = pipe.pack(8)
    assert len(pipe[0]["input_ids"]) == len(packed[0]["input_ids"]) + 1
    os.truncate(tmp_path / f"a{suffix}", 0)
    for each in (pipe, packed):
        with pytest.raises(tl.DataError, match=f"a{suffix}: the file changed"):
            each[1999]
