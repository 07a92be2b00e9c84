"""The clock is the tests' own, and moves only when a step says so."""

import multiprocessing
import threading
import time
import types

import pytest

import torch_loaders as tl
from tests.inspection.corpus import write_documents
from tests.inspection.test_trace import PIPES
from tests.support import items, plain
from torch_loaders.core.state.feed import Start
from torch_loaders.inspection import profile
from torch_loaders.inspection.tree import first_items


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def taking(seconds, name):
        def step(item):
            clock.now += seconds
            return item

        step.__name__ = name
        return step

    clock.taking = taking
    monkeypatch.setattr(profile, "time", clock)
    return clock


@pytest.mark.parametrize("source", [range(40), lambda: iter(range(40))])
def test_each_step_is_charged_its_own_time(source, clock):
    pipe = tl.from_iterable(source).map(clock.taking(1, "light")).map(clock.taking(5, "heavy"))
    result = pipe.batch(4).map(clock.taking(2, "late")).to_torch().profile(10)
    assert result.stages[1:] == [
        ("map(light)", 40, 40),
        ("map(heavy)", 40, 200),
        ("batch(4)", 10, 0),
        ("map(late)", 10, 20),
        ("(handing over)", 10, 0),
        ("to_torch()", 10, 0),
    ]
    assert result.bottleneck.name == "map(heavy)"
    assert result.consumer.items == 10 and result.consumer.first + result.consumer.waited == 260
    assert "Bottleneck: map(heavy), with 77% of the time" in repr(result)


@pytest.mark.parametrize("indexed", [True, False])
def test_the_sources_of_a_mix_are_told_apart(indexed, clock):
    def source(seconds):
        return tl.from_iterable(range(9) if indexed else lambda: range(9)).map(clock.taking(seconds, "read"))

    result = tl.mix({"a": source(1), "b": source(7)}, {"a": 3, "b": 1}).profile(400)
    a, b = (stage for stage in result.stages if "read" in stage.name)
    assert (a.seconds, b.seconds, result.bottleneck) == (a.rows, 7 * b.rows, b)
    assert (a.rows, b.rows) == (300, 100) or not indexed  # a stream reads ahead


def test_an_endless_pipe_is_read_for_a_second(clock):
    assert 1 <= tl.from_iterable(range(3)).repeat().map(clock.taking(1 / 8, "slow")).profile().bottleneck.seconds <= 2


def test_the_wait_in_a_real_loop(clock):
    pipe = tl.from_iterable(lambda: map(clock.taking(1, "read"), range(9)))
    result = pipe.profile(2)
    for epoch in range(2):
        for number in result.watch(pipe):
            clock.now += 3
            assert pipe.state_dict()["position"] and number < 9
        waiting = result.consumer
        assert (waiting.items, waiting.first + waiting.waited, waiting.worked) == tuple(
            n * (epoch + 1) for n in (9, 9, 27)
        )
    assert "Your loop waited" in repr(result) and "22.9% of its time" in repr(result)


@pytest.mark.parametrize("name", PIPES)
def test_the_timed_copy_does_the_same_work(name, tmp_path):
    sources = (tl.read_jsonl(write_documents(tmp_path / folder)).cache() for folder in "ab")
    pipe = PIPES[name](*sources)
    copy = profile.timed(pipe._feed.node, {})
    assert plain(list(first_items(copy, Start(), 5))) == items(pipe.take(5))
    assert all(stage.rows for stage in pipe.profile(12).stages if "cache" not in stage.name)


DELIVERIES = {
    "plain": lambda pipe: pipe,
    "threads": lambda pipe: pipe.prefetch(workers=2),
    "processes": lambda pipe: pipe.prefetch(workers=2, processes=True),
    "parallel map": lambda pipe: pipe.map(dict, workers=2, processes=True),
}


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("delivery", DELIVERIES)
def test_the_position_does_not_move_and_nothing_is_left_running(indexed, delivery, tmp_path):
    source = tl.read_jsonl(write_documents(tmp_path))
    pipe = DELIVERIES[delivery]((source.cache() if indexed else source).pack(8).shuffle().batch(2))
    whole = items(pipe)
    pipe.load_state_dict(pipe.state_dict(steps=3))
    state, before = pipe.state_dict(), {*threading.enumerate(), *multiprocessing.active_children()}
    assert pipe.profile(4).consumer.items == 4
    deadline = time.monotonic() + 20
    while {*threading.enumerate(), *multiprocessing.active_children()} - before:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert pipe.profile(1000).items == len(whole) - 3
    assert pipe.state_dict() == state and items(pipe) == whole[3:]


def test_an_empty_pipe():
    assert "got no item" in repr(tl.from_iterable([]).profile())
