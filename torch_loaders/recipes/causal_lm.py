"""Packed, prefetched batches for a Flax language model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..api import from_huggingface
from ..core.errors import DataError, check_int
from ..core.mapped import as_stream
from ..core.node import Node
from ..core.stream import Chunk, Context, Stream
from ..extend import node_of, node_step
from ..frameworks.jax.arrays import narrowed, on_host, to_default_device
from ..pipe import Pipe
from ..transforms.rules import unsharded
from ..transforms.shuffle import BufferShuffle, Shuffle, Shuffled
from ..transforms.shuffle import shuffle as shuffled
from ..transforms.tokens.groups import sequence_names
from ..workers.start_method import jax_has_started
from ._background import BackgroundLoader

__all__ = ["PrefetchDataloader", "PrefetchDataloaderThread", "PrefetchDataloaderTread", "make_batch"]

_STEPS_WORTH_A_SPAWN = 10_000


def make_batch(samples: Mapping[str, Any]) -> dict[str, Any]:
    """Each column as a `jax.Array`, plus `labels`, a copy of `input_ids` that a step may donate by itself."""
    columns = {name: narrowed(on_host(values), f"column {name!r}", copy=True) for name, values in samples.items()}
    columns["labels"] = columns["input_ids"].copy()
    return {name: to_default_device(array) for name, array in columns.items()}


class PrefetchDataloader(BackgroundLoader):
    """An iterator of `max_steps` batches, `[batch_size, sequence_length]` in every per-token column, made in a process.

    `dataset` is a tokenized Hugging Face dataset or a pipe. Rows are joined end to end, also across passes, and pass k
    is shuffled with `seed + k`. `rank` and `world_size` divide the packed rows; `batch_size` is for one rank.

    Once JAX has started, a process cannot be forked and takes seconds to start, so a loader of fewer than 10,000 steps,
    as for an evaluation, then works in a thread. `processes` decides otherwise. The batches are the same.
    """

    def __init__(
        self,
        dataset: Any,
        max_steps: int,
        batch_size: int,
        sequence_length: int,
        prefetch_buffer: int = 1,
        shuffle: bool = True,
        shuffle_buffer: int = 1000,
        seed: int = 0,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        processes: bool | None = None,
    ) -> None:
        self.dataset, self.max_steps = dataset, check_int("max_steps", max_steps)
        self.batch_size = check_int("batch_size", batch_size, 1)
        self.sequence_length = check_int("sequence_length", sequence_length, 1)
        pipe = dataset if isinstance(dataset, Pipe) else from_huggingface(dataset)
        if shuffle:
            buffer = check_int("shuffle_buffer", shuffle_buffer, 1)
            pipe = pipe.then(node_step(_shuffle_each_pass, check_int("seed", seed, None), buffer))
        traits = node_of(pipe).traits
        if not traits.known_lengths or isinstance(node_of(pipe), Stream):
            pipe = pipe.then(node_step(_WithTokens, not isinstance(dataset, Pipe)))
        pipe = (pipe if traits.endless else pipe.repeat()).pack(sequence_length)
        if rank is not None or world_size is not None:
            pipe = pipe.shard(rank, world_size)
        depth = check_int("prefetch_buffer", prefetch_buffer, 1)
        processes = self._wants_process() if processes is None else processes
        self.pipe = pipe.batch(batch_size).take(max_steps).prefetch(depth, processes=processes)
        self._start(self.pipe)

    def _wants_process(self) -> bool:
        return self.max_steps >= _STEPS_WORTH_A_SPAWN or not jax_has_started()

    def __len__(self) -> int:
        return self.max_steps

    def __next__(self) -> dict[str, Any]:
        if self._closed:
            raise StopIteration
        if not self._work:
            self._start(self.pipe)
        try:
            samples = next(self._items)
        except StopIteration:
            self.close()
            raise
        except BaseException:
            self.join()  # else the next call would take the broken pass for the end of the data
            raise
        return make_batch(samples)

    def state_dict(self) -> dict[str, Any]:
        """As JSON, the position after the batches received."""
        return self.pipe.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`. The batches before it count towards `max_steps`."""
        self.pipe.load_state_dict(state)
        self._stop()
        self._closed = False
        self._start(self.pipe)

    def join(self, timeout: float | None = None) -> None:
        """End the background work, which needs no `timeout`. Batches that remain can still be read."""
        if self._work:
            state = self.state_dict()
            self._stop()
            self.pipe.load_state_dict(state)

    terminate = BackgroundLoader.close


class PrefetchDataloaderThread(PrefetchDataloader):
    """The same batches, made in a thread."""

    def _wants_process(self) -> bool:
        return False


PrefetchDataloaderTread = PrefetchDataloaderThread


class _WithTokens(Stream, stored_as="_WithTokens"):
    """Refuses a pass without one token, which `pack` would wait on for ever."""

    keeps_positions = True

    def __init__(self, child: Node, same_columns: bool) -> None:
        self.child, self.traits = as_stream(child), child.traits
        self.reads_once = same_columns  # the first rows then spare `pack` a sample, and the dataset a second start

    def spec(self) -> str:
        return ""

    def read(self, context: Context, position: Any = None) -> Iterator[Chunk]:
        found = position is not None
        for chunk in self.child.read(context, position):
            yield chunk
            found = found or any(len(chunk.columns.ragged(name).values) for name in sequence_names(chunk.columns)[:1])
        if not found:
            raise DataError("the dataset has no tokens: it is empty, or all its rows are")


def _shuffle_each_pass(node: Node, seed: int, buffer: int) -> Node:
    node = unsharded(node, "shuffle=True")
    if node.traits.endless:
        return shuffled(node, seed, buffer, None)
    return _StreamPasses(node, seed, buffer) if isinstance(node, Stream) else _IndexedPasses(node, seed)


class _Passes(Shuffled):
    """Epoch k has the order that `shuffle(seed=seed + k)` has in epoch 0."""

    def draw(self, epoch: int) -> tuple[int, int]:
        return self.seed + epoch, 0

    def order(self) -> str:
        return self.spec()


class _IndexedPasses(_Passes, Shuffle, stored_as="_IndexedPasses"):
    def spec(self) -> str:
        return f"shuffle(seed={self.seed} + pass)"


class _StreamPasses(_Passes, BufferShuffle, stored_as="_StreamPasses"):
    def spec(self) -> str:
        return f"shuffle(seed={self.seed} + pass, buffer={self.buffer})"
