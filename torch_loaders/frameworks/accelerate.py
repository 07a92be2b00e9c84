"""accelerate, and so transformers' Trainer, divides every DataLoader's rows among the ranks, without asking."""

from __future__ import annotations

import inspect
import sys
import warnings

from ..core.node import Node
from ..core.state.progress import Progress
from ..transforms.shard import shards_of

_MODULE = "accelerate.data_loader"


def _ranks_of_caller() -> int:
    """Among how many ranks the accelerate loader that is calling us divides rows. It tells a dataset nothing."""
    frame = inspect.currentframe() if _MODULE in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__") == _MODULE:
            caller = frame.f_locals.get("self")
            kind = type(caller).__name__
            if caller is not None and kind in ("IterableDatasetShard", "DataLoaderDispatcher"):
                return int((caller if kind == "IterableDatasetShard" else caller.state).num_processes)
        frame = frame.f_back
    return 1


def _under_accelerate() -> bool:
    frame = inspect.currentframe() if _MODULE in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != _MODULE:
        frame = frame.f_back
    return frame is not None


def _warn_of_batches_ahead(progress: Progress) -> None:
    if not progress.ended and not _under_accelerate():  # its own stateful loader asks before it fetches ahead
        warnings.warn(
            "a loader from accelerator.prepare() reads this pipe ahead of your loop, so this state skips batches that "
            "you have not received: add shard() to the pipe, and leave its loader out of prepare()",
            stacklevel=4,
        )


def note_reading_ahead(progress: Progress) -> None:
    """If one of accelerate's loaders is beginning this pass, have its states warn."""
    if _under_accelerate():
        progress.received = _warn_of_batches_ahead


def divided_by_accelerate(node: Node) -> bool:
    """Whether accelerate is reading `node` to divide its rows. Raises if they are divided already."""
    if _ranks_of_caller() == 1:
        return False
    shards = shards_of(node)
    if any(step.lane.total > 1 for step in shards) or (node.traits.tail and not shards):
        raise ValueError(
            "this pipe is sharded, and accelerate would shard it again, which loses rows. With Trainer, use "
            "torch_loaders.huggingface.Trainer. In your own loop, leave the loader out of accelerator.prepare() and "
            "iterate pipe.to_torch(accelerator.device). Or remove shard(), and accelerate divides the rows itself"
        )
    return True
