"""Whether this process is a worker: one of ours or of a plain DataLoader, both of which `get_worker_info` knows."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from torch.utils.data import Dataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from ..core.errors import LoaderError
from ..core.state.cursor import Worker
from ..core.stream import Lane
from ..distributed.topology import Topology

_topology_at_fork: Topology | None = None


def topology_for_workers() -> Topology | None:
    try:
        return Topology.current()
    except (LoaderError, ValueError):
        return None  # a worker that needs it will meet the same error, and can raise it


def current_worker(parent_topology: Topology | None = None) -> Worker | None:
    """The worker that this process is, which from now on has its parent's topology; None in any other process."""
    if (info := get_worker_info()) is None:
        return None
    if topology := _topology_at_fork or parent_topology:
        Topology.inherit(topology)
    return Worker(Lane(info.id, info.num_workers), info.seed - info.id)


def become_worker(lane: Lane, seed: int) -> None:
    """Make `get_worker_info()` answer in this process as it would in a DataLoader's worker."""
    info = torch_worker.WorkerInfo(id=lane.number, num_workers=lane.total, seed=seed, dataset=Dataset())
    torch_worker._worker_info = info


def is_first_process() -> bool:
    """Whether this is the one process of a job that should print."""
    info, topology = get_worker_info(), topology_for_workers()
    return (info is None or info.id == 0) and (topology is None or topology.rank == 0)


@contextlib.contextmanager
def outside_worker() -> Iterator[None]:
    """Hide the worker from foreign code, which might divide rows among workers that we then divide again."""
    info, torch_worker._worker_info = torch_worker._worker_info, None
    try:
        yield
    finally:
        if info is not None:
            torch_worker._worker_info = info


def _note_topology() -> None:
    global _topology_at_fork
    _topology_at_fork = topology_for_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_topology)
