"""What the program that started this process says about the job, before any library is initialised."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from typing import Any, NamedTuple

from ..core.errors import DataError, LoaderError

# The variables for rank, world size and local rank. A launcher that can run inside another comes before it.
# SLURM's size is the step's: a batch script sees SLURM_NTASKS too, but is one process until it calls srun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_REMEDY = "initialise torch.distributed first, or give shard() its rank and world_size"


class Launch(NamedTuple):
    rank: int
    world_size: int
    local_rank: int | None = None


def from_environment() -> Launch | None:
    """This process's place in the job, or None without a launcher. An incomplete answer is an error."""
    incomplete = None
    for rank_name, size_name, local_name in _LAUNCHERS:
        rank, size, local_rank = _number(rank_name), _number(size_name), _number(local_name)
        if rank is not None and size is not None:
            if rank >= size:
                raise LoaderError(f"the environment has {rank_name}={rank} but {size_name}={size}")
            if size > 1 or not incomplete:
                return Launch(rank, size, local_rank)
        elif incomplete is None and (rank or local_rank or (size or 1) > 1):
            given, missing = (size_name, rank_name) if size else (rank_name if rank else local_name, size_name)
            incomplete = f"{given}={os.environ[given]} says that this job has several ranks, but {missing} is not set"
    if incomplete:
        raise LoaderError(f"{incomplete}: {_REMEDY}")
    return _sagemaker_launch()


def host_name() -> str:
    """Equal on the ranks of one host. SM_CURRENT_HOST alone would not do: mpirun hands the first host's to all."""
    return " ".join([socket.gethostname(), *(os.environ.get(name, "") for name in ("SM_CURRENT_HOST", "GROUP_RANK"))])


def sagemaker_hosts() -> list[str]:
    """The hosts of a SageMaker job, in SageMaker's order; none outside one."""
    return json_setting("SM_HOSTS", list, "a JSON list of host names")


def json_setting(name: str, kind: type, expected: str) -> Any:
    """The list or dict, as `kind` says, in an environment variable; an empty one if that is not set."""
    text = os.environ.get(name)
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text) if text else kind(), kind):
            return value
    raise DataError(f"{name} must be {expected}, not {text!r}")


def _sagemaker_launch() -> Launch | None:
    """With no distribution chosen, SageMaker runs the script once on each host."""
    hosts = sagemaker_hosts()
    if len(hosts) < 2:
        return None
    host = os.environ.get("SM_CURRENT_HOST")
    if host not in hosts:
        raise LoaderError(f"SM_CURRENT_HOST is {host!r}, which is not among SM_HOSTS {hosts}: {_REMEDY}")
    return Launch(hosts.index(host), len(hosts), 0)


def _number(name: str) -> int | None:
    """A variable's value. Empty and -1 are how scripts say "not distributed"."""
    text = os.environ.get(name, "").strip()
    if text in ("", "-1"):
        return None
    if not text.isdecimal():
        raise LoaderError(f"the environment variable {name} must be a whole number, not {text!r}")
    return int(text)
