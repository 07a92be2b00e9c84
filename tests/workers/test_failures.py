"""Whatever a worker does, the consumer hears of it."""

import importlib
import mmap
import os
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import ids
from tests.workers.watching import IN_PROCESSES, KINDS, WAYS, baseline, left_since, source, wait_until, workers


def failing_with(make_error):
    def decode(row):
        if row["id"] == 57:
            raise make_error()
        return row

    return decode


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_exception_has_its_type_traceback_and_row(kind, way, tmp_path):
    class Corrupt(Exception):
        pass

    before, received = baseline(), []
    pipe = WAYS[way](source(kind, tmp_path), failing_with(lambda: Corrupt("bad pixels")))
    with pytest.raises(Corrupt) as caught:
        for row in pipe:
            received += ids([row])
    assert "bad pixels" in str(caught.value)
    assert ("row 57" if kind == "indexed" else "2.jsonl, line 8") in str(caught.value)
    assert "raise make_error()" in "".join(traceback.format_exception(caught.value))
    if (kind, way) != ("stream", "loader"):
        assert received == list(range(57))
    assert not left_since(before)


class NeedsTwo(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class HoldsLock(Exception):
    def __init__(self):
        super().__init__("locked out")
        self.lock = threading.Lock()


@pytest.mark.parametrize("way", ["map processes", "loader"])
@pytest.mark.parametrize(
    "make_error, text",
    [
        (lambda: NeedsTwo(404, "gone"), "404: gone"),
        (HoldsLock, "locked out"),
        (lambda: FileNotFoundError(2, "No such file", "cat.png"), "No such file: 'cat.png'"),
        (lambda: KeyError("label"), "'label'"),
    ],
)
def test_exceptions_that_pickle_badly_keep_their_type(make_error, text, way, tmp_path):
    with pytest.raises(type(make_error())) as caught:
        list(WAYS[way](source("stream", tmp_path), failing_with(make_error)))
    assert text in str(caught.value)
    assert "2.jsonl, line 8" in "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_stop_iteration_from_a_function_does_not_end_the_pass_quietly(kind, way, tmp_path):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(WAYS[way](source(kind, tmp_path), failing_with(StopIteration)))


@pytest.mark.parametrize("way", WAYS)
def test_a_bad_line_comes_after_the_rows_before_it(way, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"id": 0}\n{"id": 1}\n{"id": 2}\n{"id": 3}\nbroken\n')
    received = []
    with pytest.raises(tl.DataError, match=r"rows\.jsonl, line 5"):
        for row in WAYS[way](tl.read_jsonl(path), dict):
            received += ids([row])
    assert received == [0, 1, 2, 3]


@pytest.mark.parametrize("way", IN_PROCESSES)
def test_an_item_that_cannot_be_pickled_is_an_error_not_a_hang(way, tmp_path):
    with pytest.raises(TypeError, match="must be picklable"):
        list(WAYS[way](source("stream", tmp_path), lambda row: {"lock": threading.Lock()}))


@pytest.mark.parametrize("way", IN_PROCESSES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_worker_raises_worker_error_from_next_and_nowhere_else(kind, way, tmp_path):
    before = baseline()
    pipe = WAYS[way](source(kind, tmp_path).repeat(), dict)
    next(rows := iter(pipe))
    victim = workers()[-1]
    victim.kill()
    time.sleep(0.05)  # the training step, in which torch's SIGCHLD handler would raise
    deadline = time.monotonic() + 10
    with pytest.raises(tl.WorkerError, match=rf"pid {victim.pid}\) was killed by SIGKILL"):
        while time.monotonic() < deadline:
            next(rows)
    assert not left_since(before)
    assert ids([next(iter(pipe))]) == [0]


def test_a_death_is_noticed_while_another_worker_is_stuck():
    def work(number):
        return time.sleep(600) if number == 0 else os.kill(os.getpid(), signal.SIGKILL)

    before = baseline()
    with pytest.raises(tl.WorkerError, match=r"worker 1 .* SIGKILL"):
        list(tl.from_iterable(range(2)).map(work).prefetch(workers=2, processes=True))
    assert not left_since(before)


def test_a_fork_while_another_thread_imports_does_not_hang(tmp_path, monkeypatch):
    name = "slow_to_import"
    (tmp_path / f"{name}.py").write_text("import os, time\nIMPORTER = os.getpid()\ntime.sleep(0.3)\nLAST = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    pipe = tl.from_iterable([name]).map(importlib.import_module).map(lambda module: (module.LAST, module.IMPORTER))
    in_thread = iter(pipe.prefetch())
    wait_until(lambda: name in sys.modules)
    ((last, importer),) = pipe.loader(num_workers=1, timeout=20)
    assert last == next(in_thread)[0] == 7
    assert importer == os.getpid()


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("step", ["map", "filter", "flat_map"])
def test_a_spread_function_that_fails_sees_no_row_twice(step, processes, tmp_path):
    calls = np.frombuffer(mmap.mmap(-1, 100), np.uint8)

    def fn(row):
        calls[row["id"]] += 1
        row = failing_with(lambda: OSError("unreadable"))(row)
        return [row] if step == "flat_map" else row

    received = []
    with pytest.raises(OSError, match=rf"unreadable \(in {step}\(fn\), at .*2.jsonl, line 8"):
        for row in getattr(source("stream", tmp_path).map(dict), step)(fn).prefetch(workers=2, processes=processes):
            received += ids([row])
    assert received == list(range(57)) and calls.max() == 1


def test_a_worker_that_exits():
    with pytest.raises(tl.WorkerError, match="status 3"):
        list(tl.from_iterable(range(4)).map(lambda _: os._exit(3)).loader(num_workers=1))


def test_a_persistent_worker_killed_between_passes_is_replaced():
    with tl.from_iterable(range(4)).loader(num_workers=2, persistent_workers=True) as loader:
        assert list(loader) == [0, 1, 2, 3]
        threads = threading.active_count()
        workers()[0].kill()
        wait_until(lambda: threading.active_count() < threads)
        assert list(loader) == [0, 1, 2, 3]
