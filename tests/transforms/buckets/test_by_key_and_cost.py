"""`bucket(size=, by=, cost=)`: which rows share a batch, and in what order."""

import contextlib
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import documents, ids, items, plain, write_jsonl
from tests.transforms.bucket_references import bucketed
from tests.transforms.references import check_resumes, loaded, state_after, streamed
from torch_loaders.core.permutation import derive
from torch_loaders.extend import Transform, node_of
from torch_loaders.transforms import steady
from torch_loaders.transforms.buckets import plan

KINDS = {"indexed": lambda pipe: pipe, "stream": streamed}
both_kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
RULES = [
    {"size": 4, "by": "key"},
    {"size": 7, "by": "key", "drop_last": True},
    {"max_tokens": 30, "cost": "seconds"},
    {"max_tokens": 25.5, "cost": "seconds", "by": "key", "size": 6, "drop_last": True},
    {"size": 5, "cost": "seconds"},
]
all_rules = pytest.mark.parametrize("rule", RULES, ids=str)


def table(count=90, seed=0):
    rng = np.random.default_rng(seed)
    keys = rng.choice(4, count, p=[0.6, 0.25, 0.1, 0.05])
    return {"id": np.arange(count), "key": keys, "seconds": rng.uniform(0.5, 10, count)}


def clips(count=90, seed=0):
    return tl.from_arrays(table(count, seed))


def members(pipe, epoch=0):
    pipe.set_epoch(epoch)
    return [plain(batch["id"]) for batch in pipe]


class Noise(Transform):
    seed, writes = 0, ("noise",)

    def __init__(self):
        self.seen = []

    def __call__(self, columns, rngs):
        self.seen += columns["id"].tolist()
        return columns | {"noise": [rng.random() for rng in rngs]}


@both_kinds
@all_rules
@pytest.mark.parametrize(("count", "shuffled"), [(0, True), (1, False), (90, False), (300, True)])
def test_batches_equal_the_reference(kind, rule, count, shuffled, monkeypatch):
    monkeypatch.setattr(plan, "_BLOCK", 64)
    source = kind(clips(count).shuffle(3) if shuffled else clips(count))
    source.set_epoch(2)
    rows, pipe = items(source), source.bucket(**rule)
    key = derive("bucket", 2, *[0] * (kind is streamed)) if shuffled else None
    keys, costs = [row.get(rule.get("by")) for row in rows], "cost" in rule and [row["seconds"] for row in rows]
    options = rule.get("max_tokens"), rule.get("size"), rule.get("drop_last", False), key, kind is not streamed
    expected = [[rows[row]["id"] for row in batch] for batch in bucketed(keys, costs, *options)]
    assert members(pipe, 2) == expected
    assert pipe.counts.get("dropped_rows", 0) == count - sum(map(len, expected))


def test_the_order_and_the_state_never_change():
    pipe = clips(12).shuffle(0).bucket(20, cost="seconds", by="key")
    assert members(pipe, 1) == [[2, 11], [0, 4], [3, 1, 8], [5, 9], [10, 7], [6]]
    assert node_of(pipe).order() == "bucket(20, by='key', cost='seconds') (digest bb8e608f)"


@all_rules
def test_a_shuffle_gives_new_members_in_as_many_batches(rule):
    pipe = clips(3000).shuffle(0).bucket(**rule)
    epochs = [members(pipe, epoch) for epoch in range(3)]
    assert {len(batches) for batches in epochs} == {len(pipe)}
    assert len({frozenset(batch) for batches in epochs for batch in batches}) > 2.8 * len(pipe)
    for batch in pipe.skip(0):
        assert len(set(batch["key"])) == 1 or "by" not in rule
        assert batch["seconds"].max() * len(batch["id"]) <= rule.get("max_tokens", np.inf)


def test_rows_under_a_budget_cost_about_the_same():
    batches = list(clips(5000).shuffle(0).bucket(100, cost="seconds"))
    padded = sum(batch["seconds"].max() * len(batch["id"]) for batch in batches)
    assert sum(batch["seconds"].sum() for batch in batches) > 0.97 * padded > 0.9 * 100 * len(batches)


@pytest.mark.parametrize("cost", [0.1, 1 / 3, 0.7, np.float32(0.1)])
def test_the_budget_holds_in_floats(cost):
    for budget in (0.7, 1, 2.1, 4.9):
        rows = len(tl.from_arrays({"cost": np.full(60, cost)}).bucket(budget, cost="cost")[0]["cost"])
        assert rows * float(cost) <= budget < (rows + 1) * float(cost)


def test_short_batches_and_rare_buckets_stand_anywhere():
    pipe = tl.from_arrays({"id": np.arange(205), "key": np.arange(205) < 3}).shuffle(0).bucket(size=4, by="key")
    places = {2: [], 3: []}
    for epoch in range(60):
        for place, batch in enumerate(members(pipe, epoch)):
            places.get(len(batch), []).append(place * 4 // len(pipe))
    assert all(min(np.bincount(quarters, minlength=4)) >= 7 for quarters in places.values())


@both_kinds
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["a", None, "b", "a", None, "None"], [[0, 3], [1, 4], [2], [5]]),
        ([0.5, np.nan, 0.0, np.nan, -0.0, 0.5], [[0, 5], [1, 3], [2, 4]]),
        ([1, "1", 1.0, b"1", True, None, np.nan, float("nan")], [[0, 2, 4], [1], [3], [5], [6, 7]]),
        ([[2, 3], [3, 2], [2, 3], [2, 2]], [[0, 2], [1], [3]]),
        ([(2, 3), None, [2, 3], np.array([2, 3], np.uint8), (2, 3, 1)], [[0, 2, 3], [1], [4]]),
        ([2**62, -(2**62), 2**62 + 1, 2**62], [[0, 3], [1], [2]]),
        ([np.int8(-100), np.int8(100)] * 150, [list(range(0, 300, 2)), list(range(1, 300, 2))]),
    ],
)
def test_keys_are_equal_by_value(kind, values, expected):
    rows = tl.from_iterable([{"id": number, "key": value} for number, value in enumerate(values)])
    assert members(kind(rows).bucket(size=200, by="key")) == expected


@both_kinds
def test_several_columns_make_a_key(kind):
    rows = tl.from_iterable([{"id": n, "a": n % 2, "b": n // 2 % 2} for n in range(8)])
    assert members(kind(rows).bucket(size=9, by=["a", "b"])) == [[0, 4], [1, 5], [2, 6], [3, 7]]


@both_kinds
def test_tokens_are_the_cost_unless_a_column_is(kind):
    rows = tl.from_iterable([row | {"key": row["id"] % 2} for row in documents(200)]).shuffle(0)
    batches = list(kind(rows).bucket(24, by="key", size=5))
    assert sorted(ids(batches)) == list(range(200))
    assert max(batch["input_ids"].size for batch in batches) == 24
    assert {(len(set(batch["key"])), len(batch["id"]) <= 5) for batch in batches} == {(1, True)}
    masks = [batch["attention_mask"] for batch in kind(rows).bucket(size=4)]
    assert sum(mask.sum() for mask in masks) > 0.95 * sum(mask.size for mask in masks)


BEFORE = {
    "window": lambda pipe: pipe.shuffle(0, window=32),
    "split and where": lambda pipe: pipe.split(a=0.8, b=0.2)["a"].where(lambda c: c["id"] % 5 > 0, "id").shuffle(0),
    "a map after the shuffle": lambda pipe: pipe.shuffle(0).map(lambda row: row | {"key": row["id"] % 3}),
    "renamed": lambda pipe: pipe.rename(key="k").shuffle(0).then(Noise()).rename(k="key"),
    "laps": lambda pipe: pipe.shuffle(0).repeat(3),
    "concat": lambda pipe: tl.concat([pipe.take(20).shuffle(0), pipe.take(0), pipe.skip(20).then(Noise())]).shuffle(1),
    "take": lambda pipe: pipe.shuffle(0).take(50),
    "laps, cut": lambda pipe: pipe.shuffle(0).repeat().take(130),
    "resample": lambda pipe: pipe.then(Noise()).resample("seconds"),
    "reorder": lambda pipe: pipe.reorder(lambda epoch: np.arange(40) + 7 * epoch),
    "uneven shard": lambda pipe: pipe.shuffle(0).shard(1, 2, tail="uneven"),
}


@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_epoch_has_its_own_rows_in_as_many_batches(before, drop_last):
    rows = before(clips())
    pipe = rows.bucket(size=4, by="key", drop_last=drop_last)
    for epoch in range(4):
        rows.set_epoch(epoch), pipe.set_epoch(epoch)
        dropped, batches, due = pipe.counts.get("dropped_rows", 0), list(pipe), Counter(ids(rows))
        assert len(batches) == len(pipe) and abs(len(pipe) - len(rows) / 4) <= 3
        assert {len(set(batch["key"])) for batch in batches} == {1}
        assert {len(batch["id"]) for batch in batches} <= ({4} if drop_last else {1, 2, 3, 4})
        assert Counter(ids(batches)) <= due
        assert pipe.counts.get("dropped_rows", 0) - dropped == len(rows) - len(ids(batches))
        assert drop_last or len(ids(batches)) == len(rows)


def test_too_few_changing_rows_for_full_batches_are_an_error():
    with pytest.raises(tl.DataError, match="10 of them in 4 buckets might fill no batch"):
        len(clips().shuffle(0).take(10).bucket(size=4, by="key", drop_last=True))


def test_the_columns_are_read_once_and_a_random_step_is_not_run_for_them():
    seen, noise = [], Noise()
    rows = clips().shuffle(0).map(lambda row: seen.append(row["id"]) or row).then(noise)
    pipe = rows.bucket(size=4, by="key").shard(0, 1)
    assert not seen
    len(pipe), pipe.state_dict()
    assert sorted(seen) == list(range(90)) and not noise.seen
    for epoch in range(3):
        members(pipe, epoch)
    assert len(seen) == 4 * 90 and len(noise.seen) == 3 * 90


def test_crop_may_come_first():
    rows = tl.from_iterable([row | {"key": row["id"] % 2} for row in documents(30)]).crop(3)
    batches = list(rows.bucket(size=4, by="key"))
    assert sorted(ids(batches)) == list(range(30)) and max(batch["input_ids"].shape[1] for batch in batches) == 3


def test_a_slow_function_is_warned_of_once(monkeypatch):
    monkeypatch.setattr(steady, "_TRIAL_SECONDS", 0), monkeypatch.setattr(steady, "_SLOW_SECONDS", 0)
    pipe = clips(600).map(dict).shuffle(0).bucket(size=64, by="key")
    with pytest.warns(UserWarning, match=r"runs your function on all 600 rows.*cache\(\)") as caught:
        members(pipe, 0), members(pipe, 1)
    assert len(caught) == 1


def test_a_key_that_changes_after_the_plan_is_an_error():
    calls = iter(range(1000))
    pipe = clips(10).map(lambda row: row | {"key": next(calls) // 3}).bucket(size=4, by="key")
    with pytest.raises(tl.DataError, match="row 0: this row's key or cost has changed"):
        list(pipe)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.bucket(), "needs a budget or size="),
        (lambda p: p.bucket(by="key"), "needs a budget or size="),
        (lambda p: p.bucket(size=0, by="key"), "size must be at least 1"),
        (lambda p: p.bucket(size=2, by=len), "by must be the name"),
        (lambda p: p.bucket(size=2, by=[]), "by must be the name"),
        (lambda p: p.bucket(9, cost=len), "cost must be the name"),
        (lambda p: p.bucket(np.nan, cost="seconds"), "finite and more than 0"),
        (lambda p: p.bucket(2.5, by="key"), "max_tokens must be an integer"),
        (lambda p: p.batch(2).bucket(size=2, by="key"), "works on rows"),
        (lambda p: p.shard(0, 2).bucket(size=2, by="key"), r"move bucket\(\) before shard"),
        (lambda p: p.repeat().bucket(size=2, by="key"), r"move it before repeat\(\) or mix"),
        (lambda p: p.random_map(max).bucket(size=2, by="key"), r"move random_map\(max\) after bucket"),
        (lambda p: p.then(Noise()).bucket(9, cost="noise"), r"move then\(Noise\) after bucket"),
        (lambda p: p.then(Noise()).map(dict).bucket(size=2, by="key"), r"move then\(Noise\) after bucket"),
        (lambda p: p.map(dict, on_error="replace").bucket(size=2, by="key"), r"'replace'\) after bucket"),
        (lambda p: tl.zip([p.shuffle(0)]).bucket(size=2, by="key"), "cannot do through zip"),
        (lambda p: p.resample("key").bucket(30, cost="seconds"), "give it size= in place of the budget"),
    ],
)
def test_refused_when_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(clips())


@pytest.mark.parametrize("kind", [lambda pipe: pipe, lambda pipe: pipe.cache().shuffle(0)], ids=["stream", "indexed"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"key": 1, "seconds": 9.25}, "costs 9.25 in column 'seconds', more than the budget of 9"),
        ({"key": 1, "seconds": -1.5}, "finite and at least 0, not -1.5"),
        ({"key": 1, "seconds": np.nan}, "finite and at least 0, not nan"),
        ({"key": 1, "seconds": None}, "must be a number, not None"),
        ({"key": 1, "seconds": "3"}, "must be a number, not '3'"),
        ({"key": {"a": 1}, "seconds": 1.5}, "'key' must hold numbers, text or lists of them, not dict"),
        ({"seconds": 1.5}, "no column 'key'"),
    ],
)
def test_a_bad_row_is_named(kind, bad, message, tmp_path):
    path = write_jsonl(tmp_path / "clips.jsonl", [*[{"key": 1, "seconds": 1.5}] * 300, bad, {"key": 1, "seconds": 0.0}])
    with pytest.raises(tl.DataError, match=f"clips.jsonl, line 301: .*{message}"):
        list(kind(tl.read_jsonl(path)).bucket(9, by="key", cost="seconds"))


@both_kinds
@all_rules
def test_ranks_take_equal_steps_and_what_they_drop_is_counted(kind, rule):
    for epoch in range(3):
        pipes = [kind(clips().shuffle(0)).bucket(**rule).shard(rank, 5) for rank in range(5)]
        found = [members(pipe, epoch) for pipe in pipes]
        rows = list(chain.from_iterable(chain(*found)))
        assert len(set(map(len, found))) == 1 and len(set(rows)) == len(rows)
        assert {pipe.counts.get("dropped_rows", 0) for pipe in pipes} == {90 - len(rows)}


@pytest.mark.parametrize(
    "batched",
    [
        lambda pipe: pipe.bucket(40).shuffle(0),
        lambda pipe: pipe.bucket(40).cache().shuffle(0),
        lambda pipe: pipe.bucket(40).map(len),
        lambda pipe: pipe.batch(9, pad="longest"),
    ],
)
def test_shard_counts_the_rows_of_other_batches(batched):
    rows = tl.from_iterable(documents(61))
    sizes = [len(batch["id"]) for batch in (rows.bucket(40) if "map" in repr(batched(rows)) else batched(rows))]
    pipe = batched(rows).shard(0, 5)
    assert len(list(pipe)) * 5 < len(sizes) and pipe.counts["dropped_rows"] == sum(sizes[len(pipe) * 5 :])


@both_kinds
@pytest.mark.parametrize("rule", RULES[1:4], ids=str)
def test_resumes(kind, rule):
    check_resumes(lambda: kind(clips(50).shuffle(0)).bucket(**rule).repeat(2).shard(1, 2))


@both_kinds
def test_resumes_on_other_ranks(kind):
    def make():
        return kind(clips().shuffle(0)).bucket(size=4, by="key")

    state, whole = state_after(make().shard(0, 2), 3), members(make())
    for rank in range(3):
        assert members(loaded(make().shard(rank, 3), state)) == whole[6 + rank :: 3][: (len(whole) - 6) // 3]


@both_kinds
@pytest.mark.parametrize("change", [{"key": 7}, {"seconds": 1.0001}])
def test_a_state_is_refused_if_a_key_or_a_cost_changed(kind, change):
    def make(change):
        rows = clips().map(lambda row: row | {"seconds": 1.0} | (change if row["id"] == 80 else {}))
        return kind(rows).bucket(9, by="key", cost="seconds")

    with pytest.raises(tl.StateError, match="other keys or costs"):
        list(loaded(make(change), state_after(make({}), 2)))


def test_a_mix_of_bucketed_pipes_keeps_the_promises():
    def make():
        a, b = (clips(40, seed).shuffle(0).bucket(size=4, by="key") for seed in range(2))
        return tl.mix({"a": a, "b": b.shuffle(1)}, {"a": 2, "b": 1}).take(30)

    tl.testing.check_pipe(make)


def test_trace_find_and_advance(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", items(clips()))
    pipe = tl.read_jsonl(path).cache().shuffle(0).bucket(30, cost="seconds", by="key", drop_last=True)
    batches = members(pipe, 1)
    assert [(each.slot, each.line - 1) for each in pipe.trace(3)] == list(enumerate(batches[3]))
    for row in range(0, 90, 4):
        expected = [(step, batch.index(row)) for step, batch in enumerate(batches) if row in batch]
        assert [(each.step, each.slot) for each in pipe.find(path, row + 1, epoch=1)] == expected
    expected = members(pipe.skip(0), 2)[4]
    pipe.set_epoch(2), pipe.advance(4)
    assert plain(next(iter(pipe))["id"]) == expected


@pytest.mark.timeout(60)
def test_workers_give_the_same_batches():
    pipe = clips().shuffle(0).then(Noise(), workers=2).bucket(size=4, by="key")
    expected = items(pipe.skip(0))
    with contextlib.closing(pipe.loader(num_workers=2, timeout=30)) as loader:
        assert items(islice(loader, 99)) == expected


@pytest.mark.parametrize("rule", [*RULES, {"max_tokens": 40}, {"max_tokens": 40, "by": "key"}], ids=str)
def test_peers_fit_the_batch(rule):
    columns = table(1500)
    tokens = [[1] * int(seconds + 1) for seconds in columns["seconds"]]
    rows = tl.from_iterable([row | {"input_ids": tokens[row["id"]]} for row in items(tl.from_arrays(columns))])
    rows = rows if list(rule) == ["max_tokens"] else rows.shuffle(0)
    node, found = node_of(rows.bucket(**rule)), items(rows)
    keys = np.array([row.get(rule.get("by"), 0) for row in found])
    costs = np.array([row.get(rule.get("cost"), len(row["input_ids"]) * ("max_tokens" in rule)) for row in found])
    for batch in range(0, node.length, 11):
        own, peers = [link.row for link in node.links(batch, 0)], node.peers(batch, 0).tolist()
        fitting = np.flatnonzero((keys == keys[own[0]]) & (costs <= costs[own].max())).tolist()
        assert set(own) <= set(peers) <= set(fitting) and len(set(peers)) == len(peers) >= min(len(fitting), 200)
        assert peers == fitting or costs.any()
        made = node.batch_of(node.child.take(np.array(own), 0))
        assert plain(made) == plain(node.take(np.array([batch]), 0).rows()[0])
