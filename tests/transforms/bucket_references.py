"""Slow, obvious versions of `bucket` by key or cost and of `resample`, one row at a time."""

import math
from itertools import accumulate

import numpy as np

from torch_loaders.core.permutation import derive, hash_rows


def _hashed(key, number):
    return int(hash_rows(key, np.array([number]))[0])


def bucketed(keys, costs=None, budget=None, size=None, drop_last=False, shuffle_key=None, turns=True):
    """The row numbers of each batch."""

    def room(row):
        rows = 1
        while rows != size and (budget is None or (rows + 1) * costs[row] <= budget):
            rows += 1
        return rows

    def cheapness(row):
        fraction, exponent = math.frexp(costs[row]) if costs else (0, 0)
        return -(16 * exponent + int(32 * fraction))

    batches = []
    for key in set(keys):
        kinds, queue = {}, []
        for row in (row for row in range(len(keys)) if keys[row] == key):
            kinds.setdefault((room(row), cheapness(row)), []).append(row)
        for _, rows in sorted(kinds.items()):
            turn = _hashed(shuffle_key, rows[0]) % len(rows) if turns and shuffle_key is not None else 0
            queue += rows[turn:] + rows[:turn]
        while queue:
            batch, queue = queue[: room(queue[0])], queue[room(queue[0]) :]
            if len(batch) == room(batch[0]) or not drop_last:
                batches.append(batch)
    if shuffle_key is None:
        return sorted(batches)
    return sorted(batches, key=lambda batch: batch[_hashed(shuffle_key ^ 1, batch[0]) % len(batch)])


def drawn(weights, size, seed, epoch):
    """The row number of each draw."""
    sums = list(accumulate(weight / max(weights) for weight in weights))
    points = ((_hashed(derive("resample", seed, epoch), place) >> 11) / 2**53 * sums[-1] for place in range(size))
    return [next(row for row, total in enumerate(sums) if total > point) for point in points]
