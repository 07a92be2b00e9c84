"""Padding on the left, documents that overflow, and what `pack` and `shard` must not get wrong in silence."""

import warnings

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import items, through_json

KINDS = {"indexed": lambda rows: tl.from_iterable(rows), "stream": lambda rows: tl.from_iterable(lambda: iter(rows))}
EITHER = pytest.mark.parametrize("source", KINDS.values(), ids=KINDS)


def test_left_padding_moves_a_group_but_not_a_decoders_targets():
    rows = tl.from_iterable([{"input_ids": [7] * n, "loss_mask": [1] * n, "labels": [8] * (4 - n)} for n in (1, 3)])
    expected = {
        "input_ids": [[0, 0, 7], [7, 7, 7]],
        "loss_mask": [[0, 0, 1], [1, 1, 1]],
        "attention_mask": [[0, 0, 1], [1, 1, 1]],
        "labels": [[8, 8, 8], [8, -100, -100]],
        "decoder_attention_mask": [[1, 1, 1], [1, 0, 0]],
    }
    for pipe in (rows.pad(3, side="left").batch(2), rows.batch(2, pad="longest", pad_side="left")):
        assert items(pipe) == [expected]
        assert {span.at for span in pipe.trace(0)} == {None}
    assert items(rows.pad(3, side="left").cache()) != items(rows.pad(3).cache())
    with pytest.raises(ValueError, match="side must be"):
        rows.pad(3, side="both")
    with pytest.raises(ValueError, match='goes with pad="longest"'):
        rows.batch(2, pad_side="left")


@EITHER
def test_long_documents_can_be_dropped(source):
    pipe = source([{"input_ids": [n] * n} for n in (2, 5, 4, 9, 1)]).pack(4, method="fit", overflow="drop")
    assert [row["input_ids"] for row in items(pipe)] == [[2, 2, 1, 0], [4, 4, 4, 4]]
    assert pipe.counts == {"dropped_documents": 2, "dropped_tokens": 14}


@EITHER
@pytest.mark.parametrize(("overflow", "counts"), [("truncate", "truncated"), ("drop", "dropped")])
def test_padding_that_a_document_came_with_is_cut_before_its_tokens(source, overflow, counts):
    documents = [[0, 0, 0, 0, 1, 2], [3, 4, 0, 0, 0, 0], [0, 0, 5, 6, 7, 8]]
    rows = [{"input_ids": ids, "attention_mask": [int(id > 0) for id in ids]} for ids in documents]
    pipe = source(rows).pack(3, method="fit", overflow=overflow)
    assert [row["input_ids"] for row in items(pipe)] == [[0, 1, 2], [3, 4, 0], *[[5, 6, 7]] * (overflow != "drop")]
    assert pipe.counts == {f"{counts}_documents": 1, f"{counts}_tokens": 4 if overflow == "drop" else 1}


def typed(dtype, count, value=7):
    return [{"input_ids": np.full(3, value, dtype)} for _ in range(count)]


@pytest.mark.parametrize("method", ["concat", "fit"])
def test_packed_rows_of_mixed_sources_have_one_type(method):
    joined = tl.concat([tl.from_iterable(typed(np.uint16, 600)).cache(), tl.from_iterable(typed(np.int32, 2)).cache()])
    pipe = joined.pack(6, method=method)
    rows = [*pipe, pipe[0], pipe[-1], *joined.filter(bool).pack(6, method=method)]
    assert {row["input_ids"].dtype.name for row in rows} == {"int32"}


def test_only_rows_that_need_it_leave_the_type_of_a_streams_first_rows():
    rows = typed(np.uint16, 600) + typed(np.int64, 2, 70_000) + typed(np.int64, 600)

    def make():
        return KINDS["stream"](rows).pack(6, boundaries=True)

    def read(pipe):
        return [(row["input_ids"].dtype.name, int(row["input_ids"][0])) for row in pipe]

    expected = [("uint16", 7)] * 300 + [("int64", 70_000)] + [("uint16", 7)] * 300
    assert read(pipe := make()) == expected
    for steps in (10, 400):
        pipe, resumed = make(), make()
        assert len(read(row for _, row in zip(range(steps), pipe, strict=False))) == steps
        resumed.load_state_dict(through_json(pipe.state_dict()))
        assert read(resumed) == expected[steps:]


@pytest.mark.parametrize("method", ["concat", "fit"])
@pytest.mark.parametrize("kind", ["indexed", "stream", "cache"])
def test_a_late_per_token_column_is_warned_of_once(kind, method):
    rows = [{"input_ids": [7] * (2 + n % 3)} for n in range(12_000)]
    for late in (10_501, 10_503):
        rows[late] |= {"weights": [0.5] * len(rows[late]["input_ids"]), "spans": [1] * 9}
    source = KINDS["indexed"](rows).cache() if kind == "cache" else KINDS[kind](rows)
    with pytest.warns(UserWarning, match="drops 'weights'") as caught:
        list(source.pack(64, method=method))
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(source.pack(64, method=method, columns=["input_ids"]))


@pytest.mark.parametrize("name", ["label", "label_ids"])
def test_a_filler_has_no_class_under_the_names_that_transformers_takes(name):
    rows = tl.from_arrays({name: [1, 2, 3]})
    assert items(rows.shard(1, 2, tail="mask").batch(2)) == [{name: [2, -100], "valid": [True, False]}]
    made_later = rows.rename(**{name: "x"}).shard(1, 2, tail="mask").map(lambda row: {name: row["x"]})
    assert items(made_later) == [{name: 2}, {name: -100}]
