"""A cache over a stream notes only a line or a row's number. `trace` must still find the file and the line."""

import json
import random

import pytest

import torch_loaders as tl
from tests.inspection.corpus import raw_row, write_documents
from tests.inspection.test_trace import assert_all_explained
from tests.support import plain
from torch_loaders.cache.disk import dump_checked, load_checked


def some(row):
    return row["id"] % 5 != 0


STEPS = {
    "filter": lambda pipe, other: pipe.filter(some),
    "map": lambda pipe, other: pipe.map(dict),
    "apply": lambda pipe, other: pipe.apply(iter),
    "take": lambda pipe, other: pipe.take(50),
    "skip": lambda pipe, other: pipe.skip(3),
    "split": lambda pipe, other: pipe.split(a=0.8, b=0.2)["a"],
    "repeat": lambda pipe, other: pipe.repeat(2),
    "cache": lambda pipe, other: pipe.cache(),
    "reorder": lambda pipe, other: (cached := pipe.cache()).reorder(range(len(cached))[::-1]),
    "concat": lambda pipe, other: tl.concat([other.skip(2), pipe]),
    "concat, take": lambda pipe, other: tl.concat([other.take(9).filter(some), pipe]).take(45),
    "mix": lambda pipe, other: tl.mix({"a": pipe, "b": other}, {"a": 2, "b": 1}).take(50),
    "shard": lambda pipe, other: pipe.shard(1, 2, tail="uneven"),
}


@pytest.fixture
def sources(tmp_path):
    folders = write_documents(tmp_path / "a"), write_documents(tmp_path / "b", 30, seed=1, first_token=10_000)
    return [tl.read_jsonl(folder).cache() for folder in folders]


def assert_true_lines(pipe, said=None):
    assert len(pipe)
    trace = pipe.trace(range(len(pipe)))
    assert all(each.file for each in trace), said
    assert [raw_row(each.file, each.line) for each in trace] == plain(list(pipe)), said
    assert [each.stop - each.start for each in trace] == [len(row["input_ids"]) for row in pipe], said


@pytest.mark.parametrize("name", STEPS)
def test_each_step_before_and_after_a_filter(name, sources):
    docs, other = sources
    for pipe in (STEPS[name](docs, other).filter(some).cache(), STEPS[name](docs.filter(some), other).cache()):
        assert_true_lines(pipe)
        assert_true_lines(pipe.skip(1).filter(some).cache())
        assert_true_lines(pipe.filter(some).cache().filter(some).cache())


def test_random_compositions(sources):
    tried = 0
    for seed in range(80):
        pipe, names = sources[0], random.Random(seed).choices(list(STEPS), k=2 + seed % 4)
        try:
            for name in names:
                pipe = STEPS[name](pipe, sources[1])
            pipe = pipe.filter(some).cache()
        except ValueError:  # a composition that is refused
            continue
        assert_true_lines(pipe, names)
        tried += 1
    assert tried > 40


def test_packed_rows_keep_their_ranges_through_two_filters(sources):
    pipe = sources[0].pack(16).filter(bool).cache().filter(lambda row: row["input_ids"][0] % 2).cache()
    assert_all_explained(pipe.batch(2))


def test_an_error_names_the_true_line(sources):
    pipe = sources[0].skip(7).filter(some).cache().filter(some).cache()
    (first,) = pipe.trace(0)
    with pytest.raises(tl.DataError, match=f"{first.file}, line {first.line}:"):
        pipe.select("absent")[0]


def test_another_rank_of_a_shard_behind_the_cache(sources):
    def pipe(rank):
        return sources[0].shard(rank, 4, tail="uneven").filter(some).cache()

    assert pipe(1).trace(2, rank=3) == pipe(3).trace(2) != pipe(1).trace(2)


def test_a_saved_folder_says_whether_its_rows_were_joined(sources, tmp_path):
    def rewrite(folder, change):
        path = folder / "torch_loaders.json"
        path.write_bytes(dump_checked(change(load_checked(path.read_bytes()))))

    sources[0].pack(16).save(tmp_path / "packed")
    tl.load(tmp_path / "packed").save(tmp_path / "again")
    sources[0].pad(12).save(tmp_path / "padded")
    assert tl.load(tmp_path / "again").trace(3)[0].start is None
    assert tl.load(tmp_path / "padded").trace(3)[0].stop == 12
    rewrite(tmp_path / "packed", lambda manifest: {**manifest, "format": 1, "reshaped": None})
    rewrite(tmp_path / "padded", lambda manifest: json.loads(json.dumps(manifest).replace("pad(12", "pack(12")))
    assert tl.load(tmp_path / "packed").trace(3)[0].start is None
    assert tl.load(tmp_path / "padded").trace(3)[0].stop == 12
