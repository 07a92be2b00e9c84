"""Ranks telling one another what they found, or the error that they met, so that none is left waiting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from ..core.errors import LoaderError, WorkerError
from . import messages
from .failure import Failure
from .topology import Topology, active_smp


def exchange(what: str, find: Callable[[], Any]) -> list[Any]:
    """Call `find` on every rank and return all results, in rank order. An error on any rank is raised on all.

    It waits as long as the slowest rank lives. `what` names the user's call, for messages.
    """
    if get_worker_info() is not None:
        raise LoaderError(f"{what} communicates with other ranks: call it in the main process, not in a worker")
    smp = active_smp()
    if smp is None and not (dist.is_available() and dist.is_initialized()):
        if (size := Topology.current().world_size) > 1:
            raise LoaderError(
                f"{what} must reach the {size} ranks of this job: "
                "call torch.distributed.init_process_group() or smp.init() first"
            )
        return [find()]
    if smp is None:
        messages.connect()  # now, while the ranks are together

    def allgather(value: Any) -> list[Any]:
        try:
            return messages.allgather(value) if smp is None else smp.allgather(value, smp.WORLD)
        except RuntimeError as error:
            raise WorkerError(f"{what} lost another rank, whose own output says why: {error}") from error

    try:
        found = find()
    except Exception as error:
        allgather(Failure(error, dist.get_rank() if smp is None else smp.rank()))
        raise
    results = allgather(found)
    for result in results:
        if isinstance(result, Failure):
            raise result.error
    return results
