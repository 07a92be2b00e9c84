"""Python objects between ranks, over a gloo group of our own that waits as long as a peer lives.

The job's own group would time out while one rank builds a cache, and may hold only GPU tensors.
"""

from __future__ import annotations

import datetime
import os
import pickle
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from ..core.errors import LoaderError, WorkerError
from .failure import Failure
from .topology import Topology, active_smp

_PATIENCE = datetime.timedelta(days=7)  # a peer that dies closes its sockets, which ends any wait at once
_SIZE_TAG, _BODY_TAG = 0, 1

_groups: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()


def connect() -> Any:
    """The group of all ranks. The first call after `init_process_group` is collective."""
    world = dist.group.WORLD
    if world not in _groups:
        _groups[world] = dist.new_group(backend="gloo", timeout=_PATIENCE), os.getpid()
    group, owner = _groups[world]
    if owner != os.getpid():
        raise LoaderError("ranks can communicate only from their main process, not from a worker or a process pool")
    return group


def post(value: Any, ranks: Iterable[int]) -> list[Any]:
    """Start sending `value` to each rank, and return what to `wait` for. One pair's messages arrive in order."""
    body = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    parts = ((torch.tensor([len(body)]), _SIZE_TAG), (body, _BODY_TAG))
    return [dist.isend(part, rank, connect(), tag) for rank in ranks for part, tag in parts]


def wait(sends: list[Any]) -> None:
    """Block until the receivers have taken what was posted."""
    for send in sends:
        send.wait()


def receive(rank: int) -> Any:
    size = torch.zeros(1, dtype=torch.int64)
    dist.recv(size, rank, connect(), _SIZE_TAG)
    body = torch.empty(int(size), dtype=torch.uint8)
    dist.recv(body, rank, connect(), _BODY_TAG)
    return pickle.loads(body.numpy().data)


def allgather(value: Any) -> list[Any]:
    """Every rank's value, in rank order."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, connect())
    return values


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
        connect()  # now, while the ranks are together

    def tell_all(value: Any) -> list[Any]:
        try:
            return allgather(value) if smp is None else smp.allgather(value, smp.WORLD)
        except RuntimeError as error:
            raise WorkerError(f"{what} lost another rank, whose own output says why: {error}") from error

    try:
        found = find()
    except Exception as error:
        tell_all(Failure(error, dist.get_rank() if smp is None else smp.rank()))
        raise
    results = tell_all(found)
    for result in results:
        if isinstance(result, Failure):
            raise result.error
    return results
