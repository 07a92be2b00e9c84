"""Random rows, as plain lists and dicts, of the kinds that training data comes in."""

import functools
import random
from typing import NamedTuple

LONGEST = 12
FIRST_WORD, WORDS = 10, 90  # ids below the first word are for padding
EXTRAS = ["loss_mask", "completion_mask", "weights", "spans", "audio", "embedding", "image", "text", "note"]


class Data(NamedTuple):
    seed: int
    count: int
    tokens: tuple[str, ...] = ("",)  # the prefix of each `input_ids`
    labels: str | None = None  # "aligned", "targets" or "class"
    padded: str | None = None  # "left" or "right"
    even: bool = False  # all rows have one length
    extras: tuple[str, ...] = ()
    gaps: str | None = None  # a column that some rows lack, or hold a null in
    broken: bool = False  # one row's `loss_mask` is too long
    first_id: int = 0
    edited: int | None = None  # a row whose tokens are others


def draw_data(rng):
    data = Data(
        seed=rng.randrange(1000),
        count=rng.choice([0, 1, 3, *range(12, 40)]),
        tokens=rng.choice([("",)] * 7 + [("chosen_", "rejected_")] * 2 + [("", "chosen_", "rejected_")]),
        labels=rng.choice([None, None, None, "aligned", "aligned", "targets", "class"]),
        padded=rng.choice([None, None, None, "left", "right"]),
        even=rng.random() < 0.2,
        extras=tuple(name for name in EXTRAS if rng.random() < 0.25),
        broken=rng.random() < 0.05,
    )
    optional = [name for name in make_rows(data._replace(count=1))[0] if name != "id" and "input_ids" not in name]
    optional += [name for name in optional if name.endswith(("mask", "labels"))] * 2
    return data._replace(gaps=rng.choice(optional)) if optional and rng.random() < 0.3 else data


@functools.lru_cache(16)
def make_rows(data):
    """Callers must not change them."""
    return [_row(data, number) for number in range(data.count)]


def _row(data, number):
    rng = random.Random(f"{data.seed} {number}")
    row = {"id": data.first_id + number}
    for prefix in data.tokens:
        row |= {prefix + name: value for name, value in _group(data, rng, number == data.edited).items()}
    length = len(row[f"{data.tokens[0]}input_ids"])
    other_lengths = [size for size in range(1, LONGEST) if size != length]
    if data.labels in ("targets", "class"):
        row["labels"] = _words(rng, rng.choice(other_lengths)) if data.labels == "targets" else rng.randrange(3)
    extras = {
        "weights": [rng.randrange(1, 8) / 4 for _ in range(length)],
        "spans": [rng.randrange(50) for _ in range(rng.choice(other_lengths))],
        "audio": [rng.randrange(8) / 8 for _ in range(rng.choice(other_lengths))],
        "embedding": [rng.randrange(8) / 8 for _ in range(5)],
        "image": [[[rng.randrange(256)] * 3] * 2] * 2,
        "text": f"row {number} é",
        "note": rng.choice([None, "a", "b"]),
    }
    row |= {name: value for name, value in extras.items() if name in data.extras}
    if data.broken and number == data.count // 2 and "loss_mask" in row:
        row["loss_mask"] = [*row["loss_mask"], 1]
    if data.gaps in row and (chance := rng.random()) < 0.35:
        row = row | {data.gaps: None} if chance < 0.15 else {name: row[name] for name in row if name != data.gaps}
    return row


def _words(rng, count):
    return [FIRST_WORD + rng.randrange(WORDS) for _ in range(count)]


def _group(data, rng, edited):
    """Padding comes as a careless script leaves it: with labels, and inside the loss masks."""
    length = 8 if data.even else rng.randint(0 if rng.random() < 0.3 else 2, LONGEST)
    real = rng.randint(min(length, 1), length) if data.padded else length
    mask = [1] * real + [0] * (length - real)
    mask = mask[::-1] if data.padded == "left" else mask
    words = [FIRST_WORD + (word + edited) % WORDS for word in _words(rng, length)]
    group = {"input_ids": [word if flag else 1 for word, flag in zip(words, mask, strict=True)]}
    if data.padded:
        group["attention_mask"] = mask
    if data.labels == "aligned":
        prompt, on_padding = rng.randint(0, length // 2), (1, 0, -100)[data.seed % 3]
        labels = [word if flag else on_padding for word, flag in zip(words, mask, strict=True)]
        group["labels"] = [-100] * prompt + labels[prompt:]
    masks = [name for name in ("loss_mask", "completion_mask") if name in data.extras]
    return group | {name: [int(rng.random() < 0.7) for _ in range(length)] for name in masks}
