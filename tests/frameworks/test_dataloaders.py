"""A pipe in torch's and torchdata's own machinery."""

import pickle
import subprocess
import sys
import warnings
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, TensorDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import GPT2, ids, items, plain, write_files

pytestmark = pytest.mark.filterwarnings("ignore:this shuffled pipe")


@pytest.fixture(params=["indexed", "stream"])
def make(request, tmp_path):
    folder = write_files(tmp_path, [{"id": number} for number in range(60)], [9, 30, 21])

    def build():
        rows = tl.read_jsonl(folder)
        return (rows.cache() if request.param == "indexed" else rows).shuffle(seed=0, buffer=8).map(lambda row: row)

    return build


def in_epoch(pipe, epoch, workers=2):
    pipe.set_epoch(epoch)
    return items(DataLoader(pipe, batch_size=None, num_workers=workers))


def test_the_main_job_is_the_same_through_every_door(tmp_path):
    folder = write_files(tmp_path, [{"text": f"Document {n}. " * n} for n in range(40)], [25, 15])

    def job():
        return tl.read_jsonl(folder).tokenize(GPT2).cache().pack(32).shuffle(seed=0).shard().batch(8)

    cold = list(DataLoader(job(), batch_size=None, num_workers=2))
    assert (cold[0]["input_ids"].dtype, cold[0]["input_ids"].shape) == (torch.int64, (8, 32))
    for door in (job().loader(num_workers=2), StatefulDataLoader(job(), batch_size=None), job().prefetch().to_torch()):
        batches = list(door)
        assert all(isinstance(batch["input_ids"], torch.Tensor) for batch in batches)
        assert plain(batches) == plain(cold)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_epoch_and_state_reach_persistent_workers(make, context):
    pipe = make().batch(3)
    loader = DataLoader(pipe, batch_size=None, num_workers=2, persistent_workers=True, multiprocessing_context=context)
    expected = [in_epoch(make().batch(3), epoch) for epoch in range(3)]
    assert expected[0] != expected[1]
    for epoch in range(3):
        pipe.set_epoch(epoch)
        assert items(loader) == expected[epoch]
    pipe.set_epoch(1)
    items(islice(loader, 5))
    state = pipe.state_dict(steps=5)
    pipe.set_epoch(2)
    pipe.load_state_dict(state)
    assert items(islice(loader, 1)) == expected[1][5:6]
    assert items(loader) == expected[1][5:]
    assert items(loader) == expected[1]


def test_a_plain_dataloader_resumes_from_steps(make):
    pipe = make().batch(4)
    whole = in_epoch(pipe, 0, workers=3)
    with pytest.raises(tl.StateError, match="steps="):
        pipe.state_dict()
    for step in (1, 8, len(whole) - 1):
        resumed = make().batch(4)
        resumed.load_state_dict(pipe.state_dict(steps=step))
        assert in_epoch(resumed, 0, workers=3) == whole[step:]
        again = make().batch(4)
        again.load_state_dict(resumed.state_dict(steps=1))
        assert in_epoch(again, 0, workers=3) == whole[step + 1 :]
    assert in_epoch(resumed, 0, workers=3) == whole


@pytest.mark.parametrize("workers", [0, 2])
def test_the_dataloader_may_do_the_batching(make, workers):
    for loader in (
        DataLoader(make(), batch_size=4, num_workers=workers),
        make().loader(batch_size=4, num_workers=workers),
    ):
        assert sorted(ids(loader)) == list(range(60))


@pytest.mark.parametrize("workers", [0, 2])
def test_our_loader_resumes_at_any_step(make, workers):
    loader = make().batch(7).loader(num_workers=workers)
    run = [(plain(batch), loader.state_dict()) for batch in loader]
    assert isinstance(loader, DataLoader)
    for step, (_, state) in enumerate(run, 1):
        resumed = make().batch(7).loader(num_workers=workers)
        resumed.load_state_dict(state)
        assert items(resumed) == [batch for batch, _ in run[step:]]


@pytest.mark.parametrize("batch_size", [None, 7])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_stateful_dataloader_resumes_without_replay(make, workers, persistent, batch_size):
    def build():
        pipe = make() if batch_size else make().batch(7)
        return pipe, StatefulDataLoader(pipe, batch_size, num_workers=workers, persistent_workers=persistent)

    pipe, loader = build()
    pipe.set_epoch(1)
    run = [(plain(batch), loader.state_dict()) for batch in loader]
    finished = loader.state_dict()
    pipe.set_epoch(2)
    next_epoch = items(loader)
    for step in (1, 4, len(run)):
        pipe, loader = build()
        loader.load_state_dict(run[step - 1][1])
        assert items(loader) == [batch for batch, _ in run[step:]]
        pipe.set_epoch(2)
        assert items(loader) == next_epoch
    pipe, loader = build()
    loader.load_state_dict(finished)
    pipe.set_epoch(2)
    assert items(loader) == next_epoch


@pytest.mark.parametrize("workers", [0, 2])
def test_as_a_datapipe_among_torchs_own(make, workers):
    datapipe = make().as_datapipe()
    assert isinstance(datapipe, IterDataPipe)
    chained = datapipe.map(dict).batch(5).collate()
    assert sorted(ids(DataLoader(chained, batch_size=None, num_workers=workers))) == list(range(60))


class DividesItself(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(20)[info.id :: info.num_workers] if info else range(20))


@pytest.mark.parametrize(
    "foreign",
    [
        lambda: IterableWrapper(range(20)).sharding_filter().map(int),
        lambda: nodes.Mapper(nodes.IterableWrapper(range(20)), int),
        lambda: nodes.Loader(nodes.IterableWrapper(range(20))),
        DividesItself,
        lambda: lambda: iter(tl.from_iterable(range(20))),
    ],
)
def test_foreign_sources_give_each_row_once_in_every_pass(foreign):
    pipe = tl.from_iterable(foreign())
    assert list(pipe) == list(pipe) == list(DataLoader(pipe, batch_size=None, num_workers=3)) == list(range(20))


def test_as_a_source_of_torchdatas_nodes(make):
    def build():
        return nodes.Loader(nodes.Batcher(nodes.IterableWrapper(make()), 4))

    loader, resumed = build(), build()
    head = items(islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert head + items(resumed) == items(build())


def test_from_dataset_and_list_files(tmp_path):
    x, y = torch.arange(12.0).reshape(6, 2), torch.arange(6)
    pipe = tl.from_dataset(TensorDataset(x, y)).batch(4)
    torch.testing.assert_close(list(pipe.to_torch()), list(DataLoader(TensorDataset(x, y), 4)))
    assert isinstance(next(iter(pipe.to_numpy()))[0], np.ndarray)
    for name in ("10.png", "2.png"):
        (tmp_path / name).touch()
    assert items(tl.list_files(tmp_path)) == [{"path": str(tmp_path / name)} for name in ("2.png", "10.png")]


def test_to_torch_moves_arrays_and_leaves_text():
    (batch,) = tl.from_arrays({"x": np.ones((2, 3)), "t": ["a", "b"]}).batch(2).to_torch("meta")
    assert (batch["x"].device.type, batch["x"].shape, batch["t"]) == ("meta", (2, 3), ["a", "b"])


def test_a_pickled_pipe_keeps_its_epoch_and_is_independent(make):
    pipe = make()
    pipe.set_epoch(3)
    copy = pickle.loads(pickle.dumps(pipe))
    expected = ids(pipe)
    pipe.set_epoch(4)
    assert ids(copy) == expected


def test_ranks_find_their_own_rows_and_an_unsharded_pipe_warns():
    rows = tl.from_arrays({"id": np.arange(100)})
    sharded = rows.shard()
    assert len(sharded) == 100  # too early, and not remembered

    def rank_job(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mine = ids(DataLoader(sharded, batch_size=None, num_workers=3))
            ids(rows)
        return mine, len(sharded), sum("not sharded" in str(warning.message) for warning in caught)

    assert run_ranks(rank_job, 2) == [(list(range(rank, 100, 2)), 50, 1) for rank in range(2)]


def test_import_leaves_the_optional_libraries_alone():
    code = "import sys, torch_loaders; print({'jax', 'datasets', 'transformers', 'h5py'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120).stdout == "set()\n"
