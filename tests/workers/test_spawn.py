"""Workers that are not forked: lambdas, a script's own functions, and JAX."""

import multiprocessing
import subprocess
import sys

import pytest

import torch_loaders as tl
from tests.support import ids
from tests.workers.watching import source
from torch_loaders.recipes import features

AFTER_JAX = """
import dataclasses, os, warnings
import jax, numpy as np
import torch_loaders as tl

print("the script ran")  # it has no __main__ guard
warnings.filterwarnings("error", ".*fork.*")
os.register_at_fork(before=lambda: print("it forked"))
jax.numpy.ones(2).block_until_ready()

@dataclasses.dataclass
class Box:
    value: int

class Odd(Exception):
    pass

def box(number):
    if number == 3:
        raise Odd("three")
    return Box(number * SCALE)

SCALE, boxes = 10, []
try:
    for item in tl.from_iterable(lambda: range(5)).map(box, workers=1, processes=True):
        boxes.append(item)
except Odd as error:
    print(boxes == [Box(0), Box(10), Box(20)], error)

pipe = tl.from_arrays({"x": np.arange(8)}).map(lambda row: {"x": np.full(9000, row["x"] * SCALE)}).batch(4)
batches = [batch["x"] for batch in pipe.to_jax().loader(num_workers=2)]
print([isinstance(x, jax.Array) for x in batches], [x[:, -1].tolist() for x in batches])

import torch
busy = lambda number: torch.ones(300, 300) @ torch.ones(300, 300)
unfinished = [iter(tl.from_iterable(range(9)).repeat().map(busy, workers=n).prefetch(1000)) for n in (0, 2)]
"""


def test_a_script_that_has_started_jax_is_never_forked_and_exits_cleanly(tmp_path):

    (script := tmp_path / "train.py").write_text(AFTER_JAX)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "the script ran",
        "True three (in map(box, workers=1, processes=True), at row 3)",
        "[True, True] [[0, 10, 20, 30], [40, 50, 60, 70]]",
    ]
    assert "leaked" not in result.stderr


@pytest.mark.filterwarnings("ignore:this shuffled pipe ran")
def test_lambdas_epochs_and_states_reach_spawned_persistent_workers(tmp_path):
    offset = multiprocessing.get_context("spawn").Value("i", 0)
    pipe = source("indexed", tmp_path).map(lambda row: {"id": row["id"] + offset.value}).shuffle().batch(10)
    options = {"multiprocessing_context": "spawn", "persistent_workers": True, "worker_init_fn": lambda _: None}
    with pipe.loader(num_workers=1, **options) as loader:
        for epoch in (0, 1):
            loader.set_epoch(epoch)
            offset.value += 1000
            assert ids(loader) == ids(pipe)
        expected = ids(pipe)
        loader.load_state_dict(loader.state_dict(steps=4))
        assert ids(loader) == expected[40:]


def test_a_spawned_worker_runs_a_parallel_map_inside_a_resumed_one(tmp_path):
    def build(workers):
        rows = source("indexed", tmp_path).shuffle().map(lambda row: row, workers=workers)
        return rows.map(lambda row: row, workers=workers, processes=True).batch(10)

    expected, pipe = ids(serial := build(0)), build(1)
    pipe.load_state_dict(serial.state_dict(steps=4))
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        assert ids(pipe) == expected[40:]
    finally:
        multiprocessing.set_start_method(method, force=True)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_users_own_process_starts_by_the_method_of_its_class(method, tmp_path):
    class Worker(multiprocessing.get_context(method).Process):
        def run(self):
            while True:  # two at a time
                for record in [self.reader_queue.get(), self.reader_queue.get()]:
                    self.worker_queue.put(
                        {"id": [record["id"]], "pid": [self.pid], "forked": ["pytest" in sys.modules]}
                    )

    tl.write_records(tmp_path, [{"id": number} for number in range(6)])
    with features.DataLoader(tmp_path, Worker, batch_size=4, num_workers=1, shuffle=False) as loader:
        (batch,), (worker,) = next(loader), loader.workers
        assert (batch["id"], batch["pid"], type(worker)) == ([0, 1, 2, 3], [worker.pid] * 4, Worker)
        assert batch["forked"][0] == (method == "fork")
    assert not worker.is_alive()
