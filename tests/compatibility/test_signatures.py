"""Every call and command that release 0.1.0 took is still taken, and means the same."""

import pytest
from torch.utils.data import DataLoader, IterableDataset

import torch_loaders as tl
from tests.compatibility import signatures
from tests.compatibility.common import stored


@pytest.mark.parametrize("name", signatures.OWNERS)
def test_every_recorded_call_still_binds(name):
    holder, problems = signatures.owner(name), []
    frozen = {key.partition(":")[2]: old for key, old in stored("signatures").items() if key.startswith(f"{name}:")}
    for dotted, old in frozen.items():
        try:
            value = signatures.find(holder, dotted)
        except AttributeError:
            problems.append(f"{dotted} is gone")
            continue
        if old is not None:
            problems += [f"{dotted}: {each}" for each in signatures.breaks(old, signatures.parameters(value))]
    assert frozen and not problems, "\n".join(problems)
    if name not in ("loader", "smp"):
        assert {dotted for dotted in frozen if "." not in dotted} <= set(holder.__all__)


def test_classes_keep_their_bases():
    pipe = tl.from_iterable([1])
    assert isinstance(pipe, IterableDataset) and isinstance(pipe.loader(), DataLoader)
    assert all(issubclass(error, tl.LoaderError) for error in (tl.DataError, tl.StateError, tl.WorkerError))


def test_every_recorded_command_and_flag_is_still_there():
    today = signatures.command_line()
    for command, forms in stored("commands").items():
        assert set(forms) <= set(today[command]), command


@pytest.mark.parametrize(
    ("new", "binds"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, c=2: 0, True),
        (lambda a=0, b=1, d=3, *, c=2, e=4: 0, True),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_the_comparison_itself(new, binds):
    old = signatures.parameters(lambda a, b=1, *, c=2: 0)
    assert (not signatures.breaks(old, signatures.parameters(new))) == binds
