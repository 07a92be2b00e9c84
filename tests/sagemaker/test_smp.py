import importlib
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.ranks import free_port, run_ranks
from torch_loaders import smp
from torch_loaders.core.errors import LoaderError
from torch_loaders.distributed.topology import Topology
from torch_loaders.sagemaker.smp_config import read_config
from torch_loaders.sagemaker.smp_job import _backend

AXES = ("pp", "tp", "rdp", "dp", "mp")
TABLES = {  # digit i belongs to global rank i, with all degrees 2
    "DPT": "00110011 01010101 00001111 01012323 01230123",
    "TPD": "00110011 00001111 01010101 01012323 00112233",
    "PDT": "00001111 01010101 00110011 01230123 01012323",
    "PTD": "00001111 00110011 01010101 01230123 00112233",
    "DTP": "01010101 00110011 00001111 00112233 01230123",
    "TDP": "01010101 00001111 00110011 00112233 01012323",
}
TABLES |= {"cluster": TABLES["DPT"], "spread": TABLES["TPD"]}


def _tables(rank):
    found = {}
    for strategy in TABLES:
        smp.init({"partitions": 2, "tensor_parallel_degree": 2, "ddp": True, "placement_strategy": strategy})
        found[strategy] = [getattr(smp, f"{axis}_rank")() for axis in AXES]
        assert [getattr(smp, f"{axis}_size")() for axis in AXES] == [2, 2, 2, 4, 4]
        for axis, index in zip(AXES, found[strategy], strict=True):
            members = getattr(smp, f"get_{axis}_group")()
            assert members == sorted(members) and members[index] == rank
            assert smp.allgather(rank, getattr(smp, f"{axis.upper()}_GROUP")) == members
            total = torch.tensor(rank)
            dist.all_reduce(total, group=getattr(smp, f"get_{axis}_process_group")())
            assert total == sum(members)
            getattr(smp, f"{axis}_barrier")()
    assert (smp.rank(), smp.size(), smp.local_rank(), smp.local_size()) == (rank, 8, rank % 4, 4)
    assert smp.get_world_process_group().size() == 8
    assert (smp.get_pp_group(dp_rank=2), smp.get_dp_group(pp_rank=1)) == ([4, 6], [2, 3, 6, 7])
    assert (smp.get_mp_group(1), smp.get_tp_group(1, 0), smp.get_rdp_group(0, 1)) == ([1, 3, 5, 7], [2, 6], [4, 5])
    return found


def test_rank_tables_and_groups_of_every_placement():
    results = run_ranks(_tables, 8, init=False, env=lambda rank: {"SM_CURRENT_HOST": f"algo-{rank // 4}"})
    for strategy, table in TABLES.items():
        columns = zip(*(result[strategy] for result in results), strict=True)
        assert " ".join("".join(map(str, column)) for column in columns) == table


def _messages(rank, folder):
    smp.init({"pipeline_parallel_degree": 4, "microbatches": 3, "fp16": True, "sdp_gradient_clipping": 1.0})
    assert (smp.pp_size(), smp.dp_size(), smp.num_microbatches()) == (2, 2, 3)  # the environment wins
    assert smp.get_pp_group() == [rank // 2 * 2, rank // 2 * 2 + 1]
    got = []
    if smp.pp_rank() == 0:
        assert smp.broadcast({"from": rank}, smp.PP_GROUP) is None
        assert (folder / f"receiving-{rank + 1}").exists(), "a send blocks until it is received"
        smp.broadcast("a group of one", smp.TP_GROUP)
        smp.send(b"x" * 3_000_000, 1, smp.RankType.PP_RANK)
        smp.send(None, rank + 1, smp.RankType.WORLD_RANK)
    else:
        time.sleep(0.3)
        (folder / f"receiving-{rank}").touch()
        got.append(smp.recv_from(rank - 1, smp.RankType.WORLD_RANK))  # matched by sender, not by group
        got.append(len(smp.recv_from(0, smp.RankType.PP_RANK)))
        got.append(smp.recv_from(0, smp.RankType.MP_RANK))
    got.append(smp.gather(rank, smp.DP_GROUP, rank=1))

    time.sleep(0.1 * rank)
    (folder / f"arrived-{rank}").touch()
    smp.barrier()
    assert len(list(folder.glob("arrived-*"))) == 4

    with pytest.raises(ValueError, match="wait for itself"):
        smp.recv_from(rank, smp.RankType.WORLD_RANK)
    with pytest.raises(ValueError, match="no rank 2 in PP_GROUP"):
        smp.send(0, 2, smp.RankType.PP_RANK)
    with pytest.raises(TypeError, match=r"smp\.PP_GROUP"):
        smp.broadcast(0, smp.RankType.PP_RANK)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(smp.pp_rank).result() == rank % 2
        assert pool.submit(smp.broadcast, 0, smp.TP_GROUP).result() is None
        with pytest.raises(LoaderError, match="main process"):
            pool.submit(smp.barrier).result()
    return got


def test_messages_under_mpirun(tmp_path):
    settings = json.dumps({"partitions": 2, "ddp": True, "ddp_port": free_port()})

    def mpirun(rank):
        torchrun = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])
        return {**torchrun, "OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 4, "SM_HP_MP_PARAMETERS": settings}

    assert run_ranks(_messages, 4, tmp_path, init=False, env=mpirun) == [
        [[]],
        [{"from": 0}, 3_000_000, None, []],
        [[0, 2]],
        [{"from": 2}, 3_000_000, None, [1, 3]],
    ]


def _shutting_down(rank):
    scripts_own = dist.is_initialized()
    for _ in range(2):
        smp.init({"partitions": 2, "ddp": True})
    group = smp.get_pp_process_group()
    assert Topology.current().pipeline_size == 2
    smp.barrier()
    smp.shutdown()
    smp.shutdown()
    assert (smp.is_initialized(), smp.pp_size(), Topology.current().pipeline_size) == (False, 1, 1)
    with pytest.raises(LoaderError, match=r"smp\.init"):
        smp.rank()
    if scripts_own:
        with pytest.raises((ValueError, RuntimeError), match="Invalid process group"):  # it is gone already
            dist.destroy_process_group(group)
        dist.all_reduce(total := torch.tensor(rank))
        assert total == 6
    return dist.is_initialized()


@pytest.mark.parametrize("scripts_own", [False, True])
def test_shutdown_ends_what_init_began_and_nothing_else(scripts_own):
    assert run_ranks(_shutting_down, 4, init=scripts_own) == [scripts_own] * 4


def _choosing_a_device(rank):
    chosen = []
    torch.cuda.is_available, torch.cuda.set_device = lambda: True, chosen.append
    for count in (8, 1):
        torch.cuda.device_count = lambda count=count: count
        smp.init({"ddp": True})
    return chosen


def test_init_makes_the_gpu_of_the_local_rank_current():
    found = run_ranks(_choosing_a_device, 4, env=lambda rank: {"SM_CURRENT_HOST": f"algo-{rank // 2}"})
    assert found == [[0, 0], [1, 0], [0, 0], [1, 0]]


def test_this_torch_takes_the_backend_for_gpus_to_mean_gloo_and_nccl(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    config = dist.distributed_c10d.BackendConfig(dist.Backend(_backend() or "undefined"))
    assert config.get_device_backend_map() == {"cpu": "gloo", "cuda": "nccl"}


def test_before_init():
    smp.shutdown()
    assert not smp.is_initialized()
    assert [getattr(smp, f"{axis}_size")() for axis in AXES] == [1] * 5
    for query in (smp.rank, smp.size, smp.local_rank, smp.pp_rank, smp.get_pp_group, smp.barrier):
        with pytest.raises(LoaderError, match=r"smp\.init"):
            query()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"pipeline_paralel_degree": 2}, "did you mean 'pipeline_parallel_degree'"),
        ({"partitions": 2, "pipeline_parallel_degree": 4}, "different values"),
        ({"placement_strategy": "DDT"}, "placement_strategy must be one of"),
        ({"tensor_parallel_degree": 0}, "at least 1"),
        ({"prescaled_batch": "false"}, "prescaled_batch"),
        ({"partitions": 2}, "must divide the number of processes, which is 1"),
    ],
)
def test_bad_config(config, message):
    with pytest.raises(ValueError, match=message):
        smp.init(config)
    assert not smp.is_initialized() and not dist.is_initialized()


def test_bad_config_in_the_environment(monkeypatch):
    monkeypatch.setenv("SM_HP_MP_PARAMETERS", "partitions=2")
    with pytest.raises(ValueError, match="SM_HP_MP_PARAMETERS must be a JSON object"):
        read_config(None)


@pytest.mark.parametrize("name", ["DistributedModel", "DistributedOptimizer", "step", "set_partition"])
def test_the_model_side_says_that_it_is_absent(name):
    with pytest.raises(NotImplementedError, match="no model partitioning"):
        getattr(smp, name)


def _installed(rank):
    assert smp.install() and smp.install()
    import smdistributed.modelparallel.torch as library
    from smdistributed.modelparallel.torch import RankType

    assert library is smp and RankType is smp.RankType
    with pytest.raises(ImportError, match="no model partitioning"):
        importlib.import_module("smdistributed.modelparallel.torch.nn")
    library.init()
    answers = library.size(), library.allgather("only", library.WORLD)
    dist.destroy_process_group()
    return *answers, smp.is_initialized()


def test_install_in_a_single_process():
    assert run_ranks(_installed, 1, init=False, env={"RANK": None, "WORLD_SIZE": None}) == [(1, ["only"], False)]


STAND_IN = """
import enum, types
CommGroup = enum.Enum("CommGroup", "WORLD PP_GROUP")
state = types.SimpleNamespace(cfg=types.SimpleNamespace(prescaled_batch=True))
started = False
shutdown = lambda: globals().update(started=False)
is_initialized = lambda: started
allgather = lambda obj, group: [obj, group is CommGroup.PP_GROUP]
_numbers = dict(rank=7, size=8, local_rank=3, pp_rank=1, pp_size=2, tp_rank=1, tp_size=2, rdp_rank=1, rdp_size=2)
globals().update({name: (lambda number=number: number) for name, number in _numbers.items()})
"""


def _with_the_library(rank, folder):
    sys.path.insert(0, str(folder))
    assert not smp.install()
    import smdistributed.modelparallel.torch as library

    assert library is not smp and Topology.current() == Topology()
    library.started = True
    found = Topology.current(), smp.pp_rank(), smp.allgather("x", group=smp.PP_GROUP)
    smp.shutdown()
    assert not library.started
    return found


def test_the_real_library_is_left_alone_and_used(tmp_path):
    (tmp_path / "smdistributed/modelparallel").mkdir(parents=True)
    (tmp_path / "smdistributed/modelparallel/torch.py").write_text(STAND_IN)
    sizes = {"data_size": 2, "pipeline_size": 2, "tensor_size": 2}
    topology = Topology(data_rank=1, pipeline_rank=1, tensor_rank=1, local_rank=3, **sizes)
    assert run_ranks(_with_the_library, 1, tmp_path, init=False) == [(topology, 1, ["x", True])]
