"""`to_huggingface`, alone and under stock trainers."""

import datetime
import pickle
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_loaders as tl
from tests.support import documents, items, write_files
from tests.tokenize.tokenizers_under_test import GPT2, load
from torch_loaders.core.columns import Columns


def test_a_dataset_has_the_rows_and_their_types():
    rows = [
        row | {"text": f"é{n}", "image": np.full((2, 2, 3), n, np.uint8), "score": np.float32(n), "blob": b"\xff"}
        for n, row in enumerate(documents(200))
    ]
    pipe = tl.from_iterable(rows).cache().shuffle(1)
    pipe.set_epoch(3)
    with mock.patch.object(Columns, "rows", side_effect=AssertionError("through Python rows")):
        dataset = pipe.to_huggingface()
    assert type(dataset) is datasets.Dataset and list(dataset) == items(pipe)
    assert dataset.features["input_ids"] == datasets.List(datasets.Value("int64"))
    assert dataset.features["score"] == datasets.Value("float32")
    assert len(pipe.take(0).to_huggingface()) == 0


def test_late_and_uneven_values_come_back_as_they_were():
    def call(**arguments):
        return [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [{"arguments": arguments}]}]

    early = {"messages": call(city="Oslo"), "tags": [], "note": None, "meta": {"day": datetime.date(2020, 1, 1)}}
    late = early | {"messages": call(days=2, at=0.1), "tags": ["a"], "note": "b", "extra": 1}
    dataset = tl.from_iterable([early] * 100 + [late]).to_huggingface()
    for each in (dataset, dataset.map(lambda row: {"note": row["note"]})):
        assert (each[0], each[100]) == (early | {"extra": None}, late)


def test_images_stay_images():
    from PIL import Image

    dataset = tl.from_iterable(range(2)).map(lambda n: {"image": Image.new("L", (2, 2), n)}).to_huggingface()
    assert dataset[1]["image"].getpixel((0, 0)) == 1


def test_the_fingerprint_follows_the_rows():
    def fingerprint(pipe):
        return pipe.to_huggingface()._fingerprint

    rows = [row | {"text": str(row["id"]) if row["id"] % 3 else None} for row in documents(1500)]
    edited = [*rows[:1300], rows[1300] | {"text": "x"}, *rows[1301:]]
    pipe = tl.from_iterable(rows)
    assert fingerprint(pipe) == fingerprint(pipe.map(dict)) == fingerprint(pipe.cache())
    others = [pipe, tl.from_iterable(edited), pipe.shuffle(), pipe.rename(id="number")]
    assert len(set(map(fingerprint, others))) == 4


def test_what_a_trainer_would_get_wrong_is_said():
    rows = tl.from_iterable([{"input_ids": [1, 2], "loss_mask": [0, 1]}])
    for pipe in (rows.shard(0, 2), rows.batch(2)):
        with pytest.raises(ValueError, match="before shard"):
            pipe.to_huggingface()
    for streaming in (False, True):
        with pytest.warns(UserWarning, match="with_labels"):
            list(rows.to_huggingface(streaming=streaming))
        with pytest.raises(tl.DataError, match="rows that are dicts"):
            list(tl.from_iterable([1]).to_huggingface(streaming=streaming))
    with pytest.warns(UserWarning, match="streaming=True"):
        rows.select("input_ids").crop(1).to_huggingface()
    with pytest.raises(tl.DataError, match="column 'thing'"):
        rows.map(lambda _: {"thing": object()}).to_huggingface()


@pytest.fixture
def stream(tmp_path):
    return tl.read_jsonl(write_files(tmp_path, documents(24), [5, 12, 7])).shuffle(1)


def in_epoch(pipe, epoch):
    pipe.set_epoch(epoch)
    return items(pipe)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_follows_set_epoch_under_workers_and_later_steps(stream, workers):
    dataset = pickle.loads(pickle.dumps(stream.to_huggingface())).map(dict).take(100)
    assert type(dataset) is datasets.IterableDataset
    loader = DataLoader(dataset, None, num_workers=workers, persistent_workers=workers > 0, collate_fn=dict)
    for epoch in (0, 2, 1):
        dataset.set_epoch(epoch)
        assert list(loader) == in_epoch(stream, epoch)
    assert sorted(row["id"] for row in dataset.shuffle(seed=0)) == list(range(24))


def test_a_stream_resumes_from_the_datasets_state(stream):
    dataset, resumed = stream.to_huggingface(), stream.to_huggingface()
    first = [row for _, row in zip(range(7), dataset, strict=False)]
    resumed.load_state_dict(dataset.state_dict())
    assert first + list(resumed) == items(stream)


@pytest.mark.filterwarnings("error::UserWarning")
def test_ranks_get_each_row_of_a_stream_once(stream):
    from accelerate.data_loader import prepare_data_loader
    from datasets.distributed import split_dataset_by_node

    expected = [row["id"] for row in in_epoch(stream, 1)]
    stream.set_epoch(0)
    for rank in range(2):
        tl.Topology.register(tl.Topology(data_rank=rank, data_size=2))
        dataset = stream.select("id").to_huggingface()
        loader = prepare_data_loader(DataLoader(dataset, 3), None, 2, rank, dispatch_batches=False)
        loader.set_epoch(1)
        assert [batch["id"].tolist() for batch in loader] == np.reshape(expected, (-1, 3))[rank::2].tolist()
        (part := split_dataset_by_node(dataset, rank, 2)).set_epoch(1)
        assert [row["id"] for row in part] == expected[rank::2]


@pytest.fixture
def job(tmp_path):
    """A tiny model that notes what it is given, its tokenizer, and training arguments."""
    import transformers

    tokenizer, seen = load(GPT2, pad_token="<|endoftext|>"), []
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=32))
    options = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    return model, tokenizer, options | {"per_device_train_batch_size": 2, "max_steps": 2, "disable_tqdm": True}, seen


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["Trainer", "SFTTrainer"])
def test_a_stock_trainer_trains_on_the_labels(job, name, streaming):
    import transformers
    import trl

    model, tokenizer, options, seen = job
    rows = tl.from_iterable([{"input_ids": [9, 9, 10 + n], "loss_mask": [0, 0, 1]} for n in range(4)]).with_labels()
    stock = getattr(transformers if name == "Trainer" else trl, name)

    class Noting(stock):
        def compute_loss(self, model, inputs, *arguments, **more):
            seen.extend(inputs["labels"][inputs["labels"] != -100].tolist())
            return super().compute_loss(model, inputs, *arguments, **more)

    arguments = (transformers.TrainingArguments if name == "Trainer" else trl.SFTConfig)(**options)
    dataset = rows.to_huggingface(streaming=streaming)
    assert Noting(model, arguments, train_dataset=dataset, processing_class=tokenizer).train().training_loss > 0
    assert sorted(seen) == [10, 11, 12, 13]


def test_grpo_gets_the_prompts_and_the_other_columns(job):
    import trl

    model, tokenizer, options, seen = job

    def reward(prompts, completions, answer, **_):
        seen.extend(zip(prompts, answer, strict=True))
        return [float(len(completion)) for completion in completions]

    rows = tl.from_iterable([{"prompt": f"{n} + 1 =", "answer": n + 1} for n in range(2)])
    arguments = trl.GRPOConfig(**options, num_generations=2, max_completion_length=3)
    trl.GRPOTrainer(model, reward, arguments, rows.to_huggingface(), processing_class=tokenizer).train()
    assert sorted(seen) == [("0 + 1 =", 1)] * 2 + [("1 + 1 =", 2)] * 2
