"""JSON and times, as pyarrow, pandas and datasets write them: alike in a stream, a cache and a saved folder."""

import datetime as dt
import json
import struct
from zoneinfo import ZoneInfo

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torch_loaders as tl
from tests.formats.reading import read_with_resumes, typed
from tests.support import write_jsonl
from torch_loaders.formats.parquet import Parquet
from torch_loaders.io.source_file import SourceFile

CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 0.3, "ids": [1, 2], "at": "a/é"}}}
CHATS = [
    {
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [CALL]}],
        "tools": [{"name": "f"}, {"name": "g", "parameters": {"x": None}}],
        "meta": {"n": 1, "any": {"a": 0.7}},
        "mixed": [1, 2],
    },
    {"messages": [{"role": "user", "content": "1"}], "tools": None, "meta": {"n": 2, "any": "text"}, "mixed": "x"},
] * 40

PARIS, FAR = ZoneInfo("Europe/Paris"), 10**15
TIMES = {  # the type, what is stored and what is read
    "ns": (pa.timestamp("ns"), 1001, pd.Timestamp(1001)),
    "ns in a zone": (pa.timestamp("ns", "Europe/Paris"), -1, pd.Timestamp(-1, tz=PARIS)),
    "ns at an offset": (pa.timestamp("ns", "+05:30"), 1, pd.Timestamp(1, tz="+05:30")),
    "repeated hour": (
        pa.timestamp("ms", "Europe/Paris"),
        1729992600000,
        dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=PARIS),
    ),
    "us": (pa.timestamp("us"), 1, dt.datetime(1970, 1, 1, microsecond=1)),
    "far": (pa.timestamp("ms"), FAR + 1, np.datetime64(FAR + 1, "ms")),
    "early": (pa.timestamp("us", "UTC"), -(2**62), np.datetime64(-(2**62), "us")),
    "past 9999 only there": (pa.timestamp("ms", "Asia/Tokyo"), 253402300799000, np.datetime64(253402300799000, "ms")),
    "date": (pa.date32(), 1, dt.date(1970, 1, 2)),
    "far date": (pa.date32(), 2**30, np.datetime64(2**30, "D")),
    "time": (pa.time32("ms"), 1001, dt.time(0, 0, 1, 1000)),
    "time in ns": (pa.time64("ns"), 1001, np.timedelta64(1001, "ns")),
    "end of day": (pa.time32("ms"), 86_400_000, np.timedelta64(86_400_000, "ms")),
    "duration": (pa.duration("ns"), -1001, pd.Timedelta(-1001)),
    "long duration": (pa.duration("s"), 2**60, np.timedelta64(2**60, "s")),
}


def check_everywhere(pipe, rows, folder):
    pipe.save(folder / "saved")
    for each in (pipe, pipe.cache(), tl.load(folder / "saved")):
        assert typed(list(each)) == typed(rows)


def nested(array, values):
    """A table with the array's two values at every depth, and its rows."""
    lists = pa.ListArray.from_arrays([0, None, 2], array)
    maps = pa.MapArray.from_arrays([0, 2, 2], pa.array(["a", "b"]), array)
    structs = pa.StructArray.from_arrays([lists, pa.array([1, 2])], ["x", "n"], mask=pa.array([False, True]))
    rows = [
        {
            "flat": values[0],
            "list": values,
            "map": list(zip("ab", values, strict=True)),
            "struct": {"x": values, "n": 1},
        },
        {"flat": values[1], "list": None, "map": [], "struct": None},
    ]
    table = pa.table({"flat": array, "list": lists, "map": maps, "struct": structs})
    return pa.concat_tables([table] * 20), rows * 20  # more than one batch


@pytest.mark.parametrize("name", TIMES)
def test_times_are_exact(name, tmp_path):
    kind, stored, value = TIMES[name]
    table, rows = nested(pa.array([stored, None], kind), [value, None])
    pq.write_table(table, tmp_path / "a.parquet")
    check_everywhere(tl.read_parquet(tmp_path / "a.parquet"), rows, tmp_path)


@pytest.mark.parametrize(
    ("unit", "stored", "values"),
    [
        ("ns", [-1, 1001], [pd.Timestamp(-1), pd.Timestamp(1001)]),
        ("us", [dt.datetime.max, 1], [dt.datetime.max, pd.Timestamp(1000)]),
        ("us", [dt.datetime.min, None], [dt.datetime.min, None]),
        ("ms", [FAR + 1, -(10**14)], [np.datetime64(FAR * 1000 + 1000, "us"), np.datetime64(-(10**17), "us")]),
    ],
)
def test_int96_does_not_wrap_around(unit, stored, values, tmp_path):
    table, rows = nested(pa.array(stored, pa.timestamp(unit)), values)
    pq.write_table(table, path := tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, row_group_size=30)
    check_everywhere(tl.read_parquet(path), rows, tmp_path)
    assert len(read_with_resumes(Parquet(), SourceFile.local(str(path)))) == len(rows)


@pytest.mark.parametrize(
    ("nanos", "day", "value"),
    [
        (86_400 * 10**9 - 1, 5_373_484, "9999-12-31T23:59:59.999999999"),
        # The year 290000, whose microseconds since the Julian epoch overflow in Spark.
        (-32_509_551_616_000, -105_862_232, np.datetime64(9_089_380_393_200_000_000, "us")),
    ],
)
def test_int96_that_pyarrow_cannot_write(nanos, day, value, tmp_path):
    table, path = pa.table({"at": pa.array([1], pa.timestamp("ns"))}), tmp_path / "a.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, compression="none")
    path.write_bytes(path.read_bytes().replace(struct.pack("<qi", 1, 2_440_588), struct.pack("<qi", nanos, day)))
    check_everywhere(tl.read_parquet(path), [{"at": value}], tmp_path)


def test_what_pandas_wrote_comes_back(tmp_path):
    moments = pd.Series(pd.to_datetime(["2024-03-31 00:59:59.999999999", "1700-01-01 00:00:00.0"], utc=True))
    frame = pd.DataFrame({"at": moments.dt.tz_convert("Asia/Tokyo"), "took": pd.to_timedelta([1, 2], "ns")})
    frame.to_parquet(tmp_path / "a.parquet")
    check_everywhere(tl.read_parquet(tmp_path / "a.parquet"), frame.to_dict("records"), tmp_path)


def test_json_is_decoded_as_datasets_wrote_it(tmp_path):
    source, path = write_jsonl(tmp_path / "a.jsonl", CHATS), str(tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_json(str(source), cache_dir=tmp_path / "hf")
    dataset.to_parquet(path)
    assert str(pq.read_schema(path).remove_metadata()).count("arrow.json") >= 4
    rows = list(tl.read_jsonl(source))
    assert rows[0]["messages"] == CHATS[0]["messages"]
    streamed = datasets.IterableDataset.from_parquet(path, cache_dir=tmp_path / "hf")
    for number, pipe in enumerate([tl.read_parquet(path), *map(tl.from_huggingface, (dataset, streamed))]):
        check_everywhere(pipe, rows, tmp_path / str(number))


def test_json_at_every_depth(tmp_path):
    table, rows = nested(pa.array([json.dumps(CALL), "null"], pa.json_()), [CALL, None])
    pq.write_table(table, tmp_path / "a.parquet")
    check_everywhere(tl.read_parquet(tmp_path / "a.parquet"), rows, tmp_path)


def test_bad_json_is_named_after_the_good_rows_or_skipped(tmp_path):
    texts = ["{" if number in (20, 21, 39) else str(number) for number in range(40)]
    pq.write_table(pa.table({"x": pa.array(texts, pa.json_())}), path := tmp_path / "a.parquet")
    rows = []
    with pytest.raises(tl.DataError, match=r"a\.parquet, line 21: column 'x' holds invalid JSON '\{'"):
        rows.extend(tl.read_parquet(path))
    assert len(rows) == 20
    skipping = Parquet(on_error="skip")
    found = read_with_resumes(skipping, SourceFile.local(str(path)))
    assert found == [(int(text) + 1, {"x": int(text)}) for text in texts if text != "{"]
    assert skipping.counts == {"skipped_rows": 3}


@pytest.mark.parametrize("first", [None, []])
def test_a_read_in_which_no_list_holds_json(first, tmp_path):
    import datasets

    features = datasets.Features({"tools": datasets.List({"name": datasets.Value("string"), "of": datasets.Json()})})
    rows = [{"tools": first}, {"tools": [{"name": "a", "of": {"b": "c"}}]}]
    dataset = datasets.Dataset.from_list(rows, features)
    dataset.to_parquet(tmp_path / "a.parquet", batch_size=1)
    for pipe in (tl.read_parquet(tmp_path / "a.parquet"), tl.from_huggingface(dataset)):
        found = [next(iter(pipe.skip(number).take(1))) for number in range(2)]
        assert (found[0]["tools"] if first is None else list(found[0]["tools"]), found[1]) == (first, rows[1])
