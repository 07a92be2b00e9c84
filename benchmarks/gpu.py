"""What each way of bringing batches to a GPU adds to a 22 ms step that reads its loss: python -m benchmarks.gpu"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch

import torch_loaders as tl

STEP_SECONDS, TARGET_PERCENT, WARM_UP = 0.022, 3, 20


def tokens() -> tl.Pipe:
    rng = np.random.default_rng(0)
    documents = [{"input_ids": rng.integers(50_000, size=length)} for length in rng.integers(100, 4000, 4000)]
    rows = tl.from_iterable(documents).cache().pack(8192, boundaries=True).with_labels()
    return rows.shuffle(0).repeat().batch(16)


def images() -> tl.Pipe:
    pixels = np.random.default_rng(0).integers(256, size=(2048, 3, 224, 224), dtype=np.uint8)
    return tl.from_arrays({"image": pixels}).shuffle(0).repeat().batch(256)


def _moved_in_loop(batches: Iterable[Any], device: str) -> Iterator[Any]:
    for batch in batches:
        yield {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}


ROUTES: dict[str, Callable[[tl.Pipe, str], Iterable[Any]]] = {
    "prefetch().to_torch(device)": lambda pipe, to: pipe.prefetch().to_torch(to),
    "to_torch(device).prefetch()": lambda pipe, to: pipe.to_torch(to).prefetch(),
    "prefetch(workers=2).to_torch(device)": lambda pipe, to: pipe.prefetch(workers=2).to_torch(to),
    "prefetch(workers=2).to_torch(device).map(f)": lambda pipe, to: pipe.prefetch(workers=2).to_torch(to).map(dict),
    "to_torch(device).loader(num_workers=4)": lambda pipe, to: pipe.to_torch(to).loader(num_workers=4),
    "loader(num_workers=4, pin_memory=True), then .to(device)": lambda pipe, to: _moved_in_loop(
        pipe.loader(num_workers=4, pin_memory=True), to
    ),
}


def step(weights: torch.Tensor, products: int, batch: dict[str, torch.Tensor]) -> int:
    """Reads the whole batch, multiplies matrices, and waits for a result that is the batch's checksum."""
    checksum = sum(tensor.sum() for tensor in batch.values())
    for _ in range(products):
        torch.mm(weights, weights)
    return int(checksum)


def timed(run: Callable[[Any], int], batches: Iterable[Any], steps: int) -> tuple[float, int]:
    """The mean seconds of a step, with the wait for its batch, and the sum of the checksums."""
    results = map(run, batches)
    total = sum(islice(results, WARM_UP))
    began = time.perf_counter()
    total += sum(islice(results, steps))
    return (time.perf_counter() - began) / steps, total


def calibrated(batch: Any, device: str) -> Callable[[Any], int]:
    size, dtype = (256, torch.float32) if device == "cpu" else (4096, torch.float16)
    weights, products = torch.randn(size, size, dtype=dtype, device=device), 8
    for _ in range(3):
        seconds, _ = timed(functools.partial(step, weights, products), repeat(batch), 5)
        products = max(round(products * STEP_SECONDS / seconds), 1)
    return functools.partial(step, weights, products)


def measure(title: str, pipe: tl.Pipe, device: str, steps: int, rounds: int) -> None:
    resident = pipe.to_torch(device)[0]
    run = calibrated(resident, device)
    expected = sum(int(array.sum()) for batch in pipe.take(WARM_UP + steps) for array in batch.values())
    added: dict[str, list[float]] = {name: [] for name in ROUTES}
    bare = []
    for _ in range(rounds):
        for name, route in ROUTES.items():
            bare.append(timed(run, repeat(resident), steps)[0])  # beside each run, as a GPU's clock drifts
            seconds, total = timed(run, route(pipe, device), steps)
            if total != expected:
                raise SystemExit(f"{name} delivered other values than the pipe has")
            added[name].append(100 * (seconds / bare[-1] - 1))
    print(f"\n{title}. The step alone takes {1000 * statistics.median(bare):.1f} ms.\n")
    print(f"| | Added, % | Range | Under {TARGET_PERCENT}% |\n|---|--:|--:|---|")
    for name, values in added.items():
        median = statistics.median(values)
        verdict = "yes" if median < TARGET_PERCENT else "**no**"
        print(f"| `{name}` | {median:.1f} | {min(values):.1f} to {max(values):.1f} | {verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help='"cpu" only shows that this script runs')
    parser.add_argument("--steps", type=int, default=150, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each route")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no GPU")
    print(f"torch {torch.__version__} on {'cpu' if args.device == 'cpu' else torch.cuda.get_device_name(args.device)}")
    measure("16 × 8192 tokens in four columns", tokens(), args.device, args.steps, args.rounds)
    measure("256 × 3 × 224 × 224 uint8 images", images(), args.device, args.steps, args.rounds)


if __name__ == "__main__":
    main()
