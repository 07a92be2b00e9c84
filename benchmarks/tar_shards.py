"""Undecoded samples from tar shards: `read_webdataset`, through its index and as a stream, beside `webdataset`."""

from __future__ import annotations

import io
import json
import tarfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Run, Target, Workload

SAMPLES, BATCH, BUFFER = 10_000, 64, 1000  # of a shard of 1 GB; the buffer is the one in webdataset's examples
SHARDS = 2
IMAGE_BYTES = 100_000  # on average, about as in ImageNet


def shards(run: Run) -> list[str]:
    return [str(run.kept / "tars" / f"{number}.tar") for number in range(SHARDS)]


def prepare(run: Run) -> None:
    """Each sample has a class, a caption, and noise in place of a JPEG, which nobody decodes."""
    rng = np.random.default_rng(0)
    noise = rng.bytes(2 * IMAGE_BYTES)
    for path in map(Path, shards(run)):
        if path.exists():
            continue
        path.parent.mkdir(exist_ok=True)
        with tarfile.open(draft := path.with_suffix(".tmp"), "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, size in enumerate(rng.integers(IMAGE_BYTES // 2, 3 * IMAGE_BYTES // 2, SAMPLES).tolist()):
                caption = json.dumps({"caption": f"picture {number} of shard {path.stem}"}).encode()
                for field, data in {"cls": b"%d" % (number % 1000), "jpg": noise[:size], "json": caption}.items():
                    info = tarfile.TarInfo(f"{path.stem}{number:06}.{field}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))
        draft.rename(path)


def _measure(run: Run, batches: Callable[[], Iterable[Any]]) -> None:
    """Each sample counts once, with the length of its image and its class as its value."""
    run.measure(batches, lambda batch: np.fromiter(map(len, batch["jpg"]), np.int64) + np.asarray(batch["cls"]))
    run.result["value"] *= 1000


def through_the_index(run: Run) -> None:
    """A full shuffle, in a later epoch than the first, which builds the index."""
    import torch_loaders as tl

    len(tl.read_webdataset(shards(run), indexed=True))
    _measure(run, lambda: tl.read_webdataset(shards(run), indexed=True).shuffle(0).batch(BATCH))


def as_a_stream(run: Run, buffer: int) -> None:
    import torch_loaders as tl

    pipe = tl.read_webdataset(shards(run))
    _measure(run, lambda: (pipe.shuffle(0, buffer=buffer) if buffer else pipe).batch(BATCH))


def webdataset(run: Run, workers: int) -> None:
    """It does not shuffle, which spares it time. Workers must send every byte on, so it runs with and without them."""
    import webdataset as wds
    from torch.utils.data import DataLoader

    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        batch = {name: [sample[name] for sample in samples] for name in ("__key__", "jpg", "json", "cls")}
        return batch | {"json": list(map(json.loads, batch["json"])), "cls": np.array(list(map(int, batch["cls"])))}

    steps = wds.SimpleShardList(shards(run)), wds.split_by_worker, wds.tarfile_to_samples(), wds.batched(BATCH, collate)
    batches = wds.DataPipeline(*steps)
    _measure(run, lambda: DataLoader(batches, batch_size=None, num_workers=workers) if workers else batches)


def indexing(run: Run, indexed: bool) -> None:
    import torch_loaders as tl

    if indexed:
        len(tl.read_webdataset(shards(run), indexed=True))
    start = time.perf_counter()
    len(tl.read_webdataset(shards(run), indexed=True))
    run.report(time.perf_counter() - start)


PEERS = {"webdataset": partial(webdataset, workers=0), "webdataset, 2 workers": partial(webdataset, workers=2)}
WORKLOADS = [
    Workload(
        "tar_shards",
        "Undecoded samples of 100 KB from tar shards of 1 GB, in batches of 64",
        {
            "torch_loaders, indexed": through_the_index,
            "torch_loaders, stream": partial(as_a_stream, buffer=0),
            "torch_loaders, stream with a buffer of 1,000": partial(as_a_stream, buffer=BUFFER),
            **PEERS,
        },
        [
            Target("torch_loaders, indexed", tuple(PEERS), at_least=3),
            Target("torch_loaders, stream", tuple(PEERS), at_least=1),
            Target("torch_loaders, indexed", at_most=64, memory=True),
            Target("torch_loaders, stream", at_most=64, memory=True),
        ],
        unit="thousand samples/s",
        tolerance=0,
        prepare=prepare,
    ),
    Workload(
        "tar_index",
        "Time until the length of two tar shards of 1 GB is known",
        {"building the index": partial(indexing, indexed=False), "opening it": partial(indexing, indexed=True)},
        [],
        unit="s",
        tolerance=None,
        prepare=prepare,
    ),
]
