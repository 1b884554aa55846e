"""The vector kernel, which multiplies one row by weights of 4-bit integers."""

import random

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s
from blasplan.kernels.gemm.mixed_input.strategy import GEMVS

from .. import reference as ref
from ..backends import NumPy
from ..layouts import Maker
from ..packed_weights import FORMATS, Weights, check, check_gate, least_k, plan_of
from ..quantized_problems import planning_for

SUITED = ["Q4_0", "uint4", "int4"]
SOME = next(iter(GEMVS))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", SUITED)
@pytest.mark.parametrize("variant", GEMVS)
def test_the_edges_of_every_variant(engine, variant, name, gated):
    """Some warps have no terms, or the last have fewer than the others."""
    dtype = ("bfloat16", "float16")[(len(name) + gated) % 2]
    for n, k in (2, 32), (74, 1568), (38, 8416):
        w = Weights(engine, name, (n, k), dtype)
        plan = (check_gate if gated else check)(
            engine, w, ref.random(w.rng, (1, k), dtype), variant
        )
        assert [step.kind for step in plan.steps] == ["vector"]


@pytest.mark.parametrize("left, right", [((7,), (7,)), ((), (3,)), ((2, 1, 2), (2, 3, 2))], ids=str)
def test_batches(engine, left, right):
    w = Weights(engine, "uint4", (*right, 23, 288), "bfloat16")
    check(engine, w, ref.random(w.rng, (*left, 1, 288), "bfloat16"), SOME)


@pytest.mark.parametrize("name", SUITED)
def test_each_single_weight_keeps_its_digits(engine, name):
    w = Weights(engine, name, (19, 160), "bfloat16")
    for row in np.eye(160, dtype="bfloat16")[::3]:
        check(engine, w, row[None], SOME)


def test_a_whole_epilogue(engine):
    new, w = Maker(engine), Weights(engine, "Q4_0", (45, 256), "float16")
    x, c, bias = (new.random(shape, "float16") for shape in ((1, 256), (1, 45), (45,)))
    out = new.poisoned((1, 45), "float32")
    given = {"c": c.array, "bias": bias.array, "out": out.array}
    b, numbers = bp.transpose(w.array), {"alpha": 0.5, "beta": -2.0}
    plan_of(x.array, b, SOME, **given, **numbers)(x.array, b, **given, **numbers)
    left, terms = ref.wide(x.values), (-2 * ref.wide(c.values), ref.wide(bias.values))
    error = w.term_error("float16") * (abs(left) @ abs(w.numbers.T) + sum(map(abs, terms)))
    ref.assert_within(out.read(), 0.5 * left @ w.numbers.T + sum(terms), error)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 2.0**126])
@pytest.mark.parametrize("name", SUITED)
def test_extreme_activations_come_out_as_in_float64(engine, name, value):
    w, draw = Weights(engine, name, (40, 288), "bfloat16"), random.Random(name)
    x = np.zeros((1, 288), "bfloat16")
    x[0, draw.randrange(288)] = value
    a, b, out = engine.array(x), bp.transpose(w.array), engine.poisoned((1, 40), "float32")
    plan_of(a, b, SOME, out=out)(a, b, out=out)
    with np.errstate(invalid="ignore"):
        expected = (ref.wide(x)[:, None] * w.numbers).sum(-1)
    np.testing.assert_allclose(engine.host(out), expected, w.term_error("bfloat16"))


@pytest.mark.parametrize("name", FORMATS)
def test_it_takes_only_what_suits_it(name):
    def kind(m, dtype="bfloat16", shift=0):
        w = Weights(NumPy(), name, (512, least_k(name, 512)), dtype, shift)
        x = bp.Spec((m, w.numbers.shape[1]), dtype)
        return bp.plan_matmul(x, bp.transpose(w.array)).steps[-1].kind

    with planning_for((9, 0)):
        assert kind(1) == ("vector" if name in SUITED else "tiled")
        assert {kind(2), kind(1, "float32"), kind(1, shift=4)} == {"tiled"}


def test_experts_stay_with_the_tiled_kernel():
    x, w = bp.Spec((1, 512), "bfloat16"), bp.Spec((4, 512, 512), "bfloat16", scheme=s.Q4_0)
    with planning_for((9, 0)):
        plan = bp.plan_matmul(x, bp.batched_transpose(w), offsets=bp.Spec(4, "int32", device="cpu"))
    assert plan.steps[-1].kind == "tiled"
