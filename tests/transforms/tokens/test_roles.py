"""Steps act on what a column is for, wherever the column came from."""

import numpy as np
import pytest
import tokenizers
import torch

import torch_loaders as tl
from tests.support import items, plain, write_jsonl

X = -100


@pytest.fixture(params=["list", "stream", "cache", "saved"])
def pipe_of(request, tmp_path):
    def make(rows):
        stream = tl.from_iterable(lambda: iter(rows))
        if request.param == "saved":
            stream.save(tmp_path / "saved", overwrite=True)
            return tl.load(tmp_path / "saved")
        return {"list": tl.from_iterable(rows), "stream": stream, "cache": stream.cache()}[request.param]

    return make


def words(pad):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("?abcPQ")}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(pad_id=pad, pad_token="?abcPQ"[pad])
    return tokenizer


def mixed_rows():
    fixed = {"image": np.ones((3, 2, 2), np.uint8), "embedding": np.ones(4), "labels": 1, "text": "t"}
    return [{"input_ids": [7] * n, "weights": [0.5] * n, "topics": [1] * (6 - n), **fixed} for n in (5, 4, 3, 2)]


def test_the_schema_names_each_columns_role(pipe_of):
    assert pipe_of(mixed_rows()).schema() == {
        "input_ids": ("int64", (None,), "tokens", "input_ids"),
        "weights": ("float64", (None,), "per_token", "input_ids"),
        "topics": ("int64", (None,), "sequence", "topics"),
        "image": ("uint8", (3, 2, 2), "other", None),
        "embedding": ("float64", (4,), "other", None),
        "labels": ("int64", (), "class", None),
        "text": ("str", (), "other", None),
    }


def test_pad_and_crop_leave_images_embeddings_and_classes(pipe_of):
    rows = pipe_of(mixed_rows())

    def shapes(pipe):
        return [
            [np.shape(row[name]) for name in ("input_ids", "weights", "topics", "image", "embedding")] for row in pipe
        ]

    assert shapes(rows.pad(6)) == [[(6,), (6,), (6,), (3, 2, 2), (4,)]] * 4
    assert shapes(rows.crop(2)) == [[(2,), (2,), (n,), (3, 2, 2), (4,)] for n in (1, 2, 3, 4)]
    assert shapes(rows.batch(4, pad="longest")) == [[(4, 5), (4, 5), (4, 4), (4, 3, 2, 2), (4, 4)]]


def test_columns_overrides_the_rule_and_masks_come_along(pipe_of):
    rows = pipe_of([{"input_ids": [1, 2, 3], "embedding": [0.5] * 3, "loss_mask": [1, 1, 1]}])
    (cropped,) = rows.crop(2, columns=["input_ids"])
    assert {name: len(value) for name, value in cropped.items()} == {"input_ids": 2, "embedding": 3, "loss_mask": 2}
    assert items(rows.pack(3, columns=["input_ids"])) == [{"input_ids": [1, 2, 3], "loss_mask": [1, 1, 1]}]


def test_each_group_gets_its_own_mask_and_labels(pipe_of):
    pair = {
        "chosen_input_ids": [1, 2],
        "chosen_loss_mask": [0, 1],
        "rejected_input_ids": [3],
        "rejected_loss_mask": [1],
    }
    (row,) = items(pipe_of([pair]).pad(3).with_labels())
    assert row["attention_mask"] == row["chosen_attention_mask"] == [1, 1, 0]
    assert row["rejected_attention_mask"] == [1, 0, 0]
    assert (row["chosen_labels"], row["rejected_labels"]) == ([X, 2, X], [3, X, X])


def test_targets_are_padded_by_themselves_and_never_dropped_or_overwritten(pipe_of):
    rows = pipe_of([{"input_ids": [1, 2, 3], "labels": [4]}, {"input_ids": [5], "labels": [6, 7]}])
    (batch,) = items(rows.batch(2, pad="longest"))
    assert (batch["labels"], batch["decoder_attention_mask"]) == ([[4, X], [6, 7]], [[1, 0], [1, 1]])
    assert [row["labels"] for row in items(rows.crop(1))] == [[4], [6, 7]]
    for pipe in (rows.pack(2), rows.pack(4, method="fit"), rows.with_labels(), rows.pad(3).with_labels()):
        with pytest.raises(tl.DataError, match="labels"):
            list(pipe)


def test_targets_that_came_padded_keep_their_tokens(pipe_of):
    row = {"input_ids": [1, 0, 0, 0], "attention_mask": [1, 0, 0, 0], "labels": [5, 6, 7, X]}
    assert items(pipe_of([row]).batch(1, pad="longest"))[0]["labels"] == [[5, 6, 7, X]]
    with pytest.raises(tl.DataError, match="overwrite"):
        list(pipe_of([row]).with_labels())


def test_declared_targets_are_refused_when_the_pipe_is_built():
    pairs = tl.from_iterable([{"text": "a b", "answer": "c a"}]).tokenize(words(4), target="answer").cache()
    for step in (lambda: pairs.pack(2), pairs.with_labels):
        with pytest.raises(ValueError, match="select"):
            step()
    assert items(pairs.select("input_ids").pack(2)) == [{"input_ids": [1, 2]}]


@pytest.mark.parametrize("mask", ["loss_mask", "completion_mask", "assistant_masks"])
def test_with_labels_keeps_a_files_labels_and_applies_every_mask(pipe_of, mask):
    rows = [
        {"input_ids": [1, 2, 3], "labels": [X, 2, 3], mask: [1, 1, 0]},
        {"input_ids": [4, 5], "labels": [X, 5]},
        {"input_ids": [6, 7], "labels": None, mask: [0, 1]},
        {"input_ids": [8]},
    ]
    assert [row["labels"] for row in items(pipe_of(rows).with_labels())] == [[X, 2, X], [X, 5], [X, 7], [8]]


def test_padding_that_documents_came_with_carries_no_loss(pipe_of):
    rows = [
        {"input_ids": [1, 2, 9], "attention_mask": [1, 1, 0]},
        {"input_ids": [9, 3, 4], "attention_mask": [0, 1, 1]},
    ]
    rows = pipe_of([row | {"labels": row["input_ids"]} for row in rows])
    assert items(rows.pack(7, method="fit")) == [
        {
            "input_ids": [1, 2, 9, 9, 3, 4, 0],
            "labels": [X, 2, X, X, X, 4, X],
            "position_ids": [0, 1, 0, 0, 0, 1, 0],
            "segment_ids": [1, 1, 0, 0, 2, 2, 0],
        }
    ]
    assert items(rows.pack(6))[0]["labels"] == [1, 2, X, X, 3, 4]
    assert [row["labels"] for row in items(rows.pad(4))] == [[1, 2, X, X], [X, 3, 4, X]]


def test_packing_packed_rows_keeps_their_boundaries(pipe_of):
    once = pipe_of([{"input_ids": [1, 2]}, {"input_ids": [3]}]).pack(4, method="fit")
    assert items(once.pack(5, method="fit"))[0]["segment_ids"] == [1, 1, 2, 0, 0]


def test_a_row_without_a_mask_gets_one_beside_rows_that_have_theirs(pipe_of):
    rows = pipe_of(
        [{"input_ids": [5, 9], "attention_mask": [1, 0]}, {"input_ids": [5]}, {"input_ids": [5, 5]}, {"input_ids": [5]}]
    )
    assert [batch["attention_mask"] for batch in items(rows.batch(2, pad="longest"))] == [
        [[1, 0], [1, 0]],
        [[1, 1], [1, 0]],
    ]


@pytest.mark.parametrize("name", ["labels", "loss_mask", "completion_mask"])
def test_pack_refuses_supervision_that_one_late_row_has(pipe_of, name):
    rows = [{"input_ids": [1, 2]}] * 999
    rows = pipe_of([*rows[:501], {"input_ids": [3, 4], name: [0, 1]}, *rows[501:]])
    with pytest.raises(tl.DataError, match=name):
        list(rows.pack(2))
    assert len(list(rows.select("input_ids").pack(2))) == 1000


def test_pack_warns_when_it_drops_a_class(pipe_of):
    with pytest.warns(UserWarning, match="select"):
        assert items(pipe_of([{"input_ids": [1, 2], "labels": 0}]).pack(2)) == [{"input_ids": [1, 2]}]


LATER = {
    "from the file": lambda rows: rows.batch(2),
    "a map": lambda rows: rows.map(lambda row: {"labels": row["input_ids"]}).batch(2),
    "a map of batches": lambda rows: rows.batch(2).map(lambda batch: {"labels": torch.tensor(batch["input_ids"])}),
    "a collator": lambda rows: rows.batch(2).collate(lambda some: {"labels": np.stack([r["input_ids"] for r in some])}),
}


@pytest.mark.parametrize("made_by", LATER)
def test_rows_that_are_not_valid_carry_no_loss(pipe_of, made_by):
    rows = pipe_of([{"input_ids": [1, 2], "labels": [1, 2]}] * 3).shard(1, 2, tail="mask")
    assert items(LATER[made_by](rows))[0]["labels"] == [[1, 2], [X, X]]


def test_nor_do_their_classes_masks_and_renamed_labels(pipe_of):
    rows = pipe_of([{"input_ids": [1], "loss_mask": [1], "labels": np.uint8(3)}] * 3)
    assert items(rows.shard(1, 2, tail="mask"))[1] == {"input_ids": [1], "loss_mask": [0], "labels": X, "valid": False}
    assert items(rows.rename(labels="y").shard(1, 2, tail="mask"))[1]["y"] == X


def test_valid_outlives_tokenize():
    rows = tl.from_iterable([{"text": "a"}] * 3).shard(1, 2, tail="mask").tokenize(words(4)).with_labels()
    assert [row["labels"] for row in items(rows)] == [[1], [X]]


def test_roles_and_pad_ids_outlive_cache_and_save(tmp_path):
    text = tl.from_iterable([{"text": "a b", "answer": "c a"}])
    first, second = text.tokenize(words(4), target="answer"), text.tokenize(words(5), output="other_input_ids")
    pipe = tl.zip([first, second])
    pipe.save(tmp_path / "saved")
    for kept in (pipe, pipe.cache(), tl.load(tmp_path / "saved")):
        assert kept.schema()["labels"].role == "targets"  # although they are as long as the tokens
        row = plain(kept.pad(3)[0])
        assert (row["input_ids"], row["other_input_ids"]) == ([1, 2, 4], [1, 2, 5])


PADDING = {
    "pad": lambda rows: rows.pad(4),
    "batch": lambda rows: rows.batch(2, pad="longest"),
    "bucket": lambda rows: rows.bucket(8),
    "fit": lambda rows: rows.pack(4, method="fit"),
    "pack": lambda rows: rows.cache().pack(4, drop_last=False),
}


@pytest.mark.parametrize("step", PADDING)
def test_a_cache_of_padded_rows_follows_the_pad_id(step, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a b"}, {"text": "a"}])
    for pad in (4, 5):
        cached = items(PADDING[step](tl.read_jsonl(path).tokenize(words(pad))).cache())
        assert np.max(cached[-1]["input_ids"]) == pad


def test_only_the_first_axis_may_vary():
    rows = tl.from_iterable([{"mel": np.zeros((8, frames))} for frames in (4, 2)])
    with pytest.raises(tl.DataError, match=r"row 1: column 'mel' has shape \(8, 2\).*transpose"):
        rows.batch(2, pad="longest")[0]


def test_the_sample_does_not_disturb_a_function_that_remembers():
    seen = set()

    def is_new(row):
        return not (row["id"] in seen or seen.add(row["id"]))

    rows = tl.from_iterable(lambda: ({"id": n % 5, "input_ids": [1, 2], "tags": [3, 4]} for n in range(10)))
    assert [row["id"] for row in rows.filter(is_new).pad(3)] == list(range(5))


def test_conventional_columns_need_no_sample():
    opened = np.zeros(1)

    def rows():
        opened[0] += 1
        yield {"id": 0, "input_ids": [1, 2], "loss_mask": [0, 1]}

    assert items(tl.from_iterable(rows).crop(2).pad(3).with_labels())[0]["labels"] == [X, 2, X]
    assert opened[0] == 1


def test_padding_only_the_tokens_takes_their_labels_and_masks_along(pipe_of):
    rows = pipe_of([{"input_ids": [1], "labels": [1], "loss_mask": [1], "topics": [2], "other_input_ids": [3]}])
    (row,) = items(rows.pad(2, columns=["input_ids"]))
    assert (row["labels"], row["loss_mask"], row["topics"], row["other_input_ids"]) == ([1, X], [1, 0], [2], [3])


def test_bucket_keeps_every_group_of_tokens_within_the_budget(pipe_of):
    pipe = pipe_of([{"chosen_input_ids": [1], "rejected_input_ids": [3, 4, 5]}] * 2).bucket(4)
    assert [batch["rejected_input_ids"].shape for batch in pipe] == [(1, 3), (1, 3)]
    state = pipe.state_dict()
    state["pipe"][-1] = "bucket(4)"  # as the first release wrote it, for one batch of both rows
    with pytest.raises(tl.StateError, match="rejected_input_ids"):
        pipe.load_state_dict(state)


def test_crop_leaves_the_mask_of_padded_targets_with_them(pipe_of):
    rows = pipe_of([{"input_ids": [7, 7, 7], "labels": [1, 2]}, {"input_ids": [7], "labels": [3, 4, 5]}])
    for padded in (rows.pad(4), rows.pad(4).map(dict)):
        assert [row["decoder_attention_mask"] for row in items(padded.crop(2))] == [[1, 1, 0, 0], [1, 1, 1, 0]]


def test_pack_masks_each_group_by_its_own_padding(pipe_of):
    row = {"chosen_input_ids": [1, 2], "rejected_input_ids": [3, 4, 5], "rejected_loss_mask": [1, 1, 1]}
    (packed,) = items(pipe_of([row]).with_labels().pad(4).pack(4, boundaries=True))
    assert (packed["chosen_labels"], packed["rejected_labels"]) == ([X, 2, X, X], [X, 4, 5, X])
    assert packed["rejected_loss_mask"] == [1, 1, 1, 0]


def test_pad_finds_padding_by_any_mask_or_by_segments(pipe_of):
    (row,) = items(pipe_of([{"chosen_input_ids": [1, 0], "attention_mask": [1, 0]}]).pad(3))
    assert row["chosen_attention_mask"] == [1, 0, 0]
    packed = {"input_ids": [1, 9], "labels": [1, 9], "position_ids": [0, 0], "segment_ids": [1, 0]}
    assert items(tl.from_iterable([packed]).pad(3))[0]["labels"] == [1, X, X]


def test_unsigned_labels_are_widened_in_every_row_that_might_be_padded(pipe_of):
    rows = pipe_of([dict.fromkeys(("input_ids", "labels"), np.array([1, 2, 3], np.uint16))])
    assert items(rows.pad(4))[0]["labels"] == [1, 2, 3, X]
    packed = rows.cache().pack(2, drop_last=False)
    assert [(packed[at]["labels"].dtype, plain(packed[at]["labels"])) for at in (0, 1)] == [
        (np.int64, [1, 2]),
        (np.int64, [3, X]),
    ]


@pytest.mark.parametrize("drop_last", [True, False])
def test_rows_with_boundaries_get_no_attention_mask_when_packed_again(pipe_of, drop_last):
    packed = pipe_of([{"input_ids": [1, 2], "attention_mask": [1, 1]}] * 3).pack(2, boundaries=True)
    assert set(items(packed.pack(4, drop_last=drop_last))[0]) == {"input_ids", "position_ids", "segment_ids"}


def test_the_columns_to_pack_do_not_depend_on_the_first_row():
    rows = tl.from_iterable([{"input_ids": [5, 6]}, {"input_ids": [7, 0], "attention_mask": [1, 0]}])
    for pipe in (rows, rows.filter(bool)):
        assert [row["attention_mask"] for row in items(pipe.pack(2))] == [[1, 1], [1, 0]]


def test_padding_that_rows_came_with_carries_no_loss_under_columns_too(pipe_of):
    rows = pipe_of([{"input_ids": [5, 9], "attention_mask": [1, 0], "labels": [5, 9], "loss_mask": [1, 1]}])
    (row,) = items(rows.pad(3, columns=["input_ids"]))
    assert (row["labels"], row["loss_mask"]) == ([5, X, X], [1, 0, 0])


def test_a_generator_that_can_be_read_once_loses_no_row_to_the_sample():
    plain_rows = ({"input_ids": [number]} for number in range(600))
    assert len(list(tl.from_iterable(lambda: plain_rows).pack(1))) == 600
    tagged_rows = ({"input_ids": [number], "tags": [0]} for number in range(600))
    with pytest.raises(tl.DataError, match="same generator"):
        list(tl.from_iterable(lambda: tagged_rows).pack(1))


def test_pack_says_that_it_drops_a_column_which_starts_late():
    rows = [{"input_ids": [1] * (1 + number % 3)} for number in range(3000)]
    rows[2000:] = [row | {"weights": [0.5] * len(row["input_ids"])} for row in rows[2000:]]
    with pytest.warns(UserWarning, match="drops 'weights'"):
        assert len(list(tl.from_iterable(lambda: iter(rows)).pack(6))) == 1000
