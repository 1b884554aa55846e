"""Ragged, gathered, gated and batch-invariant products in plans, pickles, families and tuning."""

import json
import pickle
import random

import numpy as np
import pytest

import blasplan as bp
from blasplan.plan import cache
from blasplan.plan.tuning import workload

from ..backends import NumPy
from ..ragged_problems import FEATURES, FORMS, RandomRaggedProblem, run

pytestmark = pytest.mark.usefixtures("fresh_cache")
PLAIN = dict.fromkeys(FEATURES, False) | {"types": ("float32",) * 3 + (None,), "bare": True}


def test_a_pickled_plan_does_the_same():
    for seed in range(25):
        problem = RandomRaggedProblem(random.Random(seed), NumPy(), bare=True)
        plan = bp.plan_matmul(problem.a, problem.b, **problem.arguments)
        restored = pickle.loads(pickle.dumps(plan))
        assert (restored.steps, restored.options) == (plan.steps, plan.options)
        assert run(problem, restored)


def test_a_plan_insists_on_its_arrays_and_options():
    a, b, ends = np.ones((6, 4)), np.ones((3, 4, 2)), np.array([1, 2, 6])
    plan = bp.plan_matmul(a, b, offsets=bp.Spec(3, "int64"))
    assert plan.arrays["offsets"] == ((3,), "int64")
    with pytest.raises(bp.PlanMismatchError, match="with an array as offsets"):
        plan(a, b)
    with pytest.raises(bp.PlanMismatchError, match="offsets has dtype int32"):
        plan(a, b, offsets=ends.astype("int32"))
    with pytest.raises(TypeError, match="gated is fixed in a plan"):
        plan(a, b, offsets=ends, gated=True)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", [*FORMS, None])
def test_new_lengths_are_bound_without_planning(monkeypatch, form, gated):
    class Tidy(random.Random):
        """The same choices for every length, and no padding."""

        def random(self):
            return 0.0

    described, describe = [], cache.describe
    monkeypatch.setattr(cache, "describe", lambda x: described.append(x) or describe(x))
    fixed = PLAIN | {"form": form, "gathered": True, "gated": gated and form != "N"}
    misses = []
    for length in range(579, 600, 2):
        sizes = {"sizes": [100, 0, length - 103], "tail": 3, "extents": (length, 48, 40)}
        problem = RandomRaggedProblem(Tidy(0), NumPy(), **fixed, **sizes)
        before = len(described)
        result = bp.matmul(problem.a, problem.b, **problem.arguments)
        misses.append(len(described) - before)
        problem.check(result, bp.plan_matmul(problem.a, problem.b, **problem.arguments))
    assert misses[0] == 1 and sum(misses) <= 2


@pytest.mark.parametrize("form", [*FORMS, None])
def test_tuning_draws_its_own_ends_and_indices(engine, tuning_folder, form):
    fixed = PLAIN | {"form": form, "gathered": True, "gated": form is None, "sizes": [9, 0, 30]}
    problem = RandomRaggedProblem(random.Random(3), engine, extents=(40, 24, 16), **fixed)
    plan = bp.tune(problem.a, problem.b, budget=0.05, **problem.arguments)
    problem.outputs["out"].assert_untouched()
    assert run(problem, plan)
    (path,) = tuning_folder.iterdir()
    key = json.loads(path.read_text())["key"]
    assert ("gated" in key, "batch_invariant" in key) == (form is None, False)


def test_the_ends_for_tuning_share_out_every_row():
    ends = np.zeros(16, np.int32)[::-2]
    problem = bp.plan_matmul(np.ones((800, 4)), np.ones((8, 4, 2)), offsets=ends)._compiled.problem
    layout = dict(problem.arrays)["offsets"]
    drawn = workload._indices(np.random.default_rng(0), "offsets", layout, problem)
    sizes = np.diff(drawn.view(np.int32)[::-2], prepend=0)
    assert sizes.sum() == 800 and 50 < sizes.min() < sizes.max() < 150
