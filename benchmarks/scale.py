"""The cache at scale: more data, more files, more parts, shorter documents, and an index of 10^9 of them."""

from __future__ import annotations

import gzip
import json
import os
import resource
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .cached import measure_pipe
from .common import documents
from .harness import TOKENIZER, Run, Target, Workload, private_memory


def larger_corpus(run: Run, times: int, files_in_one: bool = False) -> Path:
    """Copies of the text files. Each ends in a document of its own, or the cache would build them all once."""
    folder = run.scratch / "text"
    folder.mkdir()
    for number, path in enumerate(run.files("text") * times):
        with open(folder / f"{0 if files_in_one else number}.jsonl.gz", "ab") as file:
            file.write(Path(path).read_bytes() + gzip.compress(b'{"text": "Copy %d."}\n' % number))
    return folder


def build(times: int, files_in_one: bool, run: Run) -> None:
    import torch_loaders as tl

    pipe = tl.read_jsonl(larger_corpus(run, times, files_in_one)).tokenize(TOKENIZER).cache()
    run.begin()
    start = time.perf_counter()
    tokens = len(pipe.pack(1))
    run.report(tokens / (time.perf_counter() - start) / 1e6)


def many_files(run: Run) -> None:
    import torch_loaders as tl

    folder = run.scratch / "text"
    folder.mkdir()
    for number in range(10_000):
        (folder / f"{number}.jsonl").write_text(json.dumps({"text": f"File {number}. " * 50, "id": number}) + "\n")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    run.begin()
    start = time.perf_counter()
    pipe = tl.read_jsonl(folder).tokenize(TOKENIZER, keep="id").cache()
    seen = np.concatenate([batch["id"] for batch in pipe.shuffle().batch(100, pad="longest").loader(num_workers=2)])
    assert sorted(seen) == list(range(10_000))
    run.report(time.perf_counter() - start)


def random_documents(count: int, mean_length: int) -> Any:
    import torch_loaders as tl

    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 50_257, 2 * mean_length + 997)
    lengths = rng.integers(1, 2 * mean_length, 997)
    return tl.from_iterable([{"input_ids": tokens[n : n + lengths[n]]} for n in range(997)]).repeat().take(count)


def prepare_long_index(run: Run) -> None:
    random_documents(2_000_000, 20).save(run.kept / "scale-long-index", overwrite=True)


def worker_growth(run: Run) -> None:
    """How much the four workers' private memory grows from the first tenth of an epoch to its end."""
    import psutil

    import torch_loaders as tl

    pipe = tl.load(run.kept / "scale-long-index").shuffle().batch(1000, pad="longest")
    samples = []
    for step, _ in enumerate(pipe.loader(num_workers=4, persistent_workers=True), 1):
        if step % (len(pipe) // 10) == 0:
            samples.append(sum(map(private_memory, psutil.Process().children())))
    run.report(max(samples) - samples[0])


def prepare_billion(run: Run) -> None:
    """10^9 documents, 10^12 tokens: a real saved folder whose 10,000 parts are links to one of 100,000 documents."""
    from torch_loaders.cache.disk import dump_checked, read_checked
    from torch_loaders.cache.saved_folder import MANIFEST, part_name

    folder = run.kept / "scale-billion"
    random_documents(100_000, 1000).save(folder, overwrite=True)
    manifest = read_checked(folder / MANIFEST)
    (record,) = manifest["parts"]
    parts = [record | {"name": part_name(part, record["checksum"])} for part in range(10_000)]
    for part in parts[1:]:
        os.link(folder / record["name"], folder / part["name"])
    (folder / MANIFEST).write_bytes(dump_checked(manifest | {"parts": parts}))


def reach_step(order: str, share: float, run: Run) -> None:
    """From opening the folder to the batch that lies `share` of the way through the epoch."""
    import torch_loaders as tl

    def make() -> Any:
        rows = tl.load(run.kept / "scale-billion")
        if order == "window":
            packed = rows.shuffle(window=1 << 20).pack(2048)
        else:
            packed = rows.pack(2048, boundaries=order == "boundaries").shuffle()
        return packed.shard(1000, 1024).batch(8)

    assert len(tl.load(run.kept / "scale-billion")) == 10**9
    state = make().state_dict(steps=int((len(make()) - 1) * share))
    run.begin()
    start = time.perf_counter()
    pipe = make()
    pipe.load_state_dict(state)
    assert next(iter(pipe))["input_ids"].shape[1] == 2048
    run.report(time.perf_counter() - start)


def cut_up(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return ({"input_ids": row["input_ids"][start : start + 50]} for start in range(0, len(row["input_ids"]), 50))


def shaped(shape: str, run: Run) -> Any:
    """The corpus's tokens, cached as they are, from 1,000 files, or as documents of 50 tokens."""
    pipe = documents(run, files=run.kept / "scale-thousand" if shape == "1,000 parts" else None)
    return pipe.flat_map(cut_up).cache(run.kept / "cache") if shape == "50 tokens" else pipe


SHAPES = ("plain", "1,000 parts", "50 tokens")


def prepare_shapes(run: Run) -> None:
    if not (folder := run.kept / "scale-thousand" / "999.jsonl").exists():
        lines = [line for path in run.files("text") for line in gzip.decompress(Path(path).read_bytes()).splitlines()]
        folder.parent.mkdir(exist_ok=True)
        for number in range(1000):
            some = lines[number * len(lines) // 1000 : (number + 1) * len(lines) // 1000]
            folder.with_name(f"{number}.jsonl").write_bytes(b"\n".join(some))
    for shape in SHAPES:
        len(shaped(shape, run))


def cached_speed(shape: str, boundaries: bool, run: Run) -> None:
    packed = shaped(shape, run).pack(2048, boundaries=boundaries)
    measure_pipe(run, packed.shuffle().shard().batch(8).to_torch(), 3)


def build_workload(name: str, sizes: dict[str, tuple[int, bool]]) -> Workload:
    return Workload(
        name,
        "Building the cache of a larger corpus",
        {label: partial(build, *size) for label, size in {"corpus": (1, False), **sizes}.items()},
        [
            *(Target(label, "corpus", at_least=0.8) for label, (_, in_one) in sizes.items() if not in_one),
            *(Target(label, at_most=500, memory=True) for label in ["corpus", *sizes]),
        ],
        tolerance=None,
        rounds=1,
    )


STEPS = {
    "first step": ("plain", 0),
    "last step": ("plain", 1),
    "with boundaries": ("boundaries", 0.5),
    "windowed shuffle, then pack": ("window", 0.5),
}
AT_ONCE = [label for label, (order, _) in STEPS.items() if order != "window"]  # a window's plan is linear in blocks

WORKLOADS = [
    build_workload("build_10x", {"10 times": (10, False), "10 times, in one file": (10, True)}),
    build_workload("build_100x", {"100 times": (100, False)}),
    Workload(
        "many_files",
        "10,000 source files under a limit of 256 descriptors: building and one epoch",
        {"torch_loaders": many_files},
        [Target("torch_loaders", at_most=500, memory=True)],
        unit="s",
        rounds=1,
    ),
    Workload(
        "worker_memory",
        "Growth of four workers' private memory over an epoch of 2 million rows",
        {"torch_loaders": worker_growth},
        [Target("torch_loaders", at_most=20)],
        unit="MB",
        prepare=prepare_long_index,
        rounds=1,
    ),
    Workload(
        "billion_documents",
        "Reaching a step among 10^9 documents, as rank 1,000 of 1,024",
        {label: partial(reach_step, *step) for label, step in STEPS.items()},
        [Target(label, at_most=2) for label in AT_ONCE]
        + [Target(label, at_most=200, memory=True) for label in AT_ONCE],
        unit="s",
        prepare=prepare_billion,
        rounds=1,
    ),
    Workload(
        "cache_shapes",
        "Cached, packed and shuffled, from many parts and from short documents",
        {shape: partial(cached_speed, shape, False) for shape in SHAPES},
        [Target(shape, "plain", at_least=0.5) for shape in SHAPES[1:]],
        prepare=prepare_shapes,
    ),
    Workload(
        "cache_shapes_boundaries",
        "The same with boundaries",
        {shape: partial(cached_speed, shape, True) for shape in SHAPES},
        [Target(shape, "plain", at_least=0.5) for shape in SHAPES[1:]],
        prepare=prepare_shapes,
    ),
]
