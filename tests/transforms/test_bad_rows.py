"""`on_error="replace"` and `"skip"`, where they meet ranks, resumes, batches, splits, caches and workers."""

import logging
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import ids, items, through_json, write_files
from torch_loaders.extend import RowError, Transform
from torch_loaders.testing import check_pipe

COUNT = 120
BAD = set(range(3, COUNT, 10))


def rows(count=COUNT, first=0):
    return tl.from_arrays({"id": np.arange(first, first + count)})


def load(item):
    """Of a row or a batch."""
    if bad := BAD.intersection(np.ravel(item["id"]).tolist()):
        raise OSError(f"cannot read {min(bad)}")
    return item | {"square": item["id"] ** 2}


class Load(Transform):
    writes = ("square", "noise")

    def __init__(self, seed=None, bad=BAD):
        self.seed, self.bad, self.calls = seed, bad, Counter()

    def __call__(self, columns, rngs=None):
        made = {"square": [], "noise": []}
        for index, number in enumerate(columns["id"].tolist()):
            self.calls[number] += 1
            if number in self.bad:
                raise RowError("cannot read", index, made)
            made["square"].append(number**2)
            made["noise"].append(rngs[index].random() if rngs else 0.0)
        return made


def as_rows(pipe):
    found = items(pipe)
    if not isinstance(found[0]["id"], list):
        return found
    return [dict(zip(batch, values, strict=True)) for batch in found for values in zip(*batch.values(), strict=True)]


def in_global_order(build, ranks, state=None):
    pipes = [build(rank, ranks) for rank in range(ranks)]
    for pipe in pipes if state else ():
        pipe.load_state_dict(state)
    return [row for turn in zip(*map(as_rows, pipes), strict=True) for row in turn]


@pytest.fixture
def files(tmp_path):
    return write_files(tmp_path / "data", [{"id": number} for number in range(COUNT)], [50, 70])


ORDERS = {
    "shuffled": lambda: rows().shuffle(1),
    "laps": lambda: rows().shuffle(1).repeat().take(180),
    "skip": lambda: rows().shuffle(1).skip(24),
    "take": lambda: rows().shuffle(1).take(96),
    "window": lambda: rows().shuffle(1, window=16).repeat(2),
    "mix": lambda: tl.mix({"a": rows(60).shuffle(1), "b": rows(60, 60).shuffle(2)}, {"a": 2, "b": 1}).take(144),
    "random map": lambda: rows().shuffle(1).random_map(lambda row, rng: row | {"draw": rng.random()}),
}
LATER = {
    "map": lambda pipe: pipe.map(load, "replace").batch(4),
    "map of batches": lambda pipe: pipe.batch(4).map(load, "replace"),
    "behind a map": lambda pipe: pipe.map(dict).batch(4).map(dict).map(load, "replace"),
    "threads": lambda pipe: pipe.map(dict, workers=2).map(load, "replace", workers=2).batch(4),
    "seeded transform": lambda pipe: pipe.batch(4).then(Load(3), on_error="replace"),
    "transform of batches": lambda pipe: pipe.batch(4).then(Load(), on_error="replace"),
    "random map": lambda pipe: pipe.random_map(lambda x, rng: load(x) | {"r": rng.random()}, on_error="replace"),
}


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("order", ORDERS)
def test_every_layout_and_every_resume_gets_the_same_stand_ins(order, later):
    def build(rank, ranks):
        return LATER[later](ORDERS[order]().shard(rank, ranks))

    expected, due = in_global_order(build, 1), ids(ORDERS[order]())
    assert all(row["square"] == row["id"] ** 2 and row["id"] not in BAD for row in expected)
    assert [row["id"] == number for row, number in zip(expected, due, strict=True)] == [n not in BAD for n in due]
    assert in_global_order(build, 3) == expected
    pipe = build(0, 2)
    used = 2 * len(ids(islice(pipe, 6)))
    assert in_global_order(build, 3, through_json(pipe.state_dict())) == expected[used:]


def test_stand_ins_change_with_the_epoch_and_are_drawn_evenly():
    pipe = rows(10).map(load, "replace")
    drawn = Counter()
    for epoch in range(450):
        pipe.set_epoch(epoch)
        drawn[pipe[3]["id"]] += 1
    assert set(drawn) == set(range(10)) - {3} and 25 < min(drawn.values()) < max(drawn.values()) < 75


@pytest.mark.parametrize(
    "subset",
    [
        lambda pipe: pipe.split(a=0.3, b=0.7)["a"].shuffle(1),
        lambda pipe: pipe.where(lambda columns: columns["id"] < 25, ["id"]).shuffle(1).repeat().take(100),
        lambda pipe: pipe.shuffle(1).take(40),
        lambda pipe: pipe.skip(90),
    ],
)
def test_no_stand_in_comes_from_rows_that_were_held_out(subset):
    kept = ids(subset(rows()))
    assert BAD & set(kept)
    assert set(ids(subset(rows()).shard(0, 1).map(load, "replace"))) == set(kept) - BAD


@pytest.mark.parametrize("subset", [lambda pipe: pipe[20:], lambda pipe: pipe.reorder([3, 4])])
def test_holding_rows_out_after_the_step_warns(subset):
    with pytest.warns(UserWarning, match="may still come as stand-ins"):
        subset(rows().map(load, "replace"))


def test_zipped_rows_are_replaced_together_and_else_it_warns():
    labels = tl.from_arrays({"label": np.arange(COUNT)})
    assert all(row["label"] == row["id"] for row in tl.zip([rows(), labels]).map(load, "replace"))
    with pytest.warns(UserWarning, match="pairs a stand-in"):
        tl.zip([rows().map(load, "replace"), labels])


def test_a_stand_in_comes_from_its_own_source_of_a_mix():
    mix = tl.mix({"a": rows(60), "b": rows(60, 60)}, {"a": 1, "b": 1}).take(240).shard(0, 1)
    assert [number < 60 for number in ids(mix.map(load, "replace"))] == [number < 60 for number in ids(mix)]


def test_a_stand_in_gets_other_draws_than_in_its_own_place():
    found = items(rows().shuffle(1).then(Load(3), on_error="replace"))
    assert len({row["noise"] for row in found}) == COUNT


@pytest.mark.parametrize("batch", [lambda pipe: pipe, lambda pipe: pipe.batch(30)])
def test_good_rows_are_not_made_twice(batch):
    transform = Load()
    found = Counter(ids(batch(rows()).then(transform, on_error="replace")))
    stand_ins = {number for number in found if found[number] > 1}
    assert {transform.calls[number] for number in found.keys() - stand_ins} == {1}


class Sized(Load):
    alike = ("size",)


def test_a_stand_in_shares_the_columns_that_set_its_treatment():
    sizes = np.array([[number % 3, 7] for number in range(COUNT)])
    sizes[13] = 9  # alone in its bucket
    pipe = tl.from_arrays({"id": np.arange(COUNT), "size": sizes}).then(Sized(), on_error="replace")
    found = items(pipe)
    assert [row["size"] for row in found] == sizes.tolist()
    assert [row["id"] % 3 for row in found[:13] + found[14:]] == [n % 3 for n in range(COUNT) if n != 13]


@pytest.mark.parametrize("later", ["map", "map of batches", "transform of batches"])
def test_with_a_masked_tail_each_good_row_counts_once(later):
    data = tl.from_arrays({"id": np.arange(101)[::-1], "labels": np.arange(101)[::-1]}).shuffle(2)
    found = [row for rank in range(7) for row in as_rows(LATER[later](data.shard(rank, 7, tail="mask")))]
    assert sorted(row["id"] for row in found if row["valid"]) == sorted(set(range(101)) - BAD)
    assert all(row["labels"] == (row["id"] if row["valid"] else -100) for row in found)


def backwards(batch):
    return {name: column[::-1] for name, column in batch.items()}


@pytest.mark.parametrize(
    "batches",
    [lambda pipe: pipe.shard(0, 1, tail="mask").batch(8), lambda pipe: pipe.batch(8).shard(0, 1, tail="mask")],
)
@pytest.mark.parametrize(
    "later",
    [
        lambda pipe: pipe.then(Load(1), on_error="replace").map(backwards),
        lambda pipe: pipe.map(backwards).then(Load(), on_error="replace"),
        lambda pipe: pipe.map(lambda batch: backwards(load(batch)), "replace"),
    ],
)
def test_a_function_may_reorder_the_rows_of_a_batch(batches, later):
    found = as_rows(later(batches(rows())))
    assert sorted(row["id"] for row in found if row["valid"]) == sorted(set(range(COUNT)) - BAD)
    assert len(found) == COUNT and all(row["square"] == row["id"] ** 2 for row in found)


def test_a_filler_beside_a_failed_row_carries_no_loss():
    def relabel(row):
        return {"id": load(row)["id"], "labels": 5}

    for rank in range(8):
        found = items(rows(8 * 4 + 1).shard(rank, 8, tail="mask").map(relabel, "replace"))
        assert (found[-1]["labels"] == -100) == (rank > 0)


@pytest.mark.parametrize("later", ["map", "map of batches", "threads", "transform of batches"])
def test_the_log_the_counts_and_the_trace_name_both_rows(later, files, caplog):
    pipe = LATER[later](tl.read_jsonl(files).cache().shuffle(1).shard(0, 1))
    due = ids(tl.read_jsonl(files).cache().shuffle(1))

    def place(number):
        return f"{files / f'{int(number >= 50)}.jsonl'}, line {number + 1 - 50 * (number >= 50)}"

    traced = pipe.trace(range(len(pipe)))
    assert not pipe.counts and not caplog.messages
    with caplog.at_level(logging.INFO, "torch_loaders"):
        found = ids(pipe)
    assert [f"{each.file}, line {each.line}" for each in traced] == list(map(place, found))
    assert [each.replaces for each in traced] == [place(number) if number in BAD else None for number in due]
    assert "replaces" in repr(pipe.trace(due.index(3) // 4))
    swaps = [f"replaced {place(bad)} by {place(good)}" for bad, good in zip(due, found, strict=True) if bad != good]
    assert sorted(text.split(":")[0] for text in caplog.messages if text.startswith("replaced")) == sorted(swaps)
    pipe.set_epoch(1)
    ids(pipe)
    assert pipe.counts == {"replaced_rows": len(BAD)}
    assert not pipe.find(files / "0.jsonl", 4) and "fails" in repr(pipe.find(files / "0.jsonl", 4))


@pytest.mark.parametrize(
    ("build", "on_error"),
    [
        (lambda files: tl.read_jsonl(files).flat_map(lambda row: [row, row]), "skip"),
        (lambda files: tl.read_jsonl(files).flat_map(lambda row: [row, row]).cache().shuffle(1), "skip"),
        (lambda files: tl.read_jsonl(files).flat_map(lambda row: [row, row]).cache().shuffle(1), "replace"),
        (lambda files: tl.concat([rows(), rows(COUNT + 1)]).shuffle(1), "replace"),
    ],
)
def test_bad_rows_of_one_line_or_number_are_counted_apart(build, on_error, files):
    pipe = build(files).map(load, on_error)
    for epoch in range(2):
        pipe.set_epoch(epoch)
        ids(pipe)
        assert sum(pipe.counts.values()) == 2 * len(BAD)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("on_error", ["replace", "skip"])
@pytest.mark.parametrize("where", ["map", "prefetch", "loader"])
def test_processes_give_the_same_rows_and_counts(on_error, where):
    pipe = rows().shuffle(1).map(load, on_error, workers=2 * (where == "map"), processes=where == "map")
    ahead = {"map": pipe, "prefetch": pipe.prefetch(workers=2, processes=True), "loader": pipe.loader(num_workers=2)}
    found, expected = ids(ahead[where]), ids(rows().shuffle(1).map(load, on_error))
    assert found == expected or (where == "loader" and on_error == "skip" and sorted(found) == sorted(expected))
    assert pipe.counts == {{"replace": "replaced_rows", "skip": "skipped_rows"}[on_error]: len(BAD)}


@pytest.mark.parametrize(
    ("build", "on_error"),
    [
        (lambda files, how: tl.read_jsonl(files).cache().shuffle(1).shard(0, 1).map(load, how).batch(2), "replace"),
        (lambda files, how: tl.read_jsonl(files).shuffle(1, buffer=40).map(load, how).shard(0, 1).batch(2), "skip"),
    ],
)
def test_a_run_that_a_bad_row_stopped_goes_on_from_its_state(build, on_error, files):
    stopped, seen = build(files, "raise"), []
    with pytest.raises(OSError, match="cannot read"):
        for batch in stopped:
            seen += batch["id"].tolist()
    resumed = build(files, on_error)
    resumed.load_state_dict(through_json(stopped.state_dict()))
    assert seen and seen + ids(resumed) == ids(build(files, on_error))


@pytest.mark.parametrize("on_error", ["replace", "skip"])
def test_too_many_failures_are_an_error_however_late_they_begin(on_error):
    def late(number):
        return 1 / int(number < 5000 or number % 2)

    pipe = tl.from_iterable(range(7000))
    seen = []
    with pytest.raises(tl.DataError, match=r"too many rows fail in map\(late.*25. of the last 1000.*ZeroDivisionError"):
        seen.extend(pipe.map(late, on_error))
    assert 5000 < len(seen) <= 5500
    assert len(list(pipe.map(late, on_error, max_failed=0.6))) == {"replace": 7000, "skip": 6000}[on_error]


@pytest.mark.parametrize("count", [1, 5, 500])
def test_a_function_that_always_fails_is_an_error_at_once(count):
    with pytest.raises(tl.DataError, match=r"too many rows fail.*row 0: KeyError: 'image'"):
        next(iter(rows(count).map(lambda row: row["image"], "replace")))


def test_a_batch_that_fails_only_as_a_whole_is_an_error():
    with pytest.raises(tl.DataError, match="no row of the batch fails alone"):
        next(iter(rows().batch(4).map(lambda batch: batch["id"].item(), "replace")))


@pytest.mark.parametrize("on_error", ["replace", "skip"])
def test_a_fault_of_a_transform_itself_is_no_bad_row(on_error):
    with pytest.raises(KeyError, match="id"):
        list(rows().rename(id="number").then(Load(), on_error=on_error))


def test_skipping_keeps_the_rest_and_can_be_cached(files, caplog):
    pipe = tl.read_jsonl(files).map(load, "skip")
    good = [number for number in range(COUNT) if number not in BAD]
    assert ids(pipe) == ids(pipe) == good and pipe.counts == {"skipped_rows": len(BAD)}
    assert f"skipped {files / '0.jsonl'}, line 4: OSError: cannot read 3" in caplog.text
    for _ in range(2):
        cached = tl.read_jsonl(files).map(load, "skip").cache()
        assert ids(cached) == good and cached.trace(3)[0].line == 5 and cached.counts == {"skipped_rows": len(BAD)}
    with pytest.raises(OSError, match="cannot read"):
        len(tl.read_jsonl(files).map(load).cache())


def test_checking_a_cache_counts_and_logs_nothing_again(files, caplog):
    def cached(*names):
        kept = tl.read_jsonl([files / name for name in names]).where(lambda rows: rows["id"] % 4 > 0, ["id"])
        return kept.map(load, "skip").map_batches(dict, batch_size=64).cache()

    len(cached("0.jsonl"))
    pipe = cached("0.jsonl", "1.jsonl")
    assert len(pipe) == 78 and pipe.counts == {"filtered_rows": 30, "skipped_rows": 12}
    caplog.clear()
    reopened = cached("0.jsonl", "1.jsonl")
    assert len(reopened) == 78 and reopened.counts == pipe.counts and not caplog.messages


@pytest.mark.parametrize(
    "build",
    [
        lambda files: tl.read_jsonl(files).map(load, "skip").shuffle(1, buffer=16).batch(4),
        lambda files: tl.read_jsonl(files).shuffle(1, buffer=16).then(Load(1), on_error="skip").batch(5),
        lambda files: tl.read_jsonl(files).cache().shuffle(1).map(load, "replace").batch(4),
    ],
)
def test_they_keep_the_promises(build, files):
    check_pipe(lambda: build(files))


@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: rows().filter(bool).map(load, "replace"), 'on_error="skip" before shard'),
        (lambda: rows().shard(0, 2).map(load, "skip"), 'use on_error="replace"'),
        (lambda: rows().batch(2).map(load, "skip"), "move it before batch"),
        (lambda: rows().map(load, "replace").cache(), 'on_error="skip"'),
        (lambda: rows().map(load, "replace").shard(0, 2, tail="mask"), "move shard"),
        (lambda: rows().batch(2).batch(2).map(load, "replace"), "batches of batches"),
        (lambda: rows().map(load, "ignore"), "'replace', 'skip'"),
        (lambda: rows().map(load, "skip", max_failed=25), "share of the rows"),
    ],
)
def test_what_would_break_a_promise_is_refused(build, remedy):
    with pytest.raises(ValueError, match=remedy):
        build()


@pytest.mark.parametrize("options", [{"size": 1}, {"size": 8}, {"size": 8, "pad": "longest"}])
@pytest.mark.parametrize("indexed", [False, True])
def test_none_from_a_function_is_an_error_at_batch(options, indexed, files):
    source = tl.read_jsonl(files).cache() if indexed else tl.read_jsonl(files)
    pipe = source.map(lambda row: None if row["id"] == 3 else {"input_ids": [row["id"]]})
    with pytest.raises(tl.DataError, match=r"0.jsonl, line 4: a function returned None.*on_error"):
        list(pipe.batch(**options))
    assert next(iter(pipe.batch(8).collate(lambda some: sum(row is None for row in some)))) == 1


def test_none_in_the_data_itself_is_batched_as_ever():
    assert tl.from_iterable(["a", None]).batch(2)[0] == ["a", None]
