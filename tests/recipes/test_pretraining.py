import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import items, plain, write_jsonl
from torch_loaders import smp
from torch_loaders.recipes.pretraining import (
    BertPretrainingDataset,
    DummyDataset,
    GPTPretrainingDataset,
    OpenwebtextPretrainingDataset,
    PretrainingLoader,
    WikiPretrainingDataset,
    create_pretraining_dataloader,
)


def gpt_rows(lengths, first=0):
    """Token t of row r is 1000 r + t + 1, and its mask is its parity: a window shows where it came from."""
    rows = [[1000 * row + token + 1 for token in range(length)] for row, length in enumerate(lengths, first)]
    return [{"input_ids": row, "attention_mask": [token % 2 for token in row], "note": "unused"} for row in rows]


@pytest.fixture
def gpt_files(tmp_path):
    return [
        str(write_jsonl(tmp_path / "b.json.gz", gpt_rows([12] * 40))),
        str(write_jsonl(tmp_path / "a.json", gpt_rows([12] * 31, first=40))),
    ]


def row_numbers(loader):
    return [(batch[0][:, 0] // 1000).tolist() for batch in loader]


@pytest.mark.parametrize(("size", "batch_size", "shuffle"), [(1, 4, False), (1, 71, True), (3, 5, True), (80, 1, True)])
def test_the_order_is_the_distributed_samplers(gpt_files, size, batch_size, shuffle):
    for rank in {0, size - 1}:
        loader = create_pretraining_dataloader(gpt_files, batch_size, 8, 5, rank, size, shuffle)
        sampler = DistributedSampler(range(71), size, rank, shuffle, seed=5, drop_last=True)
        reference = DataLoader(range(71), batch_size, sampler=sampler, drop_last=True)
        assert isinstance(loader, DataLoader) and (len(loader), len(loader.dataset)) == (len(reference), 71)
        for epoch in (0, 3, 0):
            sampler.set_epoch(epoch)
            loader.sampler.set_epoch(epoch)
            assert row_numbers(loader) == items(reference) == list(loader.batch_sampler)


def test_crops_are_seeded_aligned_and_reach_every_offset(gpt_files):
    def windows(seed, epoch=0, rank=0, size=1):
        loader = create_pretraining_dataloader(gpt_files, 1, 10, seed, rank, size, shuffle=True, zipped=False)
        loader.sampler.set_epoch(epoch)
        starts = {}
        for batch in loader:
            ids, mask = batch
            assert type(batch) is list and ids.dtype == mask.dtype == torch.int64
            assert ids[0].tolist() == list(range(ids[0, 0], ids[0, 0] + 10)) and torch.equal(mask, ids % 2)
            row, starts[row] = divmod(int(ids[0, 0]) - 1, 1000)
            assert plain(loader.dataset[row]) == [ids[0].tolist(), mask[0].tolist()]
        return starts

    global_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    first = windows(0)
    assert set(first.values()) == {0, 1, 2}
    assert first == windows(0) and first != windows(1) and first != windows(0, epoch=1)
    assert windows(0, rank=1, size=3).items() <= first.items()
    assert torch.equal(global_state[0], torch.get_rng_state()) and (global_state[1] == np.random.get_state()[1]).all()


def test_short_rows_are_padded_and_no_limit_cuts_nothing(tmp_path):
    path = write_jsonl(tmp_path / "a.json", gpt_rows([3, 1, 0, 2]))
    assert items(create_pretraining_dataloader([path], 2, None, 0, 0, 1, data_type="GPT")) == [
        [[[1, 2, 3], [1001, 0, 0]], [[1, 0, 1], [1, 0, 0]]],
        [[[0, 0], [3001, 3002]], [[0, 0], [1, 0]]],
    ]
    assert [plain(item)[0] for item in GPTPretrainingDataset([path])] == [[1, 2, 3], [1001], [], [3001, 3002]]


@pytest.mark.filterwarnings("error")
def test_as_the_training_script_uses_it(gpt_files):
    validation = create_pretraining_dataloader(gpt_files, 4, 8, 0, 0, 1, True, True, use_last_file_only=True)
    assert (validation.dataset.input_paths, validation.dataset.input_file) == (gpt_files, gpt_files[1])
    peek = plain(next(iter(validation)))  # left early, then run again
    whole = items(validation)
    assert whole[0] == peek and len(whole) == 7 and items(validation) == whole
    assert plain(list(validation.pipe[6].values())) == whole[6]
    copy = pickle.loads(pickle.dumps(validation))
    copy.sampler.set_epoch(1)
    assert min(map(min, row_numbers(copy))) >= 40
    assert plain(next(iter(copy))) != peek and (copy.pipe.epoch, validation.pipe.epoch) == (1, 0)
    assert OpenwebtextPretrainingDataset is GPTPretrainingDataset and WikiPretrainingDataset is BertPretrainingDataset


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_the_rows_live_in_a_shared_mapping_of_the_cache(gpt_files, cache_folder):
    loader = create_pretraining_dataloader(gpt_files, 4, 8, 0, 0, 1)
    list(loader)
    mapped = {
        line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if str(cache_folder) in line
    }
    assert mapped == set(map(str, cache_folder.rglob("*.arrow"))) and len(mapped) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 2]}, "no column 'attention_mask'"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "'attention_mask' has 1 values but 'input_ids' has 2"),
        ({"input_ids": [1, 2.5], "attention_mask": [1, 1]}, "'input_ids' must hold integers, found 2.5"),
        ({"input_ids": "text", "attention_mask": [1]}, "must hold a list of numbers"),
    ],
)
def test_bad_gpt_rows_are_named(tmp_path, row, message):
    path = write_jsonl(tmp_path / "a.json.gz", [*gpt_rows([2]), {"input_ids": [1.0], "attention_mask": [True]}, row])
    with pytest.raises(tl.DataError, match=rf"a\.json\.gz, line 3: .*{message}"):
        GPTPretrainingDataset([path])


def bert_arrays(count, seed=0, length=16, predictions=5):
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < rng.integers(predictions + 1, length + 1, (count, 1))
    positions = np.array([rng.choice(np.arange(1, row.sum()), predictions, replace=False) for row in mask])
    positions[np.arange(predictions) >= rng.integers(0, predictions + 2, (count, 1))] = 0
    return {
        "input_ids": (rng.integers(1, 30_000, (count, length)) * mask).astype("i4"),
        "input_mask": mask.astype("i1"),
        "segment_ids": (mask & (np.arange(length) > 3)).astype("i1"),
        "masked_lm_positions": positions.astype("i4"),
        "masked_lm_ids": (rng.integers(1, 30_000, positions.shape) * (positions > 0)).astype("i4"),
        "next_sentence_labels": rng.integers(0, 2, count).astype("i1"),
    }


def write_bert(path, arrays, variable=False):
    """NVIDIA's layout, or MLPerf's with rows of their own lengths and no mask."""
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            if not variable or values.ndim == 1:
                file.create_dataset(name, data=values, compression="gzip")
            elif name != "input_mask":
                dataset = file.create_dataset(name, (len(values),), h5py.vlen_dtype("i2"), compression="gzip")
                for row, kept in enumerate(arrays["masked_lm_positions" if "lm" in name else "input_mask"] > 0):
                    dataset[row] = values[row][kept]
    return str(path)


def bert_reference(arrays, most):
    for row in range(len(arrays["input_ids"])):
        ids, mask, segments, positions, hidden, is_next = (values[row].tolist() for values in arrays.values())
        labels = [-1] * len(ids)
        for position, token in list(zip(positions, hidden, strict=True))[
            : positions.index(0) if 0 in positions else most
        ]:
            labels[position] = token
        yield [ids, segments, mask, labels, is_next]


@pytest.mark.parametrize("most", [3, 16, None])
def test_bert_items(tmp_path, most):
    arrays = bert_arrays(60)
    arrays["masked_lm_positions"][0] = [4, 0, 5, 1, 2]  # nothing after the first 0 counts
    dataset = BertPretrainingDataset(path := write_bert(tmp_path / "a.hdf5", arrays), most)
    assert items(dataset) == list(bert_reference(arrays, most)) and dataset.input_file == path
    assert type(dataset[0]) is list and {field.dtype for field in dataset[0]} == {torch.int64}


def test_bert_batches_come_from_all_files_in_all_layouts(tmp_path):
    nvidia, variable, fixed = (bert_arrays(12, seed) for seed in range(3))
    nvidia["masked_lm_ids"] += 70_000
    narrow = {name: values.astype("i2") if values.itemsize == 4 else values for name, values in fixed.items()}
    paths = [
        write_bert(tmp_path / "0", nvidia),
        write_bert(tmp_path / "1", variable, True),
        write_bert(tmp_path / "2", narrow),
    ]
    rows = [row for arrays in (nvidia, variable, fixed) for row in bert_reference(arrays, 16)]
    loader = create_pretraining_dataloader(paths, 2, 16, 0, 0, 1, data_type="BERT")
    assert len(loader) == 18 and {field.dtype for batch in loader for field in batch} == {torch.int64}
    for step, batch in enumerate(items(loader)):
        pair = rows[2 * step : 2 * step + 2]
        width = max(sum(row[2]) for row in pair) if 6 <= step < 12 else 16
        assert batch == [*([row[field][:width] for row in pair] for field in range(4)), [row[4] for row in pair]]

    mixed = create_pretraining_dataloader(paths, 5, 16, 0, 1, 2, shuffle=True, data_type="wiki")
    rebuilt = DataLoader(mixed.dataset, batch_sampler=mixed.batch_sampler, collate_fn=mixed.collate_fn)
    assert items(pickle.loads(pickle.dumps(mixed))) == items(rebuilt)
    last = create_pretraining_dataloader(paths, 12, 16, 0, 0, 1, use_last_file_only=True, data_type="wiki")
    assert [batch[0] for batch in items(last)] == [fixed["input_ids"].tolist()]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"packed_input_len": np.ones(3)}, "'packed_input_len' marks a packed layout"),
        ({"next_sentence_weights": np.ones((3, 3))}, "packed layout"),
        ({"input_mask": None}, "no dataset 'input_mask'"),
        ({"segment_ids": np.zeros((3, 15), "i1")}, "row 0: column 'segment_ids' has 15 values but 'input_ids' has 16"),
        ({"masked_lm_ids": np.zeros((3, 5))}, "'masked_lm_ids' is float64"),
        ({"masked_lm_positions": np.array([[1] * 5, [2] * 5, [16] * 5])}, "row 2: 'masked_lm_positions' holds 16"),
    ],
)
def test_bad_bert_files_are_named(tmp_path, changes, message):
    arrays = {name: values for name, values in (bert_arrays(3) | changes).items() if values is not None}
    with pytest.raises(tl.DataError, match=rf"a\.hdf5.*{message}"):
        BertPretrainingDataset(write_bert(tmp_path / "a.hdf5", arrays), 16)


def test_the_dummy_knows_all_types():
    for data_type, fields in {"openwebtext": 2, "GPT": 2, "BERT": 5, "wiki": 5}.items():
        assert items(DummyDataset(3, data_type)) == [[[]] * fields] * 3
    with pytest.raises(ValueError, match="data_type"):
        DummyDataset(3, "c4")
    with pytest.raises(ValueError, match="data_type"):
        create_pretraining_dataloader(["a"], 1, 8, 0, 0, 1, data_type="c4")


def _stages(rank, paths, bert):
    smp.init({"pipeline_parallel_degree": 2, "ddp": True})
    first, place = smp.pp_rank() == 0, (smp.dp_rank(), smp.dp_size())
    loader = create_pretraining_dataloader(paths if first else ["/absent"], 4, 8, 0, *place, shuffle=True)
    loader.sampler.set_epoch(1)
    found = {"steps": (len(loader), len(list(loader))), "rows": row_numbers(loader) if first else None}
    (batch,) = create_pretraining_dataloader([bert], 3, 16, 0, *place, data_type="wiki")
    found["bert"] = [(*field.shape, field.dtype) for field in batch]
    with pytest.raises(tl.DataError, match=r"missing\.json: no such file"):
        create_pretraining_dataloader([*paths, "missing.json"], 4, 8, 0, *place)

    if first:  # the messages are those of the hand-written loader
        create_pretraining_dataloader(paths, 4, 8, 0, *place)
    else:
        assert smp.recv_from(0, smp.RankType.PP_RANK) == 8

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(tl.LoaderError, match="main"),
    ):
        pool.submit(create_pretraining_dataloader, paths, 4, 8, 0, *place).result()
    smp.init({"ddp": True})
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        found["pool"] = row_numbers(pool.submit(create_pretraining_dataloader, paths, 17, 8, 0, rank, 4).result())
    return found


def test_pipeline_2_by_data_2(gpt_files, tmp_path):
    results = run_ranks(_stages, 4, gpt_files, write_bert(tmp_path / "a.hdf5", bert_arrays(9)))
    for rank, result in enumerate(results):
        assert result["steps"] == (8, 8) and result["pool"] == [list(range(rank, 68, 4))]
        if rank % 2:
            assert result["bert"] == [(3, 0, torch.float32)] * 5
        else:
            sampler = DistributedSampler(range(71), 2, rank // 2, drop_last=True)
            sampler.set_epoch(1)
            assert result["rows"] == items(DataLoader(range(71), 4, sampler=sampler, drop_last=True))


def test_epoch_does_what_set_epoch_does(gpt_files):
    found = []
    for epoch in range(3):
        loader = create_pretraining_dataloader(gpt_files, 4, 8, 5, 0, 1, shuffle=True)
        loader.sampler.set_epoch(epoch)
        given = create_pretraining_dataloader(gpt_files, 4, 8, 5, 0, 1, shuffle=True, epoch=epoch)
        assert items(pickle.loads(pickle.dumps(given))) == items(loader)
        found.append(items(loader.dataset[row] for row in range(9)))
        assert items(GPTPretrainingDataset(gpt_files, 8, seed=5, epoch=epoch)[row] for row in range(9)) == found[-1]
    assert found[0] != found[1] != found[2]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_second_loader_with_the_same_windows_warns_once(gpt_files, monkeypatch):
    monkeypatch.setattr(PretrainingLoader, "_warned", False)

    def build(files=gpt_files, length=8, seed=0, rank=0, **options):
        return create_pretraining_dataloader(files, 4, length, seed, rank, 2, **options)

    first, with_epoch = build(), build()
    with_epoch.sampler.set_epoch(0)
    others = [build(epoch=0), build(seed=1), build(rank=1), build(gpt_files[:1])]
    for loader in (first, first, with_epoch, *others, *(build(length=length) for length in (12, 12, None, None))):
        list(loader)
    with pytest.warns(UserWarning, match="same windows as the first.*pass epoch="):
        list(pickle.loads(pickle.dumps(build())))
    list(build())
