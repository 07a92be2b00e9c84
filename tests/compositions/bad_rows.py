"""The model of maps that skip or replace the rows on which they fail."""

import numpy as np

from tests.compositions import batches, maps, orders
from tests.compositions.functions import is_bad
from tests.compositions.model import Item, fail_if, only_if, refuse_if
from torch_loaders.core.permutation import derive, permute

_OF_LATER_STEPS = {'after on_error="replace"', 'zip() after on_error="replace"'}


def skipping(model, fn, **_):
    refuse_if(model.batched)
    model = model.unsharded()
    good = model.then(lambda at: (item for item in model.read(at) if not is_bad(fn, item.value)), indexed=False)
    only_if(sum(is_bad(fn, row) for row in model.some_rows()) <= 15)  # else a long pass has too many
    return maps.map(good, fn)


def replacing(model, fn, **_):
    """Where the rows so far are the pool."""
    refuse_if(not model.indexed)
    only_if(not (model.endless or model.repeated or model.tail or model.batched))
    only_if(sum(is_bad(fn, row) for row in model.some_rows()) <= 15)

    def read(at):
        pool = list(model.read(at._replace(start=0)))
        for item in pool:
            others = permute(np.arange(len(pool)), len(pool), item.key(derive("stand-in", 0)))
            good = [each.value for each in (item, *(pool[row] for row in others)) if not is_bad(fn, each.value)]
            fail_if(not good, "every row fails")
            yield Item(good[0], item.key)

    return maps.map(model.then(read, random=True, replaces=True, may_warn=model.may_warn | _OF_LATER_STEPS), fn)


def replacing_after_shard(model, fn, laps, tail, size):
    """The same rows as if it came first."""
    model = orders.shard(orders.repeat(replacing(model, fn), laps), tail)
    return batches.batch(model, size, False) if size else model


def replace_after_shard(pipe, job, fn, laps, tail, size):
    pipe = pipe.repeat(laps).shard(job.rank, job.ranks, tail=tail).map(fn, "replace")
    return pipe.batch(size) if size else pipe
