import contextlib
import io
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch

from tests.ranks import free_port, run_ranks
from tests.sagemaker.job import job
from tests.support import write_files, write_jsonl

EXAMPLES = Path(__file__).parents[2] / "examples"


def _script(rank, name, arguments):
    """Runs an example as a rank's main program, and returns its loss by step."""
    sys.argv = [name, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) .* loss (\S+)", output.getvalue())}


def test_two_stages_by_two_replicas_learn(tmp_path):
    # Each letter says which comes next, so the loss can fall this far only if the labels match the inputs.
    (tmp_path / "text.txt").write_text("abcdefghijklmnopqrstuvwxyz\n" * 200)
    losses = run_ranks(_script, 4, "pipeline_parallel.py", [tmp_path / "text.txt", "--steps=30"], init=False)
    assert losses[:2] == [{}, {}] and losses[2] != losses[3]
    assert all(replica[1] > 4 and replica[30] < 1 for replica in losses[2:])


def test_the_entry_script_resumes_exactly_on_a_divided_channel(tmp_path):
    rows = [{"input_ids": [(number + token) % 50 for token in range(20)]} for number in range(30)]
    shares = [write_files(tmp_path / "1", rows[:9], [4, 5]), write_files(tmp_path / "2", rows[9:], [21])]

    def run(name, steps):
        launch = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"])
        launch |= {"SM_MASTER_ADDR": "127.0.0.1", "SM_MASTER_PORT": free_port(), "SM_MODEL_DIR": tmp_path / name}
        arguments = ["--steps", steps, "--checkpoints", tmp_path / name / "checkpoints", "--checkpoint-every", 7]
        arguments += ["--length", 8, "--vocabulary", 50, "--batch-size", 4]

        def variables(rank):
            return job({"train": (shares[rank], "ShardedByS3Key")}, host=rank + 1) | launch

        return run_ranks(_script, 2, "sagemaker_entry.py", arguments, init=False, env=variables)

    whole = run("whole", 20)
    assert all(list(losses) == list(range(1, 21)) and losses[20] < losses[1] for losses in whole)
    run("stopped", 9)
    assert run("stopped", 20) == [{step: losses[step] for step in range(8, 21)} for losses in whole]
    torch.testing.assert_close(*(torch.load(tmp_path / name / "model.pt") for name in ("whole", "stopped")))


LOADER = """
import gzip, json, torch
import smdistributed.modelparallel.torch as smp

def create_pretraining_dataloader(paths, batch_size, length, seed, dp_rank, dp_size, shuffle):
    if smp.pp_rank() > 0:
        return range(smp.recv_from(0, smp.RankType.PP_RANK))
    rows = [tuple(map(torch.tensor, json.loads(line).values())) for line in gzip.open(paths[0])]
    sampler = torch.utils.data.DistributedSampler(rows, dp_size, dp_rank, shuffle, seed, drop_last=True)
    loader = torch.utils.data.DataLoader(rows, batch_size, sampler=sampler, drop_last=True)
    smp.broadcast(len(loader), smp.PP_GROUP)
    return loader
"""
SCRIPT = """
import json, sys
import smdistributed.modelparallel.torch as smp
import hand_written
from torch_loaders.recipes import pretraining

smp.init({"pipeline_parallel_degree": 2})
found = []
for module in (hand_written, pretraining):
    loader = module.create_pretraining_dataloader(sys.argv[1:], 3, 4, 7, smp.dp_rank(), smp.dp_size(), True)
    found.append([[field.tolist() for field in batch] if smp.pp_rank() == 0 else None for batch in loader])
found = smp.allgather(found, smp.WORLD)
if smp.rank() == 0:
    print(json.dumps(found))
"""


def test_a_script_for_the_real_library_runs_unchanged_under_torchrun(tmp_path):
    (tmp_path / "hand_written.py").write_text(LOADER)
    (tmp_path / "train.py").write_text(SCRIPT)
    path = write_jsonl(tmp_path / "a.json.gz", [{"input_ids": [n] * 4, "attention_mask": [1] * 4} for n in range(10)])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "-m", "torch_loaders.smp", tmp_path / "train.py", path]
    variables = os.environ | {"PYTHONWARNINGS": "error::RuntimeWarning:runpy"}
    output = subprocess.check_output([sys.executable, *command], text=True, timeout=200, env=variables)
    (theirs, ours), later = json.loads(output.splitlines()[-1])
    assert ours == theirs and len(ours) == 3 and later == [[None] * 3] * 2
