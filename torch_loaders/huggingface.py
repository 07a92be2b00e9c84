"""transformers' `Trainer`, reading its batches from a pipe.

The stock Trainer has accelerate divide a dataset's rows: one rank reads them all, the ranks' batches must be padded
alike, and a resume reads its way back. Here each rank reads its own rows, and checkpoints hold the pipe's state.
"""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from .core.column import is_sequence
from .core.columns import Columns
from .core.errors import StateError, import_extra
from .core.indexed import Indexed
from .core.role import IGNORED, LOSS_MASKS
from .extend import node_of
from .frameworks.arrays import to_tensors
from .frameworks.loader import Loader
from .pipe import Pipe
from .transforms.batch import make_batches
from .transforms.tokens.pad import Padding

_transformers: Any = import_extra("transformers", "huggingface")

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]


class TrainerMixin:
    """Put it before any subclass of Trainer: `class MyTrainer(TrainerMixin, SFTTrainer)`.

    A pipe as `train_dataset` is sharded and batched as the training arguments say, unless it is already. A finite
    stream is repeated until `max_steps`. Any other dataset is left to the Trainer.
    """

    _pipe_loader: Loader | None = None
    _pipe_resumed = False

    def get_train_dataloader(self: Any) -> Any:
        self._pipe_loader, self._pipe_resumed = None, False
        if not isinstance(self.train_dataset, Pipe):
            return super().get_train_dataloader()  # type: ignore[misc]
        args, options = self.args, {}
        if args.dataloader_num_workers:
            names = ("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context")
            options = {name: getattr(args, f"dataloader_{name}", None) for name in names}
        pin = args.dataloader_pin_memory and args.device.type != "cpu"
        self._pipe_loader = self._training_batches(self.train_dataset).loader(pin_memory=pin, **options)
        return self._pipe_loader

    def _training_batches(self: Any, pipe: Pipe) -> Pipe:
        node = node_of(pipe)
        if not isinstance(node, Indexed) and not node.traits.endless:
            pipe = pipe.repeat()  # Trainer cannot resume into a later epoch of unknown length
        if node.traits.tail is None:
            pipe = pipe.shard(*self._data_rank())
        if not node.traits.batched:
            size, drop_last = self._train_batch_size, self.args.dataloader_drop_last
            if self.data_collator is not _transformers.default_data_collator:
                collator = self._get_collator_with_removed_columns(self.data_collator, description="training")
                return pipe.batch(size, drop_last).collate(lambda rows: collator(list(map(_masks_in_labels, rows))))
            pipe = pipe.batch(size, drop_last, pad="longest")
        self._set_signature_columns_if_needed()
        accepted = self._signature_columns if self.args.remove_unused_columns else None
        return pipe.map(functools.partial(_model_inputs, accepted))

    def _data_rank(self: Any) -> tuple[int, int]:
        """Tensor- and context-parallel peers are neighbours, and read the same rows."""
        peers = getattr(self, "get_tp_size", lambda: 1)() * getattr(self, "get_cp_size", lambda: 1)()
        return self.args.process_index // peers, self.args.world_size // peers

    def num_examples(self: Any, dataloader: Any) -> Any:
        if dataloader is not self._pipe_loader:
            return super().num_examples(dataloader)  # type: ignore[misc]
        traits = node_of(self.train_dataset).traits
        return len(self.train_dataset) * traits.rows_per_item * (self._data_rank()[1] if traits.tail else 1)

    def _state_path(self: Any, checkpoint: str, rank: int) -> Path:
        return Path(checkpoint, f"pipe_state_{rank}.json")

    def _save_rng_state(self: Any, output_dir: str) -> None:
        """The one step of saving that runs on every rank."""
        super()._save_rng_state(output_dir)  # type: ignore[misc]
        if self._pipe_loader is not None:
            path = self._state_path(output_dir, self.args.process_index)
            path.write_text(json.dumps(self._pipe_loader.state_dict()))

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        if checkpoint is None or self._pipe_loader is None or self.args.ignore_data_skip:
            return
        # A job that has grown finds no file for its new ranks; an indexed pipe's state is the same on all.
        paths = [self._state_path(checkpoint, rank) for rank in (self.args.process_index, 0)]
        path = next((path for path in paths if path.exists()), None)
        if path is None:
            raise StateError(
                f"{checkpoint} holds no state of a pipe: pass ignore_data_skip=True to start the data anew"
            )
        try:
            self._pipe_loader.load_state_dict(json.loads(path.read_text()))
        except ValueError as error:
            raise StateError(f"{path}: {error}; pass ignore_data_skip=True to start the data anew") from error
        self._pipe_resumed = True

    def get_resumed_dataloader(self: Any, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._pipe_resumed else super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def _get_dataloader(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """For evaluation: accelerate divides the rows, and so knows which to leave out of the metrics."""
        if not isinstance(dataset, Pipe):
            return super()._get_dataloader(dataset, *args, **kwargs)  # type: ignore[misc]
        node = node_of(dataset)
        if node.traits.tail or node.traits.batched or node.traits.endless or not isinstance(node, Indexed):
            raise ValueError(
                "Trainer evaluates a finite, indexed pipe of rows: leave out shard(), batch() and repeat(), "
                "and add cache() to a stream"
            )
        collator = self.data_collator
        if collator is _transformers.default_data_collator:
            self.data_collator = functools.partial(_padded_batch, Padding(node))
        try:
            return super()._get_dataloader(Subset(dataset.map(_masks_in_labels), range(len(dataset))), *args, **kwargs)  # type: ignore[misc]
        finally:
            self.data_collator = collator


def _masks_in_labels(item: Any) -> Any:
    """A row or batch whose labels obey its loss masks, which Trainer would drop because no model takes them."""
    for name in LOSS_MASKS if isinstance(item, Mapping) else ():
        if is_sequence(mask := item.get(name)):
            if getattr(item.get("labels"), "shape", None) != mask.shape:
                warnings.warn(f"Trainer's models ignore {name!r}: add with_labels() to the pipe", stacklevel=2)
                continue
            item = {**item, "labels": item["labels"] * (mask != 0) + IGNORED * (mask == 0)}
    return item


def _model_inputs(accepted: list[str] | None, batch: Any) -> Any:
    """What Trainer does to the batches that it collates itself."""
    if not isinstance(batch, Mapping):
        return batch
    kept = {name: value for name, value in _masks_in_labels(batch).items() if accepted is None or name in accepted}
    return {"labels" if name in ("label", "label_ids") else name: value for name, value in kept.items()}


def _padded_batch(padding: Padding, rows: list[Any]) -> Any:
    (batch,) = make_batches(Columns.from_rows(rows), [0, len(rows)], padding)
    return to_tensors(_model_inputs(None, batch))


class Trainer(TrainerMixin, _transformers.Trainer):
    """`transformers.Trainer` for pipes."""


class Seq2SeqTrainer(TrainerMixin, _transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` for pipes."""
