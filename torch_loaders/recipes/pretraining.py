"""GPT and BERT pretraining data for model-parallel jobs, with the interface of AWS's example loaders.

The files are cached on first use, in `$TORCH_LOADERS_CACHE` or your cache folder, and memory-mapped from then on, so
the ranks of a host share one copy.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from ..api import read_jsonl
from ..core.errors import check_choice, check_int
from ..distributed.failure import Failure
from ..distributed.topology import active_smp
from ..extend import node_step
from ..io.paths import PathsLike, natural_key
from ..pipe import Pipe
from ._pretraining_steps import BERT_FIELDS, GPT_FIELDS, BertFiles, GptRows, PaddedBatch, SamplerOrder, padding_of

__all__ = [
    "BertPretrainingDataset",
    "DummyDataset",
    "GPTPretrainingDataset",
    "OpenwebtextPretrainingDataset",
    "WikiPretrainingDataset",
    "create_pretraining_dataloader",
]

_FIELDS = {"openwebtext": GPT_FIELDS, "GPT": GPT_FIELDS, "BERT": BERT_FIELDS, "wiki": BERT_FIELDS}
_BUILDERS = 1  # threads that fill the cache: each costs memory, and a host's ranks share the files among them anyway


def create_pretraining_dataloader(
    input_paths: PathsLike,
    batch_size: int,
    max_sequence_length: int | None,
    seed: int,
    dp_rank: int,
    dp_size: int,
    shuffle: bool = False,
    zipped: bool = True,
    use_last_file_only: bool = False,
    data_type: str = "openwebtext",
) -> DataLoader[Any]:
    """A loader of full batches, each a list of int64 tensors, in the order of torch's `DistributedSampler`.

    Every rank of a pipeline calls it. Stage 0 reads the files; the other stages get a loader of the same length over
    `DummyDataset`, or the error that stage 0 met. Without a model-parallel library, the process is stage 0.
    """
    check_choice("data_type", data_type, _FIELDS)
    batch_size = check_int("batch_size", batch_size, 1)

    def read() -> DataLoader[Any]:
        dataset: _CachedRows
        if _FIELDS[data_type] is GPT_FIELDS:
            dataset = GPTPretrainingDataset(input_paths, max_sequence_length, zipped, use_last_file_only, seed=seed)
        else:
            dataset = BertPretrainingDataset(input_paths, max_sequence_length, use_last_file_only=use_last_file_only)
        return PretrainingLoader(dataset, batch_size, seed, dp_rank, dp_size, shuffle)

    smp = active_smp()
    if smp is None or smp.pp_size() == 1:  # no messages, so a process pool may build the loader
        return read()
    if smp.pp_rank() == 0:
        try:
            loader = read()
        except Exception as error:
            smp.broadcast(Failure(error, smp.rank()), smp.PP_GROUP)
            raise
        smp.broadcast(len(loader), smp.PP_GROUP)
        return loader
    steps = smp.recv_from(0, smp.RankType.PP_RANK)
    if isinstance(steps, Failure):
        raise steps.error
    dummy = DummyDataset(steps * batch_size, data_type)
    dummy.name_files(input_paths or [], use_last_file_only)
    return DataLoader(dummy, batch_size, sampler=_DummySampler(dummy), drop_last=True, generator=torch.Generator())


class _Rows(Dataset[Any]):
    input_paths: list[Any]
    input_file: Any  # the first file that is read

    def name_files(self, paths: PathsLike, last_only: bool) -> list[Any]:
        """Note the paths, and return those to read."""
        self.input_paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if isinstance(paths, set | frozenset):
            self.input_paths.sort(key=lambda path: natural_key(os.fspath(path)))
        chosen = self.input_paths[-1:] if last_only else self.input_paths
        self.input_file = next(iter(chosen), None)
        return chosen


class _CachedRows(_Rows):
    fields: tuple[str, ...]

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self._length = len(pipe)  # fills the cache, so that bad files fail here

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sequence[torch.Tensor]:
        row = self.pipe[index]
        return [torch.as_tensor(row[name], dtype=torch.int64, device="cpu") for name in self.fields]

    def collate(self, items: list[Any]) -> list[torch.Tensor]:
        """A batch from items, padded as the loader pads."""
        return [
            pad_sequence(list(field), True, padding_of(name)) if field[0].ndim else torch.stack(field)
            for name, field in zip(self.fields, zip(*items, strict=True), strict=True)
        ]


class GPTPretrainingDataset(_CachedRows):
    """`(input_ids, attention_mask)` from JSON lines. The first bytes tell whether a file is compressed, not `zipped`.

    A row longer than `max_sequence_length` is cut to a window chosen from `seed`, the epoch and the row.
    """

    fields = GPT_FIELDS

    def __init__(
        self,
        input_paths: PathsLike,
        max_sequence_length: int | None = None,
        zipped: bool = True,
        use_last_file_only: bool = False,
        *,
        seed: int = 0,
    ) -> None:
        self.max_sequence_length, self.zipped = max_sequence_length, zipped
        self.use_last_file_only = use_last_file_only
        paths = self.name_files(input_paths, use_last_file_only)
        rows = read_jsonl(paths, self.fields).then(GptRows()).cache(workers=_BUILDERS)
        if max_sequence_length is not None:
            rows = rows.crop(check_int("max_sequence_length", max_sequence_length, 1), seed)
        super().__init__(rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        return tuple(super().__getitem__(index))


class BertPretrainingDataset(_CachedRows):
    """`[input_ids, segment_ids, input_mask, masked_lm_labels, next_sentence_labels]` from one or more HDF5 files.

    `masked_lm_labels` is -1 but at the masked positions. These end at the first 0, or else after `max_pred_length`.
    """

    fields = BERT_FIELDS

    def __init__(self, input_file: PathsLike, max_pred_length: int | None, *, use_last_file_only: bool = False) -> None:
        self.max_pred_length = None if max_pred_length is None else check_int("max_pred_length", max_pred_length)
        files = BertFiles(self.name_files(input_file, use_last_file_only), self.max_pred_length)
        super().__init__(Pipe(files).cache(workers=_BUILDERS))


OpenwebtextPretrainingDataset = GPTPretrainingDataset
WikiPretrainingDataset = BertPretrainingDataset


class DummyDataset(_Rows):
    """`length` items of two (GPT) or five (BERT) empty tensors, for the stages that read no data."""

    def __init__(self, length: int, data_type: str = "openwebtext") -> None:
        check_choice("data_type", data_type, _FIELDS)
        self.length = check_int("length", length)
        self.batch = tuple(torch.empty(0, dtype=torch.float32) for _ in _FIELDS[data_type])
        self.name_files([], last_only=False)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        if not -self.length <= index < self.length:
            raise IndexError(f"there is no item {index} in a dataset of {self.length}")
        return self.batch


class _DummySampler(SequentialSampler):
    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class _PipeSampler(DistributedSampler[Any]):
    """Names the rows that the pipe yields, and keeps its epoch in the pipes."""

    def __init__(self, pipe: Pipe, dataset: _CachedRows, **options: Any) -> None:
        self.pipes = pipe, dataset.pipe
        super().__init__(dataset, drop_last=True, **options)

    @property
    def epoch(self) -> int:
        return self.pipes[0].epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        for pipe in self.pipes:
            pipe.set_epoch(epoch)


class PretrainingLoader(DataLoader[Any]):
    """Yields what its dataset, sampler and `collate_fn` describe, but from `pipe`, which reads batches at once."""

    def __init__(self, dataset: _CachedRows, batch_size: int, seed: int, rank: int, size: int, shuffle: bool) -> None:
        seed = check_int("seed", seed, None)
        rows = dataset.pipe.then(node_step(SamplerOrder, seed)) if shuffle else dataset.pipe
        self.pipe = rows.shard(rank, size).then(node_step(PaddedBatch, batch_size, True, None))  # full batches only
        sampler = _PipeSampler(self.pipe, dataset, num_replicas=size, rank=rank, shuffle=shuffle, seed=seed)
        accelerator = getattr(torch, "accelerator", torch.cuda)  # the former came with torch 2.6
        options = {"collate_fn": dataset.collate, "pin_memory": accelerator.is_available(), "drop_last": True}
        super().__init__(dataset, batch_size, sampler=sampler, **options)

    def __iter__(self) -> Iterator[list[torch.Tensor]]:  # type: ignore[override]
        self.pipe.set_epoch(self.pipe.epoch)  # no warning for a repeated order: validation loaders are used that way
        return map(self._to_tensors, self.pipe)

    def _to_tensors(self, batch: dict[str, Any]) -> list[torch.Tensor]:
        tensors = list(map(torch.from_numpy, batch.values()))
        return [tensor.pin_memory() for tensor in tensors] if self.pin_memory else tensors
