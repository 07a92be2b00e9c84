"""The configuration of SageMaker's model-parallel library, and the grid of ranks that it describes."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
import types
from collections.abc import Mapping
from typing import Any

from ..core.errors import check_choice, check_int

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
    settings = {**_DEFAULTS, **_without_alias(config or {}), **_without_alias(_from_environment())}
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


def _from_environment() -> dict[str, Any]:
    text = os.environ.get("SM_HP_MP_PARAMETERS") or "{}"
    try:
        settings = json.loads(text)
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise ValueError(f"SM_HP_MP_PARAMETERS must be a JSON object, not {text!r}")
    return settings


def _without_alias(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(config)
    if "partitions" in settings:
        partitions = settings.pop("partitions")
        if settings.setdefault("pipeline_parallel_degree", partitions) != partitions:
            raise ValueError("'partitions' and 'pipeline_parallel_degree' are one setting, but have different values")
    return settings


@dataclasses.dataclass(frozen=True)
class Grid:
    """Ranks as mixed-radix numbers, with a digit each for D (reduced data), P (pipeline) and T (tensor).

    A kind of group is named by the letters that vary within it: "DT" is the library's data-parallel group.
    """

    sizes: dict[str, int]  # slowest digit first

    @classmethod
    def of(cls, config: Any, world_size: int) -> Grid:
        stages, shards = config.pipeline_parallel_degree, config.tensor_parallel_degree
        if world_size % (stages * shards):
            raise ValueError(
                f"pipeline_parallel_degree {stages} times tensor_parallel_degree {shards} must divide the number of "
                f"processes, which is {world_size}: try torchrun --nproc-per-node {stages * shards}"
            )
        sizes = {"D": world_size // (stages * shards), "P": stages, "T": shards}
        return cls({letter: sizes[letter] for letter in _STRATEGIES[config.placement_strategy]})

    def size(self, letters: str) -> int:
        return self.place(0, letters)[1]

    def index(self, rank: int, letters: str) -> int:
        """Where `rank` stands in its group of that kind."""
        return self.place(rank, letters)[0]

    def place(self, rank: int, letters: str) -> tuple[int, int]:
        index, size = 0, 1
        for letter, radix in reversed(self.sizes.items()):
            rank, digit = divmod(rank, radix)
            if letter in letters:
                index, size = index + digit * size, size * radix
        return index, size

    def select(self, indices: Mapping[str, int]) -> list[int]:
        """The ranks, ascending, that have the given index in each given kind of group."""
        ranks = range(self.size("DPT"))
        return [rank for rank in ranks if all(self.index(rank, kind) == index for kind, index in indices.items())]

    def groups(self, letters: str) -> list[list[int]]:
        """All groups of that kind."""
        fixed = "".join(set("DPT") - set(letters))
        groups: list[list[int]] = [[] for _ in range(self.size(fixed))]
        for rank in range(self.size("DPT")):
            groups[self.index(rank, fixed)].append(rank)
        return groups
