"""Caches that release 0.1.0 built are found again, and folders that it saved load."""

import pytest

import torch_loaders as tl
from tests.compatibility import keys
from tests.compatibility.common import FROZEN, digests, stored
from tests.support import items

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.timeout(120)]


def built(name, folder):
    for needed in keys.needs(name):
        if keys.version_of(needed) != stored("versions")[needed]:
            pytest.skip(f"this key was recorded with {needed} {stored('versions')[needed]}")
    return keys.part_names((keys.KEPT | keys.RETIRED)[name], folder)


def test_no_recorded_cache_was_dropped():
    assert sorted([*keys.KEPT, *keys.RETIRED]) == sorted(stored("keys"))


@pytest.mark.parametrize("name", keys.KEPT)
def test_a_cache_keeps_its_key(name, tmp_path):
    assert built(name, tmp_path) == stored("keys")[name] != []


@pytest.mark.parametrize("name", keys.RETIRED)
def test_a_cache_that_may_be_wrong_is_built_again(name, tmp_path):
    parts = built(name, tmp_path)
    assert parts and set(parts).isdisjoint(stored("keys")[name])


def test_a_saved_folder_loads_whole():
    pipe, frozen = tl.load(FROZEN / "saved", verify=True), stored("saved")["rows"]
    assert set(pipe[0]) == {"id", "input_ids", "loss_mask", "labels"}
    assert items(pipe) == frozen["items"]
    assert digests(pipe) == frozen["digests"]


def test_a_saved_folder_keeps_its_pad_id_labels_and_mask():
    pipe = tl.load(FROZEN / "saved")
    for name, padded in {"padded": pipe.batch(5, pad="longest"), "packed": pipe.pack(32, method="fit")}.items():
        assert items(padded) == stored("saved")[name]["items"]
        assert digests(padded) == stored("saved")[name]["digests"]
