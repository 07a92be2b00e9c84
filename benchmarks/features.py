"""32 KB latents from a record folder: `recipes.features` beside a reader that sends single records through queues."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import queue
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from .harness import Run, Target, Workload

SHAPE = [16, 32, 32]  # float16
RECORDS = 4096
BATCH = 32
STEPS = 4 * RECORDS // BATCH
CAPTION = "A red fox crosses a frozen lake. " + "The camera follows it from a low angle. " * 5


def prepare(run: Run) -> None:
    import torch_loaders as tl

    if not (run.kept / "features/METADATA").exists():
        rng = np.random.default_rng(0)
        latents = (rng.random(SHAPE, np.float32).astype(np.float16) for _ in range(RECORDS))
        rows = ({"moments": each.tobytes(), "shape": SHAPE, "caption": CAPTION, "flow": 1.5} for each in latents)
        tl.write_records(run.kept / "features", rows, rows_per_file=1024)


def _latents(item: list[dict[str, Any]]) -> Any:
    return item[0]["latents"]


def feature_loader(run: Run, **options: Any) -> None:
    from torch_loaders.recipes.features import FeatureDataLoader

    def batches() -> Iterator[Any]:
        with FeatureDataLoader(run.kept / "features", batch_size=BATCH, **options) as loader:
            yield from itertools.islice(loader, STEPS)

    run.measure(batches, _latents)


def queues(run: Run, workers: int) -> None:
    """A reader process, worker processes and a batching thread, with our decoder and none of the usual sleeps."""
    from torch_loaders.formats.records.source import Records
    from torch_loaders.recipes._feature_worker import parse_features

    context = multiprocessing.get_context("fork")
    inputs, outputs = ([context.Queue(2 * BATCH) for _ in range(workers)] for _ in range(2))

    def read() -> None:
        records, rng = Records(run.kept / "features", plain=True), np.random.default_rng(0)
        turns = itertools.cycle(inputs)
        while True:
            for rows in rng.permutation(RECORDS).reshape(-1, BATCH):
                for record in records.take(rows, 0).rows():
                    next(turns).put(record)

    def work(number: int) -> None:
        rng = np.random.default_rng(number)
        while True:
            outputs[number].put(parse_features(inputs[number].get(), rng))

    def collect(ready: queue.Queue[Any]) -> None:
        turns = itertools.cycle(outputs)
        for _ in range(STEPS):
            results = [next(turns).get() for _ in range(BATCH)]
            batch = {name: [value for result in results for value in result[name]] for name in results[0]}
            ready.put([batch | {"latents": np.stack(batch["latents"])}])

    def batches() -> Iterator[Any]:
        targets = [read, *(functools.partial(work, number) for number in range(workers))]
        processes = [context.Process(target=target, daemon=True) for target in targets]
        for process in processes:
            process.start()
        ready: queue.Queue[Any] = queue.Queue(2)
        threading.Thread(target=collect, args=(ready,), daemon=True).start()
        yield from (ready.get() for _ in range(STEPS))
        for process in processes:
            process.kill()

    run.measure(batches, _latents)


WORKLOADS = [
    Workload(
        "features",
        "Shuffled batches of 32 latents of 32 KB from a record folder",
        {
            "FeatureDataLoader": feature_loader,
            "FeatureDataLoader, 2 processes": functools.partial(feature_loader, num_workers=2, processes=True),
            "queues, 1 worker": functools.partial(queues, workers=1),
            "queues, 2 workers": functools.partial(queues, workers=2),
        },
        [Target("FeatureDataLoader", ("queues, 1 worker", "queues, 2 workers"), at_least=5)],
        unit="M values/s",
        tolerance=1e-6,
        prepare=prepare,
    )
]
