"""A cache is built again when its pipe changes, and only then."""

import functools
import importlib
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

import torch_loaders as tl
from tests.cache.helpers import ROWS, cached, corpus, node_of, parts_in
from tests.support import ids, items, write_files, write_jsonl
from torch_loaders.cache.folder import CacheFolder
from torch_loaders.cache.keys import Fingerprints


def test_a_new_file_costs_only_itself(tmp_path, cache_folder):
    def twice(data):
        return cached(data).map(lambda row: {"id": row["id"]}).cache()

    data = corpus(tmp_path)
    len(twice(data))
    before = parts_in(cache_folder)
    write_jsonl(data / "0a.jsonl", [{"id": 99}])
    assert ids(twice(data)) == [*range(10), 99, *range(10, 40)]
    assert len(parts_in(cache_folder).items() - before.items()) == 2  # one in each cache


def test_moved_and_fetched_again_rebuilds_nothing(tmp_path, cache_folder):
    data = corpus(tmp_path)
    first = cached(data).shuffle()
    head = next(iter(first))
    state, before = first.state_dict(), parts_in(cache_folder)
    shutil.copytree(data, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    shutil.rmtree(data)
    moved = cached(tmp_path / "elsewhere")
    assert items(moved) == ROWS
    assert parts_in(cache_folder) == before
    assert node_of(moved).trace(12, 0)[0].file == str(tmp_path / "elsewhere/1.jsonl")
    resumed = moved.shuffle()
    resumed.load_state_dict(state)
    assert [head["id"], *ids(resumed)] == ids(moved.shuffle())


def test_a_warm_start_reads_no_source(tmp_path, monkeypatch):
    data = corpus(tmp_path)
    len(cached(data))
    monkeypatch.setattr("torch_loaders.io.paths.SourceFile.open", lambda file: pytest.fail("opened"))
    assert items(cached(data)) == ROWS


def test_a_copied_cache_is_checked_once_and_kept(tmp_path, cache_folder, monkeypatch):
    data = corpus(tmp_path)
    len(cached(data))
    copy = shutil.copytree(cache_folder, tmp_path / "copy", copy_function=shutil.copyfile)
    before = parts_in(copy)
    assert items(cached(data, copy)) == ROWS
    monkeypatch.setattr(CacheFolder, "_checked", lambda *_: pytest.fail("checked again"))
    assert items(cached(data, copy)) == ROWS
    assert parts_in(copy) == before


def test_identical_files_share_a_part(tmp_path, cache_folder):
    pipe = cached([write_jsonl(tmp_path / name, ROWS) for name in ("a.jsonl", "b.jsonl")])
    assert items(pipe) == ROWS * 2
    assert len(parts_in(cache_folder)) == 1
    assert node_of(pipe).trace(40, 0)[0].file.endswith("b.jsonl")


def function(source, **names):
    exec(source, names)
    return names["f"]


def capturing(value):
    return lambda row: value


class Scale:
    def __init__(self, factor):
        self.factor, self.lock = factor, threading.Lock()

    def __call__(self, row):
        return row * self.factor


CHANGES = {
    "body": lambda n: function(f"def f(x): return x + {n}"),
    "operator": lambda n: function(f"def f(x): return x {'+-*'[n]} 1"),
    "inner function": lambda n: function(f"def f(x): return [y + {n} for y in x]"),
    "default": lambda n: function(f"def f(x, k={n}): return k"),
    "keyword default": lambda n: function(f"def f(x, *, k={n}): return k"),
    "global": lambda n: function("def f(x): return K", K=n),
    "helper": lambda n: function(f"def g(x): return g(x) + {n}\ndef f(x): return g(x)"),
    "method": lambda n: function(f"class C:\n def go(self): return {n}\nf = C().go"),
    "base class": lambda n: function(f"class B:\n K = {n}\nclass C(B): pass\ndef f(x): return C.K"),
    "attribute": lambda n: function(f"def f(x): return f.k\nf.k = {n}"),
    "memoized": lambda n: functools.cache(capturing(n)),
    "partial": lambda n: functools.partial(max, n),
    "object": Scale,
    "type": lambda n: capturing([0, 1, 1.0][n]),
    "array": lambda n: capturing(np.arange(5000) * (np.arange(5000) != 2500 + n)),
    "dtype": lambda n: capturing(np.zeros(2, ["", "int32", "float32"][n])),
    "tensor": lambda n: capturing(torch.tensor([n], dtype=torch.bfloat16)),
    "set": lambda n: capturing({"a", n}),
    "nested": lambda n: capturing({"a": [types.SimpleNamespace(k=n)]}),
    "pattern": lambda n: capturing(re.compile("a" * n)),
    "pattern's method": lambda n: capturing(re.compile("a" * n).sub),
    "view": lambda n: capturing({"a": n}.values()),
    "proxy": lambda n: capturing(types.MappingProxyType({"a": n})),
    "ufunc": lambda n: capturing([0, np.sin, np.cos][n]),
    "pipe": lambda n: capturing(tl.from_iterable([n])),
}


@pytest.mark.parametrize("make", CHANGES.values(), ids=CHANGES)
def test_keys_see_what_a_function_depends_on(make):
    first, again, other = (Fingerprints()(make(n)).digest for n in (1, 1, 2))
    assert first == again != other


def test_comments_and_line_numbers_are_no_change():
    one, other = function("def f(x):\n y = x\n return y"), function("\n\ndef f(x):\n z = x  # why\n\n return z")
    assert Fingerprints()(one) == Fingerprints()(other)


def test_a_change_that_only_late_rows_show(tmp_path):
    source = tl.read_jsonl(corpus(tmp_path))
    for limit in (38, 39):
        assert ids(source.filter(functools.partial(lambda k, row: row["id"] < k, limit)).cache()) == list(range(limit))


def test_a_captured_pipe_counts_by_its_files(tmp_path):
    source = tl.read_jsonl(corpus(tmp_path))
    for value in (1, 22):
        table = tl.read_jsonl(write_jsonl(tmp_path / "table.jsonl", [{"id": value}]))
        assert (
            ids(source.map(lambda row, table=table: next(iter(table)) if row["id"] == 39 else row).cache())[-1] == value
        )


@pytest.mark.parametrize(
    "user",
    [
        "from kit.text import clean\ndef f(row): return clean(row)",
        "import kit.text\ndef f(row): return kit.text.clean(row)",
        "def f(row):\n from kit.text import clean\n return clean(row)",
        "def f(row):\n from kit import text\n return text.clean(row)",
    ],
)
def test_editing_an_imported_helper(tmp_path, monkeypatch, cache_folder, user):
    source = tl.read_jsonl(corpus(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/__init__.py").touch()
    for last in (100, 200):
        (tmp_path / "kit/text.py").write_text(f"def clean(row): return {{'id': {last}}} if row['id'] == 39 else row")
        importlib.invalidate_caches()
        assert ids(source.map(function(user)).cache())[-1] == last
        before = parts_in(cache_folder)
        len(source.map(function(user)).cache())  # now that the module is loaded
        assert parts_in(cache_folder) == before
        del sys.modules["kit"], sys.modules["kit.text"]


def test_what_no_key_sees_is_found_by_recomputing(tmp_path, monkeypatch):
    pipe = tl.read_jsonl(corpus(tmp_path)).map(lambda row: {"id": row["id"] + int(os.environ["SHIFT"])})
    for shift in (1, 2, 2, 1):
        monkeypatch.setenv("SHIFT", str(shift))
        assert ids(pipe.cache()) == list(range(shift, 40 + shift))


def test_a_random_function_warns_and_keeps_its_rows(tmp_path):
    pipe = tl.read_jsonl(corpus(tmp_path)).map(lambda row: random.SystemRandom().random())
    first = list(pipe.cache())
    with pytest.warns(UserWarning, match="another result each time"):
        assert list(pipe.cache()) == first


def with_a_set():
    seen = set()
    return lambda row: row["id"] not in seen and not seen.add(row["id"])


def with_a_nested_set():
    return functools.partial(lambda state, row: state["is_new"](row), {"is_new": with_a_set()})


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("workers", [None, 3])
@pytest.mark.parametrize("is_new", [with_a_set, with_a_nested_set])
def test_a_function_that_remembers_rows_sees_them_all_in_order(tmp_path, cache_folder, is_new, workers):
    def unique(data=tmp_path / "data"):
        return tl.read_jsonl(data).filter(is_new()).cache(workers=workers)

    write_jsonl(tmp_path / "data/0.jsonl", [])
    write_jsonl(tmp_path / "data/1.jsonl", ROWS[:20])
    assert ids(unique()) == list(range(20))
    write_jsonl(tmp_path / "data/2.jsonl", ROWS[10:])
    assert ids(pipe := unique()) == list(range(40))
    assert str(node_of(pipe).trace(20, 0)[0]) == f"{tmp_path}/data/2.jsonl, line 11"
    before = parts_in(cache_folder)
    assert ids(unique()) == ids(unique(shutil.copytree(tmp_path / "data", tmp_path / "moved"))) == list(range(40))
    assert parts_in(cache_folder) == before


def test_ranks_leave_a_function_that_remembers_rows_to_one(tmp_path, cache_folder):
    data = write_files(tmp_path / "data", ROWS * 2, [30, 30, 20])
    for rank in (1, 0):
        node_of(pipe := tl.read_jsonl(data).filter(with_a_set()).cache()).build_share(rank, 2)
        assert ids(pipe) == list(range(40))
    assert node_of(pipe := tl.read_jsonl(data).filter(with_a_set()).cache()).is_built()
    assert ids(pipe) == list(range(40)) and len(parts_in(cache_folder)) == 1


def test_looking_for_stale_rows_leaves_a_function_as_it_was(tmp_path, monkeypatch):
    data = corpus(tmp_path)
    for shift in (1, 2, 2):
        monkeypatch.setenv("SHIFT", str(shift))
        pipe = tl.read_jsonl(data).filter(with_a_set()).map(lambda row: {"id": row["id"] + int(os.environ["SHIFT"])})
        assert ids(pipe.cache()) == list(range(shift, 40 + shift))
    assert ids(pipe) == list(range(2, 42))


def test_a_tokenizer_that_keeps_its_settings_remembers_no_rows(tmp_path, cache_folder):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    len(tl.read_jsonl(corpus(tmp_path)).map(lambda row: tokenizer.enable_truncation(5) or row).cache())
    assert len(parts_in(cache_folder)) == 4


def test_version_and_arguments(tmp_path, cache_folder):
    data = corpus(tmp_path, [40])
    pipes = [cached(data), cached(data, version=2), cached(data, version="2"), tl.read_jsonl(data, ["id"]).cache()]
    for count, pipe in enumerate(pipes, 1):
        len(pipe)
        assert len(parts_in(cache_folder)) == count


def test_a_tokenizer_edited_in_place(tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", [{"text": "a b"}])
    (tmp_path / "tokenizer").mkdir()
    for vocabulary in ({"?": 0, "a": 1, "b": 2}, {"?": 0, "a": 2, "b": 1}):
        tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(tmp_path / "tokenizer/tokenizer.json"))
        pipe = tl.read_jsonl(text).tokenize(str(tmp_path / "tokenizer")).cache()
        assert items(pipe) == [{"input_ids": [vocabulary["a"], vocabulary["b"]]}]


SCRIPT = """
import dataclasses, enum, logging, re, sys
import torch.utils.data
import torch_loaders as tl

WORDS, LOG = {"one", "two", "three", "four"}, logging.getLogger("x")
Mode = enum.Enum("Mode", "A B")

@dataclasses.dataclass
class Keep:
    pattern: re.Pattern
    mode: Mode = Mode.A

    def __call__(self, row):
        LOG.debug("row")
        return str(row["id"]) not in WORDS | {"x", "y", "z"} and not self.pattern.match("")

if __name__ == "__main__":
    pipe = tl.read_jsonl(sys.argv[1]).filter(Keep(re.compile("a"))).map(lambda row: row["id"] in {1, "p", "q"}).cache()
    options = {"num_workers": 1, "multiprocessing_context": "spawn"} if sys.argv[2:] else {}
    print(sum(torch.utils.data.DataLoader(pipe, batch_size=None, **options)))
"""


def test_keys_are_the_same_in_every_process(tmp_path, cache_folder):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "job.py", corpus(tmp_path)]
    jobs = [
        subprocess.Popen(command + extra, env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE, text=True)
        for seed, extra in [("1", []), ("2", ["spawn"])]
    ]
    assert [job.communicate(timeout=120)[0] for job in jobs] == ["1\n"] * 2
    assert len(parts_in(cache_folder)) == 4
