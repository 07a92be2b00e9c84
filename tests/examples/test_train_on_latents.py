import re
import subprocess
import sys
from pathlib import Path

from tests.ranks import free_port

EXAMPLE = Path(__file__).parents[2] / "examples/train_on_latents.py"
STEP = re.compile(r"step +\d+  loss (\S+)  batches (.*)")


def test_two_ranks_encode_and_train_and_one_goes_on_with_the_same_batches(tmp_path):
    def run(checkpoint, steps, *launcher):
        command = [sys.executable, *launcher, EXAMPLE, f"--checkpoint={tmp_path / checkpoint}", f"--steps={steps}"]
        output = subprocess.check_output(command, text=True, timeout=200)
        assert "396 latents, 4 bad images left out" in output
        losses, names = zip(*STEP.findall(output), strict=True)
        return list(map(float, losses)), " ".join(names).split()

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    losses, on_two = run("a.pt", 30, *torchrun, f"--master-port={free_port()}")
    assert len(on_two) == 60 and max(losses[-5:]) < losses[0] / 2
    assert {name.split(":")[0] for name in on_two} == {"64x64", "56x72", "72x56"}
    assert on_two + run("a.pt", 35)[1] == run("b.pt", 65)[1]
