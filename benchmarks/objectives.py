"""BERT's masking of ready rows: `mask_tokens` beside transformers' `DataCollatorForLanguageModeling`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from .harness import Run, Target, Workload

TOKENIZER = "google-bert/bert-base-uncased"
ROWS, LENGTH, BATCH = 16_384, 512, 32
CLS, SEP = 101, 102


def _rows() -> np.ndarray:
    rows = np.random.default_rng(0).integers(1000, 30_000, (ROWS, LENGTH))
    rows[:, 0], rows[:, -1] = CLS, SEP
    return rows


def _hidden(batch: Any) -> Any:
    return batch["labels"]


def ours(run: Run) -> None:
    import torch_loaders as tl

    batches = tl.from_arrays({"input_ids": _rows()}).mask_tokens(TOKENIZER).batch(BATCH).to_torch()
    batches[0]  # loads the tokenizer, as the peers do before they are timed
    run.measure(lambda: batches, _hidden)


def _collator(tensors: str) -> Any:
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    return DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(TOKENIZER), return_tensors=tensors)


def collator(tensors: str, run: Run) -> None:
    """The rows say which tokens are special, which spares the collator a loop in Python. Lists suit it best."""
    collate, special = _collator(tensors), [1, *[0] * (LENGTH - 2), 1]
    rows = [{"input_ids": row, "special_tokens_mask": special} for row in _rows().tolist()]
    run.measure(lambda: (collate(rows[start : start + BATCH]) for start in range(0, ROWS, BATCH)), _hidden)


def masking_alone(run: Run) -> None:
    """The collator's inner method on finished tensors, without its collating."""
    import torch

    mask, batches = _collator("pt").torch_mask_tokens, torch.from_numpy(_rows()).split(BATCH)
    special = (batches[0] == CLS) | (batches[0] == SEP)
    run.measure(lambda: ({"labels": mask(batch.clone(), special)[1]} for batch in batches), _hidden)


COLLATORS = {"HF collator, torch": partial(collator, "pt"), "HF collator, numpy": partial(collator, "np")}
WORKLOADS = [
    Workload(
        "mask_tokens",
        "BERT's masking of ready rows, 32 × 512",
        {"torch_loaders": ours, **COLLATORS, "HF torch_mask_tokens alone": masking_alone},
        [Target("torch_loaders", tuple(COLLATORS), at_least=5)],
    )
]
