"""A running job as SageMaker's model-parallel library sees it: its groups, and messages within them."""

from __future__ import annotations

import enum
import os
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ..core.errors import check_int, is_at_least
from ..distributed import launcher, messages
from .smp_config import groups_of_ranks

_DEFAULT_PORT = 29760
_joined_here: weakref.WeakSet[Any] = weakref.WeakSet()  # the worlds that are ours to end, and not the script's


class CommGroup(enum.Enum):
    WORLD = 0
    PP_GROUP = 1
    TP_GROUP = 2
    RDP_GROUP = 3
    DP_GROUP = 4
    MP_GROUP = 5


class RankType(enum.Enum):
    WORLD_RANK = 0
    PP_RANK = 1
    TP_RANK = 2
    RDP_RANK = 3
    DP_RANK = 4
    MP_RANK = 5


_AXES = dict(zip(CommGroup, ("DPT", "P", "T", "D", "DT", "PT"), strict=True))
"""The axes of the grid of ranks along which each kind of group extends."""


class Job:
    """Building one is collective. It joins `torch.distributed`, unless the script already has."""

    def __init__(self, config: Any) -> None:
        joined = launcher.Launch(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None
        launch = joined or launcher.from_environment() or launcher.Launch(0, 1)
        self.rank = launch.rank
        self.groups = {kind: groups_of_ranks(config, launch.world_size, axes) for kind, axes in _AXES.items()}
        if len(self.groups[CommGroup.DP_GROUP][0]) > 1 and not (config.ddp or getattr(config, "horovod", False)):
            warnings.warn("SageMaker's library needs ddp=True for tensor or data parallelism", stacklevel=3)
        if not joined:
            _join(launch, config.ddp_port)
            _joined_here.add(dist.group.WORLD)
        self.world = dist.group.WORLD
        hosts = messages.allgather(launcher.host_name())
        self.local_rank, self.local_size = hosts[: self.rank].count(hosts[self.rank]), hosts.count(hosts[self.rank])
        if torch.cuda.is_available():  # a launcher may show each rank only its own GPU
            torch.cuda.set_device(self.local_rank % torch.cuda.device_count())
        self.members: dict[CommGroup, list[int]] = {}
        self.process_groups: dict[CommGroup, Any] = {}
        made: dict[tuple[int, ...], Any] = {tuple(range(launch.world_size)): self.world}
        for kind, groups in self.groups.items():
            for ranks in groups:
                if tuple(ranks) not in made:
                    made[tuple(ranks)] = dist.new_group(ranks)
                if self.rank in ranks:
                    self.members[kind], self.process_groups[kind] = ranks, made[tuple(ranks)]

    @property
    def alive(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self.world

    def end(self) -> None:
        """Destroy the process groups that `init` made. It waits for no other rank."""
        if self.world in _joined_here:
            dist.destroy_process_group()
            return
        for group in dict.fromkeys(self.process_groups.values()):
            if group is not self.world:
                dist.destroy_process_group(group)

    def group(self, group: CommGroup) -> list[int]:
        if not isinstance(group, CommGroup):
            raise TypeError(f"expected a group such as smp.PP_GROUP, not {group!r}")
        return self.members[group]

    def others(self, group: CommGroup) -> list[int]:
        return [rank for rank in self.group(group) if rank != self.rank]

    def member(self, group: CommGroup, index: int) -> int:
        members = self.group(group)
        if check_int("the rank", index) >= len(members):
            raise ValueError(f"there is no rank {index} in {group.name}, which has {len(members)}")
        return members[index]

    def peer(self, index: int, rank_type: RankType) -> int:
        """The global rank of the other end of a message."""
        if not isinstance(rank_type, RankType):
            raise TypeError(f"expected a rank type such as smp.RankType.PP_RANK, not {rank_type!r}")
        rank = self.member(CommGroup(rank_type.value), index)
        if rank == self.rank:
            raise ValueError(f"{rank_type.name} {index} is this rank, which would wait for itself for ever")
        return rank

    def select(self, **indices: int | None) -> list[int]:
        """The ranks with the given `pp_rank`, `dp_rank` and so on, where None means this rank's."""
        chosen = set(self.members[CommGroup.WORLD])
        for name, given in indices.items():
            kind = CommGroup(RankType[name.upper()].value)
            index = self.members[kind].index(self.rank) if given is None else check_int(name, given)
            if index >= len(self.members[kind]):
                raise ValueError(f"{name} must be less than {len(self.members[kind])}, not {index}")
            chosen &= {ranks[index] for ranks in self.groups[kind]}
        return sorted(chosen)

    def collect(self, value: Any, group: CommGroup) -> list[Any]:
        """One message from each other member, with `value` in this rank's place."""
        return [value if rank == self.rank else messages.receive(rank) for rank in self.group(group)]


def _backend() -> str | None:
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return "gloo"
    return "cpu:gloo,cuda:nccl" if is_at_least("torch", "2.1") else None  # torch 2.0 has only this name for the pair


def _join(launch: launcher.Launch, port: int | None) -> None:
    backend = _backend()
    if launch.world_size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun already serves the rendezvous, on a port of its choice
        address = "env://"
    else:
        hosts = launcher.sagemaker_hosts()
        host = os.environ.get("MASTER_ADDR") or (hosts[0] if len(hosts) > 1 else "127.0.0.1")
        address = f"tcp://{host}:{port or os.environ.get('MASTER_PORT') or _DEFAULT_PORT}"
    dist.init_process_group(backend, address, rank=launch.rank, world_size=launch.world_size)
