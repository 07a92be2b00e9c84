"""`ExactResume`, a callback for Lightning's Trainer."""

from __future__ import annotations

import sys
from typing import Any

import torch.distributed as dist

from .core.errors import import_extra

__all__ = ["ExactResume"]

# Lightning is published under two names, and a Trainer takes only callbacks of its own.
_imported = [sys.modules[name] for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
_callbacks = tuple(each.Callback for each in _imported or [import_extra("lightning.pytorch", "lightning")])
_Callback: Any = type("Callback", _callbacks, {})

_OF_RANKS = "torch_loaders_states"


class ExactResume(_Callback):
    """Makes `fit(ckpt_path=...)` exact where a loader alone cannot: `Trainer(callbacks=[ExactResume()])`.

    A run that was stopped within an epoch goes on with the rest of it, and a loader that was opened before the
    checkpoint was read is opened again. States that differ by rank are all saved, so that no rank replays.
    """

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = _loader_states(checkpoint)
        if trainer.world_size > 1 and dist.is_initialized() and any(map(_differs_by_rank, states)):
            checkpoint[_OF_RANKS] = [None] * trainer.world_size
            dist.all_gather_object(checkpoint[_OF_RANKS], [each if _differs_by_rank(each) else None for each in states])

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        if len(checkpoint.get(_OF_RANKS, ())) == trainer.world_size:
            states, own = _loader_states(checkpoint), checkpoint[_OF_RANKS][trainer.global_rank]
            states[:] = [mine or first for mine, first in zip(own, states, strict=True)]
        if state := next(filter(_is_of_pipe, _loader_states(checkpoint)), None):
            _reopen_epoch(checkpoint["loops"]["fit_loop"], state["epoch"])
        _forget_loaders(trainer)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.ckpt_path:  # `configure_optimizers` has run by now, and with most strategies after the load
            _forget_loaders(trainer)


def _loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    states: list[Any] = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
    return states


def _is_of_pipe(state: Any) -> bool:
    return isinstance(state, dict) and "order_version" in state


def _differs_by_rank(state: Any) -> bool:
    return _is_of_pipe(state) and "steps" in state


def _reopen_epoch(loop: dict[str, Any], data_epoch: int) -> None:
    """Lightning counts an epoch as over when a run stops within it. Have the counts say that it is under way."""
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] or not epochs["ready"] == epochs["started"] > 0:
        return
    within_step = batches["current"]["completed"] < batches["current"]["processed"]
    after_fit = len(set(epochs.values())) == 1 and not within_step and data_epoch != epochs["completed"]
    epoch = epochs["completed"] - after_fit
    for counts in loop["epoch_progress"].values():
        counts.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)


def _forget_loaders(trainer: Any) -> None:
    """Lightning loads the loaders' states only as it sets them up, which it does not do twice."""
    trainer.fit_loop._combined_loader = None
