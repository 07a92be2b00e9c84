"""Partition columns, and folders that are tables."""

import datetime
import json
import warnings

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torch_loaders as tl
from tests.formats.reading import typed
from torch_loaders.cache.disk import dump_checked, read_checked
from torch_loaders.formats.parquet import Parquet

ROWS = [
    {"id": 0, "year": 2024, "tag": "a/b c+é=%"},
    {"id": 1, "year": -1, "tag": "7"},
    {"id": 2, "year": None, "tag": None},
    {"id": 3, "year": 2024, "tag": ""},
]


def write(path, options=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options or {})
    return path


def by_id(rows):
    return typed(sorted(rows, key=lambda row: row["id"]))


@pytest.fixture(params=["local", "memory"])
def at(request, tmp_path):
    """The path or URL of a name in `tmp_path`."""

    def url(name):
        files = {str(path): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
        fsspec.filesystem("memory").pipe(files)
        return f"memory://{tmp_path}/{name}"

    return url if request.param == "memory" else lambda name: f"{tmp_path}/{name}"


def test_folders_below_the_given_path_give_columns(at, tmp_path):
    pd.DataFrame(ROWS).astype({"year": "Int64"}).to_parquet(tmp_path / "run=1", partition_cols=["year", "tag"])
    for pipe in map(tl.read_parquet, (at("run=1"), at("run=1/**/*.parquet"), at("run=1/year=*"))):
        assert by_id(pipe) == by_id(pipe.cache()) == typed(ROWS)
        assert by_id([row for rank in range(4) for row in pipe.shard(rank, 4, by="file", tail="uneven")]) == typed(ROWS)
    assert list(tl.read_parquet(at("run=1/year=-1")).cache()) == [{"id": 1, "tag": 7}]
    assert list(tl.read_parquet(at("run=1/year=-1/tag=7")).cache()) == [{"id": 1}]
    assert [list(row) for row in tl.read_parquet(at("run=1"), ["tag", "id"])] == [["tag", "id"]] * 4
    with pytest.raises(tl.DataError, match=r"no column 'run' \(it has \['id', 'year', 'tag'\]\)"):
        list(tl.read_parquet(at("run=1"), ["run"]))


def test_partition_columns_alone_have_a_row_for_each(at, tmp_path):
    write(tmp_path / "t/k=1/a.parquet", {"row_group_size": 70}, id=range(100))
    assert list(tl.read_parquet(at("t"), ["k"])) == [{"k": 1}] * 100


def test_a_new_folder_changes_the_type_in_every_cached_part(tmp_path):
    for name in ("1", "2"):  # the same bytes
        write(tmp_path / f"k={name}/a.parquet", id=[0])
    assert [row["k"] for row in tl.read_parquet(tmp_path).cache()] == [1, 2]
    write(tmp_path / "k=007/a.parquet", id=[0])
    assert [row["k"] for row in tl.read_parquet(tmp_path).cache()] == ["1", "2", "007"]


def test_a_state_from_before_partition_columns_were_read_goes_on(tmp_path):
    write(tmp_path / "t/k=1/a.parquet", id=[0, 1])
    without, pipe = tl.read_parquet(tmp_path / "t/k=1/a.parquet"), tl.read_parquet(tmp_path / "t")
    assert next(iter(without)) == {"id": 0}
    pipe.load_state_dict(without.state_dict())
    assert list(pipe) == [{"id": 1, "k": 1}]


INT96 = {"use_deprecated_int96_timestamps": True}
JSON = pa.array(["{}"], pa.json_())


@pytest.mark.parametrize(
    ("name", "x", "options", "columns", "is_kept"),
    [
        ("a", [1], {}, None, True),
        ("k=1/a", [1], {}, None, False),
        ("k=1/a", [1], {}, ["x"], True),
        ("x=2/a", [1], {}, None, True),
        ("a", JSON, {}, None, False),
        ("a", JSON, {}, ["id"], True),
        ("a", [[datetime.datetime(2024, 1, 1)]], INT96, None, True),
        ("a", [[datetime.datetime(9999, 1, 1)]], INT96, None, False),
        ("a", pa.array([1000], pa.time64("ns")), {}, None, True),
        ("a", pa.array([1001], pa.time64("ns")), {}, None, False),
    ],
)
def test_an_old_part_is_built_again_only_if_its_rows_change(
    name, x, options, columns, is_kept, tmp_path, cache_folder, monkeypatch
):
    write(tmp_path / f"{name}.parquet", options, id=[0], x=x)
    with monkeypatch.context() as as_released:
        as_released.setattr(Parquet, "review", lambda self, file: None)
        len(tl.read_parquet(tmp_path, columns).cache())
    for path in cache_folder.glob("v1/manifests/*.json"):
        path.write_bytes(dump_checked({key: value for key, value in read_checked(path).items() if key != "reviewed"}))
    len(tl.read_parquet(tmp_path, columns).cache())
    assert len(list(cache_folder.glob("v1/parts/*.arrow"))) == (1 if is_kept else 2)
    monkeypatch.setattr(pq, "ParquetFile", None)  # from now on, no start opens the file
    assert len(tl.read_parquet(tmp_path, columns).cache()) == 1


@pytest.mark.parametrize(
    ("log", "folder", "kind"),
    [("_delta_log/0.json", "t", "Delta"), ("metadata/v1.metadata.json", "t/data", "Iceberg")],
)
def test_a_table_warns_once_unless_its_files_are_named(log, folder, kind, at, tmp_path):
    write(tmp_path / folder / "k=1/a.parquet", id=[0])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        list(tl.read_parquet(at(folder)))
        (tmp_path / "t" / log).parent.mkdir()
        (tmp_path / "t" / log).write_text(json.dumps({}))
        list(tl.read_parquet(at(f"{folder}/k=1/a.parquet")))
        assert not said
        for path in (folder, f"{folder}/k=1", "t/**/*.parquet"):
            pipe = tl.read_parquet(at(path))
            assert len([*pipe, *pipe]) == 2
    assert [kind in str(each.message) and "current" in str(each.message) for each in said] == [True] * 3
