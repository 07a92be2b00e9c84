"""A rank that is given another rank's state goes on at the same step."""

from itertools import islice

import pytest

import torch_loaders as tl
from tests.support import ids, through_json, write_files


@pytest.fixture
def files(tmp_path):
    return tl.read_jsonl(write_files(tmp_path, [{"id": number} for number in range(41)], [7, 15, 11, 8]))


def odd(row):
    return row["id"] % 3


PIPES = {
    "by file": lambda files, rank: files.shuffle(0, buffer=4).repeat().shard(rank, 2, by="file"),
    "by file, finite": lambda files, rank: files.shard(rank, 2, by="file", tail="uneven"),
    "filtered share": lambda files, rank: files.repeat().shard(rank, 2).filter(odd),
    "shuffled share": lambda files, rank: files.cache().shard(rank, 2, tail="uneven").shuffle(0),
    "uneven laps": lambda files, rank: files.cache().take(5).shard(rank, 2, tail="uneven").repeat(),
    "uneven laps of a stream": lambda files, rank: files.take(5).shard(rank, 2, tail="uneven").repeat(),
    "mix of shares": lambda files, rank: tl.mix(
        {name: files.shuffle(ord(name)).repeat().shard(rank, 2, by="file") for name in "ab"}, {"a": 1, "b": 2}
    ),
    "indexed mix of shares": lambda files, rank: tl.mix(
        {name: files.cache().shard(rank, 2, tail="uneven").shuffle(ord(name)) for name in "ab"}, {"a": 1, "b": 2}
    ),
}


def loaded(pipe, state):
    pipe.load_state_dict(through_json(state))
    return pipe


def after(pipe, steps):
    list(islice(pipe, steps))
    return pipe.state_dict()


@pytest.mark.parametrize("saver", [0, 1])
@pytest.mark.parametrize("name", PIPES)
def test_three_resumes_from_one_ranks_state(files, name, saver):
    def build(rank):
        pipe = PIPES[name](files, rank).batch(2)
        pipe.set_epoch(3)
        return pipe

    state, seen = build(saver).state_dict(), [[], []]
    for steps in (3, 0, 2, 3):
        pipes = [loaded(PIPES[name](files, rank).batch(2), state) for rank in range(2)]
        for rank, pipe in enumerate(pipes):
            seen[rank] += ids(islice(pipe, steps))
        state = pipes[saver].state_dict(steps=steps if steps == 2 else None)
        saver = 1 - saver
    assert seen == [ids(islice(build(rank), 8)) for rank in range(2)]


def test_only_the_other_rank_replays_and_logs_it(files, caplog):
    state = after(PIPES["by file"](files, 0), 5)
    loaded(PIPES["by file"](files, 0), state)
    assert not caplog.messages
    loaded(PIPES["by file"](files, 1), state)
    assert ["rank 1" in message and "replays its 5 steps" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("laps", [None, 2])
def test_the_end_of_one_ranks_pass_is_the_end_of_all(files, laps):
    pipes = [PIPES["by file, finite"](files, rank) for rank in range(2)]
    pipes = [pipe.repeat(laps) if laps else pipe for pipe in pipes]
    assert len(ids(pipes[0])) < len(ids(pipes[1]))
    assert ids(loaded(pipes[1], pipes[0].state_dict())) == []


def test_uneven_ranks_agree_after_their_last_rows(files):
    pipes = [files.cache().shard(rank, 2, tail="uneven") for rank in range(2)]
    assert after(pipes[0], 99) == after(pipes[1], 99)


def test_a_run_can_be_extended(files):
    state = after(PIPES["by file"](files, 0).take(4), 9)
    assert ids(loaded(PIPES["by file"](files, 1).take(7), state)) == ids(PIPES["by file"](files, 1).take(7))[4:]


def test_other_data_and_other_ranks_are_refused(files):
    state = after(PIPES["by file"](files, 0), 5)
    with pytest.raises(tl.StateError, match=r"seed=0.*seed=1"):
        loaded(files.shuffle(1, buffer=4).repeat().shard(1, 2, by="file"), state)
    with pytest.raises(tl.StateError, match=r"world_size=2.*world_size=3"):
        loaded(files.shuffle(0, buffer=4).repeat().shard(1, 3, by="file"), state)


def test_steps_of_two_sizes_are_not_replayed_as_one(files):
    def build(rank, size):
        return PIPES["by file"](files, rank).batch(size)

    state = after(build(0, 2), 3)
    for changed in (state, after(loaded(build(0, 4), state), 2)):
        with pytest.raises(tl.StateError, match="each rank's own state"):
            loaded(build(1, 4), changed)


def test_uneven_ranks_are_warned_that_they_take_another_ranks_epoch(files):
    first, second = (files.shard(rank, 2, by="file", tail="uneven") for rank in range(2))
    first.set_epoch(1)
    with pytest.warns(UserWarning, match="wait for each other at each epoch's end"):
        second.load_state_dict(first.state_dict())
    assert second.epoch == 1
