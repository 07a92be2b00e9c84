"""The examples in docstrings run as they stand."""

import doctest
import importlib

import pytest

import torch_loaders as tl

MODULES = [
    "pipe",
    "api",
    "extend",
    "testing",
    "sources.custom",
    "media.webdataset",
    "transforms.custom",
    "core.role",
    "distributed.topology",
]


@pytest.mark.parametrize("name", MODULES)
def test_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("one two\nthree\n")
    (tmp_path / "rows.jsonl").write_text('{"text": "one", "ids": [1, 2]}\n')
    (tmp_path / "rows.csv").write_text("text,label\none,1\n")
    result = doctest.testmod(importlib.import_module(f"torch_loaders.{name}"), extraglobs={"tl": tl})
    assert result.attempted and not result.failed
