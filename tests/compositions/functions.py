"""The user's functions. Each runs on rows and on batches, and on the model's lists as on a pipe's arrays."""

import types
import zlib

import numpy as np

from tests.compositions.rows import FIRST_WORD, WORDS
from tests.support import plain

K = 1001


class Function:
    """`fn` with the constant 1001 in its code replaced, as if its author had edited it."""

    def __init__(self, fn, constant):
        assert K in fn.__code__.co_consts or fn is labels_are_tokens
        self.name = f"{fn.__name__}[{constant}]"
        constants = tuple(constant if value == K else value for value in fn.__code__.co_consts)
        self.fn = types.FunctionType(fn.__code__.replace(co_consts=constants), fn.__globals__, fn.__name__)

    def __repr__(self):
        return self.name


def _digest(item):
    return zlib.crc32(repr([plain(item.get(name)) for name in ("id", "input_ids", "tokens")]).encode())


def _each_row(item, value):
    """`value`, or in a batch one for each row."""
    column = next((item[name] for name in ("id", "valid") if name in item), None)
    if column is not None:
        return np.full(len(column), value) if np.ndim(column) else value
    column = next((plain(item[name]) for name in item if name.endswith(("input_ids", "tokens"))), None)
    return np.full(len(column), value) if column and isinstance(column[0], list) else value


def _shift(ids, by):
    """In place. Padding stays."""
    for at, value in enumerate(ids):
        if np.ndim(value):
            _shift(value, by)
        elif value >= FIRST_WORD:
            ids[at] = FIRST_WORD + (int(value) + by) % WORDS


def shift_in_place(item):
    _shift(item.get("input_ids", []), 1001)
    return item


def add_tag(item):
    return item | {"tag": _each_row(item, 1001)}


def labels_are_tokens(item):
    """The same object under two names."""
    return item | {"labels": item["input_ids"]} if "input_ids" in item else item


def add_class(item):
    return item | {"labels": _each_row(item, 1001)}


def add_draw(item, rng):
    return item | {"draw": _each_row(item, int(rng.integers(1 << 40)) + 1001)}


def most(item):
    return _digest(item) % 1001 > 0


def fails_on_some(item):
    if _digest(item) % 1001 == 0:
        raise OSError("a bad row")
    return item | {"tag": 1}


def is_bad(fn, item):
    try:
        fn(item)
    except OSError:
        return True
    return False


def most_ids(columns):
    return columns["id"] % 1001 > 0


def copies(item):
    return [item] * ((_digest(item) + 1001) % 3)


def swap_pairs(items):
    held = []
    for item in items:
        held.append(item)
        if len(held) == 1001:
            yield from reversed(held)
            held = []
    yield from held


def measure(rows):
    """A collator that makes labels of its own."""
    lengths = [len(row.get("input_ids", ())) for row in rows]
    return {"id": np.array([row.get("id", 0) for row in rows]), "labels": np.array(lengths) + 1001}


def rotating(epoch):
    return (3 * np.arange(9) + epoch) % 1001
