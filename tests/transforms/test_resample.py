import random

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import ids, items, write_jsonl
from tests.transforms.bucket_references import drawn
from tests.transforms.references import check_resumes, loaded, numbered, state_after, streamed
from torch_loaders.extend import Transform

WEIGHTS = [0, 3, 0.5, 0, 0, 1, 8, 1e-3, 0]


def weighed():
    return tl.from_arrays({"id": np.arange(len(WEIGHTS)), "weight": WEIGHTS})


def in_epoch(pipe, epoch):
    pipe.set_epoch(epoch)
    return ids(pipe)


def noisy(row, rng):
    return row | {"noise": rng.random()}


class Noise(Transform):
    seed, writes = 0, ("noise",)

    def __call__(self, columns, rngs):
        return columns | {"noise": [rng.random() for rng in rngs]}


@pytest.mark.parametrize("weights", [WEIGHTS, np.array(WEIGHTS), "weight"], ids=["list", "array", "column"])
@pytest.mark.parametrize("size", [None, 0, 200])
def test_draws_equal_the_reference(weights, size):
    pipe = weighed().resample(weights, size, seed=5)
    for epoch in range(3):
        assert in_epoch(pipe, epoch) == drawn(WEIGHTS, len(WEIGHTS) if size is None else size, 5, epoch)


def test_the_draws_never_change():
    assert ids(weighed().resample("weight", 12)) == [6, 2, 6, 6, 6, 1, 1, 6, 6, 6, 6, 6]


def test_rows_are_drawn_as_often_as_by_pythons_own_choices():
    size, shares = 60_000, np.array(WEIGHTS) / sum(WEIGHTS)
    rows = weighed().resample("weight", size).batch(size)[0]["id"]
    slow = random.Random(0).choices(range(9), WEIGHTS, k=size)
    difference = np.bincount(rows, minlength=9) - np.bincount(slow, minlength=9)
    assert (abs(difference) <= 4 * np.sqrt(2 * size * shares * (1 - shares))).all()  # so a weight of 0 is never drawn
    assert np.mean(rows[1:] == rows[:-1]) == pytest.approx((shares**2).sum(), abs=0.01)
    assert rows[:50].tolist() == drawn(WEIGHTS, 50, 0, 0)


def test_huge_and_tiny_weights_keep_their_ratio():
    for scale in (1e308, 5e-324):
        assert ids(numbered(0, 3).resample([scale, 0, scale], 40)) == drawn([1, 0, 1], 40, 0, 0)


def test_the_weights_are_copied():
    weights = np.array([0.0, 1.0])
    pipe = numbered(0, 2).resample(weights)
    weights[:] = 1, 0
    assert ids(pipe) == [1, 1]


@pytest.mark.parametrize(
    "build",
    [
        lambda p: p.resample("weight", 30).random_map(noisy),
        lambda p: p.random_map(noisy).resample(WEIGHTS, 30),
        lambda p: p.random_map(noisy, workers=2).map(dict).resample(WEIGHTS, 30),
        lambda p: p.then(Noise()).rename(weight="w").resample("w", 30),
    ],
)
def test_a_row_drawn_twice_is_augmented_twice(build):
    rows = items(build(weighed()))
    assert ids(rows) == drawn(WEIGHTS, 30, 0, 0) and len({row["noise"] for row in rows}) == 30


def test_a_row_drawn_twice_is_cropped_twice():
    rows = tl.from_iterable([{"input_ids": list(range(1000)), "weight": 1}])
    before, after = items(rows.crop(4).resample("weight", 9)), items(rows.resample("weight", 9).crop(4))
    assert before == after and len({row["input_ids"][0] for row in before}) > 7


@pytest.mark.parametrize(
    "kind", [lambda p: p, lambda p: p.map(dict), lambda p: p.cache()], ids=["list", "map", "cache"]
)
def test_twins_share_no_object(kind):
    row = {"array": np.zeros(2), "tags": ["a"], "more": {"notes": ["b"]}}
    twins = list(kind(tl.from_iterable([row, row])).resample([1, 0], 20))
    for twin in twins:
        twin["array"] += 1
        twin["tags"].append("c"), twin["more"]["notes"].append("d")
    assert items(twins) == [{"array": [1, 1], "tags": ["a", "c"], "more": {"notes": ["b", "d"]}}] * 20


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.resample([1, -1]), "row 1: a weight must be finite and at least 0, not -1"),
        (lambda p: p.resample([1, 1, np.nan]), "row 2: .* not nan"),
        (lambda p: p.resample([np.inf]), "not inf"),
        (lambda p: p.resample([1, None]), "row 1: a weight must be a number, not None"),
        (lambda p: p.resample([0] * 9), "needs a weight above 0"),
        (lambda p: p.resample(np.ones((9, 1))), "one weight for each row"),
        (lambda p: p.resample({"cat": 1}), "one weight for each row"),
        (lambda p: p.resample(WEIGHTS, -1), "size must be at least 0"),
        (lambda p: p.shuffle(0).resample(WEIGHTS), r"remove shuffle\(\)"),
        (lambda p: p.shard(0, 2).resample("weight"), r"before shard\(\)"),
        (lambda p: p.repeat().resample("weight"), "endless"),
        (lambda p: p.batch(2).resample("weight"), "works on rows"),
        (lambda p: streamed(p).resample("weight"), r"add \.cache\(\)"),
        (lambda p: p.random_map(noisy).resample("weight"), "move the random steps after resample"),
        (lambda p: p.map(dict, on_error="replace").resample(WEIGHTS), r"move it after resample\(\)"),
        (lambda p: p.random_map(noisy).take(9).resample(WEIGHTS), "move the random steps after resample"),
    ],
)
def test_refused_when_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(weighed())


@pytest.mark.parametrize("size", [None, 4])
def test_faults_that_need_the_data(size, tmp_path):
    rows = tl.read_jsonl(write_jsonl(tmp_path / "rows.jsonl", [{"a": 1, "b": 0}, {"a": -2, "b": 0}])).cache()
    faults = [("a", r"rows.jsonl, line 2: the weight in column 'a' must be"), ("b", "a weight above 0")]
    for weights, message in [
        *faults,
        ("c", r"no column 'c' \(it has"),
        ([1] * 3, "3 weights, but the pipe has 2 rows"),
    ]:
        with pytest.raises(tl.DataError, match=message):
            list(rows.resample(weights, size))


def test_resumes_and_refuses_other_weights():
    check_resumes(lambda: weighed().random_map(noisy).resample(WEIGHTS).repeat(2).shard(1, 2))
    state = state_after(weighed().resample(WEIGHTS), 3)
    assert ids(loaded(weighed().resample("weight"), state)) == drawn(WEIGHTS, 9, 0, 0)[3:]
    with pytest.raises(tl.StateError, match="other weights"):
        loaded(weighed().resample([*WEIGHTS[:-1], 1e-9]), state)


def test_trace_and_find(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", items(weighed()))
    pipe, rows = tl.read_jsonl(path).cache().resample("weight", 20), drawn(WEIGHTS, 20, 0, 0)
    assert [pipe.trace(step)[0].line - 1 for step in range(20)] == rows
    for row in (0, 1, 6):
        assert [each.step for each in pipe.find(path, row + 1)] == [step for step in range(20) if rows[step] == row]


def test_balanced_classes_in_buckets():
    labels = np.arange(2000) % 10 == 0
    rows = tl.from_arrays({"label": labels, "shape": np.arange(2000) % 3})
    pipe = rows.resample(1 / np.bincount(labels)[labels.astype(int)]).bucket(size=16, by="shape").shard(0, 2)
    for epoch in range(2):
        pipe.set_epoch(epoch)
        assert np.concatenate([batch["label"] for batch in pipe]).mean() == pytest.approx(0.5, abs=0.06)
