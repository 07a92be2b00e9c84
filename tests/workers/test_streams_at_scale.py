"""Streams of many files: each rank reads only its own, and a resume reads little again."""

import collections
from itertools import islice

import pytest

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import ids, through_json, write_files
from torch_loaders.formats.jsonl import JsonLines

pytestmark = pytest.mark.filterwarnings("ignore:this shuffled pipe ran")


def numbered(folder, sizes):
    """Row r of file f has the id 1000 f + r."""
    rows = [{"id": 1000 * file + row} for file, size in enumerate(sizes) for row in range(size)]
    return write_files(folder / "data", rows, sizes), [row["id"] for row in rows]


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """A function that gives the numbers of the files read, here or in workers, since it was last called."""
    log, read = tmp_path / "opened", JsonLines.read

    def logged(self, file, mark):
        with log.open("a") as lines:
            print(file.path.rpartition("/")[2].partition(".")[0], file=lines)
        return read(self, file, mark)

    def since_last_call():
        numbers = sorted(map(int, log.read_text().split()))
        log.write_text("")
        return numbers

    log.touch()
    monkeypatch.setattr(JsonLines, "read", logged)
    return since_last_call


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_rank_reads_only_its_own_files(num_workers, tmp_path, opened):
    folder, everything = numbered(tmp_path, [5, 9, 0, 7, 3, 8, 6])
    for rank in range(3):
        pipe = tl.read_jsonl(folder).shard(rank, 3, by="file", tail="uneven")
        assert sorted(ids(pipe.loader(num_workers=num_workers))) == [n for n in everything if n // 1000 % 3 == rank]
        assert opened() == list(range(rank, 7, 3))


def test_a_shuffle_deals_the_files_anew_in_each_epoch(tmp_path, opened):
    folder, everything = numbered(tmp_path, [4] * 12)
    deals = []
    for epoch in range(2):
        found, deal = [], []
        for rank in range(3):
            pipe = tl.read_jsonl(folder).shuffle(buffer=6).shard(rank, 3, by="file", tail="uneven")
            pipe.set_epoch(epoch)
            found += ids(pipe)
            deal.append(opened())
        assert sorted(found) == everything
        assert sorted(file for files in deal for file in files) == list(range(12))
        deals.append(deal)
    assert deals[0] != deals[1]


@pytest.mark.parametrize("files, ranks, num_workers", [(1, 3, 0), (2, 3, 2), (3, 2, 2)])
def test_with_fewer_files_than_readers_they_divide_the_rows(files, ranks, num_workers, tmp_path):
    folder, everything = numbered(tmp_path, [31] * files)
    pipes = [tl.read_jsonl(folder).shard(rank, ranks, by="file", tail="uneven") for rank in range(ranks)]
    shares = [ids(pipe.loader(num_workers=num_workers)) for pipe in pipes]
    assert sorted(number for share in shares for number in share) == everything
    if files < ranks:
        assert max(map(len, shares)) - min(map(len, shares)) <= files
    else:
        assert [{number // 1000 for number in share} for share in shares] == [{0, 2}, {1}]


def test_a_finite_stream_by_file_must_accept_unequal_steps(tmp_path):
    with pytest.raises(ValueError, match=r"repeat\(\).*uneven"):
        tl.read_jsonl(tmp_path).shard(by="file")


def test_real_ranks_with_workers_divide_an_endless_stream_and_resume(tmp_path):
    folder, everything = numbered(tmp_path, [10] * 8)

    def train(rank):
        def build():
            return tl.read_jsonl(folder).shuffle(buffer=8).repeat().shard(by="file").batch(5).loader(num_workers=2)

        batches = iter(loader := build())
        first = ids(islice(batches, 3))
        (resumed := build()).load_state_dict(through_json(loader.state_dict()))
        rest = ids(islice(batches, 13))
        assert ids(islice(resumed, 13)) == rest
        return first + rest

    seen = run_ranks(train, 2)
    assert sorted(seen[0][:40] + seen[1][:40]) == everything
    assert collections.Counter(seen[0] + seen[1]) == dict.fromkeys(everything, 2)


def shuffled(folder):
    return tl.read_jsonl(folder).shuffle(seed=3, buffer=16).batch(3)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_shuffle_buffer_survives_a_resume(num_workers, tmp_path):
    folder, everything = numbered(tmp_path, [11, 30, 0, 7, 25])
    loader = shuffled(folder).loader(num_workers=num_workers)
    batches, states = zip(*[(batch, through_json(loader.state_dict())) for batch in loader], strict=True)
    assert sorted(ids(batches)) == everything != ids(batches)
    for step in range(1, len(batches) + 1, 4 if num_workers else 1):
        (resumed := shuffled(folder).loader(num_workers=num_workers)).load_state_dict(states[step - 1])
        assert resumed.state_dict() == states[step - 1]
        assert ids(resumed) == ids(batches[step:])


def test_a_resume_in_mid_buffer_in_a_new_process(tmp_path):
    folder, _ = numbered(tmp_path, [40, 40, 40])
    batches = iter(pipe := shuffled(folder).prefetch())
    list(islice(batches, 8))
    state = through_json(pipe.state_dict())

    def resume(_):
        (again := shuffled(folder)).load_state_dict(state)
        return ids(again)

    assert run_ranks(resume, 1, init=False) == [ids(batches)]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resume_does_not_read_finished_files(shuffle, num_workers, tmp_path, opened):
    folder, _ = numbered(tmp_path, [10] * 20)
    rows = tl.read_jsonl(folder)
    loader = (rows.shuffle(buffer=10) if shuffle else rows).batch(2).loader(num_workers=num_workers)
    batches = iter(loader)
    list(islice(batches, 74))
    state, rest = through_json(loader.state_dict()), ids(batches)
    opened()
    loader.load_state_dict(state)
    assert ids(loader) == rest
    assert opened() == sorted({number // 1000 for number in rest})
    assert len({number // 1000 for number in rest}) == 6


def test_a_streams_state_is_refused_under_other_workers_or_ranks(tmp_path):
    folder, _ = numbered(tmp_path, [10] * 4)

    def build(rank=0, ranks=2, num_workers=2):
        return tl.read_jsonl(folder).repeat().shard(rank, ranks, by="file").loader(num_workers=num_workers)

    next(iter(loader := build()))
    for other, difference in ((build(num_workers=3), "num_workers=2"), (build(0, 4), "size=2")):
        with pytest.raises(tl.StateError, match=difference):
            other.load_state_dict(loader.state_dict())
            next(iter(other))
