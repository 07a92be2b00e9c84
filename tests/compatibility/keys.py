"""The caches whose keys are frozen. Each entry builds in `$TORCH_LOADERS_CACHE`."""

import functools
import importlib.metadata
import os
import sys
from pathlib import Path
from unittest import mock

import torch_loaders as tl
from tests.compatibility import functions as fn
from tests.compatibility.common import FILES, TOKENIZER, chats, in_memory, indexed, stream, text_rows, texts
from tests.compatibility.orders import SOURCES, applied, others, scores


def cached(pipes):
    return {name: lambda make=make: make().cache() for name, make in pipes.items()}


def on_both(steps):
    return cached(applied(steps, indexed=indexed, stream=stream))


def on_texts(steps):
    return cached(applied(steps, indexed=lambda: tl.from_iterable(text_rows()), stream=texts))


def paths():
    return tl.from_iterable([{"path": f"{in_memory()}/{number}.jsonl"} for number in range(2)])


def files_of(folder):
    return sorted(map(str, (FILES / folder).iterdir()))


KEPT = {
    **cached(SOURCES),
    **on_both(
        {
            "map": lambda p: p.map(fn.shifted),
            "map threads": lambda p: p.map(fn.shifted, workers=2),
            "map processes": lambda p: p.map(fn.shifted, workers=2, processes=True),
            "map_batches": lambda p: p.map_batches(fn.doubled),
            "map_batches threads": lambda p: p.map_batches(fn.doubled, workers=2),
            "filter": lambda p: p.filter(fn.wanted),
            "flat_map": lambda p: p.flat_map(fn.copies),
            "apply": lambda p: p.apply(fn.running_total),
            "select": lambda p: p.select("id"),
            "rename": lambda p: p.rename(id="number"),
            "repeat": lambda p: p.repeat(2),
            "repeat take": lambda p: p.repeat().take(50),
            "take": lambda p: p.take(17),
            "skip": lambda p: p.skip(17),
            "split": lambda p: p.split(seed=1, train=0.75, test=0.25)["train"],
            "shard": lambda p: p.shard(1, 2, tail="uneven"),
            "batch": lambda p: p.select("id").batch(5),
            "unbatch": lambda p: p.select("id").batch(5).unbatch(),
            "unbatch drop_last": lambda p: p.select("id").batch(5, drop_last=True).unbatch(),
            "unbatch collated": lambda p: p.batch(5).collate(fn.id_list).unbatch(),
            "pack": lambda p: p.pack(7),
            "pack boundaries": lambda p: p.pack(7, boundaries=True),
            "concat": lambda p: tl.concat([p, others()]),
            "zip": lambda p: tl.zip([p, scores()]),
            "mix take": lambda p: tl.mix({"a": p, "b": others()}, {"a": 2, "b": 1}, seed=3).take(20),
            "to_torch": lambda p: p.to_torch(),
            "to_numpy": lambda p: p.to_numpy(),
            "prefetch": lambda p: p.prefetch(2),
            "cache": lambda p: p.cache(),
            "cache select": lambda p: p.cache().select("id"),
            "cache pack": lambda p: p.cache().pack(7),
            "cache with_labels": lambda p: p.cache().with_labels(),
            "cache with_decoder_inputs": lambda p: p.cache().with_labels().with_decoder_inputs(1, 0),
        }
    ),
    **on_texts(
        {
            "tokenize": lambda p: p.tokenize(TOKENIZER),
            "tokenize options": lambda p: p.tokenize(TOKENIZER, eos=False, max_length=3, keep=["id"]),
            "tokenize file": lambda p: p.tokenize(f"{TOKENIZER}/tokenizer.json", eos=1),
            "tokenize with_labels": lambda p: p.tokenize(TOKENIZER).with_labels(),
        }
    ),
    **cached(
        {
            "tokenize pack": lambda: texts().tokenize(TOKENIZER).pack(8),
            "shard by file": lambda: stream().shard(0, 2, by="file", tail="uneven"),
            "closure": lambda: stream().map(fn.adding(3)),
            "partial": lambda: stream().map(functools.partial(fn.scaled, factor=3)),
            "callable object": lambda: stream().map(fn.Adder(3)),
            "builtin": lambda: stream().map(dict),
            "function that names numpy": lambda: stream().map(fn.with_numpy),
            "function that names tl": lambda: stream().map(fn.with_the_module),
            "function that names read_jsonl": lambda: paths().flat_map(fn.with_an_imported_name),
        }
    ),
    "version text": lambda: stream().cache(version="two"),
    "version dict": lambda: stream().cache(version={"clean": 2}),
    "cache workers": lambda: stream().cache(workers=2),
    "recipe gpt": lambda: tl.recipes.pretraining.GPTPretrainingDataset(files_of("gpt"), 4),
    "recipe bert": lambda: tl.recipes.pretraining.BertPretrainingDataset(files_of("bert"), 2),
}

# The keys of 0.1.0 leave out something that these caches' rows depend on, so no later release may find them.
RETIRED = {
    **on_both(
        {
            "pad": lambda p: p.pad(10),
            "batch pad": lambda p: p.batch(5, pad="longest").unbatch(),
            "bucket": lambda p: p.bucket(20),
            "pack fit": lambda p: p.pack(12, method="fit"),
            "pack drop_last=False": lambda p: p.pack(7, drop_last=False),
            "with_labels": lambda p: p.with_labels(),
        }
    ),
    **cached(
        {
            "tokenize pad": lambda: texts().tokenize(TOKENIZER).pad(8),
            "tokenize batch pad": lambda: texts().tokenize(TOKENIZER).batch(5, pad="longest").unbatch(),
            "tokenize bucket": lambda: texts().tokenize(TOKENIZER).bucket(20),
            "tokenize pack fit": lambda: texts().tokenize(TOKENIZER).pack(8, method="fit"),
            "tokenize pack drop_last=False": lambda: texts().tokenize(TOKENIZER).pack(7, drop_last=False),
            "tokenize_chat": lambda: chats().tokenize_chat(TOKENIZER),
            "tokenize_chat with_labels": lambda: chats().tokenize_chat(TOKENIZER, max_length=16).with_labels(),
        }
    ),
}

# What a key hashes besides the pipe, by the entry's name up to its comma. "python" stands for bytecode.
NEEDS = {
    **dict.fromkeys(["from_iterable generator", "from_iterable iterable", "from_dataset"], ("python",)),
    **dict.fromkeys(["map", "map threads", "map processes", "map_batches", "map_batches threads"], ("python",)),
    **dict.fromkeys(["filter", "flat_map", "apply", "closure", "partial", "callable object"], ("python",)),
    **dict.fromkeys(["unbatch drop_last", "unbatch collated", "to_torch", "to_numpy"], ("python",)),
    **dict.fromkeys(["function that names tl", "function that names read_jsonl"], ("python",)),
    **dict.fromkeys(["huggingface", "huggingface selected"], ("datasets", "pyarrow")),
    **dict.fromkeys(["huggingface iterable", "huggingface iterable skipped"], ("python", "datasets", "pyarrow")),
    **{name.partition(",")[0]: ("transformers",) for name in KEPT | RETIRED if name.startswith("tokenize")},
    "tokenize file": (),
    "tokenize batch pad": ("python", "transformers"),
    "batch pad": ("python",),
    "function that names numpy": ("python", "numpy"),
}


def version_of(name):
    return "{}.{}".format(*sys.version_info) if name == "python" else importlib.metadata.version(name)


def needs(name):
    return NEEDS.get(name.partition(",")[0], ())


def part_names(make, folder):
    """Keys that hash this library's code also hash its version, which is held still so that a release fails no test."""
    with mock.patch.dict(os.environ, TORCH_LOADERS_CACHE=str(folder)), mock.patch.object(tl, "__version__", "0.1.0"):
        len(make())
    return sorted(part.name for part in Path(folder).glob("v1/parts/*.arrow"))
