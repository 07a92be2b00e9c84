"""Sources and transforms that were written from the manual of release 0.1.0 still run."""

import importlib

import numpy as np
import pytest

import torch_loaders as tl
from tests.compatibility import orders
from tests.compatibility.common import stored

IMPORTS = {
    "core.columns": ["Columns"],
    "core.indexed": ["Indexed", "Routed", "View", "Route"],
    "core.stream": ["Stream"],
    "core.stage": ["Stage"],
    "core.node": ["lazy", "Traits"],
    "core.errors": ["RowError", "import_extra"],
    "core.permutation": ["permute"],
    "sources.files": ["FileSource"],
}


@pytest.fixture
def program():
    return importlib.import_module("tests.compatibility.extension")


@pytest.mark.parametrize("module", IMPORTS)
def test_the_names_of_the_manual_import(module):
    imported = importlib.import_module(f"torch_loaders.{module}")
    assert [name for name in IMPORTS[module] if not hasattr(imported, name)] == []


def test_the_samples(program):
    squares = tl.Pipe(program.Squares(100))
    assert squares[9] == {"square": 81}
    assert len(squares.shuffle(seed=0).shard(0, 2).batch(10)) == 5
    assert squares._staged(program.Root("square"))[9] == {"square": 81, "root": 9.0}


def test_a_stage_reports_its_bad_row(program):
    with pytest.raises(tl.DataError, match="'x' is negative"):
        list(tl.from_arrays({"x": np.array([4, -1])})._staged(program.Root("x")))


@pytest.mark.parametrize("name", ["squares", "roots"])
def test_stored_states_go_on_with_the_same_items(program, name):
    make, frozen = program.PIPES[name], stored("extension")[name]
    assert {when: orders.resume(make, state) for when, state in frozen["states"].items()} == frozen["rests"]
    assert orders.observe(make)["epochs"] == frozen["epochs"]
