"""Which thread makes which CUDA call, on which stream and in what order. test_gpu.py needs a GPU for the effects."""

import multiprocessing
import os
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_loaders as tl
from tests.frameworks.cuda.stand_in import Cuda, OnGpu
from tests.support import ids, items, plain, through_json
from torch_loaders.frameworks.cuda.streams import side_stream

GPU, COUNT = torch.device("cuda", 3), 40

pytestmark = pytest.mark.filterwarnings("ignore:this shuffled pipe")


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda(monkeypatch)
    cuda.set_device(3)
    yield cuda
    side_stream.cache_clear()


@pytest.fixture(params=["indexed", "stream"])
def batches(request):
    def build():
        rows = [{"id": number, "x": np.full(2, number), "text": str(number)} for number in range(COUNT)]
        return tl.from_iterable(rows if request.param == "indexed" else lambda: iter(rows)).shuffle(0).batch(4)

    return build


def doubled(batch):
    return batch | {"x": 2 * batch["x"]}


AHEAD = {
    "after prefetch": lambda pipe, to: pipe.prefetch().to_torch(to),
    "before prefetch": lambda pipe, to: pipe.to_torch(to).prefetch(workers=2),
    "before processes": lambda pipe, to: pipe.to_torch(to).prefetch(processes=True),
    "map": lambda pipe, to: pipe.prefetch().to_torch(to).map(doubled),
    "take": lambda pipe, to: pipe.prefetch().to_torch(to).take(7),
    "many": lambda pipe, to: pipe.to_torch(to).map(doubled).repeat(2).skip(3).map(doubled).take(12).prefetch(),
    "loader": lambda pipe, to: pipe.to_torch(to).loader(num_workers=2, pin_memory=to == "cuda"),
    "pinning loader": lambda pipe, to: pipe.prefetch().to_torch(to).map(doubled).loader(pin_memory=to == "cuda"),
}


@pytest.mark.parametrize("form", AHEAD)
def test_each_copy_is_on_the_side_stream_and_the_loops_stream_waits_and_holds_it(cuda, batches, form):
    pipe, expected = AHEAD[form](batches(), "cuda"), items(AHEAD[form](batches(), None))
    own, found = torch.cuda.Stream(GPU), []
    with cuda.stream(own):
        for step, batch in enumerate(pipe):
            found.append(plain(batch))
            copies, event = cuda.named("copy")[2 * step : 2 * step + 2], cuda.named("record")[step]
            assert all(call.stream is side_stream(GPU) for call in (*copies, event))
            assert threading.current_thread() is not event.thread is copies[0].thread
            on_side = [call.name for call in cuda.calls if call.stream is event.stream]
            assert on_side[3 * step : 3 * step + 3] == ["copy", "copy", "record"]
            assert cuda.named("wait_event")[step:] == [("wait_event", threading.current_thread(), own, event.what)]
            held = [(call.stream, id(call.what)) for call in cuda.named("record_stream")[2 * step :]]
            assert held == [(own, id(call.what)) for call in copies]
            assert isinstance(batch["x"], OnGpu)
    assert found == expected
    assert {call.what for call in cuda.named("pin")} == {3}


@pytest.mark.parametrize("form", AHEAD)
def test_a_state_counts_what_was_delivered_and_loads_without_a_gpu(cuda, batches, form):
    before, pipe = threading.active_count(), AHEAD[form](batches(), "cuda")
    head = items(islice(iterator := iter(pipe), 3))
    assert cuda.wait_for("record", 5)
    state = through_json(pipe.state_dict())
    pipe.close()
    assert threading.active_count() <= before and not multiprocessing.active_children() and not list(iterator)
    for device in ("cuda", None):
        resumed = AHEAD[form](batches(), device)
        resumed.load_state_dict(state)
        assert head + items(resumed) == items(AHEAD[form](batches(), None))


@pytest.mark.parametrize("form", ["after prefetch", "before prefetch", "map", "take"])
def test_gathering_goes_on_during_a_copy_and_both_during_a_step(cuda, monkeypatch, form):
    def gather(number):
        cuda.note("gather", None)
        return {"x": np.full(1 << 18, number)}  # so large that it is read alone

    def slow_pin(tensor, pin=cuda.pin):
        assert cuda.wait_for("gather", 4)
        return pin(tensor)

    monkeypatch.setattr(cuda, "pin", slow_pin)
    with AHEAD[form](tl.from_iterable(range(COUNT)).map(gather).batch(1), "cuda") as pipe:
        next(iterator := iter(pipe))
        assert cuda.wait_for("copy", 3)
        iterator.close()
    assert len(cuda.named("copy")) == 3


def test_the_device_is_the_one_current_where_each_pass_begins(cuda, batches):
    pipe = batches().to_torch("cuda").prefetch()
    for index, given, wanted in [(5, pipe, 5), (1, pipe, 1), (1, batches().prefetch().to_torch("cuda:6"), 6)]:
        cuda.calls.clear()
        cuda.set_device(index)
        list(given)
        assert {call.stream.device.index for call in cuda.calls if call.stream} == {wanted}
        assert {call.what for call in cuda.named("pin")} == {wanted} and cuda.current_device() == index


def test_a_map_after_the_copy_runs_in_the_loop_after_the_wait(cuda, batches):
    def look(batch):
        cuda.note("map", None, type(batch["x"]))
        return batch

    list(batches().to_torch("cuda").map(look).prefetch())
    here = [call.name for call in cuda.calls if call.thread is threading.current_thread()]
    assert here == ["wait_event", "record_stream", "record_stream", "map"] * 10
    assert {call.what for call in cuda.named("map")} == {OnGpu}


def test_functions_leave_the_loops_thread_only_after_prefetch(cuda):
    threads, rows = set(), tl.from_arrays({"x": np.arange(8)})
    list(rows.map(lambda row: threads.add(threading.current_thread()) or row).batch(2).to_torch("cuda"))
    assert threads == {threading.current_thread()}
    assert {call.stream for call in cuda.named("copy")} == {side_stream(GPU)}
    assert [call.name for call in cuda.calls[4:7]] == ["record_stream", "synchronize", "pin"]
    cuda.calls.clear()
    list(rows.batch(2).to_torch("cuda"))
    assert threading.current_thread() not in {call.thread for call in cuda.named("copy")}


@pytest.mark.parametrize(
    "later",
    [
        lambda pipe: pipe.random_map(lambda batch, rng: doubled(batch)),
        lambda pipe: pipe.map(doubled, workers=2),
        lambda pipe: pipe.filter(bool),
        lambda pipe: tl.concat([pipe, pipe]),
    ],
)
def test_other_later_steps_keep_the_copy_in_their_thread_and_hand_over(cuda, batches, later):
    own, expected = torch.cuda.Stream(GPU), items(later(batches().to_torch()))
    with cuda.stream(own):
        found = list(later(batches().to_torch("cuda")).prefetch())
    assert plain(found) == expected
    assert {call.stream for call in cuda.named("copy")} == {cuda.default_stream(GPU)}
    assert {(call.stream, call.what) for call in cuda.named("wait_stream")} == {(own, cuda.default_stream(GPU))}
    assert {id(batch["x"]) for batch in found} <= {id(call.what) for call in cuda.named("record_stream")}


def test_a_tensor_that_a_function_made_on_the_gpu_is_handed_over_too(cuda, batches):
    own = torch.cuda.Stream(GPU)
    pipe = batches().map(lambda batch: batch | {"made": torch.ones(1).as_subclass(OnGpu)}).prefetch().to_torch("cuda")
    with cuda.stream(own):
        batch, *_ = pipe
    assert cuda.named("wait_stream")[0][2:] == (own, cuda.default_stream(GPU))
    assert any(call.what is batch["made"] and call.stream is own for call in cuda.named("record_stream"))


def test_rows_that_are_not_valid_carry_no_loss_after_a_later_map(cuda):
    rows = tl.from_arrays({"input_ids": [[1, 2]] * 3}).shard(1, 2, tail="mask").batch(2).prefetch()
    (batch,) = rows.to_torch("cuda").map(lambda batch: batch | {"labels": batch["input_ids"] + 0})
    assert batch["labels"].tolist() == [[1, 2], [-100, -100]]


@pytest.mark.parametrize("after", [False, True])
def test_a_fault_comes_after_the_batches_before_it_and_names_its_place(cuda, after):
    def fail(batch):
        return {"id": batch["id"] + 0 // (int(batch["id"][0]) - 6)}

    pipe, found = tl.from_arrays({"id": np.arange(20)}).batch(2).prefetch(), []
    pipe = pipe.to_torch("cuda").map(fail) if after else pipe.map(fail).to_torch("cuda")
    with pytest.raises(ZeroDivisionError, match=r"in map\(fail\), at .*row 6"):
        found.extend(pipe)
    assert ids(found) == list(range(6)) and pipe.state_dict() == pipe.state_dict(steps=3)


def test_persistent_workers_outlast_a_pass(cuda, batches):
    pipe = batches().map(lambda batch: batch | {"id": np.array(os.getpid())}).to_torch("cuda")
    with pipe.loader(num_workers=2, persistent_workers=True) as loader:
        workers = set(ids(loader))
        assert set(ids(loader)) == workers and len(workers - {os.getpid()}) == 2
    assert not multiprocessing.active_children()


def test_looking_at_items_copies_them_on_the_callers_stream(cuda):
    pipe = tl.from_arrays({"x": np.arange(4)}).batch(2).prefetch().to_torch("cuda").map(doubled)
    assert plain([pipe[1], *pipe.head(1)]) == [{"x": [4, 6]}, {"x": [0, 2]}]
    assert {call.stream for call in cuda.named("copy")} == {cuda.default_stream(GPU)}


@pytest.mark.parametrize("later", [lambda pipe: pipe, lambda pipe: pipe.filter(bool)])
def test_a_plain_dataloaders_workers_are_told_what_to_do(batches, later):
    with pytest.raises(ValueError, match=r"use pipe\.loader\(num_workers=n\)"):
        list(DataLoader(later(batches().to_torch("cuda")), batch_size=None, num_workers=1, timeout=60))
