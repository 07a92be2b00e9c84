import os
import pickle

import fsspec
import h5py
import numpy as np
import pytest

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import ids, items, plain
from torch_loaders import read_hdf5
from torch_loaders.formats import hdf5 as hdf5_file

STORAGE = {
    "contiguous": {},
    "chunked": {"chunks": True},
    "gzip": {"compression": "gzip"},
    "gzip and shuffle": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
}


def write(path, first, count, **options):
    """Writes a file with datasets of every kind, and returns its rows."""
    rng = np.random.default_rng(first)
    dense = {
        "id": np.arange(first, first + count, dtype="i2"),
        "image": rng.integers(0, 256, (count, 5, 3), "u1"),
        "meta/score": rng.random(count).astype(">f4"),
        "meta/seen": rng.random(count) < 0.5,
        "tokens": rng.integers(0, 70_000, (count, 37), "i4"),
    }
    ragged = [rng.integers(0, 999, rng.integers(0, 6), "i2") for _ in range(count)]
    names = [f"naïve {number}" for number in range(count)]
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in dense.items():
            chunks = {"chunks": (min(7, count), *[2] * (values.ndim - 1))} if options and count else {}
            file.create_dataset(name, data=values, **(options | chunks if count else {}))
        variable = file.create_dataset("ragged", (count,), h5py.vlen_dtype("i2"))
        for number, row in enumerate(ragged):
            variable[number] = row
        file.create_dataset("name", (count,), h5py.string_dtype())[:] = names
        file["version"] = 3  # no rows, so no column
    columns = {**dense, "ragged": ragged, "name": names}
    return [plain({name: values[number] for name, values in columns.items()}) for number in range(count)]


@pytest.fixture(params=[64, 1 << 16], ids=["small blocks", "one block"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(hdf5_file, "_SMALLEST_BLOCK", request.param)
    monkeypatch.setattr(hdf5_file, "_LARGEST_BLOCK", 10 * request.param)  # less than a row of chunks


@pytest.mark.parametrize("options", STORAGE.values(), ids=STORAGE)
def test_rows_equal_what_was_written(tmp_path, options, block_size):
    sizes = {"2.h5": (0, 30), "9.h5": (30, 0), "10.h5": (30, 17)}
    rows = [row for name, (first, count) in sizes.items() for row in write(tmp_path / name, first, count, **options)]
    pipe = read_hdf5(tmp_path)
    assert len(pipe) == 47 and items(pipe) == rows
    order = np.random.default_rng(0).integers(0, 47, 200)
    assert items(pipe.reorder(order)) == [rows[row] for row in order]
    assert items(pipe.cache()) == rows
    for row in (pipe[-1], pipe.cache()[-1]):
        assert [row[name].dtype for name in ("tokens", "ragged", "image")] == ["int64", "int64", "uint8"]
        assert row["tokens"].flags.writeable


def test_columns_pack_and_other_types_in_other_files(tmp_path):
    for number, tokens in enumerate([np.zeros((1, 3), "i2"), np.arange(70_000, 70_006, dtype="i4").reshape(3, 2)]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["input_ids"] = tokens
            file["vocabulary"] = np.arange(99)
    with pytest.raises(tl.DataError, match=r"0\.h5: its datasets differ in rows.*columns="):
        len(read_hdf5(tmp_path))
    packed = read_hdf5(tmp_path, ["input_ids"]).pack(4)
    assert [row["input_ids"] for row in items(packed)] == [[0, 0, 0, 70_000], [70_001, 70_002, 70_003, 70_004]]


def test_links_and_unwritten_parts(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["values"] = np.arange(4) * 10
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("other.h5", "values")
        file.create_dataset("sparse", (4,), "i4", chunks=(2,), compression="gzip", fillvalue=7)[:2] = 1
        file.create_dataset("unwritten", (4,), "i4", fillvalue=5)
    with h5py.File(tmp_path / "main.h5"):  # the user's own handle, with HDF5's usual locking
        (batch,) = items(read_hdf5(tmp_path / "main.h5").batch(4))
    assert batch == {"linked": [0, 10, 20, 30], "sparse": [1, 1, 7, 7], "unwritten": [5] * 4}


def test_a_url(tmp_path):
    rows = write(tmp_path / "a.h5", 0, 20, compression="gzip")
    memory = fsspec.filesystem("memory")
    memory.pipe("/hdf5-test/a.h5", (tmp_path / "a.h5").read_bytes())
    try:
        assert items(read_hdf5("memory://hdf5-test/a.h5")) == rows
    finally:
        memory.rm("/hdf5-test", recursive=True)


def test_a_file_is_never_loaded_whole(tmp_path):
    with h5py.File(tmp_path / "vast.h5", "w") as file:  # 4 TB, of which one row is stored
        file.create_dataset("tokens", (10**9, 1024), "i4", chunks=(64, 1024), compression="gzip")[-1] = 3
    pipe = read_hdf5(tmp_path)
    assert len(pipe) == 10**9 and pipe[-1]["tokens"].sum() == 3 * 1024
    assert sum(1 for _ in pipe.shuffle().take(400)) == 400  # from 100 MiB of chunks
    assert 0 < hdf5_file._block_cache(os.getpid()).cache.currsize <= 64 << 20


def test_bad_input_is_named(tmp_path):
    path = tmp_path / "a.h5"
    pipe = read_hdf5(path)  # opens nothing
    with pytest.raises(tl.DataError, match=r"a\.h5: no such file"):
        len(pipe)
    path.write_text("text")
    with pytest.raises(tl.DataError, match=r"a\.h5: cannot be read as HDF5"):
        len(read_hdf5(path))

    with h5py.File(path, "w") as file:
        file["pairs"] = np.zeros(3, [("a", "i4"), ("b", "f4")])
        tokens = file.create_dataset("tokens", data=np.arange(60_000).reshape(3, -1), chunks=(1, 20_000), compression=4)
        damaged = tokens.id.get_chunk_info(2).byte_offset
    with pytest.raises(tl.DataError, match=r"a\.h5: dataset 'pairs' has type .*columns="):
        len(read_hdf5(path))
    with pytest.raises(tl.DataError, match=r"a\.h5: no dataset 'token' .*'tokens'"):
        len(read_hdf5(path, ["token"]))
    with pytest.raises(tl.DataError, match=r"a\.h5, row 0: column 'tokens' has 20000 values"):
        next(iter(read_hdf5(path, ["tokens"]).pad(5)))

    data = path.read_bytes()
    path.write_bytes(data[: damaged + 20] + bytes(20) + data[damaged + 40 :])
    opened = read_hdf5(path, ["tokens"])
    with pytest.raises(tl.DataError, match=r"a\.h5, rows 2 to 2 of 'tokens'"):
        list(opened)
    path.write_bytes(data[:-100])
    for pipe in (opened, read_hdf5(path, ["tokens"])):
        with pytest.raises(tl.DataError, match=r"a\.h5: .*truncated"):
            pipe[0]


def test_a_state_survives_a_move_but_not_other_data(tmp_path):
    write(tmp_path / "a.h5", 0, 20)
    write(tmp_path / "other.h5", 1, 20)
    pipe = read_hdf5(tmp_path / "a.h5").shuffle()
    order, state = ids(pipe), pipe.state_dict(steps=5)
    moved = pickle.loads(pickle.dumps(read_hdf5((tmp_path / "a.h5").rename(tmp_path / "b.h5")).shuffle()))
    moved.load_state_dict(state)
    assert ids(moved) == order[5:]
    with pytest.raises(tl.StateError):
        read_hdf5(tmp_path / "other.h5").shuffle().load_state_dict(state)


def _preview_then_workers(rank, folder, method, workers):
    from torch.utils.data import DataLoader

    pipe = read_hdf5(folder, ["id", "tokens", "ragged"]).shuffle(seed=1).shard().batch(4, pad="longest")
    tl.Topology.register(tl.Topology(data_rank=1, data_size=2))  # which spawned workers know only from their parent
    assert pipe[0]["id"].shape == (4,)
    return items(DataLoader(pipe, batch_size=None, num_workers=workers, multiprocessing_context=method)), items(pipe)


@pytest.mark.parametrize(("method", "workers"), [("fork", 4), ("spawn", 2)])
def test_workers_after_a_preview_read_what_one_reader_does(tmp_path, method, workers):
    write(tmp_path / "0.h5", 0, 40, compression="gzip")
    write(tmp_path / "1.h5", 40, 40)
    ((in_workers, serial),) = run_ranks(_preview_then_workers, 1, tmp_path, method, workers, init=False)
    assert in_workers == serial and len(set(ids(serial))) == 40
