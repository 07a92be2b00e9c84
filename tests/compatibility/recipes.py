"""The recipes' loaders whose batches and states are frozen.

Run as a module, it reads `causal_lm`'s: a process that has started JAX can no longer fork safely.
"""

import json
import os
import subprocess
import sys

import numpy as np

import torch_loaders as tl
from tests.compatibility import functions as fn
from tests.compatibility.common import DATA, FILES, huggingface, indexed, released_fields, stream
from tests.compatibility.orders import read

BEFORE, AFTER = 9, 14  # batches before and after the state; together they span several passes


def features(**options):
    return tl.recipes.features.FeatureDataLoader(FILES / "features", batch_size=3, **options)


def causal_lm(dataset, **options):
    return tl.recipes.causal_lm.PrefetchDataloaderThread(dataset, BEFORE + AFTER, 2, 8, **options)


def pretraining(folder, length, shuffle, data_type):
    paths = sorted(map(str, (FILES / folder).iterdir()))
    return tl.recipes.pretraining.create_pretraining_dataloader(paths, 3, length, 5, 1, 2, shuffle, data_type=data_type)


FEATURES = {
    "features": features,
    "features in order": lambda: features(shuffle=False),
    "features shard": lambda: features(shard_id=1, num_shards=2, seed=5),
    "features function": lambda: tl.recipes.features.DataLoader(
        FILES / "features", fn.noisy_record, batch_size=3, num_workers=0
    ),
}

CAUSAL_LM = {
    "causal_lm indexed": lambda: causal_lm(indexed(), seed=3),
    "causal_lm in order": lambda: causal_lm(indexed(), shuffle=False),
    "causal_lm map": lambda: causal_lm(indexed().map(fn.shifted)),
    "causal_lm stream": lambda: causal_lm(stream(), shuffle_buffer=8, seed=3),
    "causal_lm endless": lambda: causal_lm(indexed().repeat(), shuffle_buffer=8),
    "causal_lm ranks": lambda: causal_lm(stream().cache(), rank=1, world_size=2),
    "causal_lm huggingface": lambda: causal_lm(huggingface()),
    "causal_lm huggingface iterable": lambda: causal_lm(huggingface(shards=3), shuffle_buffer=8),
}

PRETRAINING = {
    "pretraining gpt": lambda: pretraining("gpt", 4, True, "GPT"),
    "pretraining gpt in order": lambda: pretraining("gpt", None, False, "GPT"),
    "pretraining bert": lambda: pretraining("bert", 2, True, "BERT"),
}


def on_host(batches):
    for batch in batches:
        yield {name: np.asarray(array) for name, array in batch.items()} if isinstance(batch, dict) else batch


def observe_loader(make, state=None):
    """A run with a state in its middle, and what follows `state`, by default that one."""
    with make() as loader:
        seen = {"first": read(on_host(loader), BEFORE), "state": released_fields(loader.state_dict())}
        seen["rest"] = read(on_host(loader), AFTER)
    with make() as loader:
        loader.load_state_dict(state or seen["state"])
        return seen | {"resumed": read(on_host(loader), AFTER)}


def observe_pretraining(make, state=None):
    loader = make()
    seen = {"epoch 0": read(loader)}
    loader.sampler.set_epoch(1)
    batches = iter(loader)
    seen |= {"first": read(batches, 2), "state": released_fields(loader.pipe.state_dict()), "rest": read(batches)}
    loader = make()
    loader.pipe.load_state_dict(state or seen["state"])
    return seen | {"resumed": read(loader)}


def observe_causal_lm(states):
    done = subprocess.run(
        [sys.executable, "-m", "tests.compatibility.recipes"],
        input=json.dumps(states),
        cwd=DATA.parents[1],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


if __name__ == "__main__":
    given = json.load(sys.stdin)
    json.dump({name: observe_loader(make, given.get(name)) for name, make in CAUSAL_LM.items()}, sys.stdout)
