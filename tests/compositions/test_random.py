"""Random compositions of sources and steps keep the promises, and equal a model in plain Python.

Each of the usual seeds is compared with the model, and gets a third of the other checks.
`TORCH_LOADERS_COMPOSITIONS=5000` runs that many seeds with all checks, and `=1200:1300` a range of them.
"""

import functools
import os
import random
import shutil
import warnings
from collections import Counter
from itertools import islice

import pytest

import torch_loaders as tl
from tests.compositions.checks import CHECKS, Case, assert_same
from tests.compositions.composition import draw_composition
from tests.compositions.model import MOST_ITEMS, Fails, Pass, Refused, Unclear
from tests.compositions.packing import DROPS_CLASS
from tests.compositions.sources import KINDS
from tests.compositions.steps import STEPS

USUAL_SEEDS = range(120)
ASKED = os.environ.get("TORCH_LOADERS_COMPOSITIONS")
SEEDS = range(*map(int, ASKED.split(":"))) if ASKED else USUAL_SEEDS


@functools.lru_cache(len(USUAL_SEEDS))
def drawn(seed):
    """The composition, and whether it "runs", "fails" or is "refused"."""
    composition = draw_composition(seed)
    try:
        composition.checked(composition.model())
    except (Refused, Fails) as error:
        return composition, "refused" if isinstance(error, Refused) else "fails"
    return composition, "runs"


def check_refused(composition, folder):
    composition._replace(steps=composition.steps[:-1]).pipe(folder)
    with pytest.raises((ValueError, TypeError)) as raised:
        composition.pipe(folder)
    assert not isinstance(raised.value, tl.DataError)


def check_fails(composition, model, folder):
    """Where the model fails, the pipe raises, and gives no wrong item first."""
    for rank in range(composition.ranks if model.tail else 1):
        expected, found, why = [], [], None
        try:
            expected.extend(model.values(Pass(composition.epoch, rank, composition.ranks)))
        except Fails as error:
            why = error
        else:
            continue
        with pytest.raises(ValueError), composition.pipe(folder, rank) as pipe:
            found.extend(islice(pipe, MOST_ITEMS if model.endless else None))
            raise AssertionError(f"no error, although {why}")
        assert_same(found[: len(expected)], expected[: len(found)])


def check_runs(composition, model, folder, seed, may_warn):
    for check in CHECKS if ASKED else [CHECKS[0], *CHECKS[1 + seed % 3 :: 3]]:
        rng = random.Random(f"{seed} {check.__name__}")
        rank = rng.randrange(composition.ranks) if model.tail else 0
        try:
            check(Case(composition, model, folder, rng, rank, may_warn))
        except (Unclear, Fails):  # of the model, in a pass that only this check makes
            continue
        except Exception as error:
            error.add_note(f"in the check {check.__name__}, on rank {rank}")
            raise


def check_composition(composition, outcome, folder, seed):
    if outcome == "refused":
        return check_refused(composition, folder)
    model = composition.model()
    may_warn = set(model.may_warn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        if outcome == "fails":
            return check_fails(composition, model, folder)
        check_runs(composition, model, folder, seed, may_warn)
    messages = {str(warning.message) for warning in caught if warning.category is UserWarning}
    assert not [message for message in messages if not message.startswith(tuple(may_warn))]
    if DROPS_CLASS in model.may_warn and composition.steps[-1][0].startswith("pack"):
        assert any(message.startswith(DROPS_CLASS) for message in messages)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_composition(seed, tmp_path):
    composition, outcome = drawn(seed)
    try:
        check_composition(composition, outcome, tmp_path, seed)
    except BaseException as error:
        error.add_note(f"TORCH_LOADERS_COMPOSITIONS={seed}:{seed + 1} draws what {outcome}: {composition}")
        raise
    shutil.rmtree(tmp_path)


def test_most_compositions_run_and_they_reach_every_step():
    running = [composition for composition, outcome in map(drawn, USUAL_SEEDS) if outcome == "runs"]
    outcomes = Counter(outcome for _, outcome in map(drawn, USUAL_SEEDS))
    assert outcomes["runs"] > 0.7 * len(USUAL_SEEDS) and outcomes["refused"] > 2 and outcomes["fails"] > 3
    assert {name for composition in running for name, _ in composition.steps} == set(STEPS)
    assert {composition.source.kind for composition in running} == set(KINDS)
