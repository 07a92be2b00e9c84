"""The steps of `recipes.pretraining` that no method of `Pipe` gives."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..core.columns import Columns
from ..core.errors import DataError, RowError
from ..core.indexed import Route, Routed
from ..core.node import lazy
from ..core.ragged import Array, Ragged
from ..core.role import check_aligned
from ..core.stage import Stage
from ..formats.hdf5 import Hdf5File, Hdf5Source, dataset_names, open_hdf5
from ..io.paths import PathsLike
from ..io.source_file import SourceFile
from ..transforms.batch import Batch
from ..transforms.shuffle import Shuffled
from ..transforms.tokens.pad import padded

GPT_FIELDS = ("input_ids", "attention_mask")
BERT_FIELDS = ("input_ids", "segment_ids", "input_mask", "masked_lm_labels", "next_sentence_labels")

_UNMASKED = -1
_INT64 = np.dtype(np.int64)
_STORED = ("input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids", "next_sentence_labels")
_PACKED = ("packed_input_len", "packed_masked_lm_len", "positions", "next_sentence_positions", "next_sentence_weights")


class GptRows(Stage):
    """Checks that ids and mask are integers, and as many."""

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        fields = {name: columns.ragged(name) for name in GPT_FIELDS}
        for name, ragged in fields.items():
            if ragged.values.dtype != _INT64:
                with np.errstate(invalid="ignore"):
                    fields[name] = ragged.with_values(ragged.values.astype(_INT64))
                if (wrong := np.flatnonzero(fields[name].values != ragged.values)).size:
                    row = int(ragged.offsets.searchsorted(wrong[0], "right")) - 1
                    raise RowError(f"{name!r} must hold integers, found {ragged.values[wrong[0]]}", row)
        check_aligned({name: ragged.lengths for name, ragged in fields.items()}, "")
        return Columns(dict(fields), len(columns))

    def spec(self) -> str:
        return "gpt_rows()"


class BertFiles(Hdf5Source, stored_as="BertFiles"):
    """Rows with the five `BERT_FIELDS`, from NVIDIA's layout or MLPerf's fixed or variable-length one."""

    def __init__(self, paths: PathsLike, most_predictions: int | None) -> None:
        super().__init__(paths)
        self.most_predictions = most_predictions

    def open_file(self, file: SourceFile) -> Hdf5File:
        with open_hdf5(file) as handle:
            names = dataset_names(handle)
            variable = "input_ids" in names and handle["input_ids"].ndim == 1
        if packed := [name for name in _PACKED if name in names]:
            raise DataError(f"{file.path}: {packed[0]!r} marks a packed layout, with several examples in a row, "
                            "which is not supported: use the unpacked files")  # fmt: skip
        has_mask = "input_mask" in names or not variable
        table = Hdf5File(file, [*_STORED, "input_mask"] if has_mask else list(_STORED), self.is_partition)
        for name, field in table.fields.items():
            axes = len(field.shape) + (field.kind == "ragged")
            fits = field.kind == "dense" and axes <= 2 if name == "next_sentence_labels" else axes == 2
            if not fits or field.dtype.kind not in "biu":
                raise DataError(f"{file.path}: {name!r} is {field.dtype}{list(field.shape)}, which fits no BERT layout")
        return table

    def label(self) -> str:
        return f"bert_rows({self.shown_paths()})"

    def key(self) -> Any:
        return "bert_rows", self.most_predictions, self.files

    def read_file(self, table: Hdf5File, rows: Array) -> Columns:
        stored = table.take(rows)
        ragged = {name: stored.ragged(name) for name in stored if name != "next_sentence_labels"}
        ids = ragged["input_ids"]
        ragged.setdefault("input_mask", ids.with_values(np.ones(len(ids.values), np.int8)))
        try:
            check_aligned({name: ragged[name].lengths for name in BERT_FIELDS[:3]}, "")
            check_aligned({name: ragged[name].lengths for name in ("masked_lm_positions", "masked_lm_ids")}, "")
            labels = self._labels(ids, ragged["masked_lm_positions"], ragged["masked_lm_ids"].values)
        except RowError as error:
            raise DataError(f"{table.file.path}, row {rows[error.index]}: {error}") from None
        columns = stored.updated({**ragged, "masked_lm_labels": labels}, dict.fromkeys(BERT_FIELDS, _INT64))
        return columns.keep(BERT_FIELDS)

    def _labels(self, ids: Ragged, positions: Ragged, hidden: Array) -> Ragged:
        """Each row's predictions end at its first position 0; without one, after `most_predictions`."""
        starts, stops = positions.offsets[:-1], positions.offsets[1:]
        zeros = np.append(np.flatnonzero(positions.values == 0), len(positions.values))
        first_zero = zeros[np.searchsorted(zeros, starts)]
        capped = stops if self.most_predictions is None else np.minimum(stops, starts + self.most_predictions)
        ends = np.where(first_zero < stops, first_zero, capped)
        used = np.flatnonzero(np.arange(len(positions.values)) < np.repeat(ends, positions.lengths))
        rows, places = np.repeat(np.arange(len(ids)), ends - starts), positions.values[used].astype(np.int64)
        if (outside := np.flatnonzero((places < 0) | (places >= ids.lengths[rows]))).size:
            row, place = int(rows[outside[0]]), places[outside[0]]
            raise RowError(f"'masked_lm_positions' holds {place}, outside its {ids.lengths[row]} tokens", row)
        labels = np.full(len(ids.values), _UNMASKED, np.int64 if hidden.itemsize > 4 else np.result_type(hidden, "i1"))
        labels[ids.offsets[rows] + places] = hidden[used]
        return ids.with_values(labels)


class SamplerOrder(Shuffled, Routed, stored_as="SamplerOrder"):
    """`DistributedSampler`'s shuffle, which is torch's and needs a table: here of four bytes a row."""

    @lazy
    def _latest(self) -> dict[int, Array]:
        return {}

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        if (order := self._latest.get(epoch)) is None:
            self._latest.clear()
            generator = torch.Generator().manual_seed(self.seed + epoch)
            dtype = torch.int32 if self.length < 2**31 else torch.int64
            order = torch.randperm(self.length, generator=generator, dtype=dtype, device="cpu").numpy()
            self._latest[epoch] = order
        return [Route(self.child, epoch, order[rows].astype(np.int64))]

    def spec(self) -> str:
        return f"sampler_order(seed={self.seed})"


class PaddedBatch(Batch, stored_as="PaddedBatch"):
    """Short rows are filled up to the batch's longest, with 0, or -1 for BERT's labels."""

    def batches(self, columns: Columns, bounds: list[int]) -> list[Any]:
        batches = (columns.slice(*span).stored for span in pairwise(bounds))
        return [{name: _filled_up(column, name) for name, column in batch.items()} for batch in batches]


def _filled_up(column: Any, name: str) -> Array:
    dense = column.dense() if isinstance(column, Ragged) else column
    if dense is None:
        return padded(column, int(column.lengths.max()), padding_of(name), _INT64, name)
    return dense.astype(_INT64)


def padding_of(name: str) -> int:
    return _UNMASKED if name == "masked_lm_labels" else 0
