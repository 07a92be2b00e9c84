"""Run by test_jax.py in two processes at once, with two devices each."""

import os
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import torch_loaders as tl
from tests.support import ids, through_json

PROCESS, ADDRESS = int(os.environ["PROCESS"]), os.environ["COORDINATOR"]
jax.distributed.initialize(ADDRESS, 2, PROCESS, cluster_detection_method="deactivate", coordinator_bind_address=ADDRESS)


def sharding(order, *spec):
    """Devices 0 and 1 are the first process's."""
    return NamedSharding(Mesh(np.array(jax.devices())[np.array(order).reshape(2, 2)], ("a", "b")), P(*spec))


BY_ROW = sharding([0, 1, 2, 3], ("a", "b"))
SOURCE = tl.from_arrays({"id": np.arange(27), "x": np.arange(108).reshape(27, 4)})


def gathered(batch):
    everywhere = NamedSharding(batch["id"].sharding.mesh, P())
    return jax.device_get(jax.jit(lambda batch: batch, out_shardings=everywhere)(batch))


def sorted_rows(batch):
    return sorted(zip(batch["id"].tolist(), batch["x"].tolist(), strict=True))


@pytest.mark.parametrize(
    ("layout", "parts", "first_part"),
    [
        (BY_ROW, 2, 0),
        (sharding([2, 3, 0, 1], ("a", "b")), 2, 1),
        (sharding([0, 2, 1, 3], ("a", "b")), 2, 0),
        (sharding([0, 1, 2, 3], "a", "b"), 2, 0),
        (sharding([0, 1, 2, 3], "b", "a"), 1, 0),
        (sharding([0, 1, 2, 3]), 1, 0),
    ],
)
def test_global_batches_hold_the_rows_that_one_process_gets(layout, parts, first_part):
    read = []
    shuffled = SOURCE.shuffle(seed=3).take(24)
    alone = list(shuffled.shard(0, 1).batch(8))
    pipe = shuffled.map(lambda row: read.append(row["id"]) or row).shard().batch(8 // parts).to_jax(layout)
    batches = list(pipe)
    assert read == ids(alone)[(PROCESS + first_part) % parts :: parts]
    assert all(batch["x"].shape == (8, 4) and batch["x"].sharding == layout for batch in batches)
    assert [sorted_rows(gathered(batch)) for batch in batches] == list(map(sorted_rows, alone))


@pytest.mark.parametrize("source", [SOURCE, SOURCE.filter(bool)])
def test_evaluation_counts_each_row_once_in_one_compilation(source):
    step = jax.jit(lambda batch: (batch["valid"].sum(), (batch["id"] * batch["valid"]).sum()))
    totals = [jax.device_get(step(batch)) for batch in source.shard(tail="mask").batch(4).to_jax(BY_ROW)]
    assert np.sum(totals, axis=0).tolist() == [27, sum(range(27))] and step._cache_size() == 1


def test_a_state_from_one_process_resumes_on_two():
    alone = SOURCE.shuffle().repeat().shard(0, 1).batch(8)
    pipe = SOURCE.shuffle().repeat().shard().batch(4).prefetch().to_jax(BY_ROW).take(5)
    pipe.load_state_dict(through_json(alone.take(5).state_dict(steps=3)))
    assert [sorted_rows(gathered(batch)) for batch in pipe] == [sorted_rows(alone[3]), sorted_rows(alone[4])]


def test_a_shard_inside_a_mix_follows_the_sharding():
    layout = sharding([0, 1, 2, 3], "b")
    pipe = tl.mix({"a": SOURCE.repeat().shard()}, {"a": 1}).batch(4).to_jax(layout)
    assert gathered(next(iter(pipe)))["id"].tolist() == [0, 1, 2, 3]


def test_a_replicated_batch_needs_no_shard_and_a_local_mesh_takes_any():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert next(iter(SOURCE.batch(4).to_jax(sharding([0, 1, 2, 3], "b"))))["x"].shape == (4, 4)
    local = NamedSharding(Mesh(np.array(jax.local_devices()), ("a",)), P("a"))
    assert SOURCE.shard().batch(2).to_jax(local)[0]["id"].tolist() == [PROCESS, PROCESS + 2]


@pytest.mark.parametrize(
    ("pipe", "layout", "message"),
    [
        (SOURCE.shard(1 - PROCESS, 2).batch(4), BY_ROW, f"needs part {PROCESS} of 2"),
        (SOURCE.shard(PROCESS, 2).batch(4), sharding([0, 1, 2, 3], "b"), "needs part 0 of 1"),
        (SOURCE.batch(4), BY_ROW, "not sharded"),
        (SOURCE.shard(tail="uneven").batch(4), BY_ROW, "for ever"),
        (SOURCE.shard().batch(4, pad="longest"), BY_ROW, "differ in shape"),
        (SOURCE.batch(4).shard(), BY_ROW, "short last batch"),
        (SOURCE.shard().batch(4), {"id": BY_ROW, "x": sharding([0, 1, 2, 3])}, "different ways"),
    ],
)
def test_a_pipe_that_disagrees_with_the_sharding_is_refused(pipe, layout, message):
    with pytest.raises(ValueError, match=message):
        pipe.to_jax(layout)
