import configparser
import gzip
import io
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import torch_loaders as tl
from tests.inspection.corpus import HOSTILE, assert_harmless_text, built_parts
from tests.media.shards import tar_of
from tests.ranks import free_port
from tests.support import GPT2, write_files, write_jsonl
from torch_loaders.cli import main

ROWS = [{"text": "word " * (number + 1), "n": number} for number in range(12)]

JOB = """
import os
import torch_loaders as tl

SUFFIX = "!"

class Clean:
    def __call__(self, row):
        if row["n"] % 3 == 2:  # no check of a built cache looks as far into a file
            with open("calls", "a") as log:
                print(row["n"], os.environ.get("RANK", "job"), file=log)
        return {"text": row["text"].strip() + SUFFIX}

def make_pipes():
    docs = tl.read_jsonl("data").map(Clean()).map(lambda row: {**row, "size": len(row["text"])}).cache()
    return {"train": docs.shuffle().shard().batch(2), "test": docs.take(2).loader()}

stream = tl.read_jsonl("data")
with_own_source = [stream, tl.from_iterable(lambda: iter([1 / 0]))]

if __name__ == "__main__":
    print(len(make_pipes()["train"]))
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_files(tmp_path / "data", ROWS, [3, 3, 3, 3])
    (tmp_path / "job.py").write_text(JOB)

    def run(*arguments, status=0):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, err
        assert_harmless_text(out + err)
        return out + err

    return run


def words(text):
    return " ".join(text.split())


def test_inspect_shows_columns_rows_and_lengths(run):
    write_jsonl(Path("data/9.jsonl.gz"), [{"text": None, "n": 1.5, "ids": [1, 2, 3]}, {"n": 2}])
    text = words(run("inspect", "data"))
    assert "14 rows of 5 files" in text
    assert "text str (12), null (1) 1 5 30 60" in text
    assert "n int (13), float (1) 0" in text
    assert "ids list of int64 13 3 3 3" in text
    assert "Lengths of text: 390 characters" in text and "row 1 [text] word word [n] 1" in text
    assert "The first 4 rows" in run("inspect", "data", "--rows", 4)


def test_inspect_counts_tokens(run):
    total = sum(len(row["input_ids"]) for row in tl.read_jsonl("data").tokenize(GPT2))
    assert f"Lengths of input_ids: {total} tokens" in run("inspect", "data", "--tokenizer", GPT2)


def test_inspect_a_pipe(run):
    text = run("inspect", "--pipe", "job.py:make_pipes")
    assert "indexed, 6 batches" in text and "Lengths of text: 12 rows" in text


def test_every_format_is_recognised(run):
    Path("a.TSV").write_text("x\ty\n1\ta\n2\tb\n")
    Path("a.txt.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    pq.write_table(pa.table({"x": [[1], [2, 3]]}), "a.parquet")
    with h5py.File("a.h5", "w") as file:
        file["x"] = np.zeros((2, 5), np.float32)
    tl.write_records("records", [{"x": 1}, {"x": 2}])
    tl.read_jsonl("data").take(2).save("saved")
    for path in ("a.TSV", "a.txt.gz", "a.parquet", "a.h5", "records", "saved"):
        assert run("inspect", path).startswith("2 rows")
        assert "2 good rows, 0 faults" in run("check", path)
    Path("latin").write_bytes("café\n".encode("cp1252"))
    assert "café" in run("inspect", "latin", "--format", "text", "--encoding", "cp1252")


def test_check_names_every_bad_line(run, tmp_path):
    good = b'{"text": "a"}\n'
    Path("data/4.jsonl").write_bytes(good + b"{oops\n" * 30 + good + b'{"text": "\xff"}\n[1]\n')
    Path("data/5.jsonl.gz").write_bytes(gzip.compress(good * 3)[:-6])
    Path("data/6.jsonl").write_bytes(b'\n{"text": null}\n{"other": 1}\n{"text": "\\ud800"}\n{')
    lines = run("check", "data", "--column", "text", status=1).replace(f"{tmp_path}/data/", "").splitlines()
    faults = [line.partition(":")[0] for line in lines if not line.startswith("warning") and ": " in line]
    assert faults[:32] == [f"4.jsonl, line {line}" for line in (*range(2, 32), 33, 34)]
    assert faults[32].startswith("5.jsonl.gz")
    assert sorted(faults[33:]) == [f"6.jsonl, line {line}" for line in (2, 3, 5)]
    assert "warning: 6.jsonl, line 4: put U+FFFD for a lone surrogate" in lines
    assert lines[-1].endswith("good rows, 36 faults")
    assert "34 faults" in run("check", "--pipe", "job.py:stream", status=1)
    assert "4.jsonl, line 2" in (error := run("inspect", "data", status=1)) and "torch-loaders check" in error


def test_check_names_the_sources_that_it_does_not_run(run):
    text = run("check", "--pipe", "job.py:with_own_source")
    assert "Not checked, because it runs your own code: from_iterable" in text
    assert "12 good rows, 0 faults" in text


def test_check_goes_on_after_a_bad_file_of_another_format(run):
    Path("a.csv").write_text('x,y\n1,2\n1,2,3\n4,5\n6,"7\n')
    text = run("check", "a.csv", status=1)
    assert "a.csv, line 3" in text and "a.csv, line 5" in text and "2 good rows, 2 faults" in text
    Path("0.parquet").write_text("not Parquet")
    pq.write_table(pa.table({"x": [1]}), "1.parquet")
    assert "1 good row, 1 fault" in run("check", "*.parquet", status=1)
    Path("empty.jsonl").touch()
    assert "0 good rows" in run("check", "empty.jsonl", status=1)


def test_users_text_stays_text(run):
    name = f"{HOSTILE.replace('/', '')}.jsonl"
    path = write_jsonl(Path("odd") / name, [{"text": HOSTILE, HOSTILE: 1}])
    assert r"\x1b[31mred" in run("inspect", "odd")
    assert r"\x1b[31mred" in run("prepare", path) + run("cache", "list") + run("cache", "prune", "--all")
    path.write_text(HOSTILE)
    assert r"\x1b[31mred" in run("check", "odd", status=1)
    assert r"\x1b[31mred" in run("inspect", "odd", status=1)
    assert r"\x1b[31m" in run("inspect", "odd", "--\x1b[31m", status=2)


def test_the_job_finds_what_prepare_built_from_paths(run, cache_folder):
    assert "12 rows" in run("prepare", "data/*.jsonl", "--tokenizer", GPT2)
    built = {path: path.stat().st_mtime_ns for path in built_parts(cache_folder)}
    assert len(built) == 4 and len(tl.read_jsonl("data").tokenize(GPT2).cache()) == 12
    assert built == {path: path.stat().st_mtime_ns for path in built_parts(cache_folder)}


def test_ranks_under_torchrun_divide_the_work_and_the_job_finds_it(run, cache_folder):
    write_files(Path("data"), [{"text": "a", "n": 3 * (row // 4) + 2 * (row % 4 == 3)} for row in range(16)], [4] * 4)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    prepare = ["-m", "torch_loaders", "prepare", "--pipe", "job.py:make_pipes"]
    done = subprocess.run([sys.executable, *torchrun, *prepare], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Ready") == 1
    assert {int(line.split()[0]) for line in Path("calls").read_text().splitlines()} == {2, 5, 8, 11}
    built = {path: path.stat().st_mtime_ns for path in built_parts(cache_folder)}
    job = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True, timeout=200)
    assert job.stdout == "8\n" and len(built) == 4
    assert built == {path: path.stat().st_mtime_ns for path in built_parts(cache_folder)}


def test_a_rank_builds_its_own_share_first(run, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert run("prepare", "--pipe", "job:make_pipes") == ""
    del sys.modules["job"]
    assert list(dict.fromkeys(Path("calls").read_text().splitlines())) == ["5 1", "11 1", "2 1", "8 1"]


def test_list_and_prune(run, cache_folder):
    assert run("cache", "list") == f"0 caches in {cache_folder}\n"
    for number in range(4):
        run("prepare", f"data/{number}.jsonl")
    names = {line[-9]: line.split()[0] for line in run("cache", "list").splitlines()[2:]}
    assert sorted(names) == list("0123")
    assert "Removed 0 caches" in run("cache", "prune") + run("cache", "prune", "--older-than", "1h")
    assert "Would remove 4 caches" in run("cache", "prune", "--max-size", "0B", "--dry-run")
    assert "Removed 0 caches" in run("cache", "prune", "--max-size", "1MB")
    assert "Removed 1 cache " in run("cache", "prune", names["0"])
    running = tl.read_jsonl("data/1.jsonl").cache()
    assert len(running) == 3 and "in use" in run("cache", "list")
    text = run("cache", "prune", "--all")
    assert "Removed 2 caches" in text and f"in use: {names['1']}" in text
    assert len(built_parts(cache_folder)) == 1 and len(list(running)) == 3


def test_another_directory(run, cache_folder):
    run("prepare", "data", "--directory", "elsewhere")
    assert "1 cache in" in run("cache", "list", "--directory", "elsewhere") and not built_parts(cache_folder)
    assert "Removed 1 cache" in run("cache", "prune", "--directory", "elsewhere", "--older-than", "0s")


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("inspect", 2, "give paths or --pipe"),
        ("inspect absent.jsonl", 1, "no such file"),
        ("inspect job.py", 2, "give --format"),
        ("inspect data --rows 0", 2, "from 1"),
        ("inspect data --column body", 2, "no column 'body'"),
        ("inspect data --encoding nope", 2, "must name a text encoding"),
        ("prepare data --tokenizer ./absent", 1, "does not exist"),
        ("prepare data --column text", 2, "goes with --tokenizer"),
        ("prepare --pipe job.py", 2, "FILE.py:NAME"),
        ("prepare --pipe absent.py:x", 1, "absent.py"),
        ("prepare --pipe job.py:absent", 2, "has no absent"),
        ("prepare --pipe job.py:SUFFIX", 2, "must be or return a pipe"),
        ("prepare --pipe job.py:stream", 2, "has no cache()"),
        ("prepare --pipe job.py:make_pipes --directory x", 2, "your code decides"),
        ("prepare data --append", 2, "goes with --save"),
        ("prepare data --scheduler tcp://127.0.0.1:1", 2, "goes with --save"),
        ("prepare data --save x --append --overwrite", 2, "not allowed with"),
        ("prepare data --save x --directory y", 2, "builds none"),
        ("prepare --pipe job.py:with_own_source --save x", 2, "needs one pipe"),
        ("cache prune absent", 2, "no cache named 'absent'"),
        ("cache prune --older-than 30", 2, "as in 30d"),
        ("cache prune --max-size 500", 2, "as in 500GB"),
    ],
)
def test_mistakes_get_one_clear_message(run, command, status, message):
    assert message in run(*command.split(), status=status)


def test_a_closed_output_is_no_error_to_report(run, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert run("inspect", "data", status=1) == ""


def test_the_installed_command_is_main():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    name, target = map(str.strip, setup["options.entry_points"]["console_scripts"].split("="))
    assert (name, pkgutil.resolve_name(target)) == ("torch-loaders", main)


@pytest.fixture
def pictures(run):
    """The same three samples, of which the second is cut off, in a folder and in two shards."""
    Image.effect_noise((64, 48), 50).save(data := io.BytesIO(), "JPEG")
    images = [data.getvalue(), data.getvalue()[:-600], data.getvalue()]
    samples = [[(f"{n}.JPG", image), (f"{n}.txt", b"a cat")] for n, image in enumerate(images)]
    Path("photos").mkdir()
    for name, content in [*samples[0], *samples[1], *samples[2], ("README.md", b"Cats"), ("LICENSE", b"None")]:
        Path("photos", name).write_bytes(content)
    Path("s-0.tar").write_bytes(tar_of(samples[0]))
    Path("s-1.tar").write_bytes(tar_of(samples[1] + samples[2]))


@pytest.mark.parametrize(("paths", "where"), [("photos", "1.JPG, line 1"), ("s-{0..1}.tar", "s-1.tar, line 1")])
def test_images_are_recognised_measured_and_decoded(run, pictures, paths, where):
    text = words(run("inspect", paths))
    assert "3 rows of" in text and "64 × 48 3" in text and "<JPEG, 64 × 48, " in text and ": 15 characters" in text
    text = run("check", paths, status=1)
    assert "2 good rows, 1 fault" in text and where in text and "cannot be decoded" in text


def test_a_stray_image_does_not_make_a_folder_one_of_images(run):
    Path("data/logo.png").touch()
    assert "several formats" in run("inspect", "data", status=2)
