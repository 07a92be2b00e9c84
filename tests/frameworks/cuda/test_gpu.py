"""On a real GPU. The kernels are slow on purpose, so that a missing wait or a reused block gives wrong values."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_loaders as tl
from torch_loaders.frameworks.cuda.streams import side_stream

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STEPS, WIDTH = 24, 1 << 20
FORMS = {
    "alone": lambda pipe: pipe.to_torch("cuda"),
    "after prefetch": lambda pipe: pipe.prefetch().to_torch("cuda"),
    "before prefetch": lambda pipe: pipe.to_torch("cuda").prefetch(workers=2),
    "map": lambda pipe: pipe.prefetch().to_torch("cuda").map(lambda batch: {"x": batch["x"] + 0}),
    "take": lambda pipe: pipe.prefetch().to_torch("cuda").take(STEPS),
    "filter": lambda pipe: pipe.to_torch("cuda").filter(bool).prefetch(),
    "pinning loader": lambda pipe: pipe.to_torch("cuda").loader(pin_memory=True),
    "workers": lambda pipe: pipe.to_torch("cuda").loader(num_workers=2, pin_memory=True),
}
EXPECTED = [[step, step] for step in range(STEPS)]


def batches():
    """Batch k is 4 MB of the number k."""
    return tl.from_arrays({"x": np.arange(STEPS, dtype=np.int32).repeat(WIDTH).reshape(STEPS, WIDTH)}).batch(1)


def stall():
    """Keep the current stream busy for about 50 ms, while the host goes on."""
    torch.cuda._sleep(100_000_000)


def extremes(pipe, before_reading=lambda: None):
    """Each batch's least and greatest value. The host waits for nothing, and drops each batch, until the end."""
    found = []
    for batch in pipe:
        before_reading()
        found.append(torch.stack([batch["x"].min(), batch["x"].max()]))
    return torch.stack(found).tolist()


@pytest.fixture(params=["default stream", "own stream"])
def stream(request):
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "own stream" else torch.cuda.default_stream()):
        extremes(batches().to_torch("cuda"))  # loading kernels and allocating could wait for the device
        yield
    torch.cuda.synchronize()


@pytest.mark.parametrize("form", FORMS)
def test_memory_is_not_reused_under_a_slow_kernel(stream, form):
    assert extremes(FORMS[form](batches()), stall) == EXPECTED


def test_the_slow_kernel_does_show_reuse_without_record_stream(stream, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    assert extremes(FORMS["after prefetch"](batches()), stall) != EXPECTED


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_is_not_read_nor_its_pinned_memory_reused_before_a_slow_copy_ends(stream, form, monkeypatch):
    pin = torch.Tensor.pin_memory

    def stall_and_pin(tensor):
        stall()  # on the stream that the copy is about to join
        return pin(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", stall_and_pin)
    assert extremes(FORMS[form](batches())) == EXPECTED


def test_copies_do_not_wait_for_the_step(stream):
    iterator = iter(FORMS["after prefetch"](batches()))
    list(islice(iterator, 4))
    for _ in range(40):
        stall()
    next(iterator), next(iterator), next(iterator)  # the last was sent after the stall began
    side_stream(torch.device("cuda", torch.cuda.current_device())).synchronize()
    assert not torch.cuda.current_stream().query()
    iterator.close()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("form", FORMS)
def test_the_device_is_the_callers(form):
    pipe = FORMS[form](batches())
    with torch.cuda.device(1):
        assert {batch["x"].device.index for batch in pipe} == {1}


@pytest.mark.parametrize("form", FORMS)
def test_a_resume_goes_on_with_the_next_batch(form):
    pipe, resumed = FORMS[form](batches()), FORMS[form](batches())
    head = extremes(islice(pipe, 5))
    resumed.load_state_dict(pipe.state_dict())
    assert head + extremes(resumed) == EXPECTED


def test_odd_values_arrive_whole():
    row = {
        "empty": np.zeros((0, 3)),
        "scalar": np.float32(2),
        "reversed": np.arange(6).reshape(2, 3).T[::-1],
        "half": torch.ones(2, dtype=torch.bfloat16),
        "there": torch.arange(3, device="cuda"),
        "nested": [{"flags": np.array([True, False])}],
    }
    pipe = tl.from_iterable([0]).batch(1).collate(lambda _: row).prefetch()
    (found,), (expected,) = pipe.to_torch("cuda"), pipe.to_torch()
    torch.testing.assert_close(found, expected, check_device=False)
    assert found["empty"].is_cuda and found["nested"][0]["flags"].is_cuda


def test_loader_pins_and_a_plain_dataloaders_workers_are_refused():
    assert all(batch["x"].is_pinned() for batch in batches().loader(num_workers=2, pin_memory=True))
    with pytest.raises(ValueError, match=r"use pipe\.loader"):
        list(DataLoader(batches().to_torch("cuda"), batch_size=None, num_workers=1, timeout=60))
