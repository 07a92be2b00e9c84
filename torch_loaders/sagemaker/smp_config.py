"""The configuration of SageMaker's model-parallel library, and the grid of ranks that it describes."""

from __future__ import annotations

import difflib
import math
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.errors import check_choice, check_int
from ..distributed.launcher import json_setting

_STRATEGIES = {"cluster": "DPT", "spread": "TPD", **{name: name for name in ("DPT", "DTP", "PDT", "PTD", "TDP", "TPD")}}
_DEFAULTS = {
    "pipeline_parallel_degree": 1,
    "tensor_parallel_degree": 1,
    "microbatches": 1,
    "placement_strategy": "cluster",
    "prescaled_batch": False,
    "ddp": False,
    "ddp_port": None,
}
# Settings of the model and the optimiser: accepted, and of no effect here.
_MODEL_KEYS = """
    activation_loading_horizon active_microbatches auto_partition bf16 checkpoint_attentions contiguous
    ddp_dist_backend default_partition delayed_parameter_initialization deterministic_server fast_mode fp16
    fp16_params herring horovod load_partition match_weights memory_weight offload_activations optimize
    partition_file pipeline shard_optimizer_state sharded_data_parallel_degree skip_tracing static_mode
    task_level_activation_loading_horizon tensor_parallel_seed
"""
_MODEL_PREFIXES = ("_", "sdp_")


def read_config(config: Mapping[str, Any] | None) -> types.SimpleNamespace:
    """The defaults, overridden by `config`, overridden by the JSON in `SM_HP_MP_PARAMETERS`."""
    if not isinstance(config, Mapping | None):
        raise TypeError(f"the config must be a dict, not {config!r}")
    overrides = json_setting("SM_HP_MP_PARAMETERS", dict, "a JSON object")
    settings = {**_DEFAULTS, **_without_alias(config or {}), **_without_alias(overrides)}
    known = [*_DEFAULTS, *_MODEL_KEYS.split()]
    for key in map(str, settings):
        if key not in known and not key.startswith(_MODEL_PREFIXES):
            hint = "".join(f": did you mean {name!r}?" for name in difflib.get_close_matches(key, known, 1))
            raise ValueError(f"unknown config key {key!r}{hint}")
    for key in ("pipeline_parallel_degree", "tensor_parallel_degree", "microbatches"):
        check_int(key, settings[key], 1)
    for key in ("prescaled_batch", "ddp"):
        check_choice(key, settings[key], (False, True))
    check_choice("placement_strategy", settings["placement_strategy"], _STRATEGIES)
    return types.SimpleNamespace(**settings)


def _without_alias(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(config)
    if "partitions" in settings:
        partitions = settings.pop("partitions")
        if settings.setdefault("pipeline_parallel_degree", partitions) != partitions:
            raise ValueError("'partitions' and 'pipeline_parallel_degree' are one setting, but have different values")
    return settings


def groups_of_ranks(config: Any, world_size: int, letters: str) -> list[list[int]]:
    """All groups of one kind, each in ascending order.

    The ranks form a grid with the axes D (reduced data), P (pipeline) and T (tensor), in the placement strategy's
    order. `letters` are the axes along which a group extends: "DT" is the library's data-parallel group.
    """
    stages, shards = config.pipeline_parallel_degree, config.tensor_parallel_degree
    if world_size % (stages * shards):
        raise ValueError(
            f"pipeline_parallel_degree {stages} times tensor_parallel_degree {shards} must divide the number of "
            f"processes, which is {world_size}: try torchrun --nproc-per-node {stages * shards}"
        )
    sizes = {"D": world_size // (stages * shards), "P": stages, "T": shards}
    axes = _STRATEGIES[config.placement_strategy]
    grid = np.arange(world_size).reshape([sizes[axis] for axis in axes])
    own_axes_last = np.argsort([axis in letters for axis in axes], kind="stable")
    return grid.transpose(own_axes_last).reshape(-1, math.prod(sizes[axis] for axis in letters)).tolist()
