"""The pipes whose items and states are frozen, and how they are read."""

import itertools

import numpy as np

import torch_loaders as tl
from tests.compatibility import functions as fn
from tests.compatibility.common import (
    DATA,
    FILES,
    FROZEN,
    TOKENIZER,
    chat_rows,
    chats,
    digests,
    huggingface,
    in_memory,
    indexed,
    masked_rows,
    released_fields,
    stream,
    text_rows,
    texts,
)
from tests.support import through_json

MOST = 90  # items read from a pass: more than any finite pipe here has

SOURCES = {
    "from_arrays": lambda: tl.from_arrays({"id": np.arange(20), "input_ids": np.arange(10, 90).reshape(20, 4)}),
    "from_arrays npy": lambda: tl.from_arrays({"input_ids": FILES / "tokens.npy"}),
    "from_iterable list": indexed,
    "from_iterable range": lambda: tl.from_iterable(range(20)),
    "from_iterable generator": lambda: tl.from_iterable(fn.generated),
    "from_iterable iterable": lambda: tl.from_iterable(fn.Countdown()),
    "from_dataset": lambda: tl.from_dataset(fn.Cubes()),
    "list_files": lambda: tl.list_files(in_memory()),
    "jsonl": stream,
    "jsonl columns": lambda: tl.read_jsonl(FILES / "jsonl", ["id"], "skip"),
    "jsonl remote": lambda: tl.read_jsonl(in_memory()),
    "jsonl gz": lambda: tl.read_jsonl(FILES / "gz"),
    "jsonl array": lambda: tl.read_jsonl(FILES / "array"),
    "text line": lambda: tl.read_text(FILES / "text"),
    "text paragraph": lambda: tl.read_text(FILES / "text", by="paragraph"),
    "text file": lambda: tl.read_text(FILES / "text", by="file"),
    "csv": lambda: tl.read_csv(FILES / "csv"),
    "csv types": lambda: tl.read_csv(FILES / "csv", ["id"], types=str, delimiter=","),
    "parquet": lambda: tl.read_parquet(FILES / "parquet"),
    "parquet columns": lambda: tl.read_parquet(FILES / "parquet", ["id"]),
    "hdf5": lambda: tl.read_hdf5(FILES / "hdf5"),
    "hdf5 columns": lambda: tl.read_hdf5(FILES / "hdf5", ["id"]),
    "megatron": lambda: tl.read_megatron(DATA / "megatron/uint16"),
    "megatron sequence": lambda: tl.read_megatron(DATA / "megatron/uint16", by="sequence"),
    "records": lambda: tl.read_records(FILES / "features"),
    "records columns": lambda: tl.read_records(DATA / "records", columns=["id", "name", "blob", "score", "shape"]),
    "huggingface": lambda: tl.from_huggingface(huggingface()),
    "huggingface selected": lambda: tl.from_huggingface(huggingface().select(range(30, 3, -2))),
    "huggingface iterable": lambda: tl.from_huggingface(huggingface(shards=3)),
    "huggingface iterable skipped": lambda: tl.from_huggingface(huggingface(shards=3).skip(5)),
    "load": lambda: tl.load(FROZEN / "saved"),
}


def others():
    return tl.from_iterable([{"id": -number, "input_ids": [900 + number] * 3} for number in range(1, 8)])


def scores():
    return tl.from_arrays({"score": np.arange(36) / 4})


def mixed(pipe, weights=None):
    return tl.mix({"a": pipe.shuffle(seed=1), "b": others().shuffle(seed=2)}, weights or {"a": 0.7, "b": 0.3}, seed=3)


SCHEDULE = [(0, {"a": 1}), (10, {"a": 1, "b": 2}), (60, {"a": 3, "b": 1})]
TAILS = ("drop", "wrap", "mask", "uneven")

# Each is applied to an indexed pipe and to a stream of the same rows.
STEPS = {
    "map": lambda p: p.map(fn.shifted),
    "map threads": lambda p: p.map(fn.shifted, workers=2),
    "random_map": lambda p: p.random_map(fn.noisy, seed=4),
    "random_map after shard": lambda p: p.shuffle(seed=1).shard(1, 2).random_map(fn.noisy),
    "map_batches": lambda p: p.map_batches(fn.doubled),
    "filter": lambda p: p.filter(fn.wanted),
    "flat_map": lambda p: p.flat_map(fn.copies),
    "apply": lambda p: p.apply(fn.running_total),
    "select": lambda p: p.select("id"),
    "rename": lambda p: p.rename(id="number"),
    "crop": lambda p: p.crop(4, seed=2),
    "pad": lambda p: p.pad(10),
    "pad value": lambda p: p.pad(10, 5),
    "with_labels": lambda p: p.with_labels(),
    "pad with_labels": lambda p: p.pad(10).with_labels(),
    "with_decoder_inputs": lambda p: p.with_labels().with_decoder_inputs(1, 0),
    "shuffle": lambda p: p.shuffle(seed=5),
    "shuffle twice": lambda p: p.shuffle().shuffle(),
    "shuffle after repeat": lambda p: p.repeat(2).shuffle(seed=5),
    "shuffle after skip": lambda p: p.skip(5).shuffle(seed=5),
    "shuffle after take": lambda p: p.take(20).shuffle(seed=5),
    "shuffle after filter": lambda p: p.filter(fn.wanted).shuffle(seed=5, buffer=8),
    "shuffle after shard": lambda p: p.shard(1, 2, tail="uneven").shuffle(seed=5),
    "shuffle batches": lambda p: p.select("id").batch(4).shuffle(seed=5),
    "repeat": lambda p: p.shuffle(seed=1).repeat(2),
    "repeat endless": lambda p: p.shuffle(seed=1).repeat(),
    "repeat take": lambda p: p.shuffle(seed=1).repeat().take(80),
    "repeat after shard": lambda p: p.shuffle(seed=1).shard(1, 5).repeat(3),
    "take": lambda p: p.take(17),
    "skip": lambda p: p.skip(17),
    "split train": lambda p: p.split(seed=1, train=0.75, test=0.25)["train"],
    "split test": lambda p: p.split(seed=1, train=0.75, test=0.25)["test"].shuffle(seed=1),
    **{f"shard {tail}": lambda p, tail=tail: p.shuffle(seed=1).shard(3, 5, tail=tail) for tail in TAILS},
    "shard mask labels": lambda p: p.with_labels().shard(3, 5, tail="mask"),
    "shard alone": lambda p: p.shard(),
    "shard batches": lambda p: p.select("id").batch(4).shard(1, 2, tail="wrap"),
    "batch": lambda p: p.select("id").batch(5),
    "batch drop_last": lambda p: p.select("id").batch(5, drop_last=True),
    "batch pad": lambda p: p.batch(5, pad="longest"),
    "batch take": lambda p: p.select("id").shuffle(seed=1).repeat().shard(0, 2).batch(4).take(12),
    "collate": lambda p: p.batch(5).collate(fn.id_list),
    "unbatch": lambda p: p.select("id").batch(5).unbatch(),
    "unbatch drop_last": lambda p: p.select("id").batch(5, drop_last=True).unbatch(),
    "unbatch collated": lambda p: p.batch(5).collate(fn.id_list).unbatch(),
    "pack": lambda p: p.pack(7),
    "pack boundaries": lambda p: p.pack(7, boundaries=True).with_labels(),
    "pack drop_last=False": lambda p: p.pack(7, drop_last=False),
    "pack shuffled": lambda p: p.shuffle(seed=1).pack(7).shard(1, 2).batch(2),
    "pack then shuffle": lambda p: p.pack(7).shuffle(seed=1).shard(1, 2).batch(2),
    "pack endless": lambda p: p.shuffle(seed=1).repeat().pack(7),
    "pack fit": lambda p: p.pack(12, method="fit"),
    "pack fit split": lambda p: p.pack(7, method="fit").shuffle(seed=1),
    "pack fit truncate": lambda p: p.pack(7, method="fit", overflow="truncate", boundaries=False),
    "bucket": lambda p: p.bucket(20),
    "bucket shuffled": lambda p: p.bucket(20).shuffle(seed=1).shard(1, 2),
    "mix": mixed,
    "mix schedule": lambda p: mixed(p, SCHEDULE),
    "mix batches": lambda p: mixed(p, SCHEDULE).select("id").shard(1, 2).batch(3).take(14),
    "mix pack": lambda p: mixed(p).take(40).pack(7),
    "mix of a mix": lambda p: tl.mix({"inner": mixed(p), "c": others()}, {"inner": 3, "c": 1}),
    "concat": lambda p: tl.concat([others(), p.shuffle(seed=1), others()]),
    "concat endless": lambda p: tl.concat([p, others().shuffle(seed=1).repeat()]),
    "zip": lambda p: tl.zip([p, scores()]).shuffle(seed=1),
    "zip tuples": lambda p: tl.zip([p, tl.from_iterable(range(5)).repeat()]),
    "cache": lambda p: p.cache(),
    "cache of a cache": lambda p: p.cache().filter(fn.wanted).cache(version=2).shuffle(seed=1),
    "cache pack": lambda p: p.cache().pack(7).shuffle(seed=1).shard(1, 2).batch(2),
    "prefetch": lambda p: p.shuffle(seed=1).pack(7).batch(2).prefetch(2).to_torch(),
    "to_numpy": lambda p: p.to_torch().map(dict).to_numpy(),
    "loader batch_size": lambda p: p.select("id").loader(batch_size=5),
}

TEXT_STEPS = {
    "tokenize": lambda p: p.tokenize(TOKENIZER),
    "tokenize options": lambda p: p.tokenize(TOKENIZER, eos=False, max_length=3, keep=["id"]),
    "tokenize file": lambda p: p.tokenize(f"{TOKENIZER}/tokenizer.json", eos=1),
    "tokenize pad": lambda p: p.tokenize(TOKENIZER).batch(4, pad="longest"),
    "tokenize pack": lambda p: p.tokenize(TOKENIZER).cache().pack(8, drop_last=False).with_labels().shuffle(seed=1),
}

CHAT_STEPS = {
    "tokenize_chat": lambda p: p.tokenize_chat(TOKENIZER, keep=["id"]).with_labels(),
    "tokenize_chat fit": lambda p: p.tokenize_chat(TOKENIZER, max_length=16).cache().pack(24, method="fit"),
}

MASKED_STEPS = {
    "loss_mask pack": lambda p: p.pack(7, boundaries=True).with_labels(),
    "loss_mask crop": lambda p: p.crop(4).pad(5).with_labels(),
}


def applied(steps, **sources):
    return {
        f"{name}, {kind}": lambda step=step, source=source: step(source())
        for name, step in steps.items()
        for kind, source in sources.items()
    }


def in_workers(make):
    return lambda: make().loader(num_workers=2, timeout=60)


PIPES = {
    **SOURCES,
    **{
        f"{name}, shuffled": lambda name=name: SOURCES[name]().shuffle(seed=1)
        for name in ("jsonl gz", "jsonl array", "text paragraph", "csv", "parquet", "huggingface iterable", "load")
    },
    **applied(STEPS, indexed=indexed, stream=stream),
    **applied(TEXT_STEPS, indexed=lambda: tl.from_iterable(text_rows()), stream=texts),
    **applied(CHAT_STEPS, indexed=lambda: tl.from_iterable(chat_rows()), stream=chats),
    **applied(
        MASKED_STEPS,
        indexed=lambda: tl.from_iterable(masked_rows()),
        stream=lambda: tl.read_jsonl(FILES / "masked.jsonl"),
    ),
    "shuffle endless": lambda: indexed().repeat().shuffle(seed=5),
    "mix shuffle window": lambda: mixed(indexed()).shuffle(seed=1, window=16),
    "mix shuffle buffer": lambda: mixed(stream()).shuffle(seed=1, buffer=16),
    "mix pack endless": lambda: tl.mix({"a": indexed(), "b": others()}, {"a": 2, "b": 1}).pack(7),
    "shuffle window": lambda: indexed().shuffle(seed=5, window=8),
    "shuffle window endless": lambda: indexed().repeat().shuffle(seed=5, window=8),
    "shuffle window cache": lambda: stream().cache().shuffle(seed=5, window=8),
    "shuffle buffer": lambda: stream().shuffle(seed=5, buffer=8),
    "shuffle buffer endless": lambda: stream().repeat().shuffle(seed=5, buffer=8),
    "shuffle buffer after shard": lambda: stream().repeat().shard(1, 2).shuffle(seed=5, buffer=4),
    "shuffle buffer pack": lambda: stream().shuffle(seed=5, buffer=8).pack(7).shard(1, 2).batch(2),
    "reorder array": lambda: indexed().reorder([7, 3, 3, 35, 0, 12]),
    "reorder function": lambda: indexed().reorder(fn.rotated),
    "shard by file": lambda: stream().shuffle(seed=1, buffer=4).shard(0, 2, by="file", tail="uneven"),
    "shard by file endless": lambda: stream().repeat().shard(1, 2, by="file"),
    "shard by file huggingface": lambda: SOURCES["huggingface iterable"]().shard(0, 2, by="file", tail="uneven"),
    "filter after an endless shard": lambda: indexed().repeat().shard(1, 2).filter(fn.wanted),
    "map processes": lambda: indexed().map(fn.shifted, workers=2, processes=True),
    "workers indexed": in_workers(lambda: indexed().shuffle(seed=1).pack(7).shard(1, 2).batch(2)),
    "workers files": in_workers(lambda: stream().shuffle(seed=1, buffer=4).pack(7).batch(2)),
    "workers shard": in_workers(lambda: stream().select("id").shard(1, 2).batch(3)),
    "workers generator": in_workers(lambda: tl.from_iterable(fn.generated).filter(fn.wanted)),
    "workers mix": in_workers(lambda: mixed(stream()).select("id").batch(3).take(10)),
}

# A state of the first pipe, after so many steps, goes on in the second.
CHANGES = {
    "more ranks": (
        lambda: indexed().select("id").shuffle(seed=1).shard(0, 2).batch(3),
        2,
        lambda: indexed().select("id").shuffle(seed=1).shard(2, 3).batch(2),
    ),
    **{
        f"{name}, {source.__name__}": (lambda a=a, source=source: a(source()), steps, lambda b=b, s=source: b(s()))
        for source in (indexed, stream)
        for name, (a, steps, b) in {
            "other weights": (mixed, 20, lambda p: mixed(p, {"a": 1, "b": 4})),
            "longer take": (lambda p: p.take(10), MOST, lambda p: p.take(20)),
            "more laps": (lambda p: p.shuffle(seed=1).repeat(1), MOST, lambda p: p.shuffle(seed=1).repeat(2)),
        }.items()
    },
}


def read(items, count=MOST):
    return digests(itertools.islice(items, count))


def observe(make):
    """The items of two epochs, and states from within the second."""
    with make() as pipe:
        pipe.set_epoch(0)
        epochs = [read(pipe)]
        pipe.close()
        pipe.set_epoch(1)
        states = {"start": pipe.state_dict()}
        length = len(epochs[0].split())
        middle = min(length // 2 + 1, length - 1)
        iterator = iter(pipe)
        first = read(iterator, middle)
        states["middle"] = pipe.state_dict()
        epochs.append(f"{first} {read(iterator, MOST - middle)}")
        states["end"] = pipe.state_dict()  # of an endless pipe: after MOST items
        states["steps"] = pipe.state_dict(steps=middle)
    states = {when: released_fields(state) for when, state in states.items()}
    return through_json({"epochs": epochs, "steps": middle, "states": states})


def resume(make, state):
    with make() as pipe:
        pipe.load_state_dict(through_json(state))
        return read(pipe)


def state_after(make, steps):
    with make() as pipe:
        iterator = iter(pipe)
        read(iterator, steps)
        return released_fields(pipe.state_dict())
