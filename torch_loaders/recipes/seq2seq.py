"""T5-style pairs of texts as numpy batches, for a Flax encoder-decoder."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..api import from_arrays, from_huggingface, from_iterable
from ..core.columns import Columns
from ..core.errors import check_int, import_extra
from ..core.ragged import Array
from ..extend import node_of
from ..pipe import Pipe
from ..sources.memory import ArrayRows
from ..tokenize.source import TokenizerSource
from ..tokenize.stage import Tokenize

__all__ = ["DataPrepare"]

COLUMNS = ("input_ids", "attention_mask", "labels", "decoder_input_ids", "decoder_attention_mask")
DEFAULT_TOKENIZER = "google-t5/t5-small"
DEFAULT_MARKERS = (
    *("<THING_START>", "<THING_END>", "<PROPERTY_START>", "<PROPERTY_END>"),
    *("<NAME>", "<DESC>", "SIG", "UNIT", "DATA_TYPE"),
)
_BLOCK_ROWS = 1024


class DataPrepare:
    """Tokenizes the text columns `input` and `output` of `raw_dataset` once, into memory.

    `config` has `max_length`, `pad_token_id` and `decoder_start_token_id`, as attributes or keys. `tokenizer` is a name
    or an object, by default T5's with `DEFAULT_MARKERS`; `special_tokens` are more markers that stay one token each.
    """

    def __init__(
        self, raw_dataset: Any, config: Any, tokenizer: Any = None, *, special_tokens: Iterable[str] = ()
    ) -> None:
        self.raw_dataset, self.config = raw_dataset, config
        self.max_length = _setting(config, "max_length", 1)
        self.pad_token_id = _setting(config, "pad_token_id", 0)
        self.decoder_start_token_id = _setting(config, "decoder_start_token_id", 0)
        markers = [*(DEFAULT_MARKERS if tokenizer is None else ()), *special_tokens]
        if isinstance(special_tokens, str) or not all(isinstance(marker, str) and marker for marker in markers):
            raise TypeError(f"special_tokens must be a list of strings, not {special_tokens!r}")
        tokenizer = DEFAULT_TOKENIZER if tokenizer is None else tokenizer
        tokenizer = _with_markers(tokenizer, markers) if markers else tokenizer
        self._tokenize = Tokenize(tokenizer, "input", target="output", eos=False, max_length=self.max_length)
        self.make_dataset()

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A copy of the tokenizer, with the markers: for decoding, and for the size of the model's vocabulary."""
        return self._tokenize.tokenizer.new_object()

    def make_dataset(self) -> PreparedPairs:
        """Tokenize `raw_dataset`, and set `train_dataset`, `size` and `pipe`."""
        self.train_dataset = self._prepare(self.raw_dataset)
        self.size = len(self.train_dataset)
        self.pipe = Pipe(_WidenedRows(self.train_dataset.stored))
        return self.train_dataset

    def preprocess_function(self, examples: Mapping[str, Sequence[str]]) -> dict[str, Array]:
        """The batch for lists of `input` and `output` texts."""
        return self._prepare({name: list(examples[name]) for name in ("input", "output")})[:]

    def _prepare(self, dataset: Any) -> PreparedPairs:
        start_id, pad_id = self.decoder_start_token_id, self.pad_token_id
        rows = _as_pipe(dataset).then(self._tokenize).with_decoder_inputs(start_id)
        padded = rows.pad(self.max_length, dict.fromkeys(("input_ids", "labels", "decoder_input_ids"), pad_id))
        blocks = []
        for batch in padded.shard(0, 1).batch(_BLOCK_ROWS):
            # These labels are shifted after padding, so the last token is an input too, though a masked one.
            batch["decoder_input_ids"][:, 1:] = batch["labels"][:, :-1]
            blocks.append({name: batch[name].astype(np.min_scalar_type(batch[name].max())) for name in COLUMNS})
        blocks = blocks or [dict.fromkeys(COLUMNS, np.zeros((0, self.max_length), np.uint8))]
        return PreparedPairs({name: np.concatenate([block[name] for block in blocks]) for name in COLUMNS})

    def data_loader(
        self, rng: Any, batch_size: int, shuffle: bool = False, drop_last: bool = True
    ) -> Iterator[dict[str, Array]]:
        """One epoch of batches, in the order `jax.random.permutation(rng, size)` if `shuffle`.

        With `drop_last=False` no row is left out, and the batches differ in size by one row at most.
        """
        batch_size = check_int("batch_size", batch_size, 1)
        if shuffle and rng is None:
            raise TypeError("shuffle=True needs a JAX key as rng, such as jax.random.key(0)")
        order = np.arange(self.size)
        if shuffle:
            order = np.asarray(import_extra("jax", "jax").random.permutation(rng, self.size), np.intp)
        batches: Iterable[Array] = order[: self.size - self.size % batch_size].reshape(-1, batch_size)
        if not drop_last and self.size % batch_size:
            batches = np.array_split(order, -(-self.size // batch_size))
        return map(self.train_dataset.take, batches)


class PreparedPairs:
    """Gives a row for an index, a batch for a slice or an array of indices, and a column for its name, all as int64."""

    def __init__(self, stored: dict[str, Array]) -> None:
        self.stored = stored  # each in the narrowest type that holds its largest value
        self.column_names = list(stored)

    def __len__(self) -> int:
        return len(self.stored["input_ids"])

    def take(self, rows: Array) -> dict[str, Array]:
        return {name: array.take(rows, axis=0).astype(np.int64) for name, array in self.stored.items()}

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.stored[index].astype(np.int64)
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        if rows.size and rows.dtype.kind not in "iu":
            raise TypeError(f"an index must be an integer or an array of integers, not {index!r:.60}")
        return self.take(rows.astype(np.intp, copy=False))


class _WidenedRows(ArrayRows, stored_as="_WidenedRows"):
    name = "DataPrepare"

    def take(self, rows: Array, epoch: int) -> Columns:
        return Columns(super().take(rows, epoch).stored, len(rows), dict.fromkeys(self.arrays, np.dtype(np.int64)))


def _setting(config: Any, name: str, minimum: int) -> int:
    value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    if value is None:
        raise ValueError(f"config has no {name}: it needs max_length, pad_token_id and decoder_start_token_id")
    return check_int(f"config.{name}", value, minimum)


def _with_markers(tokenizer: Any, markers: list[str]) -> Any:
    own = TokenizerSource(tokenizer).new_object()
    if callable(own):
        own.add_tokens(markers, special_tokens=True)
    else:
        own.add_special_tokens(markers)
    return own


def _as_pipe(dataset: Any) -> Pipe:
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(dataset, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict):
        return from_huggingface(dataset)
    if isinstance(dataset, Mapping) or hasattr(dataset, "columns"):  # a dict of lists, or a data frame
        return from_arrays({name: list(dataset[name]) for name in ("input", "output") if name in dataset} or dataset)
    pipe = from_iterable(dataset)
    traits = node_of(pipe).traits
    if traits.endless or traits.tail or traits.batched:
        raise ValueError("raw_dataset must be finite rows: leave repeat(), shard() and batch() for DataPrepare's pipe")
    return pipe
