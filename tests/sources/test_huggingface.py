import copy
import os
import pickle
from itertools import islice

import datasets
import numpy as np
import PIL.Image
import pytest
from datasets.distributed import split_dataset_by_node

import torch_loaders as tl
from tests.support import documents, ids, items, plain, through_json, write_files, write_jsonl
from torch_loaders import from_huggingface
from torch_loaders.cache.keys import Fingerprints
from torch_loaders.core.errors import is_at_least

datasets.disable_progress_bar()
ROWS = [row | {"text": f"row {row['id']}"} for row in documents(700)]


def key(dataset):
    return Fingerprints()(from_huggingface(dataset)).digest


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """On disk, in many record batches."""
    path = tmp_path_factory.mktemp("dataset") / "rows.arrow"
    return datasets.Dataset.from_list(ROWS).map(lambda row: row, cache_file_name=str(path), writer_batch_size=37)


VIEWS = {
    "plain": lambda dataset: dataset,
    "range": lambda dataset: dataset.select(range(50, 400)),
    "select": lambda dataset: dataset.select([699, 3, 3, 40, 41, 0]),
    "shuffle and filter": lambda dataset: dataset.shuffle(seed=1).filter(lambda row: row["id"] % 3),
    "columns": lambda dataset: dataset.with_format("torch", columns=["input_ids"]),
    "transform": lambda dataset: dataset.shuffle(seed=2).with_transform(
        lambda batch: {"input_ids": [[*row, 7] for row in batch["input_ids"]]}
    ),
    "empty": lambda dataset: dataset.select([]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_dataset_is_indexed_with_its_own_rows(dataset, view):
    dataset = VIEWS[view](dataset)
    pipe, expected = from_huggingface(dataset), items(dataset)
    assert len(pipe) == len(expected)
    assert items(pipe) == items(pickle.loads(pickle.dumps(pipe))) == items(pipe.cache()) == expected
    assert items(pipe.shuffle(seed=5)) == items(tl.from_iterable(expected).shuffle(seed=5))
    packable = pipe.cache() if view == "transform" else pipe
    for arrange in (lambda pipe: pipe.pack(16, boundaries=True), lambda pipe: pipe.shuffle().pack(5).shuffle()):
        assert items(arrange(packable)) == items(arrange(tl.from_iterable(expected)))


def test_rows_are_writable_copies_with_int64_ids():
    dataset = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3, 4]], "attention_mask": [[1, 1], [1, 0]]})
    for source in (dataset, dataset.to_iterable_dataset()):
        pipe = from_huggingface(source.cast_column("input_ids", datasets.Sequence(datasets.Value("int32"))))
        for row in (*pipe, *pipe.pack(2)):
            assert {array.dtype for array in row.values()} == {np.dtype(np.int64)}
            row["input_ids"][:] = row["attention_mask"][:] = 9
        assert items(pipe) == items(dataset)


def test_features_are_decoded():
    image = PIL.Image.new("RGB", (3, 2), (1, 2, 3))
    features = datasets.Features(image=datasets.Image(), grid=datasets.Array2D((1, 2), "float32"))
    dataset = datasets.Dataset.from_dict({"image": [image], "grid": [[[0.5, 1]]]}, features)
    for source in (dataset, dataset.to_iterable_dataset()):
        pipe = from_huggingface(source)
        (row,) = pipe
        assert np.array_equal(row["image"], image)
        assert np.array_equal(row["grid"], [[0.5, 1]])
        from_huggingface(source).load_state_dict(pipe.state_dict())


def test_later_changes_to_the_dataset_do_not_reach_the_pipe(dataset):
    dataset = copy.copy(dataset)
    pipe = from_huggingface(dataset)
    dataset.set_transform(lambda batch: {"id": [0] * len(batch["id"])})
    assert items(pipe) == ROWS


def test_states_and_keys_follow_the_rows_and_not_the_storage(dataset):
    state = from_huggingface(dataset).state_dict(steps=600)
    moved = from_huggingface(datasets.Dataset.from_list(ROWS).with_format("numpy"))
    moved.load_state_dict(through_json(state))
    assert ids(moved) == list(range(600, 700))
    with pytest.raises(tl.StateError, match="other data"):
        from_huggingface(dataset.shuffle(seed=0)).load_state_dict(state)
    edited = [*ROWS[:5], ROWS[5] | {"text": "other"}, *ROWS[6:]]
    keys = [key(datasets.Dataset.from_list(rows)) for rows in (ROWS, ROWS, edited)]
    assert keys[0] == keys[1] != keys[2]
    assert len({key(view(dataset)) for view in VIEWS.values()}) == len(VIEWS)


def test_other_things_are_refused(dataset):
    with pytest.raises(TypeError, match=r"pick one of \['train'\]"):
        from_huggingface(datasets.DatasetDict(train=dataset))
    with pytest.raises(TypeError, match="load_dataset"):
        from_huggingface("imdb")


def generated(parts):
    for part in parts:
        yield from ROWS[part * 350 : part * 350 + 350]


def json_stream(folder):
    return datasets.load_dataset("json", data_files=f"{folder}/*.jsonl", streaming=True, split="train")


STREAMS = {
    "arrow": lambda dataset, _: dataset.to_iterable_dataset(num_shards=2),
    "files": lambda _, folder: json_stream(write_files(folder, ROWS, [300, 1, 399])),
    "generator": lambda *_: datasets.IterableDataset.from_generator(generated, gen_kwargs={"parts": [0, 1]}),
    "mapped": lambda dataset, _: (
        dataset.to_iterable_dataset(num_shards=5)
        .map(lambda batch: {"text": [text.upper() for text in batch["text"]]}, batched=True, batch_size=50)
        .filter(lambda row: row["id"] % 7)
    ),
    "shuffled": lambda dataset, _: dataset.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=50),
    "limited": lambda dataset, _: dataset.to_iterable_dataset(num_shards=4).skip(30).take(300),
}


@pytest.mark.filterwarnings("ignore:.*twice in the same order")
@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_gives_each_row_once_and_resumes_exactly(dataset, tmp_path, kind):
    stream = STREAMS[kind](dataset, tmp_path)
    pipe, expected = from_huggingface(stream), items(stream)
    assert [plain(first) for first, _ in zip(pipe, pipe, strict=True)] == expected
    every_id = sorted(row["id"] for row in expected)
    assert sorted(ids(pipe.batch(50, pad="longest").loader(num_workers=3))) == every_id
    for by in ("row", "file"):
        shares = [ids(pipe.shard(rank, 3, by=by, tail="uneven")) for rank in range(3)]
        assert sorted(number for share in shares for number in share) == every_id
    for arranged in (pipe, pipe.shuffle(seed=1, buffer=20)):
        whole, seen = ids(arranged), []
        for count in (1, 63, 193, 1, 100, 700):
            seen += ids(islice(arranged, count))
            arranged.load_state_dict(through_json(arranged.state_dict()))
        assert seen == whole


def test_only_a_shuffled_stream_changes_with_the_epoch(dataset):
    for kind, changes in (("arrow", False), ("limited", False), ("shuffled", True)):
        stream = STREAMS[kind](dataset, None)
        pipe = from_huggingface(stream)
        first = ids(pipe)
        pipe.set_epoch(1)
        assert (ids(pipe) != first, sorted(ids(pipe.skip(0))), ids(stream)) == (changes, sorted(first), first)


@pytest.mark.skipif(not is_at_least("datasets", "5.0"), reason="a resume reads its shard from the start")
def test_a_resume_does_not_map_the_rows_before_it(dataset):
    calls = []
    pipe = from_huggingface(dataset.to_iterable_dataset().map(lambda row: calls.append(row["id"]) or row))
    assert len(list(islice(pipe, 650))) == 650
    pipe.load_state_dict(state := through_json(pipe.state_dict()))
    calls.clear()
    assert (ids(pipe), min(calls)) == (list(range(650, 700)), 640)
    state["position"]["lanes"][0][0][2][0] = "another release of datasets"
    pipe.load_state_dict(state)
    assert ids(pipe) == list(range(650, 700))
    with pytest.raises(tl.StateError, match="other data"):
        from_huggingface(dataset.skip(1).to_iterable_dataset()).load_state_dict(state)


def test_a_stream_split_by_node_is_not_sharded_again(dataset):
    pipes = [from_huggingface(split_dataset_by_node(dataset.to_iterable_dataset(3), rank, 2)) for rank in range(2)]
    assert sorted(ids(pipes[0]) + ids(pipes[1])) == list(range(700))
    with pytest.raises(ValueError, match="sharded already"):
        pipes[0].shard()


def test_the_cache_of_a_stream_is_reused_until_a_file_changes(tmp_path, cache_folder):
    write_files(tmp_path, ROWS[:40], [20, 20])
    assert items(from_huggingface(json_stream(tmp_path)).cache()) == ROWS[:40]
    parts = set(cache_folder.rglob("*.arrow"))
    assert len(from_huggingface(json_stream(tmp_path)).cache()) == 40
    assert set(cache_folder.rglob("*.arrow")) == parts
    assert len(parts) == 2
    os.utime(write_jsonl(tmp_path / "1.jsonl", ROWS[20:41]), (1, 1))
    assert items(from_huggingface(json_stream(tmp_path)).cache()) == ROWS[:41]


def test_a_failure_names_the_shard(dataset):
    stream = dataset.to_iterable_dataset(2).map(lambda row: {"share": 1 / (row["id"] - 400)})
    with pytest.raises(ZeroDivisionError, match="row 0 of shard 1"):
        list(from_huggingface(stream))
    with pytest.raises(tl.DataError, match="shard 0 of the Hugging Face dataset, row 0: no column 'body'"):
        list(from_huggingface(stream).select("body"))
