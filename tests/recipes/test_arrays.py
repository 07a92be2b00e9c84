from types import SimpleNamespace

import numpy as np
import pytest

from torch_loaders.recipes.arrays import Dataloader, DataloaderOp, GNNDataLoaderOp, dataloader_op

DATA = np.arange(46).reshape(23, 2)


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("size", [1, 5, 8, 12, 23])
def test_batches_wrap_for_ever_and_stay_valid_through_the_next_call(size, drop_last):
    loader = Dataloader(DATA, size, func=lambda data: data * 2, drop_last=drop_last)
    loader.init_states()
    expected = [2 * DATA[start : start + size] for start in range(0, 24 - size if drop_last else 23, size)]
    assert (loader.samples_num, loader.batch_num, loader.shape) == (23, len(expected), (size, 2))
    addresses, previous = set(), None
    for step, from_pipe in enumerate(loader.pipe.take(3 * len(expected) + 4)):
        wanted = expected[step % len(expected)]
        assert loader.get_cur_shape() == wanted.shape
        if step % 2:
            assert np.array_equal(loader.get_next_arr(), wanted) and np.array_equal(loader.get_next_arr(), wanted)
        batch = loader.get_arr()
        assert batch.dtype == np.float32 and loader.last_batch_size == len(wanted)
        assert np.array_equal(batch, wanted) and np.array_equal(from_pipe["default"], wanted)
        assert previous is None or np.array_equal(*previous)
        previous = batch, wanted
        addresses.add(batch.ctypes.data)
    assert len(addresses) == 3 + (not drop_last and 23 % size > 0)


def test_the_batch_size_never_shrinks():
    assert Dataloader(DATA, 20).get_arr().shape == (20, 2)
    assert Dataloader(DATA, 30, drop_last=False).get_arr().shape == (23, 2)
    with pytest.raises(ValueError, match="too few for a batch of 30"):
        Dataloader(DATA, 30).init_states()


def test_a_second_init_splits_the_whole_data_again():
    loader = Dataloader(DATA, 7)
    for rank in (1, 1, 2):
        loader.init_states(rank, 3)
        assert loader.samples_num == 7 and np.array_equal(loader.get_arr(), DATA[7 * rank : 7 * rank + 7])
    with pytest.raises(ValueError, match="less than nrank"):
        loader.init_states(3, 3)


def test_writing_to_a_batch_leaves_the_data_alone():
    data = DATA.astype(np.float32)
    loader = Dataloader(data, 23)
    for _ in range(5):
        batch = loader.get_arr()
        assert np.array_equal(batch, DATA)
        batch[:] = 0


def test_the_op_holds_loaders_by_name():
    op = dataloader_op([Dataloader(DATA, 2, "train"), [DATA, 3, "validate"], {"raw_data": DATA, "batch_size": 4}])
    op.backward_hook(SimpleNamespace(context_launch=True, rank=1, nrank=2))
    assert [op.get_batch_num(name) for name in ("train", "validate", "default")] == [5, 3, 2]
    assert op.get_cur_shape("validate") == (3, 2)
    assert op.get_next_arr("train").tolist() == op.get_arr("train").tolist() == DATA[11:13].tolist()
    op.backward_hook(SimpleNamespace(context_launch=False))
    assert op.get_batch_num("train") == 11
    with pytest.raises(KeyError, match="'validate'"):
        op.get_arr("test")
    with pytest.raises(ValueError, match="two loaders"):
        dataloader_op([[DATA, 1], [DATA, 2]])


@pytest.mark.parametrize(("op", "on_gpu"), [(DataloaderOp([]), False), (GNNDataLoaderOp(len, ctx="gpu:0"), True)])
def test_ops_are_graph_nodes(op, on_gpu):
    assert (op.on_gpu, op.on_cpu, op.desc) == (on_gpu, not on_gpu, op.name)
    assert op.gradient(None) is None and op.forward_hook(None) is None
    with pytest.raises(NotImplementedError):
        op.infer_shape([])


def test_the_graph_op_looks_one_graph_ahead():
    op = GNNDataLoaderOp(np.zeros)
    GNNDataLoaderOp.step(2)
    GNNDataLoaderOp.step(3)
    assert (op.get_cur_shape("train"), len(op.get_next_arr("train")), op.get_batch_num("train")) == ((2,), 3, None)
    op.step(4)
    assert (len(op.get_arr("train")), len(op.get_next_arr("train"))) == (3, 4)


class ExecutorArray:
    """Has no `len`, and shares the buffer."""

    def __init__(self, array):
        self.array = array


def test_wrap_gives_the_executors_type_once_for_each_batch():
    wrapped = []

    def wrap(array):
        wrapped.append(ExecutorArray(array))
        return wrapped[-1]

    op = dataloader_op([[DATA, 10, "train", None, False], Dataloader(DATA, 23, "validate", wrap=np.sum)], wrap=wrap)
    for step, start in enumerate([0, 10, 20] * 3):
        ahead, rows = op.get_next_arr("train"), DATA[start : start + 10]
        assert op.get_cur_shape("train") == rows.shape
        assert op.get_next_arr("train") is ahead is op.get_arr("train") is wrapped[step] is wrapped[-1]
        assert ahead.array.tolist() == rows.tolist() and op.dataloaders["train"].last_batch_size == len(rows)
        assert not step or not np.shares_memory(ahead.array, wrapped[-2].array)
    assert op.get_arr("validate") == DATA.sum()
    with pytest.raises(TypeError, match="must return the wrapped batch"):
        Dataloader(DATA, 5, wrap=lambda array: None).get_arr()
