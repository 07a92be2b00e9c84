"""What a batch by key or cost pads, and what it leaves as it is."""

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import documents, items, plain
from tests.transforms.references import streamed

both_kinds = pytest.mark.parametrize("kind", [lambda pipe: pipe, streamed], ids=["indexed", "stream"])


def clip(length):
    return {"seconds": length / 2, "audio": np.ones(length, np.float32), "box": [1, 2, 3, 4], "speaker": np.ones(3)}


@both_kinds
def test_tokens_are_padded_as_batch_pads_them(kind):
    rows = tl.from_iterable([{"size": [4, 6]} | row | {"labels": row["input_ids"]} for row in documents(12)])
    assert items(kind(rows).bucket(size=5, by="size")) == items(rows.batch(5, pad="longest"))


@both_kinds
def test_images_keys_and_objects_are_left_alone(kind):
    sizes = [(2, 3), (4, 3), (2, 3), (2, 5)]
    rows = [
        {"size": list(size), "image": np.ones((*size, 3), np.uint8), "depth": np.ones(size), "box": [1, 2]}
        | {"jpg": b"\xff" * size[0], "text": "a", "json": {"n": 1}}
        for size in sizes
    ]
    batches = list(kind(tl.from_iterable(rows)).bucket(size=2, by="size"))
    assert [batch["image"].shape for batch in batches] == [(2, 2, 3, 3), (1, 4, 3, 3), (1, 2, 5, 3)]
    assert {tuple(batch) for batch in batches} == {tuple(rows[0])}
    assert [batches[0][name] for name in ("jpg", "text", "json")] == [[b"\xff\xff"] * 2, ["a"] * 2, [{"n": 1}] * 2]


@both_kinds
def test_images_of_unequal_heights_are_an_error(kind):
    rows = tl.from_iterable([{"key": 0, "image": np.ones((height, 2, 3))} for height in (2, 2, 3)])
    with pytest.raises(tl.DataError, match=r"row 2: column 'image' has shape \(3, 2, 3\)"):
        list(kind(rows).bucket(size=3, by="key"))


@both_kinds
def test_audio_comes_with_a_mask(kind):
    (batch,) = kind(tl.from_iterable([clip(1), clip(3)])).bucket(3, cost="seconds")
    assert list(batch) == [*clip(1), "attention_mask"] and batch["audio"].dtype == np.float32
    assert plain(batch["audio"]) == plain(batch["attention_mask"]) == [[1, 1, 1], [1, 0, 0]]


@both_kinds
def test_audio_beside_tokens_has_a_mask_of_its_own(kind):
    rows = [clip(1) | {"input_ids": [5, 6]}, clip(3) | {"input_ids": [7]}]
    (batch,) = items(kind(tl.from_iterable(rows)).bucket(3, cost="seconds"))
    assert (batch["attention_mask"], batch["audio_attention_mask"]) == ([[1, 0], [1, 1]], [[1, 1, 1], [1, 0, 0]])


def test_clips_may_differ_only_after_the_sample():
    rows = [{"seconds": length, "audio": np.ones(length)} for length in [4] * 300 + [1]]
    batches = list(streamed(tl.from_iterable(rows)).bucket(28, cost="seconds"))
    assert plain(batches[-1]["attention_mask"][-1]) == [1, 0, 0, 0] and batches[0]["attention_mask"].all()


@both_kinds
def test_columns_names_what_is_padded(kind):
    rows = tl.from_iterable([{"key": 0, "video": np.ones((frames, 2, 2, 3))} for frames in (1, 2)])
    (batch,) = kind(rows).bucket(size=2, by="key", columns=["video"])
    assert batch["video"].shape == (2, 2, 2, 2, 3) and plain(batch["attention_mask"]) == [[1, 0], [1, 1]]
