"""`head` marks the tokens that carry loss, and `summary` gives their share."""

import re

import pytest

import torch_loaders as tl
from tests.inspection.corpus import Page
from tests.tokenize.tokenizers_under_test import GPT2

ROWS = [{"input_ids": [5, 6, 7, 8], "loss_mask": [0, 1, 0, 1]}, {"input_ids": [9, 4], "loss_mask": [0, 0]}]


@pytest.mark.parametrize(
    "then",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.filter(bool),
        lambda pipe: pipe.batch(2, pad="longest").with_labels(),
        lambda pipe: (
            pipe.pack(8, method="fit").with_labels().select("input_ids", "labels", "segment_ids", "position_ids")
        ),
    ],
)
def test_the_tokens_with_loss_are_marked_and_their_share_leaves_out_padding(then):
    pipe = then(tl.from_iterable(ROWS))
    assert "5 ⟦6⟧ 7 ⟦8⟧" in repr(pipe.head()) and re.search("] 9 4(\n|$)", repr(pipe.head()))
    assert pipe.summary().loss == 2 / 6 and "with loss  33.33%" in repr(pipe.summary())


def test_rows_without_loss_are_pointed_out():
    pipe = tl.from_iterable(ROWS)
    assert repr(pipe.head()).count("[no token carries loss]") == pipe.summary().rows_without_loss == 1


def test_plain_text_gets_no_marks():
    pipe = tl.from_iterable([{"input_ids": [5, 6, 7]}])
    assert pipe.summary().loss is None and "⟦" not in repr(pipe.head()) + repr(pipe.with_labels().head())


def test_both_answers_of_a_pair_are_marked_and_no_text_passes_for_a_mark():
    pipe = tl.from_iterable([{"prompt": "⟦<b>⟧", "chosen": " yes", "rejected": " <i>"}]).tokenize_preference(GPT2)
    head = pipe.head()
    assert re.findall("⟦(.*?)⟧", repr(head)) == [" yes<|endoftext|>", " <i><|endoftext|>"]
    marked = re.findall('title="carries loss">(.*?)</span>', head._repr_html_())
    assert [Page(each).text for each in marked] == [" yes<|endoftext|>", " <i><|endoftext|>"]
    assert not Page(head._repr_html_()).tags & {"b", "i"}


def test_a_long_row_shows_where_its_first_and_last_runs_begin_and_end():
    shown = repr(tl.from_iterable([{"input_ids": list(range(4000)), "loss_mask": ([0] * 100 + [1] * 100) * 20}]).head())
    assert all(edge in shown for edge in ("99 ⟦100", "199⟧ 200", "3899 ⟦3900", "3999⟧")) and len(shown) < 2500
