"""Run by test_jax.py, with four devices."""

import multiprocessing
import os
import warnings

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import torch_loaders as tl
from tests.support import documents, ids, items, through_json
from torch_loaders.frameworks.jax import arrays as jax_arrays
from torch_loaders.recipes.features import DataLoader

MESH = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "context"))
BY_ROW = NamedSharding(MESH, P(("data", "context")))
BOTH_AXES = NamedSharding(MESH, P("data", "context"))


def rows(count=21):
    return tl.from_iterable(documents(count)).pad(12).with_labels()


def on_host(pipe):
    return items(map(jax.device_get, pipe))


@pytest.mark.parametrize("sharding", [None, jax.devices()[2], BY_ROW, BOTH_AXES, NamedSharding(MESH, P())])
def test_torch_numpy_and_jax_outputs_are_equal(sharding):
    pipe = rows().map(lambda row: row | {"x": row["id"] / 4, "odd": row["id"] % 2 == 1, "name": str(row["id"])})
    pipe = pipe.reorder(np.arange(21)[::-1]).shard().batch(4, drop_last=True)
    assert on_host(pipe.to_jax(sharding)) == items(pipe.to_torch()) == items(pipe.to_numpy())
    batch = pipe.to_torch().to_jax(sharding)[0]
    assert batch.pop("name") == ["20", "19", "18", "17"]
    assert all(isinstance(array, jax.Array) for array in batch.values())
    assert [batch[name].dtype for name in ("labels", "x", "odd")] == [np.int32, np.float32, np.bool_]
    if isinstance(sharding, NamedSharding):
        assert batch["labels"].sharding == sharding and batch["id"].sharding.device_set == sharding.device_set
    else:
        assert batch["id"].committed == bool(sharding) and batch["id"].devices() == {sharding or jax.devices()[0]}


@pytest.mark.parametrize("width", [1, 1 << 17])
def test_small_and_large_arrays_go_to_the_default_device(width):
    with jax.default_device(jax.devices()[1]):
        array = tl.from_arrays({"x": np.ones((4, width), np.int64)}).batch(4).to_jax()[0]["x"]
    assert array.devices() == {jax.devices()[1]} and not array.committed and array.sum() == 4 * width


def test_shardings_by_column():
    pipe = rows().select("id", "labels").batch(4, drop_last=True)
    batch = pipe.to_jax({"id": BY_ROW, "labels": BOTH_AXES})[0]
    assert (batch["id"].sharding, batch["labels"].sharding) == (BY_ROW, BOTH_AXES)
    with pytest.raises(tl.DataError, match="none for column 'labels'"):
        pipe.to_jax({"id": BY_ROW})[0]


@pytest.mark.parametrize(
    ("dtype", "fits", "unfit"),
    [
        (np.int64, 2**31 - 1, 2**31),
        (np.int64, -(2**31), -(2**31) - 1),
        (np.uint64, 2**32 - 1, 2**32),
        (float, np.inf, 1e39),
    ],
)
def test_narrowing_is_checked_and_the_steps_before_a_fault_arrive(dtype, fits, unfit):
    pipe = tl.from_arrays({"x": np.array([0, fits, 1, unfit], dtype)}).batch(2).to_jax()
    batches = iter(pipe)
    assert next(batches)["x"].tolist() == [0, fits]
    with pytest.raises(tl.DataError, match=r"step 1 \(row 2 .*column 'x' holds .*jax_enable_x64"):
        next(batches)
    with jax.enable_x64():
        assert [batch["x"].tolist() for batch in pipe] == [[0, fits], [1, unfit]]


def test_tuples_bfloat16_and_reused_buffers():
    pair = tl.from_iterable([(torch.full((2,), 1.5, dtype=torch.bfloat16), 3)] * 4).batch(4).to_jax(BY_ROW)[0]
    assert pair[0].dtype == jax.numpy.bfloat16 and pair[0].tolist() == [[1.5, 1.5]] * 4 and pair[1].tolist() == [3] * 4
    reused = torch.zeros(64, 64)  # aligned, so JAX would share it
    pipe = tl.from_iterable(range(192)).batch(64).map(lambda batch: reused.fill_(batch[0])).to_jax(jax.devices()[0])
    assert [array[0, 0] for array in list(pipe)] == [0, 64, 128]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shard_first", [False, True])
def test_a_step_compiles_once_over_an_epoch_with_a_masked_last_batch(stream, shard_first):
    traces = []

    @jax.jit
    def step(batch):
        traces.append(batch["id"].shape)
        return batch["valid"].sum(), (batch["id"] * batch["valid"]).sum(), (batch["labels"] != -100).sum()

    pipe = rows().filter(bool) if stream else rows()
    pipe = pipe.shard(tail="mask").batch(8) if shard_first else pipe.batch(8).shard(tail="mask")
    totals = np.sum([step(batch) for batch in pipe.to_jax(BOTH_AXES)], axis=0)
    assert totals.tolist() == [21, sum(range(21)), sum(len(row["input_ids"]) for row in documents(21))]
    assert traces == [(8,)] and step._cache_size() == 1


def test_a_short_batch_without_a_mask_is_kept_or_refused():
    assert [len(batch["id"]) for batch in rows().batch(8).to_jax()] == [8, 8, 5]
    with pytest.raises(tl.DataError, match=r'step 2 .* 5 rows, .* 4 devices.*tail="mask"'):
        list(rows().batch(8).to_jax(BY_ROW))


def test_the_transfer_runs_one_step_ahead_and_the_state_does_not(monkeypatch):
    transfers, transfer = [], jax_arrays.to_default_device
    monkeypatch.setattr(jax_arrays, "to_default_device", lambda array: transfers.append(array) or transfer(array))
    for source in (rows(), rows().filter(bool)):
        pipe, resumed = (source.select("id").batch(3).prefetch().to_jax() for _ in range(2))
        transfers.clear()
        batches = iter(pipe)
        next(batches)
        assert len(transfers) == 2
        resumed.load_state_dict(through_json(pipe.state_dict()))
        assert ids(resumed) == ids(batches) == list(range(3, 21))


def test_steps_after_to_jax():
    pipe = rows().batch(4, drop_last=True).to_jax(BY_ROW)
    assert len(pipe.take(2)) == 2 and ids(pipe.skip(4).repeat(2)) == [16, 17, 18, 19] * 2
    assert all(batch["id"].sharding == BY_ROW for batch in pipe.take(2).prefetch())
    mapped = pipe.map(lambda batch: {"id": batch["id"].at[0].set(-1)})
    assert ids(mapped.take(2).map(lambda batch: {"id": batch["id"].at[1].set(-2)})) == [-1, -2, 2, 3, -1, -2, 6, 7]
    assert ids(pipe.take(1)) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="move it before to_jax"):
        mapped.select("id")


def test_a_shard_that_disagrees_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="reads part 1 of 2, but the sharding needs part 0 of 1"):
        rows().shard(1, 2).batch(4).to_jax(BY_ROW)
    assert ids(rows(8).shard(1, 2).batch(4).to_jax()) == [1, 3, 5, 7]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"jax\.distributed\.initialize"):
        rows().shard().batch(4).to_jax(BY_ROW)
    with pytest.raises(TypeError, match="NamedSharding"):
        rows().to_jax(MESH)


def test_jax_never_runs_in_a_worker():
    pipe = rows(8).batch(4).to_jax(BY_ROW)
    assert [batch["id"].sharding for batch in pipe.prefetch(processes=True)] == [BY_ROW] * 2
    with pytest.raises(ValueError, match="cannot run in a DataLoader's workers"):
        iter(torch.utils.data.DataLoader(pipe, None, num_workers=1, multiprocessing_context="spawn"))


def test_process_workers_of_the_features_recipe_are_not_forked(tmp_path):
    class Worker(multiprocessing.Process):
        def run(self):
            while True:
                self.worker_queue.put({"id": [self.reader_queue.get()["id"]], "seed": [self.seed], "pid": [self.pid]})

    tl.write_records(tmp_path, [{"id": 0}, {"id": 1}])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with DataLoader(tmp_path, Worker, batch_size=2, shuffle=False, seed=5) as loader:
            (batch,) = next(loader)
    assert (batch["id"], batch["seed"]) == ([0, 1], [5, 5]) and os.getpid() not in batch["pid"]
    assert not [warning for warning in caught if "fork" in str(warning.message)]
