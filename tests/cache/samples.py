"""The samples of the stored formats in tests/data, and the pipes that they come from.

`python -m tests.cache.samples` writes those of the present format. Once a format is released, its samples never change.
"""

import itertools
import json
import shutil
import tempfile
from pathlib import Path

import fsspec
import numpy as np

import torch_loaders as tl
from tests.cache.helpers import VALUES, exact_items
from tests.support import documents, items
from torch_loaders.cache import part_writer
from torch_loaders.cache.layout import CACHE_FORMAT

DATA = Path(__file__).parents[1] / "data"
ROWS = [row | {"text": f"row {row['id']}"} for row in documents(24)]


def source():
    """In memory, so that no sample holds a path of the machine that made it."""
    for number in range(2):
        lines = "".join(json.dumps(row) + "\n" for row in ROWS[12 * number : 12 * number + 12])
        fsspec.filesystem("memory").pipe(f"/sample/{number}.jsonl", lines.encode())
    return tl.read_jsonl("memory://sample")


def every_kind():
    """Rows with a column of each layout, and values of each tagged type."""
    rng = np.random.default_rng(0)
    rows = [{name: make(rng) for name, make in VALUES.items()} for _ in range(12)]
    uneven = tl.from_iterable([{"a": 1}, {}] * 4).map(dict)
    return tl.concat([source(), tl.from_iterable(rows), uneven, tl.from_iterable([1, "two"])])


def pipes(cache):
    cached = source().cache(cache)
    return {
        "indexed": cached.pack(4).shuffle(seed=1).shard(0, 2).batch(2),
        "repeated": cached.select("id").shuffle(seed=1, window=16).repeat().take(60).batch(7),
        "mixed": tl.mix({"a": cached.select("id"), "b": tl.from_iterable([{"id": -1}])}, {"a": 2, "b": 1}).take(12),
        "stream": source().filter(lambda row: row["id"] % 5).shuffle(seed=1, buffer=4).pack(4).batch(2),
    }


def write(folder):
    shutil.rmtree(folder, ignore_errors=True)
    states = {}
    with tempfile.TemporaryDirectory() as cache:
        for name, pipe in pipes(cache).items():
            iterator = iter(pipe)
            list(itertools.islice(iterator, 5))
            states[name] = {"state": pipe.state_dict(), "rest": items(iterator)}
        for kept in ("parts", "manifests"):
            shutil.copytree(Path(cache, f"v{CACHE_FORMAT}", kept), folder / "cache" / f"v{CACHE_FORMAT}" / kept)
    (folder / "states.json").write_text(json.dumps(states) + "\n")
    part_writer.SEGMENT_BYTES = 3000
    every_kind().save(folder / "saved")
    (folder / "saved/.lock").unlink(missing_ok=True)
    (folder / "saved.json").write_text(json.dumps(exact_items(every_kind())) + "\n")


if __name__ == "__main__":
    write(DATA / f"format-{CACHE_FORMAT}")
