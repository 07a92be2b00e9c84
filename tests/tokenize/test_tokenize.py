import numpy as np
import pytest

import torch_loaders as tl
from tests.tokenize.tokenizers_under_test import BERT, GPT2, SMOL, T5, XLMR, odd_texts, reference, run
from torch_loaders.core.columns import Columns
from torch_loaders.core.errors import MissingColumn, RowError
from torch_loaders.core.stream import make_origin
from torch_loaders.tokenize.stage import Tokenize

TEXTS = odd_texts()
APPENDED = {GPT2: [50256], SMOL: [2], BERT: [], T5: [], XLMR: []}
pytestmark = pytest.mark.filterwarnings("ignore:tokenize")  # the odd texts have special tokens, and are cut


def ended(ids, eos):
    return ids if ids[-1:] == eos else ids + eos


@pytest.mark.parametrize("name", APPENDED)
def test_name_folder_and_object_give_the_tokenizers_own_ids(name, tmp_path):
    tokenizer = reference(name)
    tokenizer.save_pretrained(tmp_path)
    expected = [ended(tokenizer(text)["input_ids"], APPENDED[name]) for text in TEXTS]
    stages = [Tokenize(source) for source in (name, tmp_path, tokenizer)]
    for stage in stages:
        assert run(stage, text=TEXTS) == {"input_ids": expected}
        assert (stage.pad_id, stage.eos_id) == (tokenizer.pad_token_id, tokenizer.eos_token_id)
        assert stage.encoders[0].name == ("fastokens" if name in (GPT2, SMOL) else "tokenizers")
    assert len({stage.order() for stage in stages}) == 1
    cached = list(tl.from_iterable(TEXTS)._staged(stages[0]).cache())
    assert [(row["input_ids"].tolist(), row["input_ids"].dtype) for row in cached] == [
        (ids, np.int64) for ids in expected
    ]
    assert (name == XLMR) == (max(map(max, expected)) > 65_535)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_truncation_pairs_and_targets(name, backend):
    tokenizer, eos = reference(name), APPENDED[name]
    first, second, third = ([text[:40] for text in odd_texts(40, seed)] for seed in range(3))
    second.reverse()
    stage = Tokenize(name, pair="b", target="c", backend=backend)
    for max_length in (None, 10, 21):
        options = {"truncation": True, "max_length": max_length - len(eos)} if max_length else {}
        own = tokenizer(first, second, text_target=third, **options)
        expected = {key: [ended(ids, eos) for ids in own[key]] for key in ("input_ids", "labels")}
        if name == BERT:
            expected["token_type_ids"] = own["token_type_ids"]
        assert run(stage.replaced(max_length=max_length), text=first, b=second, c=third) == expected


def test_eos_choices():
    def ids(name, **options):
        return run(Tokenize(name, **options), text=["Hello", ""])["input_ids"]

    assert ids(GPT2) == ids(GPT2, eos=True) == [[15496, 50256], [50256]]
    assert ids(GPT2, eos=False) == ids(GPT2, eos=None) == [[15496], []]
    assert ids(GPT2, eos=0) == [[15496, 0], [0]]
    assert ids(T5) == ids(T5, eos=True) == ids(T5, eos=False) == [[8774, 1], [1]]
    with pytest.raises(ValueError, match="has no EOS token"):
        ids(BERT, eos=True)
    with pytest.raises(ValueError, match="leaves no room"):
        ids(BERT, max_length=2)


def test_ids_are_stored_narrow_beside_kept_columns_and_the_origin():
    origin = make_origin("a.jsonl", 0, np.arange(2))
    columns = Columns({"body": ["a", "b"], "n": np.array([1, 2], np.uint8), "x": [0, 0]}, 2, {"n": np.int64}, origin)
    result = Tokenize(GPT2, "body", output="ids", keep=["n", "body"])(columns, None)
    assert list(result) == ["ids", "n", "body"]
    assert result.origin is origin
    assert result.stored["ids"].values.dtype == np.uint32
    assert result["ids"].values.dtype == result["n"].dtype == np.int64
    assert len(Tokenize(GPT2, "body")(columns.slice(0, 0), None)) == 0


@pytest.mark.parametrize("value", [None, 3, b"bytes", ["a"]])
def test_a_row_without_text_is_named(value):
    with pytest.raises(RowError, match="column 'text' must hold text") as error:
        run(Tokenize(GPT2), text=["a", "b", value])
    assert error.value.index == 2


def test_missing_columns_are_named():
    with pytest.raises(MissingColumn, match="'text'"):
        run(Tokenize(GPT2), body=["a"])
    with pytest.raises(MissingColumn, match="'id'"):
        run(Tokenize(GPT2, keep="id"), text=["a"])


@pytest.mark.parametrize(("name", "backend"), [(GPT2, "auto"), (BERT, "auto"), (GPT2, "reference")])
def test_lone_surrogates_are_replaced_and_counted(name, backend):
    stage = Tokenize(name, backend=backend)
    mended = run(stage, text=["é", "a\ud800b \udfff", "\ud83d\ude42"])
    assert mended == run(stage, text=["é", "a\ufffdb \ufffd", "🙂"])
    assert stage.counts == {"lone surrogates": 2}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tokenizer": 3}, TypeError),
        ({"tokenizer": ""}, ValueError),
        ({"column": ["a", "b"]}, TypeError),
        ({"eos": "yes"}, ValueError),
        ({"eos": -1}, ValueError),
        ({"max_length": 0}, ValueError),
        ({"backend": "fast"}, ValueError),
        ({"keep": ["input_ids"]}, ValueError),
        ({"output": "labels", "target": "b"}, ValueError),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error):
    with pytest.raises(error):
        Tokenize(**{"tokenizer": GPT2, **options})
