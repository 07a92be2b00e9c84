"""The inputs of the frozen pipes, and the form in which their results are stored."""

import datetime
import functools
import hashlib
import json
from pathlib import Path

import fsspec
import numpy as np
import torch

import torch_loaders as tl

DATA = Path(__file__).parents[1] / "data"
FROZEN = DATA / "ca2664e"
FILES = FROZEN / "files"
TOKENIZER = str(FILES / "tokenizer")

COUNT = 36
WORDS = ["the", "pump", "fan", "is", "on", "off", "water", "flows"]


def tokens(number):
    """From 1 to 9 tokens that tell their row. None is a pad id."""
    return [10 * number + 10 + place for place in range(1 + number * 5 % 9)]


def sentence(number):
    return " ".join(WORDS[(number // 8 + number * place + place) % 8] for place in range(1 + number % 5))


def token_rows():
    return [{"id": number, "input_ids": tokens(number)} for number in range(COUNT)]


def masked_rows():
    return [row | {"loss_mask": [int(token % 3 > 0) for token in row["input_ids"]]} for row in token_rows()]


def text_rows():
    return [{"id": number, "text": sentence(number)} for number in range(COUNT)]


def chat_rows():
    roles = ["user", "assistant"] * 2
    turns = [[{"role": role, "content": sentence(n + turn)} for turn, role in enumerate(roles)] for n in range(12)]
    return [{"id": number, "messages": messages[: 2 + number % 2 * 2]} for number, messages in enumerate(turns)]


def indexed():
    return tl.from_iterable(token_rows())


def stream():
    return tl.read_jsonl(FILES / "jsonl")


def texts():
    return tl.read_jsonl(FILES / "texts")


def chats():
    return tl.read_jsonl(FILES / "chats.jsonl")


def in_memory():
    """The files of `stream()` under names and times that are the same on every machine."""
    memory = fsspec.filesystem("memory")
    for file in sorted((FILES / "jsonl").iterdir()):
        name = f"/compatibility/{file.name}"
        memory.pipe(name, file.read_bytes())
        memory.store[name].created = memory.store[name].modified = datetime.datetime(
            2020, 1, 1, tzinfo=datetime.timezone.utc
        )
    return "memory://compatibility"


def huggingface(shards=None):
    import datasets

    dataset = datasets.Dataset.from_list(token_rows())
    return dataset.to_iterable_dataset(shards) if shards else dataset


def typed(value):
    """An item as JSON that keeps its types, but not the order of its columns."""
    if isinstance(value, dict):
        return {name: typed(value[name]) for name in sorted(value)}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(typed, value)]
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return [str(value.dtype), list(value.shape), value.tolist()]
    return ["bytes", value.hex()] if isinstance(value, bytes) else value


def digests(items):
    """A word for each item, so that a failure shows which ones differ."""
    return " ".join(hashlib.sha256(json.dumps(typed(item)).encode()).hexdigest()[:6] for item in items)


def released_fields(state):
    """What release 0.1.0 wrote of a state. It had None where a position is now `{}`."""
    fields = ("format", "order_version", "kind", "pipe", "epoch", "position")
    return json.loads(json.dumps({name: state[name] for name in fields}).replace('"position": {}', '"position": null'))


@functools.cache
def stored(name):
    return json.loads((FROZEN / f"{name}.json").read_text())
