import pickle

import pytest

import torch_loaders as tl
from tests.support import items, plain, through_json, write_jsonl
from tests.tokenize.tokenizers_under_test import GPT2, SMOL, T5, odd_texts, reference
from torch_loaders.tokenize import backends


def test_a_warm_cache_builds_no_back_end_and_states_load_across_routes(tmp_path, monkeypatch):
    source = tl.read_jsonl(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in odd_texts(20)]))
    by_object = source.tokenize(reference(GPT2), backend="reference").cache().pack(8)
    state, expected = through_json(by_object.state_dict(steps=3)), items(by_object)[3:]
    assert len(source.tokenize(GPT2).cache()) == 20
    monkeypatch.setattr(backends, "fastest", None)
    by_name = source.tokenize(GPT2).cache().pack(8)
    by_name.load_state_dict(state)
    assert items(by_name) == expected
    monkeypatch.undo()
    with pytest.raises(tl.StateError, match="tokenize"):
        source.tokenize(T5).cache(tmp_path).load_state_dict(state)


def test_the_cache_follows_a_tokenizer_with_code_of_its_own():
    def cached(offset):
        return items(tl.from_iterable(["ab"]).tokenize(lambda text: {"input_ids": [len(text) + offset]}).cache())

    assert [cached(0), cached(5)] == [[{"input_ids": [2]}], [{"input_ids": [7]}]]


def test_a_pipe_with_an_object_can_be_pickled():
    pipe = tl.from_iterable(odd_texts(9)).tokenize(reference(T5))
    assert items(pickle.loads(pickle.dumps(pipe))) == items(pipe)


def test_errors_name_the_line_and_the_way_to_keep_a_column(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "id": 1}, {"text": None, "id": 2}])
    with pytest.raises(tl.DataError, match=r"a\.jsonl, line 2: column 'text' must hold text, found null"):
        list(tl.read_jsonl(path).tokenize(GPT2))
    with pytest.raises(tl.DataError, match=r"no column 'id'.*`keep`"):
        next(iter(tl.read_jsonl(path).tokenize(GPT2).select("id")))


def test_padded_pairs_are_what_transformers_collates():
    from transformers import DataCollatorForSeq2Seq

    rows = tl.from_iterable([{"a": "Good morning to you", "b": "Ja"}, {"a": "Yes", "b": "Guten Morgen"}])
    tokenized = rows.tokenize(T5, "a", target="b")
    expected = plain(dict(DataCollatorForSeq2Seq(reference(T5))(items(tokenized))))
    assert expected["labels"] == [[2215, 1, -100, -100], [7756, 35, 20147, 1]]
    expected["decoder_input_ids"] = [[5, 2215, 0, 0], [5, 7756, 35, 20147]]
    expected["decoder_attention_mask"] = [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert items(tokenized.with_decoder_inputs(5).batch(2, pad="longest")) == [expected]


def test_packed_chats_have_labels_on_answers_alone():
    chats = [[{"role": "user", "content": "Say it"}, {"role": "assistant", "content": word}] for word in ("one", "two")]
    pipe = tl.from_iterable([{"messages": chat} for chat in chats]).tokenize_chat(SMOL).cache()
    (row,) = pipe.pack(128, boundaries=True, drop_last=False).with_labels()
    assert reference(SMOL).decode(row["labels"][row["labels"] != -100]) == "one<|im_end|>\ntwo<|im_end|>\n"
