"""A user's own code. Cache keys hash its bytecode and the globals that it names, so change none of it."""

import numpy as np

import torch_loaders as tl
from torch_loaders import read_jsonl

OFFSET = 7


def shifted(row):
    return {**row, "id": row["id"] + OFFSET}


def doubled(columns):
    return {**columns, "id": columns["id"] * 2}


def noisy(row, rng):
    return {**row, "noise": int(rng.integers(1000))}


def wanted(row):
    return row["id"] % 5 != 2


def copies(row):
    return [row] * int(row["id"] % 4)


def running_total(rows):
    total = 0
    for row in rows:
        total += int(row["id"])
        yield {**row, "total": total}


def id_list(rows):
    return {"id": [int(row["id"]) for row in rows]}


def adding(amount):
    return lambda row: {**row, "id": row["id"] + amount}


def scaled(row, factor):
    return {**row, "id": row["id"] * factor}


def with_numpy(row):
    return {**row, "sum": int(np.sum(row["input_ids"]))}


def with_the_module(row):
    return {**row, "length": len(tl.from_iterable(list(row["input_ids"])))}


def with_an_imported_name(row):
    return read_jsonl(row["path"])


def generated():
    for number in range(30):
        yield {"id": number, "input_ids": [number + 10] * (1 + number % 4)}


def rotated(epoch):
    return [(row * 5 + epoch) % 36 for row in range(36)]


def noisy_record(record, rng):
    return None if record["flow"] % 2 == 1 else {"flow": [record["flow"]], "noise": [int(rng.integers(1000))]}


class Adder:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, row):
        return {**row, "id": row["id"] + self.amount}


class Cubes:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"id": int(index) ** 3}


class Countdown:
    def __iter__(self):
        return ({"id": number} for number in range(20, 0, -1))
