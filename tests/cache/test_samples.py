"""What earlier releases stored must still open."""

import json
import shutil

import numpy as np
import pytest

import torch_loaders as tl
from tests.cache.helpers import exact_items, node_of, parts_in
from tests.cache.samples import DATA, ROWS, pipes, source, with_roles
from tests.support import items, through_json
from torch_loaders.cache.upkeep import list_caches

SAMPLE = DATA / "format-1"


def test_a_saved_folder():
    loaded = tl.load(SAMPLE / "saved")
    assert through_json(exact_items(loaded)) == json.loads((SAMPLE / "saved.json").read_text())
    assert str(node_of(loaded).trace(13, 0)[0]) == "memory:///sample/1.jsonl, line 2"


def test_a_saved_folder_with_roles():
    loaded = tl.load(DATA / "format-2/saved")
    assert exact_items(loaded) == exact_items(with_roles())
    (batch,) = items(loaded.pad(4, 0).batch(3))
    assert np.shape(batch["image"]) == (3, 2, 2, 3)
    assert (batch["input_ids"][1], batch["attention_mask"][1]) == ([5, 6, 0, 0], [1, 1, 0, 0])
    assert (batch["decoder_input_ids"][0], batch["decoder_attention_mask"][0]) == ([1, 8, 9, 0], [1, 1, 1, 0])
    assert batch["answer"][2] == [8, -100, -100, -100]


def test_a_cache_is_used_as_it_is(tmp_path):
    folder = shutil.copytree(SAMPLE / "cache", tmp_path / "cache")
    before = parts_in(folder)
    assert [(info.rows, info.parts, info.complete) for info in list_caches(folder)] == [(24, 2, True)]
    assert items(source().cache(folder)) == ROWS
    assert parts_in(folder) == before


@pytest.mark.parametrize("name", ["indexed", "repeated", "mixed", "stream"])
def test_a_state_goes_on_with_the_same_rows(tmp_path, name):
    pipe, sample = pipes(tmp_path)[name], json.loads((SAMPLE / "states.json").read_text())[name]
    pipe.load_state_dict(sample["state"])
    assert items(pipe) == sample["rest"] != []
