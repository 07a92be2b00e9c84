"""`save` and `load` on a local disk."""

import itertools
import os
import shutil

import pytest
from torch.utils.data import DataLoader

import torch_loaders as tl
from tests.cache.helpers import (
    ROWS,
    Forked,
    cached,
    corpus,
    die,
    exact_items,
    flip_byte,
    in_fresh_process,
    node_of,
    odd_rows,
)
from tests.support import ids, items, write_jsonl
from torch_loaders.cache import part_writer
from torch_loaders.cache.disk import dump_checked, load_checked


@pytest.mark.parametrize("cache", [False, True])
def test_a_moved_folder_needs_nothing_else(tmp_path, cache_folder, cache):
    data = corpus(tmp_path)
    pipe = cached(data.rename(tmp_path / "renamed")) if cache else tl.read_jsonl(data.rename(tmp_path / "renamed"))
    pipe.save(tmp_path / "saved")
    assert cache or not list(cache_folder.iterdir())
    shutil.rmtree(tmp_path / "renamed")
    shutil.rmtree(cache_folder)
    loaded = tl.load((tmp_path / "saved").rename(tmp_path / "a [copy]"))
    assert items(loaded) == ROWS
    assert items(DataLoader(loaded.pack(5), None, num_workers=2)) == items(tl.from_iterable(ROWS).pack(5))
    assert not cache_folder.exists()
    loaded.map(dict).save(tmp_path / "again")
    for each in (loaded, tl.load(tmp_path / "again")):
        assert str(node_of(each).trace(27, 0)[0]) == f"{tmp_path}/renamed/3.jsonl, line 3"


@pytest.mark.parametrize("place", ["{}", "memory://{}"])
def test_odd_rows(tmp_path, monkeypatch, place):
    monkeypatch.setattr(part_writer, "SEGMENT_BYTES", 3000)
    for seed in range(35):
        pipe, folder = tl.from_iterable(odd_rows(seed)).map(lambda row: row), place.format(tmp_path / str(seed))
        pipe.save(folder)
        assert exact_items(tl.load(folder)) == exact_items(pipe), seed


def test_the_pad_id_is_kept(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "Hello"}])
    tl.read_jsonl(tmp_path / "a.jsonl").tokenize("xlm-roberta-base").save(tmp_path / "saved")
    assert items(tl.load(tmp_path / "saved").pad(5))[0]["input_ids"] == [0, 35378, 2, 1, 1]


def test_a_random_pipe_is_saved_as_its_epoch_gives_it(tmp_path):
    pipe = tl.read_jsonl(corpus(tmp_path)).random_map(lambda row, rng: row | {"x": rng.random()})
    for name, each in [("drawn", pipe), ("shuffled", pipe.shuffle())]:
        each.set_epoch(3)
        each.save(tmp_path / name)
        assert items(tl.load(tmp_path / name)) == items(each)


def test_refusals(tmp_path):
    pipe = tl.from_iterable(ROWS)
    with pytest.raises(ValueError, match="endless"):
        pipe.repeat().save(tmp_path / "saved")
    with pytest.raises(ValueError, match="after shard"):
        pipe.shard(0, 2).save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    absent = tl.load(tmp_path / "saved").pack(4)  # which opens nothing
    with pytest.raises(tl.DataError, match="saved: not a folder that save"):
        len(absent)


def test_saving_again(tmp_path):
    data, folder = corpus(tmp_path), tmp_path / "saved"
    notes = write_jsonl(folder / "notes.arrow", [])
    cached(data).save(folder)
    cached(data).save(folder)
    state = tl.load(folder).state_dict()
    for other in (tl.from_iterable(ROWS[::-1]), tl.from_iterable(ROWS[::-1]).cache()):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            other.save(folder)
    tl.load(folder).reorder(range(39, -1, -1)).save(folder, overwrite=True)
    assert items(tl.load(folder)) == ROWS[::-1]
    assert len(list(folder.glob("part-*"))) == 1 and notes.exists()
    with pytest.raises(tl.StateError, match="other data"):
        tl.load(folder).load_state_dict(state)


def test_a_killed_save_leaves_the_old_rows_or_the_new(tmp_path):
    new = tl.read_jsonl(corpus(tmp_path))

    def save_until(moment, folder):
        moments, replace = itertools.count(), os.replace

        def dying(*paths):
            next(moments) == moment and die()
            replace(*paths)
            next(moments) == moment and die()

        os.replace = dying
        new.save(folder, overwrite=True, workers=1)

    def check():
        found = []
        for moment in range(10):
            folder = tmp_path / str(moment)
            tl.from_iterable(ROWS[:3]).save(folder)
            assert Forked(save_until, moment, folder).result() == "killed"
            found.append(items(tl.load(folder)))
            new.save(folder, overwrite=True, workers=1)
            assert len({path.name for path in folder.iterdir()} - {".lock"}) == 5
        return found

    assert in_fresh_process(check) == [ROWS[:3]] * 9 + [ROWS]


def test_damage_is_named(tmp_path):
    folder = tmp_path / "saved"
    tl.read_jsonl(corpus(tmp_path)).save(folder)
    part, manifest = next(folder.glob("part-00001-*")), folder / "torch_loaders.json"
    content = load_checked(manifest.read_bytes())
    flip_byte(part, content["parts"][1]["starts"][1] - 1)
    with pytest.raises(tl.DataError, match=rf"{part.name}: bytes \d+ to \d+ are damaged"):
        list(tl.load(folder))
    assert ids(tl.load(folder, verify=False)) == list(range(40))  # the byte was padding
    os.truncate(part, 100)
    with pytest.raises(tl.DataError, match=f"{part.name}: it has 100 bytes"):
        len(tl.load(folder))
    part.unlink()
    with pytest.raises(tl.DataError, match=f"{part.name}: no such file"):
        len(tl.load(folder))
    for data, message in [
        (manifest.read_bytes().replace(b'"rows":[10]', b'"rows":[11]'), "damaged or was edited"),
        (dump_checked(content | {"format": 3}), "format 3, and this release reads up to 2"),
        (dump_checked(content | {"parts": [{"name": "../other.arrow"}]}), "cannot have written"),
    ]:
        manifest.write_bytes(data)
        with pytest.raises(tl.DataError, match=message):
            len(tl.load(folder))
