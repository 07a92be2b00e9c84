"""Packed loss equals unpacked loss, by every route to a model."""

import warnings

import numpy as np
import pytest
import torch
import transformers

import torch_loaders as tl
from tests.frameworks.packed import documents, llama, loss_alone, packed, tokenizer, use_flash_on_cpu
from torch_loaders.huggingface import Trainer

ATTENTIONS = ["sdpa", "flash_attention_2"]
LEFT = {"padding_side": "left"}
ROUTES = {
    "no collator": dict,
    "processing_class": lambda: {"processing_class": tokenizer()},
    "default": lambda: {"data_collator": transformers.DefaultDataCollator()},
    "padding on the left": lambda: {
        "data_collator": transformers.DataCollatorWithPadding(tokenizer(**LEFT), pad_to_multiple_of=16)
    },
    "language": lambda: {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)},
    "seq2seq": lambda: {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer(), pad_to_multiple_of=16)},
    "tokens": lambda: {"data_collator": transformers.DataCollatorForTokenClassification(tokenizer(**LEFT))},
    "flattening": lambda: {"data_collator": transformers.DataCollatorWithFlattening()},
    "flattening with offsets": lambda: {
        "data_collator": transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    },
    "own": lambda: {"data_collator": lambda rows: tokenizer().pad(rows, return_tensors="pt")},
}


@pytest.fixture(autouse=True)
def flash(monkeypatch):
    use_flash_on_cpu(monkeypatch)


def trainer(folder, pipe, model, arguments=None, **options):
    sizes = {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 16, "max_steps": 1}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.0}
    args = transformers.TrainingArguments(str(folder), **sizes | quiet | (arguments or {}))
    return Trainer(model, args, train_dataset=pipe, **options)


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # each train() would take longer for it than for the training


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("route", ROUTES)
def test_packed_rows_under_any_collator(route, attention, tmp_path):
    rows, expected = packed().with_labels(), pytest.approx(loss_alone(documents()), rel=1e-5)
    run = trainer(tmp_path, rows, llama(attention), {"use_cache": True}, **ROUTES[route]())
    assert run.train().training_loss == expected
    assert run.evaluate(rows)["eval_loss"] == expected


@pytest.mark.parametrize("route", sorted(ROUTES.keys() - {"default", "own"}))  # those two pad no labels
def test_rows_of_unequal_length_keep_their_labels(route, tmp_path):
    run = trainer(tmp_path, tl.from_iterable(documents()).with_labels(), llama(), **ROUTES[route]())
    assert run.train().training_loss == pytest.approx(loss_alone(documents()), rel=1e-5)


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("positions", [True, False])
def test_a_flattening_collator_keeps_documents_and_padding_apart(side, positions, tmp_path):
    rows = tl.from_iterable(documents(masked=False))
    collator = transformers.DataCollatorWithFlattening(return_position_ids=positions)
    run = trainer(tmp_path, rows.pad(10, side=side) if side else rows, llama(), data_collator=collator)
    assert run.train().training_loss == pytest.approx(loss_alone(documents(masked=False)), rel=1e-5)


def test_padding_on_the_left_carries_no_loss(tmp_path):
    run = trainer(tmp_path, tl.from_iterable(documents()).with_labels().pad(12, side="left"), llama())
    assert run.train().training_loss == pytest.approx(loss_alone(documents()), rel=1e-5)


@pytest.mark.parametrize("rows", [packed, lambda: tl.from_iterable(documents())])
@pytest.mark.parametrize("route", ["language", "flattening"])
def test_labels_that_a_collator_makes_obey_the_loss_mask(route, rows, tmp_path):
    loss = trainer(tmp_path, rows(), llama(), **ROUTES[route]()).train().training_loss
    assert loss == pytest.approx(loss_alone(documents(), ends=route != "language"), rel=1e-5)


def test_a_masking_collator_puts_no_loss_outside_the_mask(tmp_path):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=1.0)
    batch = next(iter(trainer(tmp_path, packed(), llama(), data_collator=collator).get_train_dataloader()))
    rows = packed().batch(16)[0]
    trained = (rows["loss_mask"] == 1) & (rows["position_ids"] > 0) & (rows["input_ids"] != 0)
    assert batch["labels"].tolist() == np.where(trained, rows["input_ids"], -100).tolist()


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("route", ["no collator", "seq2seq"])
def test_rows_that_were_packed_elsewhere(route, attention, tmp_path):
    def joined(*rows):
        row = {name: [value for row in rows for value in row[name]] for name in ("input_ids", "loss_mask")}
        positions = [n for row in rows for n in range(len(row["input_ids"]))]
        return row | {"labels": row["input_ids"], "position_ids": positions, "attention_mask": [1] * len(positions)}

    rows = tl.from_iterable([joined(*documents()[:3]), joined(documents()[3]), joined(*documents()[4:])])
    loss = trainer(tmp_path, rows, llama(attention), **ROUTES[route]()).train().training_loss
    assert loss == pytest.approx(loss_alone(documents()), rel=1e-5)


BATCHES = {
    "packed": lambda: packed().with_labels().batch(16),
    "packed, padding-free": lambda: packed().with_labels().batch(16).padding_free(),
    "padding-free": lambda: tl.from_iterable(documents()).batch(16).padding_free().with_labels(),
}


@pytest.mark.parametrize("attention", [*ATTENTIONS, "eager"])
@pytest.mark.parametrize("batches", BATCHES)
def test_batches_of_the_pipe(batches, attention, tmp_path):
    expected = pytest.approx(loss_alone(documents()), rel=1e-5)
    assert trainer(tmp_path, BATCHES[batches](), llama(attention)).train().training_loss == expected
    own_loop = llama(attention)(**BATCHES[batches]().to_torch()[0], use_cache=False).loss.item()
    assert (own_loop == expected) == ("free" in batches or "flash" not in attention)


def test_flash_attention_gets_one_row_in_training_and_all_rows_in_evaluation(tmp_path):
    run = trainer(tmp_path, packed().with_labels(), llama("flash_attention_2"))
    batch = next(iter(run.get_train_dataloader()))
    assert batch["input_ids"].shape == (1, 40) and len(batch["cu_seq_lens_q"]) == len(documents()) + 1
    assert run.predict(packed().with_labels()).predictions.shape == (len(packed()), 12, 50)


def test_a_collator_that_makes_a_mask_of_pairs_is_left_alone(tmp_path):
    def collator(rows):
        return transformers.default_data_collator(rows) | {"attention_mask": torch.ones(len(rows), 1, 12, 12).tril()}

    run = trainer(tmp_path, packed().with_labels(), llama(), data_collator=collator)
    assert next(iter(run.get_train_dataloader()))["attention_mask"].shape == (len(packed()), 1, 12, 12)


def test_a_collator_that_shifts_the_labels_is_left_alone(tmp_path):
    def collator(rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"labels": batch["labels"].roll(-1, 1)}

    run = trainer(tmp_path, packed().with_labels(), llama(), data_collator=collator)
    expected = np.roll(packed().with_labels().batch(16)[0]["labels"], -1, 1)
    assert next(iter(run.get_train_dataloader()))["labels"].tolist() == expected.tolist()


@pytest.mark.parametrize("batches", BATCHES)
def test_a_model_that_ignores_boundaries_is_warned_of(batches, tmp_path):
    from tests.frameworks.tiny_models import tiny_model

    with pytest.warns(UserWarning, match="'bloom' ignores the boundaries"):
        trainer(tmp_path, BATCHES[batches](), tiny_model("bloom")).train()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*boundaries")
        trainer(tmp_path, tl.from_iterable(documents()).with_labels(), tiny_model("bloom")).train()
        trainer(tmp_path, BATCHES[batches](), llama()).train()
