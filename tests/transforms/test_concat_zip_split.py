import tracemalloc
from itertools import islice

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import documents, ids, items, plain, write_files
from tests.transforms.references import check_resumes, loaded, numbered, owner, state_after, streamed
from torch_loaders.core.permutation import derive

both_kinds = pytest.mark.parametrize("kind", [lambda pipe: pipe, streamed], ids=["indexed", "stream"])


def files(folder, first, sizes, name="id"):
    return tl.read_jsonl(write_files(folder, [{name: first + row} for row in range(sum(sizes))], sizes))


@both_kinds
def test_concat_runs_one_pipe_after_another(kind):
    def make():
        return tl.concat([numbered(0, 4), numbered(0, 0), kind(numbered(10, 3)), numbered(20, 2)])

    assert ids(make()) == [0, 1, 2, 3, 10, 11, 12, 20, 21]
    assert sorted(ids(make().shuffle())) == ids(make())
    assert len(set(tl.concat([kind(numbered(0, 3))] * 2).random_map(lambda row, rng: rng.random()))) == 6
    check_resumes(lambda: make().shuffle(buffer=4).batch(2))


def test_concat_may_end_in_an_endless_pipe():
    assert ids(tl.concat([numbered(9, 2), numbered(0, 2).repeat()]).take(7)) == [9, 10, 0, 1, 0, 1, 0]
    with pytest.raises(ValueError, match="put it last"):
        tl.concat([numbered(0, 2).repeat(), numbered(0, 2)])


@pytest.mark.parametrize("step", [tl.concat, tl.zip])
def test_a_state_knows_even_a_single_input(step):
    with pytest.raises(tl.StateError, match="other data"):
        loaded(step([numbered(1, 5)]), state_after(step([numbered(0, 5)]), 2))


@pytest.mark.parametrize("boundaries", [False, True])
def test_packing_a_concat_equals_packing_its_rows(boundaries):
    parts = [tl.from_iterable(documents(size, size)).cache() for size in (9, 0, 1, 14)]
    for joined in tl.concat(parts), tl.concat([part.shuffle() for part in parts]), tl.concat(parts).shuffle(window=4):
        expected = items(tl.from_iterable(items(joined)).pack(5, boundaries=boundaries, drop_last=False))
        packed = joined.pack(5, boundaries=boundaries, drop_last=False)
        assert items(packed) == expected
        assert items(packed.reorder(range(len(packed))[::-1])) == expected[::-1]


def test_packing_a_concat_builds_no_index():
    part = tl.from_arrays({"input_ids": np.ones((5000, 2), np.uint8)}).cache()
    packed = tl.concat([part] * 100).pack(16)
    part.pack(16)[0]
    tracemalloc.start()
    try:
        assert len(packed) == 62_500 and plain(packed[40_000]) == {"input_ids": [1] * 16}
        assert tracemalloc.get_traced_memory()[1] < 500_000  # an index would take 4 MB
    finally:
        tracemalloc.stop()


def test_caching_a_concat_reuses_the_parts_of_its_files(tmp_path, cache_folder):
    first, second = files(tmp_path / "a", 0, [2, 3]), files(tmp_path / "b", 10, [4])
    assert len(first.cache()) + len(second.cache()) == 9
    parts = set(cache_folder.rglob("*.arrow"))
    assert ids(tl.concat([second, first]).cache()) == [10, 11, 12, 13, 0, 1, 2, 3, 4]
    assert len(parts) == 3 and set(cache_folder.rglob("*.arrow")) == parts


@both_kinds
def test_zip_joins_dicts_and_makes_tuples_of_the_rest(kind):
    left, right = kind(numbered(0, 9)), numbered(10, 9).rename(id="other")
    assert items(tl.zip([left, right])) == [{"id": row, "other": 10 + row} for row in range(9)]
    assert list(tl.zip([left, tl.from_iterable(range(2)).repeat()]))[2:4] == [({"id": 2}, 0), ({"id": 3}, 1)]
    assert items(tl.zip([left.batch(5), right.batch(5)])) == items(tl.zip([left, right]).batch(5))
    check_resumes(lambda: tl.zip([left, right.shuffle()]).batch(2))
    for other, message in (right.take(8), "take"), (numbered(0, 9), "column 'id'"):
        for pipes in [left, other], [other, left]:
            with pytest.raises(tl.DataError, match=message):
                list(tl.zip(pipes))


def test_streams_under_workers(tmp_path):
    left, right = files(tmp_path / "a", 0, [3, 9, 8]), files(tmp_path / "b", 100, [11, 9], "other")

    def by_workers(pipe):
        return items(pipe.shuffle(buffer=4).loader(num_workers=2, timeout=60))

    assert sorted((row["id"], row["other"]) for row in by_workers(tl.zip([left, right]))) == [
        (row, 100 + row) for row in range(20)
    ]
    assert sorted(ids(by_workers(tl.concat([left, numbered(20, 5)])))) == list(range(25))
    train = left.split(train=0.7, test=0.3)["train"]
    assert sorted(ids(by_workers(train))) == ids(train)


def test_combining_keeps_the_epoch_and_the_delivery():
    pipe = numbered(0, 9).shuffle().prefetch().to_torch()
    pipe.set_epoch(3)
    joined = tl.concat([pipe, numbered(0, 0)])
    assert ids(joined) == ids(pipe) and "prefetch" in repr(joined)
    with pytest.warns(UserWarning, match="finished pipe"):
        tl.concat([loaded(pipe, state_after(pipe, 2))])


@pytest.mark.parametrize("step", [tl.concat, tl.zip])
def test_bad_inputs_are_refused(step):
    rows = numbered(0, 4)
    for pipes, message in ([], "at least one"), (rows, "list of pipes"), ([rows.shard(0, 2)], "before shard"):
        with pytest.raises((ValueError, TypeError), match=message):
            step(pipes)


def test_the_split_never_changes():
    parts = numbered(0, 40).split(seed=1, train=0.8, validation=0.15, test=0.05)
    golden = ([2, 11, 14, 22, 33, 36], [4, 27])
    assert (ids(parts["validation"]), ids(parts["test"])) == golden


@both_kinds
@pytest.mark.parametrize("size", [0, 1, 7, 300])
def test_split_equals_the_reference(kind, size):
    weights = {"train": 70, "none": 0, "validation": 17, "test": 12, "tiny": 1}
    parts = kind(numbered(0, size)).split(seed=5, **{name: weight / 100 for name, weight in weights.items()})
    owners = [
        owner(row, sorted(pair for pair in weights.items() if pair[1]), derive("split", 5)) for row in range(size)
    ]
    assert list(parts) == list(weights)
    for name, part in parts.items():
        found = ids(part)
        assert found == [row for row in range(size) if owners[row][0] == name]
        assert size % 100 or len(found) == size * weights[name] // 100


def test_a_split_of_a_trillion_rows_needs_no_table():
    parts = tl.from_iterable(range(10**12)).split(train=0.999, test=0.001)
    assert len(parts["test"]) == 10**9
    row = parts["test"][-1]
    neighbours = list(parts["train"].skip(len(parts["train"]) - 999))
    assert sorted([row, *neighbours]) == list(range(10**12 - 1000, 10**12))


@both_kinds
def test_parts_resume_and_tell_their_states_apart(kind):
    def part(name, seed=0):
        return kind(numbered(0, 20)).split(seed=seed, a=0.5, b=0.5)[name]

    check_resumes(lambda: part("a").shuffle(buffer=4))
    assert ids(part("a", 1)) != ids(part("a"))
    with pytest.raises(tl.StateError, match="split"):
        loaded(part("b"), state_after(part("a"), 2))
    assert not set(ids(islice(part("a").cache(), 10))) & set(ids(part("b").cache()))


def test_splits_that_could_leak_are_refused():
    rows = numbered(0, 10)
    for pipe, message in [
        (rows.shuffle(), "before shuffle"),
        (rows.random_map(print), "before shuffle"),
        (rows.repeat(2), "split first"),
        (tl.mix({"a": rows}, {"a": 1}).take(30), "split first"),
        (rows.shard(0, 2), "before shard"),
    ]:
        with pytest.raises(ValueError, match=message):
            pipe.split(train=0.9, test=0.1)
    for fractions in {}, {"train": 0.9}, {"train": 90, "test": 10}, {"train": 1.5, "test": -0.5}:
        with pytest.raises(ValueError, match=r"sum to 1|negative"):
            rows.split(**fractions)
