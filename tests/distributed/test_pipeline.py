import datetime
import itertools
import os
import pickle
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import ids, items, through_json, write_files, write_jsonl
from torch_loaders import smp
from torch_loaders.distributed.pipeline import dummy_of

ROWS = [
    {"id": number, "input_ids": list(range(100 * number, 100 * number + 9)), "note": "text"} for number in range(50)
]


@pytest.fixture
def data(tmp_path):
    return write_files(tmp_path / "data", ROWS, [20, 7, 23])


def batches_of(folder, seed=0):
    return tl.read_jsonl(folder).cache().crop(4).shuffle(seed=seed).shard().batch(3, drop_last=True)


def two_stages(data_size=2):
    stage, replica = divmod(dist.get_rank(), data_size)
    place = {"data_rank": replica, "pipeline_rank": stage, "rank": dist.get_rank()}
    tl.Topology.register(tl.Topology(**place, data_size=data_size, pipeline_size=2))
    return tl.Topology.current()


def _run_and_resume(build):
    """The items, the state after each, and what a new pipe yields from the second state."""
    pipe, seen, states = build(), [], []
    pipe.set_epoch(1)
    for item in pipe:
        seen.append(item)
        states.append(through_json(pipe.state_dict()))
    resumed = build()
    resumed.load_state_dict(states[1])
    return {"len": len(pipe), "items": items(seen), "states": states, "rest": items(resumed), "first": seen[0]}


def _pipeline_2_by_data_2(rank, data, cache):
    here = two_stages()
    opened = []
    if here.pipeline_rank:
        sys.addaudithook(lambda event, args: opened.append(str(args[0])) if event in ("open", "os.scandir") else None)
    folder = data.with_name("absent") if here.pipeline_rank else data
    rows = tl.read_jsonl(folder).cache()
    plans = {
        "plain": lambda: batches_of(folder).for_pipeline(),
        "delivered": lambda: batches_of(folder).to_torch().prefetch().for_pipeline(),
        "workers": lambda: batches_of(folder).for_pipeline().loader(num_workers=2),
        "rows": lambda: rows.shard(tail="mask").for_pipeline().batch(4),
        "repeated": lambda: rows.pack(9).shuffle().shard().batch(4).repeat(3).skip(2).take(15).for_pipeline(),
        "mixed": lambda: (
            tl.mix({"a": rows.shuffle(), "b": rows.take(7)}, {"a": 2, "b": 1})
            .map(lambda row: row)
            .shard()
            .batch(2)
            .collate(lambda some: (torch.tensor([row["id"] for row in some]), "text"))
            .for_pipeline()
            .take(30)
        ),
    }
    found = {name: _run_and_resume(build) for name, build in plans.items()}

    from_one_rank = plans["plain"]()  # a state of another world size and batch size
    from_one_rank.load_state_dict(found["plain"]["states"][0] | {"position": {"rows": 31}})
    found["resized"] = len(list(from_one_rank))
    with pytest.raises(tl.StateError, match="seed=1"):
        batches_of(folder, seed=1).for_pipeline().load_state_dict(found["plain"]["states"][0])
    assert not [path for path in opened if path.startswith((str(data.parent), str(cache)))]

    ends = batches_of(data).for_pipeline(stages="ends")
    found["ends"] = items(ends)
    if rank == 0:  # evaluation on one rank, with workers, while the others go on to a barrier
        evaluation = DataLoader(rows.shard(0, 1).batch(7), batch_size=None, num_workers=1)
        assert ids(evaluation) == list(range(50)) and len(list(ends)) == 8
    dist.barrier()
    return found


def test_pipeline_2_by_data_2(data, cache_folder):
    results = run_ranks(_pipeline_2_by_data_2, 4, data, cache_folder)
    for name, steps in {"plain": 8, "delivered": 8, "workers": 8, "rows": 7, "repeated": 15, "mixed": 30}.items():
        for result in (result[name] for result in results):
            assert result["len"] == len(result["items"]) == steps, name
            assert result["states"] == results[0][name]["states"], name
            assert result["rest"] == result["items"][2:], name

    real, dummy = results[0], results[2]
    assert len({*ids(real["plain"]["items"]), *ids(results[1]["plain"]["items"])}) == 48
    assert dummy["plain"]["items"][0] == {"id": [0] * 3, "input_ids": [[0] * 4] * 3, "note": [""] * 3}
    assert dummy["plain"]["first"]["input_ids"].dtype == np.int64
    assert dummy["delivered"]["first"]["input_ids"].dtype == torch.int64
    assert dummy["rows"]["first"].keys() == real["rows"]["first"].keys()
    assert dummy["mixed"]["items"][0] == [[0, 0], ""]
    assert [result["resized"] for result in results] == [3] * 4
    assert results[0]["ends"] == results[2]["ends"] != results[1]["ends"] == results[3]["ends"]


def _pipeline_2_by_tensor_2_by_data_2(rank, data):
    found = {}
    for prescaled in (False, True):
        degrees = {"pipeline_parallel_degree": 2, "tensor_parallel_degree": 2}
        smp.init({**degrees, "ddp": True, "prescaled_batch": prescaled})
        found[prescaled] = items(batches_of(data).for_pipeline("ends"))
        assert len(list(batches_of(data / "absent" if smp.pp_rank() else data).for_pipeline())) == len(found[prescaled])
    dist.destroy_process_group()  # and with it the shim's job

    dist.init_process_group("gloo", f"file://{data.with_name('store')}", rank=rank, world_size=8)
    early = batches_of(data)
    assert len(early) == 2
    from torch.distributed.device_mesh import init_device_mesh  # which torch 2.0 lacks

    tl.Topology.register(init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp")))
    found["mesh"] = items(DataLoader(early, batch_size=None, num_workers=1))
    by_global_rank = tl.read_jsonl(data).cache().shard(rank, 8)
    with pytest.raises(ValueError, match="ranks 0 and 1 are peers that must see the same rows"):
        by_global_rank.for_pipeline()
    return found


def test_peers_have_identical_rows_exactly_when_they_should(data):
    results = run_ranks(_pipeline_2_by_tensor_2_by_data_2, 8, data)
    for case, groups in {False: "01012323", True: "00001111", "mesh": "00110011"}.items():
        by_group = {group: result[case] for group, result in zip(groups, results, strict=True)}
        assert [result[case] for result in results] == [by_group[group] for group in groups]  # crops included
        assert {len(batches) for batches in by_group.values()} == {16 // len(by_group)}
        assert len({number for batches in by_group.values() for number in ids(batches)}) == 48


def _three_stages(rank, data):
    topology = tl.Topology(pipeline_rank=rank, pipeline_size=3)
    stream = tl.read_jsonl(data).shuffle(buffer=8)
    with pytest.raises(TypeError, match=r"add \.cache\(\)"):
        stream.shard(topology=topology).for_pipeline(topology=topology)

    with pytest.raises(TypeError, match="endless"):
        len(tl.from_iterable(range(5)).repeat().shard(topology=topology).for_pipeline(topology=topology))

    def run(rows, workers, state=None):
        pipe = rows.shard(1, 2).batch(4).for_pipeline("ends", topology=topology).loader(num_workers=workers)
        if state:
            pipe.load_state_dict(state)
        seen, states = ids(itertools.islice(pipe, 9)), [None] * 3
        dist.all_gather_object(states, pipe.state_dict())
        return seen, states

    found = []
    for rows, workers in [(stream.repeat(), 2), (tl.mix({"a": stream, "b": stream.take(9)}, {"a": 1, "b": 2}), 0)]:
        seen, states = run(rows, workers)
        more, states = run(rows, workers, states[0])
        seen += more + run(rows, workers, states[1])[0]  # the dummy's state serves the real stages too
        found.append((seen, ids(itertools.islice(rows.shard(1, 2).batch(4).loader(num_workers=workers), 27))))
    limited = stream.repeat().shard(0, 1).for_pipeline(topology=topology).take(7)
    return found, len(list(limited))


def test_endless_streams_with_a_middle_stage(data):
    for rank, (found, taken) in enumerate(run_ranks(_three_stages, 3, data)):
        assert taken == 7
        for seen, uninterrupted in found:
            assert seen == ([0] * 108 if rank == 1 else uninterrupted)


class TwoPartError(Exception):
    def __init__(self, one, other):  # plain pickling cannot rebuild such a class
        super().__init__(f"{one} {other}")


def _failures(rank, data):
    two_stages()
    # Rank 0 would take ten minutes to build its cache, far longer than this test is given.
    slow = tl.read_jsonl(data if rank == 0 else data / "missing.jsonl").map(lambda row: time.sleep(12) or row)
    with pytest.raises(tl.DataError, match=r"missing\.jsonl: no such file") as caught:
        slow.cache().shard().for_pipeline()
    assert ("raised on rank 1" in str(caught.value)) == (rank != 1)

    with pytest.raises(tl.DataError, match=r"bad\.jsonl, line 2"):
        batches_of(data.with_name("bad.jsonl") if rank == 1 else data).for_pipeline()

    def fail(row):
        raise TwoPartError("odd", "error")

    with pytest.raises(TwoPartError, match="odd error"):
        tl.from_iterable([1, 2]).shard().map(fail).for_pipeline()

    with pytest.raises(tl.DataError, match=r"different data.*rank 0 has read_jsonl\(3 files.*rank 1 has read_jsonl"):
        batches_of(data.with_name("edited") if rank == 1 else data).for_pipeline()
    with pytest.raises(tl.DataError, match=r"rank 0 has shuffle\(seed=0\).*rank 1 has shuffle\(seed=1\)"):
        batches_of(data, seed=rank).for_pipeline()
    with pytest.raises(tl.DataError, match=r"rank 0 has read_jsonl.*rank 2 has read_jsonl"):
        batches_of(data.with_name("edited") if rank > 1 else data).for_pipeline("ends")
    with pytest.raises(tl.DataError, match="rank 0 would take 20 steps and rank 1 7"):
        tl.read_jsonl(data / f"{rank}.jsonl").cache().shard(0, 1).for_pipeline()
    return len(tl.from_iterable(range(5)).shard(tail="uneven").for_pipeline())


def test_an_error_or_other_data_on_one_rank_ends_every_rank(data):
    data.with_name("bad.jsonl").write_text('{"id": 1}\n{"id":\n')
    write_files(data.with_name("edited"), [*ROWS[:-1], ROWS[-1] | {"note": "txet"}], [20, 7, 23])
    assert run_ranks(_failures, 4, data, timeout=60) == [3, 2, 3, 2]


def _slow_first_stage(rank, data):
    tl.Topology.register(tl.Topology(pipeline_rank=rank, pipeline_size=2))
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.3))
    pipe = tl.read_jsonl(data).map(lambda row: time.sleep(0.02) or row).cache()
    if rank == 0:
        len(pipe)  # so it also arrives late
    return len(pipe.for_pipeline()), len(pipe.map(lambda row: time.sleep(0.02) or row).cache().for_pipeline())


def test_waiting_for_a_cache_outlasts_the_jobs_timeout(data):
    assert run_ranks(_slow_first_stage, 2, data) == [(50, 50)] * 2


def _first_stage_dies(rank, store):
    child = os.fork()  # the launcher would take a rank's own death for a failure of the test
    dist.init_process_group("gloo", f"file://{store}", rank=int(child > 0), world_size=2)
    tl.Topology.register(tl.Topology(pipeline_rank=int(child > 0), pipeline_size=2))
    with pytest.raises(tl.WorkerError, match="another rank"):
        tl.from_iterable([1]).map(lambda row: os.kill(os.getpid(), signal.SIGKILL)).for_pipeline()
    return os.waitpid(child, 0)[1]


def test_the_wait_ends_when_the_first_stage_dies(tmp_path):
    assert run_ranks(_first_stage_dies, 1, tmp_path / "store", init=False, timeout=60) == [signal.SIGKILL]


def _separate_hosts(rank, root):
    pipe = tl.read_jsonl(root / f"host-{rank // 2}").cache().pack(6).shuffle().shard().batch(2).for_pipeline()
    return items(pipe), pipe.state_dict()


def test_hosts_with_their_own_files_and_caches_agree(data, tmp_path):
    shutil.copytree(data, tmp_path / "host-0")
    for file in sorted(data.iterdir(), reverse=True):  # other names, times and inodes
        write_jsonl(tmp_path / "host-1" / f"part-{file.name}", []).write_bytes(file.read_bytes())
    caches = [tmp_path / "cache-0", tmp_path / "cache-1"]
    results = run_ranks(_separate_hosts, 4, tmp_path, env=lambda rank: {"TORCH_LOADERS_CACHE": caches[rank // 2]})
    alone = tl.read_jsonl(data).cache().pack(6).shuffle()
    assert [batches for batches, _ in results] == [items(alone.shard(rank, 4).batch(2)) for rank in range(4)]
    assert all(state == results[0][1] for _, state in results)
    assert [len(list(cache.rglob("*.arrow"))) for cache in caches] == [3, 3]


def _builders(rank, data, folders):
    def killed_midway(row):
        if row["id"] == 30 and os.getenv("DOOMED"):
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    pipe = tl.read_jsonl(data).map(killed_midway).cache(folders[rank // 2]).shuffle()
    if rank == 0:  # its own child is the builder that dies, holding a lock and leaving a draft
        if not (child := os.fork()):
            os.environ["DOOMED"] = "1"
            os._exit(len(pipe))
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
    dist.barrier()
    return ids(pipe.shard(0, 1))


def test_every_hosts_cache_is_complete_although_a_builder_was_killed(data, tmp_path):
    orders = run_ranks(_builders, 4, data, [tmp_path / "cache-0", tmp_path / "cache-1"])
    assert orders == [ids(tl.read_jsonl(data).cache().shuffle())] * 4


def test_alone_and_bad_calls(data, monkeypatch):
    pipe = batches_of(data)
    staged = pipe.for_pipeline()
    pipe.set_epoch(2)
    assert staged.epoch == 2 and items(staged)[0] == items(pipe.take(1))[0]
    with pytest.raises(ValueError, match="stages must be one of"):
        pipe.for_pipeline("last")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(tl.LoaderError, match="init_process_group"):
        pipe.for_pipeline()


def test_a_dummy_holds_no_data_and_no_function():
    def secret(rows):
        return rows

    rows = tl.from_iterable([{"input_ids": [1] * n, "extra": [2] * n, "note": "secret"} for n in range(1, 400)])
    mixed = tl.mix({"a": rows.rename(note="text").crop(5).map(secret), "b": rows.skip(3).pad(400)}, {"a": 1, "b": 1})
    for pipe in (mixed.shard(1, 2).batch(2, pad="longest").with_labels().take(9), rows.batch(2).collate(secret)):
        node = pipe._feed.node
        sent = pickle.dumps(dummy_of(node))
        assert b"secret" not in sent and len(sent) < 10_000
        assert pickle.loads(sent).advance(None, 7, 0) == node.advance(None, 7, 0)
