"""What the cache's tests share: exact comparison, odd rows, and forked processes."""

import datetime
import decimal
import os
import pathlib
import pickle
import signal
import tempfile
import traceback
import uuid

import numpy as np
import torch

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import documents, write_files
from torch_loaders.core.columns import Columns


def exact(value):
    """A form of `value` that is equal only to that of a value with the same types, dtypes, shapes and bits."""
    if isinstance(value, dict):
        return "dict", sorted(((exact(key), exact(field)) for key, field in value.items()), key=repr)
    if isinstance(value, list | tuple):
        return type(value).__name__, list(map(exact, value))
    if isinstance(value, torch.Tensor):
        return "tensor", str(value.dtype), tuple(value.shape), repr(value.tolist())
    if isinstance(value, np.ndarray):
        # An empty list has no type of its own: in any pipe, it takes that of the rows around it.
        return "array", value.shape != (0,) and value.dtype.name, value.shape, repr(value.tolist())
    return type(value).__name__, repr(sorted(value) if isinstance(value, set) else value)


def exact_items(pipe):
    return list(map(exact, pipe))


def _array(dtype, *inner, high=100):
    return lambda rng: rng.integers(0, high, (rng.integers(1, 5), *inner)).astype(dtype)


def _one_of(*values):
    return lambda rng: values[rng.integers(len(values))]


VALUES = {
    "small": lambda rng: int(rng.integers(200)),
    "edges": _one_of(0, -1, 127, 128, 255, 256, -129, 65535, 65536, 2**31, -(2**31) - 1, 2**32, 2**63 - 1, -(2**63)),
    "huge": _one_of(1, 2**64, -(2**80)),
    "float": _one_of(0.5, -0.0, float("nan"), float("inf"), 1e-320, 3.0),
    "bool": _one_of(True, False),
    "text": _one_of("", "plain", "naïve \u2028 😀", "a\0b", "2020-01-01"),
    "surrogate": _one_of("fine", "lone \ud800"),
    "bytes": _one_of(b"", b"\xff\x00", b"abc"),
    "null": _one_of(None),
    "tokens": lambda rng: rng.integers(0, 2 ** rng.integers(1, 18), rng.integers(0, 6)).tolist(),
    "signed": lambda rng: rng.integers(-100, 300, rng.integers(1, 4)),
    "floats": lambda rng: rng.random(rng.integers(1, 4)).tolist(),
    "uint64": lambda rng: np.array([1, 2**63 + 5][: rng.integers(1, 3)], np.uint64),
    "int16": _array("int16"),
    "uint8": _array("uint8"),
    "mask": _array("bool", high=2),
    "float16": _array("float16"),
    "frames": _array("float32", 3),
    "image": lambda rng: rng.integers(0, 256, (2, 2, 3), np.uint8),
    "hollow": lambda rng: np.zeros((2, 0), np.float32),
    "complex": _array("complex64"),
    "big-endian": _array(">i4"),
    "strings": lambda rng: np.array(["a", "bcd"]),
    "scalar": lambda rng: np.float32(rng.random()),
    "int32": lambda rng: np.int32(rng.integers(-5, 70000)),
    "0-d": lambda rng: np.array(3, np.int8),
    "tensor": lambda rng: torch.arange(int(rng.integers(0, 4))),
    "bfloat16": lambda rng: torch.full((2, 2), 0.3, dtype=torch.bfloat16),
    "words": _one_of(["a", "b"], ["c"], [None, 1]),
    "nested": _one_of({"a": {"b": [1, "x"]}, 3: (1, 2.0)}, {"missing": None}, {}, [[1, 2], [3]], (1, [b"x"]), {1, 2}),
    "messages": _one_of([{"role": "user", "content": "hi"}]),
    "objects": _one_of(
        datetime.date(2020, 1, 2),
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        datetime.timedelta(-1, 2, 3),
        decimal.Decimal("1.10"),
        uuid.UUID(int=5),
        pathlib.Path("a/b"),
        np.datetime64("2020-01-02"),
        1 + 2j,
    ),
}


def odd_rows(seed):
    """Rows whose columns keep one kind, change it half way, mix two, or are sometimes missing; or that are no dicts."""
    rng, kinds = np.random.default_rng(seed), list(VALUES.values())
    count = int(rng.integers(0, 30))
    rows = [{} for _ in range(count)]
    for name in range(rng.integers(0, 5)):
        first, second = kinds[(seed + 7 * name) % len(kinds)], kinds[rng.integers(len(kinds))]
        way, turn = rng.choice(["steady", "steady", "late", "changes", "mixed", "gaps"]), rng.integers(count + 1)
        for number, row in enumerate(rows):
            if not (way == "late" and number < turn) and not (way == "gaps" and rng.random() < 0.3):
                other = (way == "changes" and number >= turn) or (way == "mixed" and rng.random() < 0.5)
                row[f"column {name}"] = (second if other else first)(rng)
    bare = rng.choice([0, 0, 0, 0, 0.1, 1])
    if bare:  # beside a row that is no dict, a pipe leaves a dict's lists of numbers as they are
        rows = [Columns.from_rows([row]).rows()[0] for row in rows]
    return [kinds[rng.integers(len(kinds))](rng) if rng.random() < bare else row for row in rows]


ROWS = documents(40)


def corpus(folder, sizes=(10, 15, 0, 15)):
    return write_files(folder / "data", ROWS, sizes)


def parts_in(cache_folder):
    """The identity of each part's file, which changes when it is built again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache_folder.glob("v1/parts/*.arrow")}


def node_of(pipe):
    return pipe._feed.node


def cached(data, directory=None, **options):
    return tl.read_jsonl(data).cache(directory, **options)


def flip_byte(path, place):
    """Damage that keeps the size and the modification time."""
    info, data = path.stat(), bytearray(path.read_bytes())
    data[place] ^= 0x55
    path.write_bytes(data)
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))


def in_fresh_process(fn):
    """`fn()` in a process without threads, which may therefore use `Forked`."""
    return run_ranks(lambda rank: fn(), 1, init=False, timeout=100)[0]


class Forked:
    """`fn(*args)` in a fork of this process."""

    def __init__(self, fn, *args):
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.pid = os.fork()
        if not self.pid:
            try:
                pickle.dump((None, fn(*args)), self.output)
            except BaseException:
                pickle.dump((traceback.format_exc(), None), self.output)
            finally:
                self.output.flush()
                os._exit(0)

    def result(self):
        """What it returned, or "killed"."""
        with self.output:
            if os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]) == -signal.SIGKILL:
                return "killed"
            self.output.seek(0)
            failure, value = pickle.load(self.output)
        assert not failure, failure
        return value

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        assert self.result() == "killed"


def die():
    os.kill(os.getpid(), signal.SIGKILL)
