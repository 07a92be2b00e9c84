"""However a pass ends, no thread, process, descriptor or shared memory is left."""

import gc
import inspect
import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import torch_loaders as tl
from tests.support import ids
from tests.workers.watching import IN_PROCESSES, KINDS, WAYS, baseline, left_since, source, wait_until, workers


def large(row):
    return {**row, "image": np.zeros(1 << 16, np.uint8)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_left_after_the_end_break_close_or_collection(kind, way, tmp_path):
    pipe, before = WAYS[way](source(kind, tmp_path), large), baseline()
    kept = list(pipe)
    assert not left_since(before), "the end"

    for _ in pipe:
        assert left_since(before)
        break
    assert not left_since(before), "break"

    iter(pipe)
    assert not left_since(before), "never read"

    read, unread = iter(pipe), iter(pipe)
    next(read)
    pipe.close()
    assert not left_since(before), "close()"
    assert list(read) == list(unread) == []

    cycle = [iter(pipe)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert not left_since(before), "garbage collection"
    assert sorted(ids(kept)) == list(range(100))


@pytest.mark.parametrize("way", WAYS)
def test_closing_an_unread_iterator_ends_its_workers(way, tmp_path):
    pipe, before = WAYS[way](source("indexed", tmp_path), dict), baseline()
    unread = iter(pipe)
    assert inspect.getgeneratorstate(unread) == inspect.GEN_SUSPENDED  # else Python 3.12 would run no clean-up
    unread.close()
    assert not left_since(before)


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_closing_or_dropping_a_pass_leaves_a_siblings_workers_alone(kind, processes, tmp_path):
    shared, before = source(kind, tmp_path).map(large, workers=2, processes=processes), baseline()
    train, other = shared.repeat(3).batch(4), shared.batch(2)
    first = next(batches := iter(train))
    running = left_since(before)
    next(closed := iter(other))
    next(iter(shared))
    other.close()
    shared.close()
    assert left_since(before) == running and list(closed) == []
    assert ids([first, *batches]) == list(range(100)) * 3
    assert not left_since(before)


@pytest.mark.parametrize("processes", [False, True])
def test_outside_a_pass_a_parallel_map_runs_in_the_caller(processes):
    def who(_):
        return os.getpid(), threading.get_ident()

    pipe = tl.from_iterable(range(8)).map(lambda row: str(who(row)), workers=2, processes=processes).batch(4)
    batches = iter(pipe)
    assert str(who(0)) not in next(batches)
    assert set(pipe[1]) == {str(who(0))}
    batches.close()


@pytest.mark.parametrize("kind", KINDS)
def test_laps_and_prefetching_threads_share_the_workers_of_their_pass(kind, tmp_path):
    rows = source(kind, tmp_path, 8).map(lambda _: os.getpid(), workers=2, processes=True)
    assert len(set(rows.repeat(5).prefetch(workers=3))) <= 2


def test_persistent_workers_end_on_close_and_with_their_loader(tmp_path):
    before = baseline()
    loader = source("indexed", tmp_path).loader(num_workers=2, persistent_workers=True)
    list(loader)
    assert len(left_since(before)["processes"]) == 2
    loader.close()
    assert not left_since(before)
    next(iter(loader))
    del loader
    assert not left_since(before)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_left_after_ctrl_c(kind, way, tmp_path, capfd):
    def interrupt():
        for worker in workers():  # a terminal signals them all
            worker.send_signal(signal.SIGINT)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    pipe, before = WAYS[way](source(kind, tmp_path).repeat(), lambda row: time.sleep(0.002) or row), baseline()
    handler, timer = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Timer(0.02, interrupt)
    try:
        for step, _ in enumerate(pipe):
            if step == 10:
                timer.start()
    except KeyboardInterrupt:
        timer.join()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not left_since(before)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("way", ["prefetch processes", "loader"])
def test_workers_stuck_in_the_users_code_are_ended(way, tmp_path):
    pipe = WAYS[way](source("stream", tmp_path), lambda row: time.sleep(600) if row["id"] else row)
    before = baseline()
    for _ in pipe:
        break
    assert not left_since(before)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_end_when_their_parent_is_killed(tmp_path):
    def parent():
        stuck = lambda row: time.sleep(600) if row["id"] > 1 else large(row)  # noqa: E731
        passes = [iter(WAYS[way](source("indexed", tmp_path), fn)) for way in IN_PROCESSES for fn in (large, stuck)]
        for each in passes:
            next(each)
        ready.send(None)
        time.sleep(600)

    context = multiprocessing.get_context("fork")
    listening, ready = context.Pipe()
    (process := context.Process(target=parent)).start()
    try:
        assert listening.poll(60)
        children = psutil.Process(process.pid).children()
        assert len(children) == 4 * len(IN_PROCESSES)
        maps = {mapping.path for child in children for mapping in child.memory_maps()}
    finally:
        process.kill()
        process.join()
    wait_until(lambda: all(map(has_ended, children)))
    assert not [path for path in maps if path.startswith("/dev/shm") and os.path.exists(path)]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # from Python 3.12 on; pytest would keep each
def test_200_loaders_opened_and_dropped_leak_nothing():
    def open_and_drop(count):
        for number in range(count):
            pipe = tl.from_arrays({"id": np.arange(64)}).map(large)
            loader = pipe.loader(num_workers=1, persistent_workers=number % 2 == 0)
            next(iter(loader if number % 3 else pipe.prefetch(processes=True).prefetch(workers=2 - number % 6 // 3)))

    open_and_drop(6)
    before, objects = baseline(), len(gc.get_objects())
    open_and_drop(200)
    assert not left_since(before)
    gc.collect()
    assert len(gc.get_objects()) < objects + 200
