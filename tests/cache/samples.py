"""The samples of the stored formats in tests/data, and the pipes that they come from.

`python -m tests.cache.samples` writes those of the present format. Once a format is released, its samples never change.
Format 2 differs from format 1 only in the manifest of a saved folder, so that is all that its sample holds.
"""

import json
import shutil
from pathlib import Path

import fsspec
import numpy as np

import torch_loaders as tl
from tests.support import documents
from torch_loaders.cache.layout import SAVED_FORMAT

DATA = Path(__file__).parents[1] / "data"
ROWS = [row | {"text": f"row {row['id']}"} for row in documents(24)]


def source():
    """In memory, so that no sample holds a path of the machine that made it."""
    for number in range(2):
        lines = "".join(json.dumps(row) + "\n" for row in ROWS[12 * number : 12 * number + 12])
        fsspec.filesystem("memory").pipe(f"/sample/{number}.jsonl", lines.encode())
    return tl.read_jsonl("memory://sample")


def pipes(cache):
    cached = source().cache(cache)
    return {
        "indexed": cached.pack(4).shuffle(seed=1).shard(0, 2).batch(2),
        "repeated": cached.select("id").shuffle(seed=1, window=16).repeat().take(60).batch(7),
        "mixed": tl.mix({"a": cached.select("id"), "b": tl.from_iterable([{"id": -1}])}, {"a": 2, "b": 1}).take(12),
        "stream": source().filter(lambda row: row["id"] % 5).shuffle(seed=1, buffer=4).pack(4).batch(2),
    }


def with_roles():
    """An image, a second group of tokens, and labels under a name that no rule knows."""
    rows = [
        {
            "input_ids": [5, 6, 7][:length],
            "image": np.full((2, 2, 3), length, np.uint8),
            "labels": [8, 9, 10][: 4 - length],
        }
        for length in (1, 2, 3)
    ]
    return tl.from_iterable(rows).with_decoder_inputs(start_id=1).rename(labels="answer")


def write(folder):
    shutil.rmtree(folder, ignore_errors=True)
    with_roles().save(folder / "saved")
    (folder / "saved/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    write(DATA / f"format-{SAVED_FORMAT}")
