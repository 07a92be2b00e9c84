import pickle
from itertools import product
from types import SimpleNamespace

import datasets
import numpy as np
import pytest

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import items, plain
from tests.tokenize.tokenizers_under_test import GPT2, T5, load, reference
from torch_loaders.recipes.seq2seq import DataPrepare

MARKERS = "<THING_START> <THING_END> <PROPERTY_START> <PROPERTY_END> <NAME> <DESC> SIG UNIT DATA_TYPE"
CONFIG = SimpleNamespace(max_length=12, pad_token_id=0, decoder_start_token_id=7)
PAIRS = {
    "input": [f"<NAME>{n}<DESC>SIGNAL " + "of the pump " * (n % 5) for n in range(22)] + [""],
    "output": [f"<THING_START>{'UNIT DATA_TYPE ' * (n % 8)}<THING_END>" for n in range(22)] + [""],
}


@pytest.fixture(scope="module")
def prepared():
    return DataPrepare(datasets.Dataset.from_dict(PAIRS), CONFIG)


@pytest.fixture(scope="module")
def expected():
    tokenizer = load(T5)
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS.split()})
    options = {"max_length": 12, "padding": "max_length", "truncation": True}
    inputs, targets = tokenizer(PAIRS["input"], **options), tokenizer(text_target=PAIRS["output"], **options)
    columns = {
        **inputs,
        "labels": targets["input_ids"],
        "decoder_input_ids": [[7, *row[:-1]] for row in targets["input_ids"]],
        "decoder_attention_mask": targets["attention_mask"],
    }
    return {name: np.array(rows) for name, rows in columns.items()}


def rows_of(expected, index):
    return {name: array[index].tolist() for name, array in expected.items()}


def test_rows_batches_and_the_pipe_are_the_usual_versions(prepared, expected):
    assert prepared.size == len(prepared.train_dataset) == 23
    for index in (0, -1, np.int32(5), np.array([3, 3, 20]), [1], slice(2, 9, 3)):
        found = prepared.train_dataset[index]
        assert plain(found) == rows_of(expected, index)
        assert {array.dtype for array in found.values()} == {np.dtype(np.int64)}
    everything = rows_of(expected, slice(None))
    assert plain(prepared.preprocess_function(PAIRS)) == plain(prepared.make_dataset()[:]) == everything
    assert items(prepared.pipe.batch(23)) == [everything]
    assert items(prepared.train_dataset) == items(prepared.pipe)
    assert plain(pickle.loads(pickle.dumps(prepared)).preprocess_function(PAIRS)) == everything
    assert len(prepared.tokenizer) == 32_109


def check_order_and_division(_, prepared, expected):
    import jax

    for key, batch_size in product((jax.random.key(3), jax.random.PRNGKey(4), None), (1, 5, 23, 30)):
        order = np.arange(23) if key is None else np.asarray(jax.random.permutation(key, 23))
        whole = [order[start : start + batch_size] for start in range(0, 24 - batch_size, batch_size)]
        for drop_last, parts in ((True, whole), (False, np.array_split(order, -(-23 // batch_size)))):
            batches = prepared.data_loader(key, batch_size, shuffle=key is not None, drop_last=drop_last)
            assert items(batches) == [rows_of(expected, part) for part in parts]


def test_order_and_division_of_batches(prepared, expected):
    run_ranks(check_order_and_division, 1, prepared, expected, init=False)  # JAX would make later forks here unsafe


def test_storage_is_narrow_and_batches_are_the_callers(prepared, expected):
    assert sum(array.nbytes for array in prepared.train_dataset.stored.values()) == 23 * 12 * (3 * 2 + 2)
    for array in next(prepared.data_loader(None, 4)).values():
        array[:] = -1
    assert plain(next(prepared.data_loader(None, 4))) == rows_of(expected, slice(4))


def test_a_large_id_in_the_last_row_is_not_wrapped():
    def tokenizer(text):
        return {"input_ids": [int(text)]}

    texts = ["1"] * 1500 + ["70000"]
    config = {"max_length": 2, "pad_token_id": 9, "decoder_start_token_id": 8}
    last = DataPrepare({"input": texts, "output": texts}, config, tokenizer).train_dataset[1500]
    assert plain(last) == {
        "input_ids": [70_000, 9],
        "attention_mask": [1, 0],
        "labels": [70_000, 9],
        "decoder_input_ids": [8, 70_000],
        "decoder_attention_mask": [1, 0],
    }


def test_markers_go_into_a_copy_and_no_model_is_loaded(monkeypatch):
    import torch

    monkeypatch.setattr(torch.nn.Module, "__init__", lambda *_: pytest.fail("a model was built"))
    tokenizer = reference(GPT2)
    rows = [{"input": "a<X>", "output": "<X>"}]
    row = DataPrepare(rows, CONFIG, tokenizer=tokenizer, special_tokens=["<X>"]).train_dataset[0]
    assert (row["input_ids"][:3].tolist(), row["labels"][:2].tolist()) == ([64, 50257, 0], [50257, 0])
    assert len(tokenizer) == 50257


def test_no_rows_and_bad_input():
    empty = DataPrepare({"input": [], "output": []}, CONFIG, T5)
    assert list(empty.data_loader(None, 4, drop_last=False)) == []
    with pytest.raises(TypeError, match="JAX key"):
        empty.data_loader(None, 4, shuffle=True)
    with pytest.raises(ValueError, match="config has no pad_token_id"):
        DataPrepare(PAIRS, {"max_length": 4}, T5)
    with pytest.raises(TypeError, match="list of strings"):
        DataPrepare(PAIRS, CONFIG, T5, special_tokens="<X>")
    with pytest.raises(tl.DataError, match="row 1: column 'output' must hold text"):
        DataPrepare({"input": ["a", "b"], "output": ["a", None]}, CONFIG, T5)
