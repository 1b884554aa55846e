"""A real operand beside a complex one, which is not promoted."""

import pickle
import random

import numpy as np
import pytest

import blasplan as bp

from .. import ragged_problems
from .. import reference as ref
from ..layouts import Maker
from ..problems import REAL_BY_COMPLEX, RandomProblem, run
from ..quantized_problems import planning_for
from ..ragged_problems import FEATURES, RandomRaggedProblem

NAME = "real_by_complex"


def spec(shape, dtype, **more):
    return bp.Spec(shape, dtype, device="cpu", **more)


def multiplied_types(plan):
    products = [step.arrays for step in plan.steps if step.arrays.keys() & {"B", "b"}]
    return {arrays[x][1] for arrays in products for x in "ABab" if x in arrays}


def test_random_problems(engine):
    seeds = range(12 if engine.on_gpu else 300)
    used = [run(RandomProblem(random.Random(seed), engine, NAME)) for seed in seeds]
    assert used.count(NAME) >= 0.8 * len(used)


@pytest.mark.parametrize("form", [*ragged_problems.FORMS, None])
def test_groups_and_indices(engine, form):
    used = []
    for seed in range(2 if engine.on_gpu else 60):
        draw = random.Random(f"{form} {seed}")
        fixed = dict.fromkeys(FEATURES, False) | {"gathered": not form or draw.random() < 0.4}
        fixed |= {"form": form, "types": draw.choice(REAL_BY_COMPLEX)}
        fixed |= {"bare": True} if seed % 2 else {}
        used.append(ragged_problems.run(RandomRaggedProblem(draw, engine, NAME, **fixed)))
    assert set(used[1::2]) == {NAME}


@pytest.mark.parametrize(
    "a, b, wrap, passes",
    [
        (spec((4096, 4096), "float64"), spec((4096, 4096), "complex128"), None, 0),
        (spec((8, 999, 776), "float32"), spec((8, 776, 554), "complex64"), None, 0),
        (spec((9000, 9000), "float64"), spec((9000,), "complex128"), None, 0),
        (spec((9000,), "complex64"), spec((9000, 9000), "float32"), None, 0),
        (spec((2048, 2048), "float64"), spec((2048, 2048), "complex128"), bp.adjoint, 1),
        (spec((2048, 2048), "complex128"), spec((2048, 2048), "float64"), None, 2),
    ],
)
def test_a_gpu_multiplies_reals_by_default(a, b, wrap, passes):
    with planning_for((9, 0)):
        plan = bp.plan_matmul(a, wrap(b) if wrap else b)
    assert plan.strategy == NAME and multiplied_types(plan) <= {"float32", "float64"}
    assert [step.kind for step in plan.steps].count("pass") == passes


def test_real_factors_and_complex_terms_are_fused():
    a, b = spec((2048, 2048), "float64"), spec((2048, 2048), "complex128")
    with planning_for((9, 0)):
        plan = bp.plan_matmul(a, b, c=b, bias=spec((2048,), "complex128"), alpha=0.5, beta=2)
    assert len(plan.steps) == 1 and multiplied_types(plan) == {"float64"}


@pytest.mark.parametrize("has_workspace", [False, True])
def test_a_plan_for_real_scalars_takes_complex_ones(engine, has_workspace):
    new = Maker(engine)
    a, b, c = new.random((40, 24)), *[new.random((n, 32), "complex64") for n in (24, 40)]
    plan = pickle.loads(pickle.dumps(bp.plan_matmul(a.array, b.array, c=c.array)))
    assert plan.strategy == NAME
    workspace = engine.poisoned((plan.workspace_size,), "uint8") if has_workspace else None
    for alpha, beta in (2, 0.5), (1j, 1), (1, 1j), (2, 0.5):
        found = plan(a.array, b.array, c=c.array, alpha=alpha, beta=beta, workspace=workspace)
        ref.assert_product(engine.host(found), alpha * a.values, b.values, plus=beta * c.values)


@pytest.mark.parametrize("is_flipped", [False, True])
def test_special_values_stay_in_their_own_part(engine, is_flipped):
    """Promotion would add a NaN, as infinity times the real operand's imaginary zero."""
    reals = np.array([1, -2, 0, np.inf, np.nan, 1e-310, 1e308])[:, None]
    others = np.array([[1, 1j, 3 - 1e300j, complex(np.inf, 2), complex(2, np.nan), 1e-310j]])
    a, b = (others.T, reals.T) if is_flipped else (reals, others)
    found = engine.host(bp.matmul(engine.array(a), engine.array(b), strategy=NAME))
    found = found.T if is_flipped else found
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found.real, reals * others.real)
        np.testing.assert_array_equal(found.imag, reals * others.imag)


@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("ik,kj->ij", [(600, 700), (700, 500)]),
        ("kil,ljk->ji", [(40, 600, 30), (30, 500, 40)]),
        ("ik,k,kj->ij", [(600, 700), (700,), (700, 500)]),
    ],
)
def test_einsum(engine, subscripts, shapes):
    rng, types = np.random.default_rng(0), ["float64"] * (len(shapes) - 1) + ["complex128"]
    given = [ref.random(rng, *each) for each in zip(shapes, types, strict=True)]
    arrays = list(map(engine.array, given))
    plan = bp.plan_einsum(subscripts, *arrays)
    assert multiplied_types(plan) == {"float64"}
    size = np.einsum(subscripts, *map(np.abs, given), optimize=True)
    expected = np.einsum(subscripts, *given, optimize=True)
    ref.assert_within(engine.host(plan(*arrays)), expected, ref.TERM_ERROR["f64"] * size)


@pytest.mark.parametrize("types", [("float64", "complex128"), ("complex128", "float64")])
@pytest.mark.parametrize("alpha", [0.5, 1 - 2j])
def test_gradients(torch_lib, types, alpha):
    from ..torch_helpers import assert_same_gradients, tensors

    (a,), (b,) = tensors(torch_lib, types[0], (2, 30, 20)), tensors(torch_lib, types[1], (20, 25))
    assert_same_gradients(
        lambda a, b: bp.matmul(a.conj(), b.conj(), alpha=alpha, strategy=NAME),
        lambda a, b: alpha * (a.cdouble() @ b.cdouble()).conj(),
        (a, b),
    )
