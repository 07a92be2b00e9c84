"""Conversations to ids and a loss mask: `tokenize_chat` beside transformers' `apply_chat_template`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from .common import texts_of
from .harness import Run, Target, Workload

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, TURNS, WORDS = 10_000, 6, 20


def prepare(run: Run) -> None:
    """Short turns of the corpus's words: the fewer tokens a message has, the more the template weighs."""
    words = (word for path in run.files("text") for text in texts_of(path) for word in text.split())
    lengths = np.random.default_rng(0).integers(1, 2 * WORDS, (ROWS, TURNS))
    with open(run.kept / "chats.jsonl", "w", encoding="utf-8") as file:
        for row in lengths.tolist():
            texts = [" ".join(next(words) for _ in range(length)) for length in row]
            turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
            file.write(json.dumps({"messages": turns}) + "\n")


def ours(run: Run) -> None:
    import torch_loaders as tl

    pipe = tl.read_jsonl(run.kept / "chats.jsonl").tokenize_chat(TOKENIZER)
    pipe.head(1)  # loads the tokenizer, as the other contender does before it is timed
    run.measure(lambda: pipe)


def row_by_row(run: Run) -> None:
    """Ids alone: without markers in the template, transformers gives no mask."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def encode(line: str) -> Any:
        return tokenizer.apply_chat_template(json.loads(line)["messages"])

    with open(run.kept / "chats.jsonl", encoding="utf-8") as file:
        lines = file.readlines()
    encode(lines[0])
    run.measure(lambda: map(encode, lines), lambda row: np.array(row["input_ids"]))


WORKLOADS = [
    Workload(
        "chat",
        "Conversations of six short turns, from JSONL to ids and a loss mask",
        {"torch_loaders": ours, "apply_chat_template": row_by_row},
        [Target("torch_loaders", "apply_chat_template", at_least=3)],
        tolerance=0,
        prepare=prepare,
    )
]
