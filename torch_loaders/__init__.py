"""Composable PyTorch datapipes that turn your files into exact, resumable batches.

import torch_loaders as tl

pipe = tl.read_jsonl("data/*.jsonl.gz").tokenize("openai-community/gpt2").cache().pack(2048)
for batch in pipe.shuffle(seed=0).shard().batch(8).prefetch().to_torch():
    ...
"""

import importlib
from types import ModuleType

from . import extend, recipes, sagemaker, testing
from .api import (
    concat,
    from_arrays,
    from_dataset,
    from_huggingface,
    from_iterable,
    list_files,
    load,
    mix,
    read_csv,
    read_hdf5,
    read_jsonl,
    read_megatron,
    read_parquet,
    read_records,
    read_text,
    read_tokens,
    write_records,
    zip,
)
from .core.errors import DataError, LoaderError, StateError, WorkerError
from .distributed.topology import Topology
from .frameworks.attention import cumulative_lengths
from .media.image_folder import image_classes, read_images
from .media.webdataset import read_webdataset
from .pipe import Pipe

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "LoaderError",
    "Pipe",
    "StateError",
    "Topology",
    "WorkerError",
    "concat",
    "cumulative_lengths",
    "extend",
    "from_arrays",
    "from_dataset",
    "from_huggingface",
    "from_iterable",
    "image_classes",
    "list_files",
    "load",
    "mix",
    "read_csv",
    "read_hdf5",
    "read_images",
    "read_jsonl",
    "read_megatron",
    "read_parquet",
    "read_records",
    "read_text",
    "read_tokens",
    "read_webdataset",
    "recipes",
    "sagemaker",
    "testing",
    "write_records",
    "zip",
]


def __getattr__(name: str) -> ModuleType:
    """Submodules that load on first use: some import a framework, and `smp` can be run with `python -m`."""
    if name in ("huggingface", "lightning", "smp", "trl"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
