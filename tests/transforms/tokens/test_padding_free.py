import numpy as np
import pytest
import torch

import torch_loaders as tl
from tests.support import plain

ROWS = [{"input_ids": list(range(10 * n, 10 * n + length))} for n, length in enumerate([3, 1, 5, 2, 4, 4, 1])]
PIPES = {
    "unequal rows": lambda rows: rows.batch(7),
    "labelled batches": lambda rows: rows.batch(7).with_labels(),
    "a stream": lambda rows: rows.filter(bool).batch(7),
    "padded batches": lambda rows: rows.batch(7, pad="longest"),
    "padded rows": lambda rows: rows.pad(9).batch(7),
    "tensors": lambda rows: rows.batch(7, pad="longest").to_torch(),
}


@pytest.mark.parametrize("batched", PIPES)
@pytest.mark.parametrize("labels_first", [True, False])
def test_a_batch_equals_that_of_the_flattening_collator(batched, labels_first):
    import transformers

    expected = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(ROWS)
    rows = tl.from_iterable(ROWS)
    batches = PIPES[batched](rows.with_labels() if labels_first else rows).padding_free()
    (found,) = (batches if labels_first else batches.with_labels()).to_torch()
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert type(found[name]) is type(value)
        torch.testing.assert_close(found[name], value)


def test_packed_rows_keep_their_documents_and_lose_their_padding():
    (batch,) = tl.from_iterable(ROWS).pack(6, method="fit").with_labels().batch(9).padding_free()
    documents = np.split(batch["input_ids"][0], batch["cu_seq_lens_q"][1:-1])
    assert sorted(plain(documents)) == [row["input_ids"] for row in ROWS]
    assert batch["position_ids"].tolist() == (batch["input_ids"] % 10).tolist()
    assert batch["labels"].tolist() == np.where(batch["input_ids"] % 10, batch["input_ids"], -100).tolist()
    assert "segment_ids" not in batch


def test_other_columns_follow_their_tokens_or_stay_one_for_each_row():
    rows = [
        {"input_ids": [5, 6], "weights": [0.5, 1.5], "position_ids": [2, 3], "labels": 1, "text": "a"},
        {"input_ids": [], "weights": [], "position_ids": [], "labels": 0, "text": "b"},
        {"input_ids": [7, 8, 9], "weights": [1.0, 2.0, 3.0], "position_ids": [2, 3, 2], "labels": 2, "text": "c"},
    ]
    batch = plain(tl.from_iterable(rows).batch(3).padding_free()[0])
    assert batch["weights"] == [[0.5, 1.5, 1.0, 2.0, 3.0]]
    assert (batch["position_ids"], batch["cu_seq_lens_k"]) == ([[2, 3, 2, 3, 2]], [0, 2, 4, 5])
    assert (batch["labels"], batch["text"]) == ([1, 0, 2], ["a", "b", "c"])


def test_rows_that_only_fill_a_step_carry_no_loss():
    def build():
        return tl.from_iterable(ROWS).shard(1, 2, tail="mask").batch(4).padding_free().with_labels()

    assert plain(build()[0]["labels"]) == [[-100, -100, 31, -100, 51, 52, 53, -100, -100, -100]]
    tl.testing.check_pipe(build)


def test_it_can_be_looked_at():
    pipe = tl.from_iterable(ROWS).with_labels().batch(3).padding_free()
    schema = pipe.schema()
    assert (schema["labels"].role, schema["labels"].shape) == ("labels", (1, None))
    assert (schema["cu_seq_lens_q"].role, schema["max_length_q"].shape) == ("other", ())
    assert "20 21 22 23 24" in str(pipe.head(1))


def test_refusals():
    with pytest.raises(ValueError, match=r"put batch\(size\) before it"):
        tl.from_iterable(ROWS).padding_free()
    pairs = tl.from_iterable([{"chosen_input_ids": [1], "rejected_input_ids": [2, 3]}])
    with pytest.raises(tl.DataError, match="not also 'rejected_input_ids'"):
        pairs.batch(1).padding_free()[0]
    with pytest.raises(tl.DataError, match="put this step before"):
        tl.from_iterable(ROWS).batch(2).padding_free().crop(2)[0]
