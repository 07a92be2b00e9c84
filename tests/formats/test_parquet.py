# ruff: noqa: F811 (fixtures are imported)
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torch_loaders as tl
from tests.formats.reading import read_with_resumes, rows_of, small_blocks, typed, until_error, write  # noqa: F401
from torch_loaders.core.errors import is_at_least
from torch_loaders.formats.parquet import Parquet

ROWS = [
    {"text": f"row {n}", "ids": np.arange(n % 5), "label": n if n % 40 else None, "meta": {"tags": ["a"]}}
    for n in range(100)
]


def parquet(table, **options):
    out = io.BytesIO()
    pq.write_table(table, out, **options)
    return out.getvalue()


@pytest.mark.parametrize("group_rows", [7, 1000])
def test_rows_numbers_and_resumes(group_rows, write, small_blocks):
    file = write(parquet(pa.Table.from_pylist(ROWS), row_group_size=group_rows))
    assert typed(read_with_resumes(Parquet(), file)) == typed(list(enumerate(ROWS, 1)))


def test_columns_are_chosen_in_order_and_a_missing_one_is_named(write):
    file = write(parquet(pa.table({"a": [{"b": 1}], "a.b": [2], "c": [3]})))
    assert [list(row.items()) for row in rows_of(Parquet(["c", "a.b"]), file)] == [[("c", 3), ("a.b", 2)]]
    assert until_error(Parquet(["d"]), file)[1] == ": no column 'd' (it has ['a', 'a.b', 'c'])"


def test_blocks_stay_near_a_megabyte_however_well_the_file_compresses(write):
    file = write(parquet(pa.table({"text": ["x" * 10_000] * 3000})))
    sizes = [len(block.columns) for block in Parquet().read(file)]
    assert file.size < 100_000 and sum(sizes) == 3000 and 50 < max(sizes) < 200


def test_empty_files_have_no_rows(write):
    assert rows_of(Parquet(), write(b"")) == rows_of(Parquet(), write(parquet(pa.table({"a": []})))) == []


@pytest.mark.skipif(not is_at_least("pyarrow", "15"), reason="it has no page checksums")
def test_damage_is_named_or_skipped_and_a_resume_reads_no_earlier_group(write):
    texts = [random.Random(n).randbytes(50).hex() for n in range(30)]
    sound = parquet(pa.table({"text": texts}), row_group_size=10, write_page_checksum=True, compression="none")
    file = write(sound.replace(texts[15].encode(), b"z" * 100))
    rows, message = until_error(Parquet(), file)
    assert len(rows) == 10 and message.startswith(", after row 10: ")
    skipping = Parquet(on_error="skip")
    assert len(rows_of(skipping, file)) == 10 and skipping.counts == {"damaged_files": 1}
    assert [row["text"] for block in Parquet().read(file, 20) for row in block.columns.rows()] == texts[20:]
    for content in (sound[:-20], b'{"text": "JSON"}\n'):
        assert "not a Parquet file, or a damaged one" in until_error(Parquet(), write(content))[1]


@pytest.mark.parametrize("others", [[None], [[1.0, None]], [[]]], ids=["null", "null inside", "empty"])
@pytest.mark.parametrize("same_file", [False, True])
def test_rows_are_writable_whatever_is_read_with_them(others, same_file, write, tmp_path):
    lists = [[1.5, 2.5], [3.5]]
    for number, values in enumerate([lists + others] if same_file else [lists, others]):
        write(parquet(pa.table({"x": values})), f"{number}.parquet")
    pipe = tl.read_parquet(tmp_path)
    for rows in (list(pipe), list(pipe.shuffle(buffer=10)), next(iter(pipe.batch(3).collate(list)))):
        arrays = [row["x"] for row in rows if isinstance(row["x"], np.ndarray) and len(row["x"])]
        assert sorted(typed(arrays)) == typed(list(map(np.array, lists)))
        assert all(array.flags.writeable for array in arrays)
