"""`Topology`: a rank's coordinates in a job, and how they are detected."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

from ..core.errors import LoaderError, check_int
from . import launcher

SMP_MODULE = "smdistributed.modelparallel.torch"

_AXES = ("data", "pipeline", "context", "tensor")  # slowest first
_MESH_NAMES = {
    "data": ("data", "dp", "ddp", "fsdp", "replicate", "shard", "dp_replicate", "dp_shard", "batch", "data_parallel"),
    "pipeline": ("pipeline", "pp", "pipe", "stage", "pipeline_parallel"),
    "context": ("context", "cp", "sequence", "sp", "context_parallel"),
    "tensor": ("tensor", "tp", "tensor_parallel"),
}
_DERIVED: Any = None

Names = str | Sequence[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Topology:
    """Where a rank stands in a job. Ranks with one `data_rank` get the same rows, and all others get different ones.

    `rank` and `world_size` default to those of a grid with the axes data, pipeline, context and tensor, in that order.

    >>> Topology(data_rank=1, data_size=2, pipeline_size=2).rank
    2
    """

    data_rank: int = 0
    data_size: int = 1
    pipeline_rank: int = 0
    pipeline_size: int = 1
    tensor_rank: int = 0
    tensor_size: int = 1
    context_rank: int = 0
    context_size: int = 1
    rank: int = _DERIVED
    world_size: int = _DERIVED
    local_rank: int = 0

    _inherited: ClassVar[Topology | None] = None
    _registered: ClassVar[Topology | None] = None

    def __post_init__(self) -> None:
        rank, world_size = 0, 1
        for axis in _AXES:
            index, size = self._settle(f"{axis}_rank", f"{axis}_size")
            rank, world_size = rank * size + index, world_size * size
        self._settle("rank", "world_size", rank, world_size)
        vars(self)["local_rank"] = check_int("local_rank", self.local_rank)

    def _settle(self, index_name: str, size_name: str, index: Any = None, size: Any = None) -> tuple[int, int]:
        """Check a rank against its size, and store both as plain integers. `index` and `size` stand in for None."""
        fields = vars(self)  # the class is frozen
        index = check_int(index_name, index if fields[index_name] is None else fields[index_name])
        size = check_int(size_name, size if fields[size_name] is None else fields[size_name], 1)
        if index >= size:
            raise ValueError(f"{index_name} must be less than {size_name}, which is {size}, not {index}")
        fields[index_name], fields[size_name] = index, size
        return index, size

    @classmethod
    def current(cls) -> Topology:
        """This process's topology, looked up afresh and without communication.

        The first that answers decides: SageMaker's library or `torch_loaders.smp`, what was given to `register`,
        `torch.distributed`, JAX's processes, the launcher's environment. With none of them, the process is alone.
        """
        return (
            cls._inherited
            or _from_smp()
            or _from_smp_v2()
            or cls._registered
            or _from_torch()
            or _from_jax()
            or _from_launcher()
            or _ALONE
        )

    @classmethod
    def register(cls, topology: Any) -> None:
        """Make a `DeviceMesh` or a `Topology` what `current()` answers. None undoes it."""
        Topology._registered = topology if isinstance(topology, Topology | None) else cls.from_mesh(topology)

    @classmethod
    def inherit(cls, topology: Topology | None) -> None:
        """Pin the answer of `current()` to a parent's, in a worker process. None undoes it."""
        Topology._inherited = topology

    @classmethod
    def from_mesh(
        cls, mesh: Any, *, data: Names = (), pipeline: Names = (), tensor: Names = (), context: Names = ()
    ) -> Topology:
        """This rank's place in a `DeviceMesh`.

        Usual dimension names such as "dp", "dp_shard", "pp", "tp" and "cp" are understood. The keywords give the role
        of any other: `from_mesh(mesh, data=("hosts", "ep"))`. Dimensions with one role combine in the mesh's order.
        "sp" counts as context, with a warning unless its role is given.
        """
        if not hasattr(mesh, "get_coordinate"):
            raise TypeError(f"expected a DeviceMesh or a Topology, not {mesh!r}")
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"rank {mesh.get_rank()} is no part of {mesh!r}")
        if mesh.mesh_dim_names is None and mesh.ndim > 1:
            raise ValueError("the mesh's dimensions need names: give mesh_dim_names, such as ('pp', 'dp')")
        given = {"data": data, "pipeline": pipeline, "tensor": tensor, "context": context}
        fields: dict[str, int] = {}
        axes = _roles(mesh.mesh_dim_names or ("data",), given)
        _warn_of_sp(mesh, given)
        for axis, index, size in zip(axes, coordinate, mesh.shape, strict=True):
            fields[f"{axis}_rank"] = fields.get(f"{axis}_rank", 0) * size + index
            fields[f"{axis}_size"] = fields.get(f"{axis}_size", 1) * size
        process = _from_torch() or _ALONE
        return cls(**fields, rank=process.rank, world_size=process.world_size, local_rank=process.local_rank)


_ALONE = Topology()


def _roles(names: Sequence[str], given: dict[str, Names]) -> list[str]:
    """The axis that each dimension of a mesh belongs to."""
    chosen: dict[str, str] = {}
    for axis, dimensions in given.items():
        for name in [dimensions] if isinstance(dimensions, str) else dimensions:
            if name not in names:
                raise ValueError(f"{axis}={name!r} is no dimension of the mesh, which has {list(names)}")
            if chosen.setdefault(name, axis) != axis:
                raise ValueError(f"the mesh dimension {name!r} is given as both {chosen[name]} and {axis}")
    usual = {name: axis for axis, aliases in _MESH_NAMES.items() for name in aliases}
    for name in names:
        if name not in chosen and name.lower() not in usual:
            raise ValueError(
                f"cannot tell whether ranks along the mesh dimension {name!r} share their rows: name its role, "
                f"as in Topology.from_mesh(mesh, data={name!r}), or with pipeline=, tensor= or context="
            )
    return [chosen.get(name) or usual[name.lower()] for name in names]


def _warn_of_sp(mesh: Any, given: dict[str, Names]) -> None:
    named = {name for names in given.values() for name in ([names] if isinstance(names, str) else names)}
    for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False):
        if name.lower() == "sp" and name not in named and size > 1:
            warnings.warn(
                f"ranks along the mesh dimension {name!r} get the same rows, but frameworks differ in what it means. "
                f"If they split each row, say Topology.from_mesh(mesh, context={name!r}). If each brings its own "
                f"batch, as with DeepSpeed's Ulysses under accelerate, say data={name!r}, or rows are trained on twice",
                stacklevel=3,
            )


def active_smp() -> Any:
    """SageMaker's model-parallel library if it is initialised, else the shim if that is, else None."""
    for name in (SMP_MODULE, "torch_loaders.smp"):
        module = sys.modules.get(name)
        if module is not None and hasattr(module, "is_initialized") and module.is_initialized():
            return module
    return None


def _from_smp() -> Topology | None:
    smp = active_smp()
    if smp is None:
        return None
    shared = smp.state.cfg.prescaled_batch  # only then do tensor peers read the same rows
    return Topology(
        data_rank=smp.rdp_rank() if shared else smp.dp_rank(),
        data_size=smp.rdp_size() if shared else smp.dp_size(),
        pipeline_rank=smp.pp_rank(),
        pipeline_size=smp.pp_size(),
        tensor_rank=smp.tp_rank(),
        tensor_size=smp.tp_size(),
        rank=smp.rank(),
        world_size=smp.size(),
        local_rank=smp.local_rank(),
    )


def _from_smp_v2() -> Topology | None:
    """The library's second version has no stages, and keeps tensor and context peers on neighbouring ranks."""
    state: Any = getattr(sys.modules.get("torch.sagemaker"), "state", None)
    if getattr(state, "tp_rank", None) is None or (process := _from_torch()) is None:
        return None
    tensor_size, context_size = getattr(state, "tp_size", None) or 1, getattr(state, "cp_size", None) or 1
    return dataclasses.replace(
        process,
        data_rank=process.rank // (tensor_size * context_size),
        data_size=process.world_size // (tensor_size * context_size),
        tensor_rank=state.tp_rank,
        tensor_size=tensor_size,
        context_rank=getattr(state, "cp_rank", None) or 0,
        context_size=context_size,
    )


def _from_torch() -> Topology | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    return _data_parallel(dist.get_rank(), dist.get_world_size())


def _from_jax() -> Topology | None:
    # `jax.process_count()` starts JAX's backend, after which a fork can hang, so ask only one that already runs.
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is not None and getattr(bridge, "_backends", None):
        rank, size = bridge.process_index(), bridge.process_count()
    else:
        state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
        rank, size = getattr(state, "process_id", 0), getattr(state, "num_processes", None) or 1
    return _data_parallel(rank, size) if size > 1 else None


def _from_launcher() -> Topology | None:
    launch = launcher.from_environment()
    return None if launch is None else _data_parallel(launch.rank, launch.world_size)


def _data_parallel(rank: int, world_size: int) -> Topology:
    local_rank = rank  # with no word from a launcher, assume one host
    with contextlib.suppress(LoaderError):  # an incomplete environment does no harm once the rank is known
        launch = launcher.from_environment()
        if launch is not None and launch.world_size == world_size and launch.local_rank is not None:
            local_rank = launch.local_rank
    return Topology(data_rank=rank, data_size=world_size, local_rank=local_rank)
