"""`repr` and `_repr_html_`."""

import fsspec
import numpy as np
import pytest

import torch_loaders as tl
from tests.inspection.corpus import HOSTILE, Page, assert_stays_text, built_parts, write_documents
from tests.support import GPT2, ids, write_jsonl
from torch_loaders.inspection import overview


def words(text):
    return " ".join(text.split())


def test_steps_kind_length_columns_and_rows(tmp_path):
    def make():
        return tl.read_jsonl(tmp_path).cache().pack(8).shuffle(seed=3).batch(4).to_torch()

    write_documents(tmp_path)
    count, first = len(make()), make().trace(0)[0]
    shown = [f"indexed, {count} batches", "60 rows", "shuffle(seed=3)", "to_torch()", "int64[4, 8]", first.excerpt]
    for text in (repr(make()), Page(make()._repr_html_()).text):
        assert [part for part in [*shown, f"line {first.line}"] if part not in text] == []


def test_no_cache_is_built(tmp_path, cache_folder):
    docs = tl.read_jsonl(write_documents(tmp_path)).cache()
    for pipe in (docs.pack(8).shuffle(), docs.filter(bool).cache(), tl.mix({"a": docs}, {"a": 1}), docs.bucket(99)):
        assert "the cache is not built yet" in repr(pipe) and "input_ids" in pipe._repr_html_()
    assert not built_parts(cache_folder)


def test_no_code_of_the_user_runs(tmp_path):
    def fail(*_):
        pytest.fail("it was called")

    class Dataset:
        __getitem__ = fail

        def __len__(self):
            return 3

    source = tl.read_jsonl(write_documents(tmp_path))
    pipes = [source.map(fail), source.filter(fail).cache(), tl.from_iterable(fail), tl.from_dataset(Dataset())]
    for pipe in [*pipes, tl.from_iterable([1]).reorder(fail), tl.from_iterable([1]).batch(1).collate(fail)]:
        assert "head()" in repr(pipe)


def test_no_code_behind_an_open_cache_runs(tmp_path):
    def note(row):
        (tmp_path / "called").touch()
        return row

    pipe = tl.from_iterable([{"input_ids": [7, 8]}]).map(note).pad(3).cache()
    assert len(pipe) == 1
    (tmp_path / "called").unlink()
    assert "7 8" in repr(pipe) and not (tmp_path / "called").exists()


def test_nothing_is_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("a download began"))
    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "__init__", lambda *_: pytest.fail("it was opened"))
    write_jsonl(tmp_path / "a.jsonl", [{"text": "hello"}])
    text = repr(tl.read_jsonl(tmp_path).tokenize("absent/model").cache().pad(8))
    assert "not on this machine" in text and "hello" in text
    for pipe in (tl.read_jsonl("memory://data/*.jsonl").cache(), tl.load("memory://saved").pack(8)):
        assert "remote" in repr(pipe)


def test_no_long_read_or_plan_begins(tmp_path, monkeypatch):
    stream = tl.read_jsonl(write_documents(tmp_path))
    for pipe in (stream.shuffle(), stream.skip(10**6), stream.bucket(99), stream.batch(10**5)):
        assert "reads many rows" in repr(pipe)
    huge = tl.from_arrays({"input_ids": np.broadcast_to(np.arange(4), (10**10, 4))})
    assert "would plan 10,000,000,000 rows" in repr(huge.pack(8))
    assert "would hash all rows" in repr(huge.cache())
    monkeypatch.setattr(overview, "_MOST_BYTES", 10)
    assert "large files" in repr(tl.read_text(tmp_path, by="file"))
    monkeypatch.setattr(overview, "_MOST_PLANNED", 10)
    docs = stream.cache()
    rows = len(docs.pack(8))
    assert "because" not in repr(docs.pack(8).shuffle())
    assert "would plan 60 rows" in repr(docs.shuffle().pack(8)) and f"{rows} rows" in repr(docs.shuffle().pack(8))
    fitted = docs.pack(8, method="fit")
    assert "would plan 60 rows" in repr(fitted)
    assert f"indexed, {len(fitted)} rows" in repr(fitted)


def test_it_gives_up_on_a_file_of_bad_lines(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\n' + "bad\n" * 1000)
    pipe = tl.read_jsonl(tmp_path, on_error="skip")
    assert "more than 100 faults" in repr(pipe)
    assert pipe.counts == {} and not caplog.records


def test_looking_does_not_fix_the_list_of_files(tmp_path):
    write_jsonl(tmp_path / "0.jsonl", [{"id": 0}])
    len(tl.read_jsonl(tmp_path).cache())
    pipes = tl.read_jsonl(tmp_path), tl.read_jsonl(tmp_path).cache()
    assert all("[id] 0" in repr(pipe) for pipe in pipes)
    write_jsonl(tmp_path / "1.jsonl", [{"id": 1}])
    assert list(map(ids, pipes)) == [[0, 1], [0, 1]]


def test_a_fault_is_shown_and_not_raised(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text("{oops\n")
    monkeypatch.setenv("WORLD_SIZE", "4")
    for pipe, message in [
        (tl.read_jsonl(tmp_path / "absent").cache().batch(2), "no such file"),
        (tl.read_jsonl(tmp_path).batch(2), "a.jsonl, line 1"),
        (tl.from_iterable([1]).shard().batch(2), "RANK is not set"),
        (tl.from_iterable([{"a": [1]}, {"a": [1, 2]}]).batch(2), 'pad="longest"'),
    ]:
        for text in (repr(pipe), Page(pipe._repr_html_()).text):
            assert message in text and "batch(2)" in text


def test_the_inputs_of_a_mix_are_named():
    numbers = tl.from_iterable(range(5))
    text = words(repr(tl.mix({"web": numbers.shuffle(), "code": numbers.take(2)}, {"web": 1, "code": 1})))
    assert "endless" in text and "code: from_iterable(5 rows) indexed 5 rows take(2) indexed 2 rows web:" in text


def test_users_text_stays_text_everywhere(tmp_path):
    name = HOSTILE.replace("/", "")
    write_jsonl(tmp_path / f"{name}.jsonl", [{"text": HOSTILE, HOSTILE[:40]: [HOSTILE]}] * 3)
    source = tl.read_jsonl(tmp_path)
    tokens = tl.mix({HOSTILE: source.tokenize(GPT2).cache()}, {HOSTILE: 1}).pack(64)
    failing = tl.from_iterable([{"input_ids": HOSTILE}]).pad(4)
    for shown in (
        source,
        source.head(),
        tokens.head(),
        tokens,
        tokens.trace(0),
        tokens.summary(),
        tokens.profile(2),
        failing,
    ):
        assert_stays_text(shown)
    assert r"\x1b[31mred\x1b]0;title\x07 \x9b \u202eesrever\u2066 \r$x$" in repr(source.head())


def test_ordinary_text_is_left_alone():
    text = "naïve 日本語 مرحبا می\u200cخواهم 👩\u200d👧 a\u00a0b"
    assert text in repr(tl.from_iterable([{"text": text}]))
