"""A user's program, from the two samples in docs/architecture.md of release 0.1.0. It keeps their imports."""

import numpy as np

import torch_loaders as tl
from torch_loaders.core.columns import Columns
from torch_loaders.core.errors import RowError
from torch_loaders.core.indexed import Indexed
from torch_loaders.core.stage import Stage


class Squares(Indexed):
    def __init__(self, count):
        self.count = count

    @property
    def length(self):
        return self.count

    def take(self, rows, epoch):
        return Columns({"square": rows**2}, len(rows))  # arrays that nobody else holds

    def label(self):  # order() and key() default to this, so it names every argument
        return f"squares({self.count})"


class Root(Stage):
    def __init__(self, column):
        self.column = column

    def __call__(self, columns, keys):
        values = columns[self.column]
        if (negative := np.flatnonzero(values < 0)).size:
            raise RowError(f"{self.column!r} is negative", int(negative[0]))
        return columns.updated({"root": np.sqrt(values)})

    def label(self):
        return f"root({self.column!r})"


PIPES = {
    "squares": lambda: tl.Pipe(Squares(100)).shuffle(seed=0).shard(0, 2).batch(10),
    "roots": lambda: tl.Pipe(Squares(100))._staged(Root("square")).shuffle(seed=0).shard(0, 2).batch(10),
}
