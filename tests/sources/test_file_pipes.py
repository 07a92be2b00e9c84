"""The four readers through the public interface."""

import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torch_loaders as tl
from tests.formats.reading import read_with_resumes, small_blocks, write  # noqa: F401
from torch_loaders.formats.csv.format import Csv
from torch_loaders.formats.jsonl import JsonLines
from torch_loaders.formats.text import PlainText

# ruff: noqa: F811 (fixtures are imported)

ROWS = [{"text": f"row {number} " + "x" * 30} for number in range(60)]


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out, row_group_size=20)
    return out.getvalue()


FORMATS = {
    "jsonl": (tl.read_jsonl, lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "json": (tl.read_jsonl, json.dumps),
    "text": (tl.read_text, lambda rows: "\n".join(row["text"] for row in rows)),
    "csv": (tl.read_csv, lambda rows: "text\n" + "\n".join(row["text"] for row in rows)),
    "parquet": (tl.read_parquet, parquet),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_pipe_opens_nothing_until_read_and_resumes_after_any_row(name, tmp_path, write, small_blocks):
    read, encode = FORMATS[name]
    pipe = read(tmp_path / "part-*")
    write(encode(ROWS[:30]), "part-2")
    write(b"", "part-3")
    write(encode(ROWS[30:]), "part-10")
    states = [json.dumps(pipe.state_dict()) for _ in pipe]
    for done, state in enumerate(states[:-1], 1):
        resumed = read(tmp_path / "part-*")
        resumed.load_state_dict(json.loads(state))
        assert list(resumed) == ROWS[done:]
    assert len(states) == len(ROWS)


def test_the_pipe_counts_each_skipped_line_once(write):
    pipe = tl.read_jsonl(write('{"a": 1}\nbad\n{"a": 2}\n').path, on_error="skip")
    assert list(pipe) == list(pipe) == [{"a": 1}, {"a": 2}]
    assert pipe.counts == {"skipped_rows": 1}


SOUND = {
    "csv": (Csv, "Title\n\nid,text,,x\n" + '1,"a\nb",,0.5\n2,é,,\n' * 40),
    "jsonl": (JsonLines, '{"ids": [1, 2], "text": "é\\ud800", "m": {"a": [[1.5]]}}\n' * 20),
    "json": (JsonLines, json.dumps([{"ids": [1, 2], "text": "é"}] * 20, indent=1, ensure_ascii=False)),
    "paragraphs": (lambda **options: PlainText("paragraph", **options), "a b\né\n\n \n" * 80),
}


@pytest.mark.parametrize("name", SOUND)
def test_randomly_damaged_files_give_rows_that_resume_or_a_data_error(name, write, small_blocks):
    make, sound = SOUND[name]
    outcomes = set()
    for seed in range(40):
        rng, data = random.Random(seed), bytearray(sound.encode())
        for _ in range(rng.choice([0, 1, 3, 30])):
            at = rng.randrange(rng.choice([20, len(data)]))
            data[at : at + rng.randrange(3)] = bytes(rng.choices(b'"\n\r,;[]{}\\\0\xff 1', k=rng.randrange(3)))
        file = write(data)
        try:
            read_with_resumes(make(), file)
            outcomes.add("rows")
        except tl.DataError as error:
            outcomes.add("error")
            assert str(error).startswith(file.path)
        lines = [line for line, _ in read_with_resumes(make(on_error="skip"), file)]
        assert lines == sorted(lines)
    assert outcomes == {"rows", "error"}
