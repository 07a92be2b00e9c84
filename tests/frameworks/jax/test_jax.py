"""JAX runs only in processes of its own here: one that has started it can no longer fork safely."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def start(*arguments, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | environment
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, **options)


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def start_checks(*names, **environment):
    files = [Path(__file__).with_name(f"{name}.py") for name in names]
    return start("-m", "pytest", "-q", "-p", "pytest_timeout", "-p", "no:cacheprovider", *files, **environment)


def test_one_process():
    (output,) = finish(start_checks("check_to_jax", "check_causal_lm", "check_examples", JAX_NUM_CPU_DEVICES="4"))
    assert re.search(r"\d+ passed", output) and "skipped" not in output


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"COORDINATOR": address, "JAX_NUM_CPU_DEVICES": "2"}
    outputs = finish(*(start_checks("check_two_processes", PROCESS=str(number), **shared) for number in range(2)))
    assert all(re.search(r"\d+ passed", output) for output in outputs)


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "datasets", "transformers", "h5py"]))
import torch_loaders as tl
from torch_loaders.recipes import arrays, features

pipe = tl.read_records("tests/data/records").select("id").batch(3)
print([batch["id"].tolist() for batch in pipe.prefetch(processes=True).to_torch()][0])
for use in (pipe.to_jax, lambda: tl.recipes.causal_lm):
    try:
        use()
    except ImportError as error:
        print(error)
"""


def test_the_library_runs_without_its_extras_and_names_the_one_that_is_missing():
    (output,) = finish(start("-c", WITHOUT_EXTRAS))
    assert "[0, -1, 300]" in output and output.count("torch_loaders[jax]") == 2
