import pytest
import torch

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.sagemaker.job import job
from tests.support import ids, write_files
from torch_loaders import smp

ROWS = [{"id": number} for number in range(40)]


def enter(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_a_channels_files(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="set SM_CHANNEL_TRAIN"):
        tl.sagemaker.channel("train")
    write_files(tmp_path, ROWS[:11], [1] * 11)
    (tmp_path / "notes.txt").write_text("{}")
    enter(monkeypatch, job({"train-set": (tmp_path, "ShardedByS3Key")}, hosts=1))
    channel = tl.sagemaker.channel("train-set")
    assert not channel.divided  # one host has it all
    assert channel.files("*.jsonl") == [str(tmp_path / f"{number}.jsonl") for number in range(11)]
    assert len(channel.files()) == len(list(channel.shard(tl.read_jsonl(channel)))) == 12
    with pytest.raises(ValueError, match=r"no channel 'test': it has .*train-set"):
        tl.sagemaker.channel("test")
    enter(monkeypatch, job({"train": (tmp_path, "FullyReplicated")}, mode="Pipe"))
    with pytest.raises(ValueError, match="Pipe mode"):
        tl.sagemaker.channel("train")
    monkeypatch.setenv("SM_INPUT_DATA_CONFIG", "[1]")
    with pytest.raises(tl.LoaderError, match="SM_INPUT_DATA_CONFIG"):
        tl.sagemaker.channel("train")


def _two_hosts(rank, checkpoints):
    train, test = tl.sagemaker.channel("train"), tl.sagemaker.channel("test")
    with pytest.raises(ValueError, match=r"divided among the hosts already.*channel\('train'\)\.shard"):
        tl.read_jsonl(train.files()).cache().shard()
    with pytest.raises(TypeError, match=r"\.cache\(\)"):
        train.shard(tl.read_jsonl(train))
    empty = tl.sagemaker.channel("few")
    with pytest.raises(tl.DataError, match="holds no files"):
        empty.shard(tl.read_jsonl(empty).cache())

    def build(channel):
        return channel.shard(tl.read_jsonl(channel).cache().shuffle()).batch(2, drop_last=True).for_pipeline()

    found = {"endless": ids(train.shard(tl.read_jsonl(train).repeat()).take(4))}
    for channel in (train, test):
        pipe, resumed = build(channel), build(channel)
        found[channel.name] = ids(pipe)
        next(iter(pipe))
        tl.sagemaker.save_state(pipe, channel.name, checkpoints)
        torch.distributed.barrier()
        tl.sagemaker.load_state(resumed, channel.name, checkpoints)
        assert ids(resumed) == found[channel.name][2:]

    smp.init({"partitions": 2, "ddp": True})
    found["stages"] = ids(build(train))
    smp.init({"partitions": 2, "ddp": True, "placement_strategy": "spread"})
    with pytest.raises(ValueError, match="on different hosts"):
        build(train)
    return found


def test_divided_and_replicated_channels_on_two_hosts(tmp_path):
    shares = [write_files(tmp_path / "1", ROWS[:13], [6, 7]), write_files(tmp_path / "2", ROWS[13:], [27])]
    whole, checkpoints = write_files(tmp_path / "whole", ROWS, [40]), tmp_path / "checkpoints"
    (tmp_path / "empty").mkdir()
    before = {folder: sorted(folder.rglob("*")) for folder in [*shares, whole]}

    def variables(rank):
        host = rank // 2
        channels = {
            "train": (shares[host], "ShardedByS3Key"),
            "few": ([shares[0], tmp_path / "empty"][host], "ShardedByS3Key"),
            "test": (whole, "FullyReplicated"),
        }
        return job(channels, host + 1)

    results = run_ranks(_two_hosts, 4, checkpoints, env=variables)
    train = [result["train"] for result in results]
    assert list(map(len, train)) == [6] * 4 and len({number for rows in train for number in rows}) == 24
    assert max(train[0] + train[1]) < 13 <= min(train[2] + train[3])
    assert sorted(number for result in results for number in result["test"]) == list(range(40))
    assert [result["endless"] for result in results] == [list(range(first, first + 8, 2)) for first in (0, 1, 13, 14)]
    assert [(len(result["stages"]), any(result["stages"])) for result in results] == [(12, True), (12, False)] * 2
    assert before == {folder: sorted(folder.rglob("*")) for folder in before}  # no cache went into a channel

    alone = tl.read_jsonl(whole).cache().shuffle()
    order = ids(alone)
    tl.sagemaker.load_state(alone, "test", checkpoints)  # saved by four ranks
    assert ids(alone) == order[8:]
    with pytest.raises(tl.StateError, match="each had a state of their own"):
        tl.sagemaker.load_state(alone, "train", checkpoints)


def test_states_of_an_earlier_larger_job_are_not_mistaken(tmp_path):
    pipe = tl.from_iterable(ROWS)
    for size, steps in ((3, 1), (2, 5)):
        pipe.load_state_dict(tl.from_iterable(ROWS).state_dict(steps))
        for rank in range(size):
            tl.Topology.register(tl.Topology(data_rank=rank, data_size=size))
            tl.sagemaker.save_state(pipe, "latest", tmp_path)
    tl.Topology.register(tl.Topology(data_rank=2, data_size=3))
    resumed = tl.from_iterable(ROWS).shard(0, 1)
    tl.sagemaker.load_state(resumed, "latest", tmp_path)
    assert ids(resumed)[0] == 5


def test_bad_states(tmp_path):
    pipe = tl.from_iterable(ROWS)
    with pytest.raises(tl.StateError, match=r"loader-7.rank-0\.json: no such file"):
        tl.sagemaker.load_state(pipe, 7, tmp_path)
    tl.sagemaker.save_state(pipe, 7, tmp_path)
    (tmp_path / "loader-7/rank-0.json").write_text("{")
    with pytest.raises(tl.StateError, match="damaged"):
        tl.sagemaker.load_state(pipe, 7, tmp_path)
    with pytest.raises(ValueError, match="tag"):
        tl.sagemaker.save_state(pipe, "a/b", tmp_path)
