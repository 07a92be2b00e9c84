from itertools import islice

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import documents, items
from tests.transforms.references import loaded


def everything(weights):
    parts = tl.from_iterable(documents(60)).split(a=0.5, b=0.5)
    fitted = tl.concat([parts["a"], tl.from_iterable(documents(9, 1))]).pack(8, method="fit").shuffle()
    return tl.mix({"a": fitted, "b": parts["b"].shuffle().pack(8, boundaries=True)}, weights).with_labels()


def train(rank, weights, size, state):
    pipe = everything(weights).shard().batch(size)
    batches = items(islice(loaded(pipe, state) if state else pipe, 5))
    buckets = tl.from_iterable(documents(60)).bucket(30).shuffle().shard()
    return [row for batch in batches for row in batch["input_ids"]], pipe.state_dict(), len(list(buckets))


def test_real_ranks_resume_on_another_world_size_with_other_weights():
    before, after = {"a": 1, "b": 1}, {"a": 1, "b": 4}
    first = run_ranks(train, 3, before, 2, None)
    second = run_ranks(train, 2, after, 3, first[2][1])
    found = []
    for results in first, second:
        rows, states, steps = zip(*results, strict=True)
        assert all(state == states[0] for state in states) and len(set(steps)) == 1
        found += [row for turn in zip(*rows, strict=True) for row in turn]
    assert found == [row["input_ids"] for row in items(everything([(0, before), (30, after)]).take(60))]


def test_a_spawned_worker_gives_the_same_batches():
    pipe = everything({"a": 2, "b": 1}).batch(4).take(20)
    assert items(pipe.loader(num_workers=1, multiprocessing_context="spawn", timeout=120)) == items(pipe.skip(0))
