import numpy as np
import pytest

from torch_loaders.core.columns import Columns
from torch_loaders.core.errors import RowError
from torch_loaders.transforms.tokens.labels import DecoderInputs


def decoder_inputs(labels, **options):
    rows = DecoderInputs(9, **options)(Columns.from_rows([{"labels": row} for row in labels]), None).rows()
    assert [row["labels"].tolist() for row in rows] == labels
    assert {value.dtype for row in rows for value in row.values()} == {np.dtype(np.int64)}
    return [(row["decoder_input_ids"].tolist(), row["decoder_attention_mask"].tolist()) for row in rows]


def test_labels_move_right_within_each_row():
    expected = [([], []), ([9, 1, 2], [1, 1, 1]), ([9], [1]), ([], [])]
    assert decoder_inputs([[], [1, 2, 3], [70_000], []]) == expected


def test_ignored_labels_become_the_pad_id():
    expected = [([9, 1, 7], [1, 0, 0]), ([9, 4, 5], [1, 1, 1])]
    assert decoder_inputs([[1, -100, -100], [4, 5, 6]], pad_id=7) == expected


@pytest.mark.parametrize("labels", [[0.5], 3, "text"])
def test_labels_must_be_token_ids(labels):
    with pytest.raises(RowError, match="column 'labels' must hold"):
        decoder_inputs([labels])
