"""A `datasets.IterableDataset` as a stream.

Such a dataset is a chain of steps. Where each step treats every shard by itself, the shards are read like files:
readers divide them, and a resume goes straight to its place. Any other dataset is read whole by every reader, which
keeps its share of the rows.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ...core.columns import Columns
from ...core.errors import LoaderError, annotate
from ...core.node import Node, Traits, lazy
from ...core.permutation import derive
from ...core.stream import Chunk, Context, Stream, keep_lane, make_origin
from ..files import shares_of
from .rows import columns_from_batch, columns_from_table, needs_decoding

_SOURCES = {"ExamplesIterable", "ArrowExamplesIterable"}
_SHARD_WISE = _SOURCES | {"SelectColumnsIterable"}
_SHARD_WISE |= {f"{step}ExamplesIterable" for step in ("RebatchedArrow", "Formatted", "Mapped", "Filtered")}
# The dataset's state counts batches, so these sizes are part of saved marks.
_ARROW_ROWS = 256
_PYTHON_ROWS = 64


def _steps(step: Any) -> Iterator[Any]:
    """A chain's steps, sources first."""
    for inner in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ()):
        yield from _steps(inner)
    yield step


def _fresh(step: Any) -> Any:
    """A copy of a chain. Its steps hold their positions, so two passes cannot share them."""
    step = copy.copy(step)
    step._state_dict = None
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _fresh(step.ex_iterable)
    elif hasattr(step, "ex_iterables"):
        step.ex_iterables = list(map(_fresh, step.ex_iterables))
    return step


def _private(dataset: Any, form: str | None) -> Any:
    """The dataset at its start, in a format, and sharing nothing that reading changes."""
    shell = object.__new__(type(dataset))
    vars(shell).update(vars(dataset), _ex_iterable=_fresh(dataset._ex_iterable))
    return shell.with_format(form)


def _is_shard_wise(step: Any) -> bool:
    counts_rows = getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False)
    return type(step).__name__ in _SHARD_WISE and not counts_rows


class HuggingFaceStream(Stream, stored_as="HuggingFaceStream"):
    """A mark holds how many of this reader's shards are finished, the rows read of the next, and its own state."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.first_epoch = _private(dataset, None), dataset.epoch
        steps = list(_steps(dataset._ex_iterable))
        kinds = " ".join(type(step).__name__ for step in steps)
        split = dataset._distributed
        self.node_split = (split.rank, split.world_size) if split and split.world_size > 1 else None
        self.by_shard = all(map(_is_shard_wise, steps)) and not self.node_split and not self.first_epoch
        self.shards = list(range(dataset.num_shards if self.by_shard else 1))
        # A new order before take() or skip() would move rows between the two sides of a split.
        limited = "Take" in kinds or "Skip" in kinds
        shuffled = "BufferShuffled" in kinds and not limited
        self.traits = Traits(
            user_code=True,
            known_lengths=False,
            shuffled=shuffled,
            random=shuffled,
            endless="Take" not in kinds and any(getattr(step, "num_times", 1) is None for step in steps),
            tail="uneven" if self.node_split else None,
        )

    def label(self) -> str:
        return f"from_huggingface({self.dataset.num_shards} shards)"

    def _open(self, shard: int, epoch: int) -> tuple[Any, int]:
        """The dataset of one shard, and how many of its rows to read at a time."""
        features = self.dataset.features
        as_tables = self.dataset._ex_iterable.iter_arrow and not needs_decoding(features, features or ())
        dataset = _private(self.dataset, "arrow" if as_tables else None)
        if self.by_shard and dataset.num_shards > 1:
            dataset = dataset.shard(dataset.num_shards, shard)
        dataset.set_epoch(self.first_epoch + (epoch if self.traits.shuffled else 0))
        return dataset, _ARROW_ROWS if as_tables else _PYTHON_ROWS

    def _read(self, shard: int, epoch: int, row: int, state: Any) -> Iterator[tuple[Columns, int, Any]]:
        """Chunks from `row` on, each with the number of its first row and the dataset's state before it."""
        dataset, size = self._open(shard, epoch)
        version = sys.modules["datasets"].__version__
        done = 0
        if state and state[0] == version:  # else the rows are read again and dropped
            dataset.load_state_dict(copy.deepcopy(state[1]))
            done = row
        try:
            for batch in dataset.iter(size):  # unlike iter(dataset), it does not divide shards among workers
                count = len(batch) if isinstance(batch, pa.Table) else len(next(iter(batch.values()), ()))
                if (skip := max(row - done, 0)) < count:
                    yield self._columns(batch).slice(skip, count), done + skip, state
                done += count
                if done > row:
                    state = [version, dataset.state_dict()] if self.by_shard else None
        except Exception as error:
            if not isinstance(error, LoaderError):
                annotate(error, f"in {self.label()}, at or after row {done} of shard {shard}")
            raise

    def _columns(self, batch: Any) -> Columns:
        if isinstance(batch, pa.Table):  # copied, since the caller may write to its rows
            return columns_from_table(batch, self.dataset.features or {}, []).take(np.arange(len(batch)))
        return columns_from_batch(batch)

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        first, row, state = mark or (0, 0, None)
        for turn, (shard, lane) in enumerate(shares_of(self.shards, context)[first:], first):
            place = f"shard {shard} of the Hugging Face dataset, row {{}}".format if self.by_shard else None
            key = derive("huggingface", shard, *(self.node_split or ()))
            for columns, start, before in self._read(shard, context.epoch, row, state):
                origin = make_origin(place, key, np.arange(start, start + len(columns)))
                yield Chunk(keep_lane(columns.with_origin(origin), start, lane), [turn, start, before])
            row, state = 0, None

    def partitions(self) -> list[Node]:
        return [self.replaced(shards=[shard]) for shard in self.shards]

    @lazy
    def identity(self) -> str:
        """From the first row; before any function, where possible, since editing one must not refuse a state."""
        if self.by_shard:
            rows = (row for _, row in _fresh(next(_steps(self.dataset._ex_iterable))))
        else:
            rows = (row for columns, _, _ in self._read(0, 0, 0, None) for row in columns.rows())
        row: dict[str, Any] = next(rows, {})
        simple = {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in row.items()}
        return xxhash.xxh3_64_hexdigest(repr(_comparable(simple)).encode())[:8]

    def order(self) -> str:
        split = ", rank {} of {}".format(*self.node_split) if self.node_split else ""
        return f"from_huggingface({self.dataset.num_shards} shards, first row {self.identity}{split})"

    def key(self) -> Any:
        chain = self.dataset._ex_iterable
        if self.by_shard:
            chain = chain.shard_data_sources(chain.num_shards, self.shards[0]) if len(self.shards) == 1 else chain
        settings = repr(self.dataset.features), self.first_epoch, self.node_split
        return "from_huggingface", _fresh(chain), self.shards, settings


def _comparable(value: Any) -> Any:
    """Without paths, and without objects, whose `repr` may hold an address."""
    if isinstance(value, dict):
        return {name: _comparable(field) for name, field in value.items() if name != "path"}
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return value if isinstance(value, str | bytes | int | float) else None
