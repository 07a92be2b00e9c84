"""The table of steps. To test a new one, write its model and add a line."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import torch_loaders as tl
from tests.compositions import (
    bad_rows,
    batches,
    buckets,
    images,
    maps,
    objectives,
    orders,
    packing,
    padding_free,
    tokens,
)
from tests.compositions import functions as f


class Step(NamedTuple):
    weight: float
    model: Callable  # from a model and the arguments to a model
    arguments: dict  # for each, the values to draw from, or a function of the generator and the model that draws one
    call: Callable | None = (
        None  # of the pipe, the job and the arguments; by default the method that the name starts with
    )


def edits(*functions, constants=(2, 3, 4)):
    return [f.Function(fn, constant) for fn in functions for constant in constants]


def some_columns(rng, model):
    names = list({name: None for row in model.some_rows() for name in row})
    needed = [name for name in names if name in ("valid", "tokens") or name.endswith("input_ids")]
    if rng.random() < 0.15 and "id" in names:
        return [name for name in names if name in ("id", "valid")]
    return [name for name in names if name in needed or rng.random() < 0.7] or ["id"]


def a_new_name(rng, model):
    pairs = {"input_ids": "tokens", "tokens": "input_ids", "weights": "strengths", "text": "body", "labels": "answers"}
    pairs |= {"completion_mask": "loss_mask", "loss_mask": "counted", "embedding": "vector"}
    rows = model.some_rows()
    return rng.choice([{old: pairs[old]} for old in pairs if rows and old in rows[0]] or [{"text": "body"}])


def some_indices(rng, _):
    return [rng.randrange(10) for _ in range(rng.randint(8, 20))]


def save_and_load(pipe, job):
    if not job.scratch.exists():
        pipe.save(job.scratch)
    return tl.load(job.scratch)


def shard_sequence(pipe, _, rank, size):
    topology = tl.Topology(context_rank=rank % size, context_size=size)
    return pipe.pad(13).with_labels(shift=True).shard_sequence(topology=topology)


def with_tokenizer(step):
    return lambda pipe, _, **options: getattr(pipe, step)(objectives.tokenizer(), **options)


SEEDS, FLAGS, SIZES = range(4), (False, True), (1, 2, 3, 4, 7)
COLUMNS = [None] * 8 + [["input_ids"], ["input_ids", "weights"]]
SIDES = (None, None, "left")
MAPS = edits(f.shift_in_place, f.add_tag, f.labels_are_tokens, f.add_class)
FAILING = edits(f.fails_on_some, constants=(9, 11, 13))
WEIGHTS = [[(0, {"a": 1, "b": 1})], [(0, {"a": 3, "b": 1})], [(0, {"a": 1}), (9, {"a": 1, "b": 2})]]
TWIN = "twin"
"""An argument of this name is the pipe so far, over other rows."""

STEPS = {
    "map": Step(3, maps.map, {"fn": MAPS}),
    "map in threads": Step(1, maps.map, {"fn": MAPS, "workers": [2]}),
    "map in processes": Step(0.15, maps.map, {"fn": MAPS, "workers": [2], "processes": [True]}),
    "map_batches": Step(1.5, maps.map_batches, {"fn": edits(f.shift_in_place, f.add_tag, f.labels_are_tokens)}),
    "map_batches of a size": Step(
        1, maps.map_batches, {"fn": edits(f.shift_in_place, f.add_tag), "batch_size": SIZES, "workers": [0, 0, 2]}
    ),
    "random_map": Step(1.5, maps.random_map, {"fn": edits(f.add_draw), "seed": SEEDS, "workers": [0, 0, 2]}),
    "map that skips": Step(1, bad_rows.skipping, {"fn": FAILING, "on_error": ["skip"], "workers": [0, 0, 2]}),
    "map that replaces": Step(1, bad_rows.replacing, {"fn": FAILING, "on_error": ["replace"], "workers": [0, 0, 2]}),
    "shard, then a map that replaces": Step(
        1.5,
        bad_rows.replacing_after_shard,
        {"fn": FAILING, "laps": (1, 2, None), "tail": ("drop", "wrap", "uneven"), "size": (None, None, 1)},
        bad_rows.replace_after_shard,
    ),
    "decode_images": Step(
        1.5,
        images.decode_images,
        {"size": (2, (1, 3)), "crop": ("center", "random", None), "flip": FLAGS, "seed": SEEDS, "workers": [0, 0, 2]},
        images.with_photos("decode_images"),
    ),
    "aspect_buckets": Step(1, images.aspect_buckets, {"sizes": images.SIZES}, images.with_photos("aspect_buckets")),
    "filter": Step(1.5, maps.filter, {"fn": edits(f.most, constants=(3, 4, 7))}),
    "flat_map": Step(1, maps.flat_map, {"fn": edits(f.copies)}),
    "apply": Step(1, maps.apply, {"fn": edits(f.swap_pairs)}),
    "select": Step(2, maps.select, {"columns": some_columns}, lambda p, _, columns: p.select(*columns)),
    "rename": Step(1.5, maps.rename, {"names": a_new_name}, lambda p, _, names: p.rename(**names)),
    "crop": Step(4, tokens.crop, {"length": (1, 3, 5, 8), "seed": SEEDS, "columns": COLUMNS}),
    "pad": Step(
        4, tokens.pad, {"length": (8, 12, 13, 16, 16), "values": (None, None, 0, 4), "columns": COLUMNS, "side": SIDES}
    ),
    "with_labels": Step(4, tokens.with_labels, {}),
    "with_labels shifted": Step(2, tokens.with_labels, {"shift": [True]}),
    "shard_sequence": Step(1, tokens.shard_sequence, {"rank": range(3), "size": (1, 2, 3)}, shard_sequence),
    "with_decoder_inputs": Step(2, tokens.with_decoder_inputs, {"start_id": (0, 2), "pad_id": (None, 0, 3)}),
    "with_special_tokens": Step(1.5, objectives.with_special_tokens, {}, with_tokenizer("with_special_tokens")),
    "mask_tokens": Step(3, objectives.mask_tokens, {"rate": (0.15, 0.6), "seed": SEEDS}, with_tokenizer("mask_tokens")),
    "corrupt_spans": Step(
        3,
        objectives.corrupt_spans,
        {"rate": (0.15, 0.5), "span": (1, 3), "seed": SEEDS},
        with_tokenizer("corrupt_spans"),
    ),
    "pack": Step(5, packing.pack, {"length": (3, 5, 8), "boundaries": FLAGS, "drop_last": FLAGS, "columns": COLUMNS}),
    "pack with overlap": Step(
        2,
        packing.pack,
        {"length": (3, 5, 8), "overlap": (1, 1, 2), "boundaries": FLAGS, "drop_last": FLAGS, "columns": COLUMNS},
    ),
    "pack by fit": Step(
        4,
        packing.fit,
        {
            "length": (5, 8, 12, 16),
            "method": ["fit"],
            "boundaries": (None, *FLAGS),
            "overflow": ("split", "truncate", "drop", "raise"),
        },
    ),
    "bucket": Step(2.5, batches.bucket, {"max_tokens": (11, 16, 24, 50)}),
    "bucket by key": Step(2, buckets.bucket, {"size": SIZES, "by": ["kind"], "drop_last": FLAGS}, buckets.call_bucket),
    "bucket by cost": Step(
        2,
        buckets.bucket,
        {"budget": (7, 9.5, 30), "size": (None, 3), "by": (None, "kind"), "cost": ["seconds"], "drop_last": FLAGS},
        buckets.call_bucket,
    ),
    "resample": Step(1.5, buckets.resample, {"size": (None, 5, 30), "seed": SEEDS}, buckets.call_resample),
    "shuffle": Step(2, orders.shuffle, {"seed": SEEDS}),
    "shuffle a buffer": Step(1.5, orders.shuffle, {"seed": SEEDS, "buffer": (1, 5, 16)}),
    "shuffle several files": Step(8, orders.shuffle, {"seed": SEEDS, "buffer": (1, 5, 16), "files": (1, 2, 3, 9)}),
    "shuffle a window": Step(1.5, orders.shuffle, {"seed": SEEDS, "window": (1, 7, 33)}),
    "reorder": Step(1, orders.reorder, {"indices": some_indices}),
    "reorder by epoch": Step(1, orders.reorder, {"indices": edits(f.rotating, constants=(7, 10))}),
    "repeat": Step(2, orders.repeat, {"times": (None, None, 1, 2, 3)}),
    "take": Step(1.5, orders.take, {"n": range(30)}),
    "skip": Step(1.5, orders.skip, {"n": range(6)}),
    "split": Step(
        1.5,
        orders.split,
        {"seed": SEEDS, "part": ("train", "train", "test")},
        lambda p, _, seed, part: p.split(seed=seed, train=0.75, test=0.25)[part],
    ),
    "split_by": Step(
        1.5,
        orders.split_by,
        {"seed": SEEDS, "part": ("train", "train", "test")},
        lambda p, _, seed, part: p.split_by("id", seed=seed, train=0.75, test=0.25)[part],
    ),
    "where": Step(2, orders.where, {"fn": edits(f.most_ids, constants=(3, 4, 7)), "columns": [["id"]]}),
    "shard": Step(
        6,
        orders.shard,
        {"tail": ("drop", "wrap", "mask", "mask", "uneven")},
        lambda p, job, tail: p.shard(job.rank, job.ranks, tail=tail),
    ),
    "batch": Step(3, batches.batch, {"size": SIZES, "drop_last": FLAGS}),
    "batch padded": Step(
        4, batches.batch, {"size": SIZES, "drop_last": FLAGS, "pad": ["longest"], "columns": COLUMNS, "pad_side": SIDES}
    ),
    "batch and collate": Step(
        0.7,
        batches.batch_and_collate,
        {"size": SIZES, "fn": edits(f.measure)},
        lambda p, _, size, fn: p.batch(size).collate(fn),
    ),
    "collate": Step(1.5, maps.collate, {"fn": edits(f.measure)}),
    "padding_free": Step(3, padding_free.model, {}, lambda p, _: p.padding_free().map(padding_free.as_one_row)),
    "unbatch": Step(5, batches.unbatch, {}),
    "cache": Step(4, orders.cache, {}, lambda p, job: p.cache(job.folder / "cache")),
    "cache in parts": Step(
        1.5,
        lambda model, rows: orders.cache(model),
        {"rows": (3, 7)},
        lambda p, job, rows: p.cache(job.folder / "cache", rows_per_part=rows),
    ),
    "save and load": Step(1.5, orders.save_and_load, {}, save_and_load),
    "mix": Step(
        1.5,
        orders.mix,
        {TWIN: None, "weights": WEIGHTS, "seed": SEEDS},
        lambda p, _, twin, weights, seed: tl.mix({"a": p, "b": twin}, weights, seed),
    ),
    "concat": Step(1.5, orders.concat, {TWIN: None}, lambda p, _, twin: tl.concat([p, twin])),
    "zip": Step(
        1,
        orders.zip_with_scores,
        {"scores": (1, 5, 100)},
        lambda p, _, scores: tl.zip([p, tl.from_arrays({"score": np.arange(scores)}).repeat()]),
    ),
    "prefetch": Step(1, maps.unchanged, {"depth": (1, 4), "workers": (1, 2)}),
}
ROW_BY_ROW = {"map", "map_batches", "random_map", "filter", "flat_map", "select", "rename", "crop", "pad", "repeat"}
"""The first words of some steps that `shuffle(files=)` may follow."""
TOKEN_STEPS = ["map", "select", "rename", "crop", "pad", "with_labels", "with_decoder_inputs", "pack", "batch padded"]
