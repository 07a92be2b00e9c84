import datetime

import numpy as np
import pyarrow as pa
import pytest

from tests.formats.reading import typed
from torch_loaders.io.arrow_columns import columns_from_arrow

DAY = datetime.date(2024, 1, 2)
PIXELS = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
CASES = {
    "int32": (pa.array([1, None, 3], pa.int32()), [1, None, 3]),
    "big": (pa.array([2**62 + 1, None]), [2**62 + 1, None]),
    "float32": (pa.array([0.5, None], pa.float32()), [np.float32(0.5), None]),
    "bool": (pa.array([True, None, False]), [True, None, False]),
    "text": (pa.array(["a", None, ""]), ["a", None, ""]),
    "null": (pa.array([None, None]), [None, None]),
    "dictionary": (pa.array([5, None, 5]).dictionary_encode(), [5, None, 5]),
    "date": (pa.array([DAY, None]), [DAY, None]),
    "ids": (
        pa.array([[1, 2], None, [], [3]], pa.list_(pa.int32())),
        [np.array([1, 2]), None, np.arange(0), np.array([3])],
    ),
    "null inside": (pa.array([[1], [2, None], None]), [np.array([1]), [2, None], None]),
    "fixed": (pa.array([[1, 2], None], pa.list_(pa.float32(), 2)), [np.float32([1, 2]), None]),
    "points": (
        pa.array([[[1, 2]], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int8(), 2))),
        [np.array([[1, 2]]), np.array([[3, 4], [5, 6]])],
    ),
    "nested": (pa.array([[[1], [2, 3]], None]), [[[1], [2, 3]], None]),
    "messages": (pa.array([[{"role": "user"}], []]), [[{"role": "user"}], []]),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(PIXELS), list(PIXELS)),
    "permuted": (
        pa.FixedShapeTensorArray.from_numpy_ndarray(PIXELS.transpose(0, 2, 1)),
        list(PIXELS.transpose(0, 2, 1)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_types_do_not_depend_on_slices_or_chunks(case):
    array, values = CASES[case]
    for start in range(len(array) + 1):
        for stop in range(start, len(array) + 1):
            part = array.slice(start, stop - start)
            chunked = pa.chunked_array([part.slice(0, 1), part.slice(1)] if len(part) else [], array.type)
            for table in (pa.record_batch({"x": part}), pa.table({"x": chunked})):
                assert typed([row["x"] for row in columns_from_arrow(table).rows()]) == typed(values[start:stop])


def test_token_ids_share_memory_with_arrow_until_they_are_widened():
    array = pa.array([[1, 2], [3]], pa.list_(pa.int32()))
    columns = columns_from_arrow(pa.table({"ids": array}))
    assert np.shares_memory(columns.ragged("ids").values, array.values.to_numpy())
    assert columns["ids"].values.dtype == np.int64
