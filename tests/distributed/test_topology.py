import dataclasses
import pickle
import sys
import types

import numpy as np
import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.ranks import free_port, run_ranks
from torch_loaders.core.errors import LoaderError
from torch_loaders.distributed.topology import Topology


def test_by_hand():
    topology = Topology(data_rank=np.int64(1), data_size=3, pipeline_rank=1, pipeline_size=2, tensor_size=2)
    assert (topology.rank, topology.world_size, type(topology.data_rank)) == (6, 12, int)
    assert pickle.loads(pickle.dumps(topology)) == topology
    with pytest.raises(dataclasses.FrozenInstanceError):
        topology.rank = 0


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"data_rank": 2, "data_size": 2}, ValueError, "data_rank must be less than data_size"),
        ({"pipeline_size": 0}, ValueError, "pipeline_size must be at least 1"),
        ({"tensor_rank": -1}, ValueError, "tensor_rank"),
        ({"rank": 1}, ValueError, "rank must be less than world_size"),
        ({"context_size": "2"}, TypeError, "context_size must be an integer"),
    ],
)
def test_bad_fields(fields, error, message):
    with pytest.raises(error, match=message):
        Topology(**fields)


HOSTS = {"SM_HOSTS": '["algo-1", "algo-10", "algo-2"]', "SM_CURRENT_HOST": "algo-2"}
MPI = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
SRUN = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1, 0)),
        ({"LOCAL_RANK": "-1", "WORLD_SIZE": ""}, (0, 1, 0)),
        ({"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", **SRUN}, (3, 4, 1)),
        ({**MPI, **HOSTS}, (5, 6, 1)),
        ({**MPI, "WORLD_SIZE": "6"}, (5, 6, 1)),
        ({**MPI, "RANK": "0", "WORLD_SIZE": "1"}, (0, 1, 0)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1"}, (1, 2, 1)),
        (SRUN, (1, 2, 0)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}, (0, 1, 0)),  # a batch script, before srun
        (HOSTS, (2, 3, 0)),
    ],
)
def test_launchers(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    topology = Topology.current()
    assert (topology.data_rank, topology.data_size, topology.local_rank) == expected
    assert (topology.rank, topology.world_size) == expected[:2]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "4"}, "RANK is not set"),
        ({"RANK": "2"}, "WORLD_SIZE is not set"),
        ({"LOCAL_RANK": "1"}, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, "RANK is not set"),
        ({"SLURM_PROCID": "3"}, "SLURM_STEP_NUM_TASKS is not set"),
        ({"RANK": "4", "WORLD_SIZE": "4"}, "RANK=4 but WORLD_SIZE=4"),
        ({"RANK": "one", "WORLD_SIZE": "4"}, "RANK must be a whole number"),
        ({"SM_HOSTS": HOSTS["SM_HOSTS"]}, "SM_CURRENT_HOST"),
        ({"SM_HOSTS": "algo-1,algo-2"}, "JSON list"),
    ],
)
def test_a_launcher_never_falls_back_to_one_process(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LoaderError, match=message):
        Topology.current()


def test_the_answer_is_not_frozen_and_a_parents_wins(monkeypatch):
    assert Topology.current() == Topology()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert Topology.current().data_size == 2
    Topology.register(Topology(data_size=3))
    assert Topology.current().data_size == 3
    Topology.inherit(Topology(data_size=5))
    assert Topology.current().data_size == 5


def _meshes(rank):
    found = {"jax": "jax" in sys.modules, "plain": Topology.current()}
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("dp_replicate", "cp", "dp_shard"))
    Topology.register(mesh)
    found["two data axes"] = Topology.current()
    odd = init_device_mesh("cpu", (2, 4), mesh_dim_names=("layers", "TP"))
    found["named"] = Topology.from_mesh(odd, pipeline="layers")
    with pytest.raises(ValueError, match="dimension 'layers'"):
        Topology.register(odd)
    with pytest.raises(ValueError, match="no dimension of the mesh"):
        Topology.from_mesh(odd, pipeline="layer")
    Topology.register(None)
    version_2 = types.SimpleNamespace(tp_rank=rank % 2, tp_size=2, cp_rank=rank // 2 % 2, cp_size=2)
    sys.modules["torch.sagemaker"] = types.SimpleNamespace(state=version_2)
    found["version 2"] = Topology.current()
    dist.barrier()
    return found


def test_real_ranks_and_meshes():
    results = run_ranks(_meshes, 8)

    def digits(case, field):
        return "".join(str(getattr(result[case], field)) for result in results)

    assert not any(result["jax"] for result in results)
    assert digits("plain", "data_rank") == digits("named", "rank") == "01234567"
    assert (digits("two data axes", "data_rank"), digits("two data axes", "context_rank")) == ("01012323", "00110011")
    assert (digits("named", "pipeline_rank"), digits("named", "tensor_rank")) == ("00001111", "01230123")
    assert (digits("named", "data_size"), digits("version 2", "data_rank")) == ("11111111", "00001111")


def _under_jax(rank, port):
    import jax

    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    early = Topology.current()
    started = bool(jax._src.xla_bridge._backends)
    jax.devices()
    return early.data_rank, early.data_size, started, Topology.current() == early


def test_jax_processes_are_seen_without_starting_jax():
    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK"])
    assert run_ranks(_under_jax, 2, free_port(), init=False, env=unset) == [(0, 2, False, True), (1, 2, False, True)]


@pytest.mark.filterwarnings("error")
def test_a_mesh_dimension_named_sp_warns_unless_its_role_is_given():
    def mesh(size):
        names, place = ("dp", "sp"), [1, size - 1]
        return types.SimpleNamespace(get_coordinate=lambda: place, mesh_dim_names=names, ndim=2, shape=(2, size))

    with pytest.warns(UserWarning, match="frameworks differ.*context='sp'.*data='sp'"):
        guessed = Topology.from_mesh(mesh(2))
    assert guessed == Topology.from_mesh(mesh(2), context="sp") and (guessed.data_rank, guessed.context_rank) == (1, 1)
    assert Topology.from_mesh(mesh(2), data=("dp", "sp")).data_rank == 3
    assert Topology.from_mesh(mesh(1)).data_rank == 1
