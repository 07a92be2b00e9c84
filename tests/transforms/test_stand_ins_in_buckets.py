"""After `bucket`, a stand-in comes from the failed row's own bucket, and breaks no budget."""

from itertools import islice

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import items, through_json
from tests.transforms.test_bad_rows import BAD, COUNT, Load, Sized, load
from torch_loaders.testing import check_pipe

NUMBERS = np.arange(COUNT)
LENGTHS = 1 + NUMBERS * 7 % 13
LOADS = {
    "map": lambda pipe: pipe.map(load, "replace"),
    "transform": lambda pipe: pipe.then(Load(1), on_error="replace"),
    "in workers": lambda pipe: pipe.then(Load(1), on_error="replace", workers=2),
    "twice": lambda pipe: pipe.then(Load(bad={3, 13, 23}), on_error="replace").then(Load(1), on_error="replace"),
}
BUCKETS = {
    "key": lambda pipe: pipe.shuffle(1).bucket(size=5, by="kind"),
    "cost": lambda pipe: pipe.shuffle(1).bucket(30, cost="duration"),
    "tokens": lambda pipe: pipe.bucket(30).shuffle(1),
    "laps": lambda pipe: pipe.shuffle(1).bucket(size=5, by="kind").repeat().take(60),
}


def clips(kinds=NUMBERS % 4):
    tokens = [[int(number)] * length for number, length in zip(NUMBERS, LENGTHS, strict=True)]
    return tl.from_arrays({"id": NUMBERS, "kind": kinds, "duration": LENGTHS / 2, "input_ids": tokens})


@pytest.mark.parametrize("how", LOADS)
@pytest.mark.parametrize("buckets", BUCKETS)
def test_batches_keep_their_key_and_budget_on_every_layout(buckets, how):
    def on(ranks, state=None):
        pipes = [LOADS[how](BUCKETS[buckets](clips()).shard(rank, ranks, tail="uneven")) for rank in range(ranks)]
        for pipe in pipes if state else ():
            pipe.load_state_dict(state)
        each = list(map(items, pipes))
        return [each[step % ranks][step // ranks] for step in range(sum(map(len, each)))]

    found = on(1)
    for batch, due in zip(found, items(BUCKETS[buckets](clips())), strict=True):
        numbers = np.array(batch["id"])
        assert [new == old for new, old in zip(batch["id"], due["id"], strict=True)] == [
            n not in BAD for n in due["id"]
        ]
        assert not BAD & set(batch["id"]) and batch["square"] == (numbers**2).tolist()
        assert np.array_equal(np.array(batch["input_ids"]), numbers[:, None] * batch["attention_mask"])
        assert np.sum(batch["attention_mask"], axis=1).tolist() == LENGTHS[numbers].tolist()
        if buckets in ("key", "laps"):
            assert batch["kind"] == due["kind"]
        else:
            assert max(batch["duration"]) <= max(due["duration"])
    assert on(3) == found
    pipe = LOADS[how](BUCKETS[buckets](clips()).shard(0, 2, tail="uneven"))
    list(islice(pipe, 3))
    assert on(3, through_json(pipe.state_dict())) == found[6:]


@pytest.mark.parametrize("how", ["map", "transform"])
def test_a_bucket_without_a_good_row_gives_way_to_another_batch(how):
    kinds = np.where(np.isin(NUMBERS, [3, 13]), 9, NUMBERS % 4)
    planned = clips(kinds).shuffle(1).bucket(size=5, by="kind").shard(0, 1)
    pipe = LOADS[how](planned)
    found = items(pipe)
    assert len(found) == len(planned) and pipe.counts == {"replaced_rows": len(BAD)}
    assert all(len(set(batch["kind"])) == 1 and batch["kind"] == kinds[batch["id"]].tolist() for batch in found)
    step = next(step for step, batch in enumerate(planned) if 9 in batch["kind"])
    assert [each.row for each in pipe.trace(step)] == found[step]["id"]


def test_a_transform_before_bucket_is_not_run_for_the_plan():
    transform = Sized(1)
    sized = tl.from_arrays({"id": NUMBERS, "size": np.stack([NUMBERS % 3, NUMBERS % 2], axis=1)})
    pipe = sized.then(transform, on_error="replace").shuffle(1).bucket(size=4, by="size")
    assert len(pipe) == COUNT // 4 and not transform.calls
    for batch in items(pipe):
        assert batch["size"] == [[number % 3, number % 2] for number in batch["id"]] == batch["size"][:1] * 4


@pytest.mark.parametrize(
    "later", [lambda pipe: pipe.bucket(size=4, by="kind"), lambda pipe: pipe.resample(NUMBERS % 2)]
)
def test_a_plan_that_stand_ins_would_upset_is_refused(later):
    with pytest.raises(ValueError, match="move"):
        later(clips().then(Load(), on_error="replace"))


@pytest.mark.parametrize("how", LOADS)
def test_with_a_masked_tail_each_good_row_counts_once(how):
    batches = clips(np.where(NUMBERS == 3, 9, NUMBERS % 4)).bucket(size=7, by="kind")
    found = [batch for rank in range(4) for batch in LOADS[how](batches.shard(rank, 4, tail="mask"))]
    assert sorted(np.concatenate([batch["id"][batch["valid"]] for batch in found])) == sorted(set(NUMBERS) - BAD)


def test_a_batch_gets_no_row_twice_while_its_bucket_has_others():
    pipe = LOADS["transform"](BUCKETS["key"](clips(NUMBERS % 11)))
    for epoch in range(5):
        pipe.set_epoch(epoch)
        assert all(len(set(batch["id"])) == len(batch["id"]) for batch in items(pipe))


@pytest.mark.parametrize("subset", [lambda pipe: pipe.split(a=0.5, b=0.5)["a"], lambda pipe: pipe.skip(5)])
@pytest.mark.parametrize("batches", [lambda pipe: pipe.batch(4), lambda pipe: pipe.bucket(size=4, by="kind")])
def test_batches_that_were_held_out_give_no_stand_ins(batches, subset):
    with pytest.raises(ValueError, match="hold rows out before"):
        LOADS["map"](subset(batches(clips())).shuffle(1).shard(0, 2))


@pytest.mark.parametrize("source", [lambda pipe: pipe, lambda pipe: pipe.filter(bool)], ids=["indexed", "stream"])
def test_skipping_shortens_a_buckets_batches(source):
    def batches():
        return source(clips(np.where(NUMBERS == 3, 9, NUMBERS % 4))).shuffle(1).bucket(size=5, by="kind")

    pipe = batches().then(Load(1), on_error="skip")
    expected = [[number for number in batch["id"] if number not in BAD] for batch in items(batches())]
    assert [] in expected and [batch["id"] for batch in items(pipe)] == list(filter(None, expected))
    assert pipe.counts == {"skipped_rows": len(BAD)}
    check_pipe(lambda: batches().then(Load(1), on_error="skip"))
