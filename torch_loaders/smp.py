"""The ranks, groups and messages of SageMaker's model-parallel library (version 1), over `torch.distributed`.

Data code written for `smdistributed.modelparallel.torch` runs anywhere with it, even unchanged:

    torchrun --nproc-per-node 4 -m torch_loaders.smp train.py --its --arguments

The job has size = pp * tp * rdp ranks, with dp = tp * rdp and mp = pp * tp. Once the real library is initialised,
these functions pass their calls on to it.
"""

from __future__ import annotations

import functools
import os
import runpy
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from .core.errors import LoaderError
from .distributed import messages
from .distributed.topology import SMP_MODULE
from .sagemaker import smp_alias
from .sagemaker.smp_config import read_config
from .sagemaker.smp_job import CommGroup, Job, RankType

WORLD, PP_GROUP, TP_GROUP, RDP_GROUP, DP_GROUP, MP_GROUP = CommGroup

_MODEL_SIDE = """
    DistributedModel DistributedOptimizer StepOutput amp checkpoint delay_param_initialization is_tracing load
    model_creation nn partition resume_from_checkpoint save save_checkpoint set_activation_checkpointing set_partition
    set_tensor_parallelism step tensor_parallelism tp_register tp_register_with_module
"""

state = types.SimpleNamespace(cfg=None)
"""After `init`, `state.cfg` has the settings as attributes."""

_current: Job | None = None
_F = TypeVar("_F", bound=Callable[..., Any])


def __getattr__(name: str) -> Any:
    if name in _MODEL_SIDE.split():
        raise NotImplementedError(f"smp.{name} {smp_alias.NO_MODELS}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def install() -> bool:
    """Make `import smdistributed.modelparallel.torch` give this module. False if the real library is there."""
    return smp_alias.alias(sys.modules[__name__])


def init(config: Mapping[str, Any] | None = None) -> None:
    """Join the job, and make the GPU of `local_rank()` the current one. Every rank calls it.

    The JSON in `SM_HP_MP_PARAMETERS` overrides `config`.
    """
    global _current
    if _real() is None:
        settings = read_config(config)
        _current, state.cfg = Job(settings), settings


def is_initialized() -> bool:
    return _real() is not None or (_current is not None and _current.alive)


def _real() -> Any:
    module: Any = sys.modules.get(SMP_MODULE)
    foreign = module is not sys.modules[__name__] and hasattr(module, "is_initialized")
    return module if foreign and module.is_initialized() else None


def _job() -> Job:
    if _current is None or not _current.alive:
        raise LoaderError("the model-parallel library is not initialised: call smp.init() first")
    return _current


def _unless_real(function: _F, name: str | None = None) -> _F:
    """`function`, or the real library's of that name while it is in charge."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if (real := _real()) is None:
            return function(*args, **keywords)

        def theirs(value: Any) -> Any:
            ours = isinstance(value, CommGroup | RankType)
            return getattr(real, type(value).__name__)[value.name] if ours else value

        return getattr(real, call.__name__)(*map(theirs, args), **{k: theirs(v) for k, v in keywords.items()})

    call.__name__ = call.__qualname__ = name or function.__name__
    return cast(_F, call)


def _functions_of(group: CommGroup) -> tuple[Callable[[], Any], ...]:
    """For the caller's group of that kind: its place there, the size, torch's process group, and a barrier."""
    prefix = group.name.removesuffix("_GROUP").lower()
    return (
        _unless_real(lambda: _job().group(group).index(_job().rank), f"{prefix}_rank"),
        _unless_real(lambda: len(_job().group(group)) if is_initialized() else 1, f"{prefix}_size"),
        _unless_real(lambda: _job().process_groups[group], f"get_{prefix}_process_group"),
        _unless_real(lambda: barrier(group), f"{prefix}_barrier"),
    )


rank, size = _unless_real(lambda: _job().rank, "rank"), _unless_real(lambda: len(_job().group(WORLD)), "size")
local_rank = _unless_real(lambda: _job().local_rank, "local_rank")
local_size = _unless_real(lambda: _job().local_size, "local_size")
get_world_process_group = _unless_real(lambda: _job().world, "get_world_process_group")
pp_rank, pp_size, get_pp_process_group, pp_barrier = _functions_of(PP_GROUP)
tp_rank, tp_size, get_tp_process_group, tp_barrier = _functions_of(TP_GROUP)
rdp_rank, rdp_size, get_rdp_process_group, rdp_barrier = _functions_of(RDP_GROUP)
dp_rank, dp_size, get_dp_process_group, dp_barrier = _functions_of(DP_GROUP)
mp_rank, mp_size, get_mp_process_group, mp_barrier = _functions_of(MP_GROUP)


@_unless_real
def shutdown() -> None:
    """Leave the job, if this process is in one. A `torch.distributed` that the script itself initialised stays."""
    global _current
    job, _current, state.cfg = _current, None, None
    if job is not None and job.alive:
        job.end()


@_unless_real
def num_microbatches() -> int:
    _job()
    return state.cfg.microbatches


@_unless_real
def get_pp_group(dp_rank: int | None = None) -> list[int]:
    """The global ranks, ascending, of a pipeline. Here and in the other groups, None means the caller's."""
    return _job().select(dp_rank=dp_rank)


@_unless_real
def get_dp_group(pp_rank: int | None = None) -> list[int]:
    return _job().select(pp_rank=pp_rank)


@_unless_real
def get_mp_group(rdp_rank: int | None = None) -> list[int]:
    return _job().select(rdp_rank=rdp_rank)


@_unless_real
def get_tp_group(pp_rank: int | None = None, rdp_rank: int | None = None) -> list[int]:
    return _job().select(pp_rank=pp_rank, rdp_rank=rdp_rank)


@_unless_real
def get_rdp_group(pp_rank: int | None = None, tp_rank: int | None = None) -> list[int]:
    return _job().select(pp_rank=pp_rank, tp_rank=tp_rank)


@_unless_real
def send(obj: Any, dest_rank: int, rank_type: RankType) -> None:
    """Block until `dest_rank`, counted within the caller's group of that type, has called `recv_from`."""
    messages.wait(messages.post(obj, [_job().peer(dest_rank, rank_type)]))


@_unless_real
def broadcast(obj: Any, group: CommGroup) -> None:
    """Send to every other member of `group`. Only the sender calls this; the others call `recv_from`."""
    messages.wait(messages.post(obj, _job().others(group)))


@_unless_real
def recv_from(src_rank: int, rank_type: RankType) -> Any:
    """The next object that `src_rank` sends or broadcasts to this rank, through whichever group."""
    return messages.receive(_job().peer(src_rank, rank_type))


@_unless_real
def allgather(obj: Any, group: CommGroup) -> list[Any]:
    """Every member's object, in the group's order."""
    sends = messages.post(obj, _job().others(group))
    objects = _job().collect(obj, group)
    messages.wait(sends)
    return objects


@_unless_real
def gather(obj: Any, group: CommGroup, rank: int = 0) -> list[Any]:
    """Every member's object on member `rank`, and an empty list on the others."""
    root = _job().member(group, rank)
    if root == _job().rank:
        return _job().collect(obj, group)
    messages.wait(messages.post(obj, [root]))
    return []


@_unless_real
def barrier(group: CommGroup = WORLD) -> None:
    """Block until every member of `group` has called it."""
    allgather(None, group)


def _run_script(arguments: list[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        sys.exit("usage: python -m torch_loaders.smp SCRIPT [ARGUMENT ...]")
    install()
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    from . import smp

    smp._run_script(sys.argv[1:])
