"""Groups along the sum, cut into spans."""

import contextlib
import random

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..problems import E4M3
from ..quantized_problems import each, planning_for
from ..ragged_problems import FEATURES, RandomRaggedProblem, ragged_product, run

NAME = "grouped_split_k"
PLAIN = dict.fromkeys(FEATURES, False) | {"form": "K", "types": ("float32",) * 3 + (None,)}


def as_on_a_gpu(engine):
    return contextlib.nullcontext() if engine.on_gpu else planning_for((9, 0))


def plan_for(groups, k, m, n, dtype="float32", **arguments):
    a, b = (bp.Spec((k, x), dtype, device="cpu") for x in (m, n))
    ends = bp.Spec((groups,), "int32", device="cpu")
    return bp.plan_matmul(bp.transpose(a), b, offsets=ends, **arguments)


SPLITS = {
    "many spans": {"sizes": [9000, 0, 700, 1], "tail": 0},
    "whole spans": {"sizes": [512, 256, 0, 1024], "tail": 0},
    "every span in use": {"sizes": [257, 513, 1], "tail": 0},
    "a long tail": {"sizes": [300, 5], "tail": 3000},
    "only empty groups": {"sizes": [0, 0, 0], "tail": 700},
    "one term": {"sizes": [1], "tail": 0},
    "as many groups as lanes": {"sizes": [300, 2] * 16, "tail": 9},
    "more groups than lanes": {"sizes": [0, 270, 3] * 23, "tail": 1},
}


@pytest.mark.parametrize("corrupt", [False, True])
@pytest.mark.parametrize("split", each(SPLITS))
def test_every_split(engine, split, corrupt):
    fixed = PLAIN | {"extents": (19, 36, 0), "bare": True, "corrupt": corrupt} | split
    with as_on_a_gpu(engine):
        assert run(RandomRaggedProblem(random.Random(0), engine, NAME, **fixed)) == NAME


@pytest.mark.parametrize(
    "types",
    [
        ("bfloat16", "bfloat16", "bfloat16", None),
        ("float16", "float16", "float16", "f16"),
        ("float64", "float64", "float64", None),
        ("complex64", "complex64", "complex64", None),
        ("float64", "complex128", "complex128", None),
        ("int8", "int8", "int32", None),
        (E4M3, E4M3, E4M3, None),
    ],
    ids=str,
)
def test_types_and_epilogues(engine, types):
    fixed = PLAIN | {"types": types, "extents": (9, 21, 0), "sizes": [6000, 0, 300]}
    with as_on_a_gpu(engine):
        for seed in range(1 if engine.on_gpu else 6):
            problem = RandomRaggedProblem(random.Random(seed), engine, NAME, **fixed)
            problem.arguments.pop("max_workspace", None)
            assert run(problem) == NAME


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "int8"])
def test_it_is_for_few_tiles_and_a_long_sum(capability, dtype):
    with planning_for(capability):
        assert plan_for(12, 700_000, 96, 128, dtype).strategy == NAME
        assert plan_for(1, 50_000, 16, 16, dtype).strategy == NAME
        assert plan_for(12, 700_000, 2048, 2048, dtype).strategy != NAME
        assert plan_for(12, 200, 96, 128, dtype).strategy != NAME
        assert plan_for(12, 700_000, 96, 128, dtype, max_workspace=0).strategy != NAME


def test_a_batch_invariant_sum_is_not_cut():
    with planning_for((9, 0)):
        assert plan_for(12, 700_000, 96, 128, batch_invariant=True).strategy != NAME


def test_lengths_of_one_family_are_bound(engine, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = (ref.random(rng, (20_400, n), "float64") for n in (8, 16))
    left, right = engine.array(a), engine.array(b)
    with as_on_a_gpu(engine):
        for k in 20_100, 20_333, 20_400:
            ends = [7, 15_000, k - 1]
            operands = bp.transpose(left[:k]), right[:k]
            first, second = (
                engine.host(bp.matmul(*operands, offsets=engine.array(ends, "int64")))
                for _ in range(2)
            )
            error = ref.TERM_ERROR["f64"] * ragged_product("K", np.abs(a.T), np.abs(b), ends)
            ref.assert_within(first, ragged_product("K", a.T, b, ends), error)
            assert np.array_equal(first, second)
            if k == 20_100:
                assert bp.plan_matmul(*operands, offsets=engine.array(ends)).strategy == NAME
                monkeypatch.setattr("blasplan.plan.cache.problem_of", None)  # binding needs none


def test_a_gram_product_stays_symmetric():
    x = ref.random(np.random.default_rng(0), (3000, 24), "complex64")
    found = bp.matmul(bp.adjoint(x), x, offsets=np.array([2000, 2990]), strategy=NAME)
    assert np.array_equal(found, found.conj().mT)


def test_the_weights_gradient_of_groups_of_rows(torch_lib):
    from ..torch_helpers import assert_same_gradients, tensors, torch

    inputs = tensors(torch_lib, "float64", (9000, 8), (2, 8, 16))
    ends = torch_lib.array([8000, 9000], "int32")
    with as_on_a_gpu(torch_lib):
        assert (
            bp.plan_matmul(inputs[0].T, inputs[0].new_empty(9000, 16), offsets=ends).strategy
            == NAME
        )
        assert_same_gradients(
            lambda x, w: bp.matmul(x, w, offsets=ends),
            lambda x, w: torch.cat([x[:8000] @ w[0], x[8000:] @ w[1]]),
            inputs,
        )
