"""What a pickle holds, and that it pins a plan's whole route."""

import copy
import pickle
import pickletools

import numpy as np
import pytest

import blasplan as bp
from blasplan.planner import planning

from ..layouts import Maker
from ..released.samples import PLANS as RELEASED

PLANS = RELEASED["2bd56e8"]
X = np.ones((4, 32), np.float32)
Q = bp.quantize(X, bp.schemes.NVFP4)


def names_in(x):
    codes = pickletools.genops(pickle.dumps(x, 3))
    return {name for code, name, _ in codes if code.name == "GLOBAL" and "blasplan" in name}


@pytest.mark.parametrize(
    "x",
    [
        PLANS["dequantize"].call(bp.plan_matmul, "cpu"),
        Q,
        bp.stored(Q),
        bp.transpose(Q),
        bp.schemes.Q4_0,
        bp.Spec((4, 32), "float16", scheme=bp.schemes.Q8_0),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_pickle_names_one_function(x):
    assert names_in(x) == {"blasplan.pickles load_2"}
    assert repr(pickle.loads(pickle.dumps(x))) == repr(copy.deepcopy(x)) == repr(x)


@pytest.mark.parametrize("name", PLANS)
def test_every_candidate_comes_back_by_its_route_with_no_search(engine, monkeypatch, name):
    sample = PLANS[name]
    plans = sample.call(bp.plan_candidates, engine.device, count=12)
    monkeypatch.setattr(planning, "Search", None)
    for plan in plans:
        found = pickle.loads(pickle.dumps(plan))
        assert (found.route, found.strategy) == (plan.route, plan.strategy)
        assert (found.steps, found.options) == (plan.steps, plan.options)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(300, 1000, 520), (16, 256, 11000), (1, 300, 200), (33, 35, 37)])
def test_a_revived_algorithm_gives_the_same_bits(gpu, dtype, shape):
    (m, n, k), new = shape, Maker(gpu)
    a, b = new.random((m, k), dtype).array, bp.transpose(new.random((n, k), dtype).array)
    for plan in bp.plan_candidates(a, b, strategy="direct"):
        found = pickle.loads(pickle.dumps(plan))
        assert found.steps == plan.steps and found.workspace_size == plan.workspace_size
        assert np.array_equal(gpu.host(found(a, b)), gpu.host(plan(a, b)))
