"""Run by test_jax.py, with four devices."""

import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(autouse=True, scope="module")
def quick_compilation(tmp_path_factory):
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def main(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


def test_the_language_model_learns_and_resumes_exactly(tmp_path):
    train = main("flax_language_model")
    arguments = f"--steps 40 --checkpoint-every 30 --layers 1 --width 32 --length 32 --checkpoints {tmp_path}".split()
    losses = train(arguments)
    assert np.mean(losses[-5:]) < 0.7 * losses[0]
    shutil.rmtree(tmp_path / "40")
    assert train(arguments) == losses[30:]


def test_the_encoder_decoder_learns():
    losses = main("flax_encoder_decoder")(["--epochs", "3"])
    assert losses[-1] < 0.8 * losses[0]
