"""`p.cache()` yields what `p` yields."""

import json

import numpy as np
import pyarrow as pa
import pytest

import torch_loaders as tl
from tests.cache.helpers import ROWS, cached, corpus, exact, exact_items, node_of, odd_rows
from tests.support import GPT2, documents, items, write_files, write_jsonl
from torch_loaders.cache import part_writer, segments


def through_files(folder, rows, seed):
    """A stream of `rows` from up to four files, some of them empty."""
    cuts = np.sort(np.random.default_rng(seed).integers(0, len(rows) + 1, seed % 4))
    sizes = np.diff([0, *cuts, len(rows)]).tolist()
    files = write_files(folder, [{"n": n} for n in range(len(rows))], sizes)
    return tl.read_jsonl(files).map(lambda row: rows[row["n"]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("segment_bytes", [1, 3000, part_writer.SEGMENT_BYTES])
def test_odd_rows_come_back_exactly(tmp_path, monkeypatch, segment_bytes):
    monkeypatch.setattr(part_writer, "SEGMENT_BYTES", segment_bytes)
    for seed in range(segment_bytes, segment_bytes + 100):
        pipe = through_files(tmp_path / str(seed), odd_rows(seed), seed)
        expected = exact_items(pipe)
        assert exact_items(pipe.cache()) == expected, seed
        warm = pipe.cache()
        order = np.random.default_rng(seed).permutation(len(expected))
        assert exact_items(warm.reorder(order)) == [expected[row] for row in order], seed
        assert [exact(warm[row]) for row in order[:3]] == [expected[row] for row in order[:3]], seed


def test_odd_rows_are_not_taken_for_stale(tmp_path, cache_folder):
    for seed in (*range(70), *range(160, 200)):
        pipe = through_files(tmp_path / str(seed), odd_rows(seed), seed)
        assert len(pipe.cache()) == len(pipe.cache())
        assert not list(cache_folder.glob("v1/generations/*")), seed


def test_arrays_keep_their_dtypes():
    dtypes = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float64"]
    shapes = [(6,), (6, 2), (6, 2, 3)]
    pipe = tl.from_arrays({f"{d}{s}": np.arange(np.prod(s)).reshape(s).astype(d) for d in dtypes for s in shapes})
    assert exact_items(pipe.cache()) == exact_items(pipe)
    assert exact_items(pipe.cache().batch(4)) == exact_items(pipe.batch(4))
    assert exact_items(pipe.batch(4).cache()) == exact_items(pipe.batch(4))


def test_empty_data(tmp_path):
    for empty in (tl.from_iterable([]), tl.read_jsonl(write_files(tmp_path, [], [0, 0]))):
        assert len(empty.cache()) == 0
        assert list(empty.cache().pack(4).shuffle().batch(2)) == []
    assert list(tl.from_iterable([{"input_ids": []}] * 3).cache().pack(2, drop_last=False)) == []


@pytest.mark.parametrize("sizes", [[41], [20, 20, 1]])
def test_a_wide_id_first_seen_at_the_end(tmp_path, monkeypatch, sizes):
    monkeypatch.setattr(part_writer, "SEGMENT_BYTES", 1)
    rows = [*ROWS, {"id": -1, "input_ids": [70_000, 2**40, 5]}]
    pipe = tl.read_jsonl(write_files(tmp_path, rows, sizes)).map(dict).cache()
    assert items(pipe) == rows
    packed = np.concatenate([batch["input_ids"].ravel() for batch in pipe.pack(1).batch(7)])
    assert packed.dtype == np.int64
    assert packed.tolist() == [token for row in rows for token in row["input_ids"]]


@pytest.mark.parametrize("files", [1, 3, 50])
def test_packing_crosses_segments_and_parts(tmp_path, monkeypatch, files):
    monkeypatch.setattr(part_writer, "SEGMENT_BYTES", 1)
    monkeypatch.setattr(segments, "_MOST_MAPPED", 3)
    rows = [row | {"loss_mask": [token % 2 for token in row["input_ids"]]} for row in documents(150)]
    pipe = tl.read_jsonl(write_files(tmp_path, rows, [150 // files] * files)).map(dict).cache()
    assert len(node_of(pipe).segments.part_of) > files
    for step in (
        lambda p: p.pack(7),
        lambda p: p.pack(5, boundaries=True, drop_last=False).shuffle(),
        lambda p: p.shuffle().pack(7, boundaries=True),
        lambda p: p.shuffle(window=48).pack(7),
        lambda p: p.shuffle().batch(9, pad="longest"),
    ):
        assert exact_items(step(pipe)) == exact_items(step(tl.from_iterable(rows)))


def test_columns_of_unequal_length_name_the_line(tmp_path):
    rows = [{"input_ids": [1, 2], "loss_mask": [1] * (2 + (n == 3) - (n == 4))} for n in range(8)]
    with pytest.raises(tl.DataError, match=r"a\.jsonl, line 4: column 'loss_mask' has 3 values"):
        list(cached(write_jsonl(tmp_path / "a.jsonl", rows)).pack(4))


def test_rows_belong_to_the_caller(tmp_path):
    pipe = cached(corpus(tmp_path))
    for view in (pipe, pipe.pack(4), pipe.pack(4).batch(2)):
        for item in view:
            item["input_ids"][...] = 0
    assert items(pipe) == ROWS


def test_what_cannot_be_stored_names_its_line(tmp_path):
    source = tl.read_jsonl(corpus(tmp_path))
    with pytest.raises(tl.DataError, match=r"1\.jsonl, line 3: column 'x': a object cannot be stored"):
        len(source.map(lambda row: {"x": object() if row["id"] == 12 else 1}).cache())
    with pytest.raises(tl.DataError, match="<line>"):
        len(source.rename(id="<line>").cache())


def test_lines_are_known_through_two_caches(tmp_path):
    pipe = cached(corpus(tmp_path)).filter(lambda row: row["id"] % 2).cache()
    assert items(pipe) == ROWS[1::2]
    assert str(node_of(pipe).trace(13, 0)[0]) == f"{tmp_path}/data/3.jsonl, line 3"


def test_other_tools_open_a_part(tmp_path, cache_folder):
    len(cached(corpus(tmp_path, [40])))
    (part,) = cache_folder.glob("v1/parts/*.arrow")
    table = pa.ipc.open_file(part).read_all()
    table.validate(full=True)
    assert table.select(["id", "input_ids"]).to_pylist() == ROWS


def test_two_bytes_a_gpt2_token_and_no_text(tmp_path, cache_folder):
    with open(json.decoder.__file__) as file:
        text = file.read()
    pipe = tl.read_jsonl(write_jsonl(tmp_path / "a.jsonl", [{"text": text}] * 40)).tokenize(GPT2)
    assert exact_items(pipe.cache()) == exact_items(pipe)
    tokens = sum(len(row["input_ids"]) for row in pipe.cache())
    assert 2 <= sum(path.stat().st_size for path in cache_folder.rglob("*.*")) / tokens < 2.05
