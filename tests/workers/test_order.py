"""Workers change neither the batches nor the state."""

import os
import pickle
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_loaders as tl
from tests.support import ids, items, plain, through_json
from tests.workers.watching import IN_PROCESSES, KINDS, WAYS, source

pytestmark = pytest.mark.filterwarnings("ignore:this shuffled pipe ran")


def augment(row, rng):
    return {**row, "noise": rng.random(3)}


def augmented(rows, **options):
    return rows.shuffle(seed=1).random_map(augment, seed=2, **options).batch(7)


def variants(rows, workers, processes):
    yield augmented(rows).prefetch(workers=workers, processes=processes)
    yield augmented(rows, workers=workers, processes=processes)


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_batches_and_draws_for_any_workers(kind, processes, tmp_path):
    rows, expected = source(kind, tmp_path), []
    for epoch in (0, 1):
        (serial := augmented(rows)).set_epoch(epoch)
        expected.append(items(serial))
    draws = [draw for batches in expected for batch in batches for noise in batch["noise"] for draw in noise]
    assert len(set(draws)) == 2 * 100 * 3
    for workers in (0, 1, 3):
        for pipe in variants(rows, workers, processes):
            for epoch in (0, 1):
                pipe.set_epoch(epoch)
                assert items(pipe) == expected[epoch]


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_state_counts_only_what_was_received(kind, processes, tmp_path):
    rows = source(kind, tmp_path)
    expected = items(serial := augmented(rows))
    for pipe in variants(rows, 3, processes):
        states = [through_json(pipe.state_dict()) for _ in pipe]
        for step, state in enumerate(states, 1):
            serial.load_state_dict(state)
            assert items(serial) == expected[step:]
        pipe.load_state_dict(states[4])
        assert pipe.state_dict() == states[4]
        assert items(pipe) == expected[5:]
        assert items(pipe) == expected


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_prefetch_spreads_filters_and_flat_maps_and_resumes_inside_them(kind, processes, tmp_path):
    serial = (
        source(kind, tmp_path, 60)
        .map(lambda row: {"id": row["id"] + 1})
        .filter(lambda row: row["id"] % 5)
        .random_map(augment)
        .flat_map(lambda row: [row] * (row["id"] % 3))
        .random_map(lambda row, rng: {**row, "second": rng.random()})
    )
    expected, pipe = items(serial), serial.prefetch(workers=2, processes=processes)
    found, states = zip(*[(plain(row), pipe.state_dict()) for row in pipe], strict=True)
    assert list(found) == expected
    for step, state in enumerate(states, 1):
        serial.load_state_dict(state)
        assert items(serial) == expected[step:]
    inside = next(step for step in range(20, 40) if expected[step]["id"] == expected[step - 1]["id"])
    pipe.load_state_dict(states[inside - 1])
    assert items(pipe) == expected[inside:]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_function_really_runs_in_two_workers_at_once(kind, way, tmp_path):
    meeting, met = torch.multiprocessing.get_context("fork").Barrier(2), set()

    def meet(row):
        if (who := (os.getpid(), threading.get_ident())) not in met:
            meeting.wait(20)
            met.add(who)
        return {"pid": who[0], "thread": str(who[1])}

    callers = {(row["pid"], row["thread"]) for row in items(WAYS[way](source(kind, tmp_path), meet))}
    assert len(callers) == 2
    assert all((pid != os.getpid()) == (way in IN_PROCESSES) for pid, _ in callers)


COMBINED = {
    "concat": tl.concat,
    "zip": lambda pipes: tl.zip([pipes[0].select("id"), pipes[1].select("who", "noise")]),
    "mix": lambda pipes: tl.mix(dict(zip("ab", pipes, strict=True)), {"a": 1, "b": 2}).take(150),
}


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("other", KINDS)
@pytest.mark.parametrize("how", COMBINED)
def test_prefetch_spreads_the_functions_behind_several_inputs(how, other, processes, tmp_path):
    def who():
        return f"{os.getpid()} {threading.get_ident()}"

    def tagged(rows):
        return rows.map(lambda row: time.sleep(0.001) or {**row, "who": who()}).random_map(augment)

    def untagged(rows):
        return [{name: value for name, value in row.items() if name != "who"} for row in items(rows)]

    def build():
        stream = source("stream", tmp_path / "a")
        second = source(other, tmp_path / "b")
        return COMBINED[how]([tagged(stream).filter(lambda row: row["id"] >= 0), tagged(second)])

    expected, pipe = untagged(serial := build()), build().prefetch(workers=3, processes=processes)
    found, states = zip(*[(row, through_json(pipe.state_dict())) for row in pipe], strict=True)
    assert untagged(found) == expected
    callers = {row["who"] for row in found}
    assert 2 <= len(callers) <= 3 and who() not in callers
    for resumed, step in ((serial, 1), (serial, 70), (pipe, 41)):
        resumed.load_state_dict(states[step - 1])
        assert untagged(resumed) == expected[step:]


@pytest.mark.parametrize("processes", [False, True])
def test_a_parallel_map_resumes_inside_a_mix_and_a_lap(processes):
    def build(**options):
        sources = {
            name: tl.from_arrays({"id": np.arange(30) + first}).shuffle() for name, first in (("a", 0), ("b", 50))
        }
        return tl.mix(sources, {"a": 1, "b": 2}).take(40).random_map(augment, **options).repeat(3).shard(1, 2).batch(4)

    expected, pipe = items(serial := build()), build(workers=2, processes=processes)
    for steps in (3, 7):
        pipe.load_state_dict(serial.state_dict(steps))
        assert items(pipe) == expected[steps:]


def test_a_parallel_map_keeps_a_pipe_indexed(tmp_path):
    rows = source("indexed", tmp_path)
    serial, pipe = rows.random_map(augment), rows.random_map(augment, workers=2, processes=True)
    assert (len(pipe), plain(pipe[17])) == (100, plain(serial[17]))
    assert items(pipe.shuffle().repeat(3).shard(1, 2).batch(8)) == items(
        serial.shuffle().repeat(3).shard(1, 2).batch(8)
    )
    assert "random_map(augment, workers=2, processes=True)" in repr(pipe)


@pytest.mark.parametrize("kind", KINDS)
def test_a_parallel_map_can_fill_a_cache_and_follow_batch(kind, tmp_path):
    rows = source(kind, tmp_path)
    doubled = rows.map_batches(lambda rows: {"id": rows["id"] * 2}, workers=2, processes=True)
    assert ids(doubled.cache()) == list(range(0, 200, 2))
    assert items(rows.batch(50).map(lambda batch: batch["id"].sum(), workers=2, processes=True)) == [1225, 3725]


@pytest.mark.parametrize("kind", KINDS)
def test_workers_inside_workers(kind, tmp_path):
    rows = source(kind, tmp_path)
    nested = rows.map(dict, workers=2, processes=True).map(dict, workers=2).prefetch(workers=2, processes=True)
    assert ids(nested.prefetch(workers=2)) == list(range(100))
    expected = ids(rows.loader(num_workers=2))
    assert ids(DataLoader(nested, batch_size=None, num_workers=2)) == ids(nested.loader(num_workers=2)) == expected


@pytest.mark.parametrize("way", WAYS)
def test_two_live_iterators_and_a_copy(way, tmp_path):
    pipe = WAYS[way](source("indexed", tmp_path), lambda row: row)
    first = iter(pipe)
    assert ids(islice(first, 10)) == list(range(10))
    second = iter(pipe)
    assert ids(islice(second, 3)) == [0, 1, 2]
    copy = pickle.loads(pickle.dumps(pipe))
    with pytest.warns(UserWarning, match="older pass"):
        copy.load_state_dict(pipe.state_dict())
    assert ids(first) == list(range(10, 100))
    assert ids(copy) == ids(second) == list(range(3, 100))


@pytest.mark.parametrize("way", WAYS)
def test_no_rows_and_fewer_rows_than_workers(way):
    for count in (0, 2):
        assert items(WAYS[way](tl.from_iterable(range(count)), abs, 3)) == list(range(count))
        assert items(WAYS[way](tl.from_iterable(lambda n=count: range(n)), abs, 3)) == list(range(count))


def test_many_small_items_keep_their_order_and_state():
    pipe = tl.from_iterable(range(30_000)).prefetch(workers=3, processes=True)
    assert list(islice(pipe, 20_001)) == list(range(20_001))
    pipe.load_state_dict(pipe.state_dict())
    assert list(pipe) == list(range(20_001, 30_000))


@pytest.mark.parametrize("workers", [1, 3])
def test_counts_include_what_workers_counted(workers, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text('{"id": 1}\nbroken\n{"id": 2}\n')
    pipe = tl.read_jsonl(tmp_path, on_error="skip")
    for _ in range(2):  # a line counts once, however many workers read it, and however often
        assert len(list(pipe.loader(num_workers=workers))) == 4
        assert pipe.counts == {"skipped_rows": 2}


def test_counts_of_a_step_in_a_worker():
    pipe = tl.from_iterable(lambda: [{"input_ids": [1] * 9}] * 6).pack(4, method="fit", overflow="truncate")
    list(pipe)
    serial = pipe.counts
    list(pipe.loader(num_workers=2))
    assert serial and pipe.counts == {kind: 2 * count for kind, count in serial.items()}


def test_bad_arguments_are_refused_when_the_pipe_is_built():
    pipe = tl.from_arrays({"id": np.arange(3)})
    for build in (lambda: pipe.prefetch(0), lambda: pipe.prefetch(workers=-1), lambda: pipe.map(dict, workers=-1)):
        with pytest.raises(ValueError, match="must be at least"):
            build()
    with pytest.raises(TypeError, match="workers must be an integer"):
        pipe.map(dict, workers=2.0)
