"""`alpha`, `beta` and `c`, and operands in wrappers."""

import pickle
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blasplan as bp

from ..backends import NumPy
from ..layouts import Maker
from ..quantized_problems import planning_for
from .random_contractions import RandomContraction, assert_right
from .test_plans import gpu_plan

SEEDS = st.integers(0, 2**32)
KINDS = ["ij,jk->ik", "ij,jk,kl->il", "ij,ij->ij", "ij->ji", "ij,j,jk->ki"]


def matrices(make, subscripts, dtype="float32"):
    terms = subscripts.split("->")[0].split(",")
    operands = [make.random((8,) * len(term), dtype) for term in terms]
    return [x.array for x in operands], [x.values for x in operands]


def test_random_updates(lib):
    @settings(max_examples=4 if lib.on_gpu else 200)
    @given(SEEDS, st.booleans())
    def check(seed, with_out):
        problem = RandomContraction(random.Random(seed), lib)
        problem.check(with_out, problem.random_update())

    check()


@settings(max_examples=200)
@given(SEEDS, st.booleans())
def test_random_updates_by_the_steps_of_a_gpu(seed, with_out):
    with planning_for((9, 0)):
        problem = RandomContraction(random.Random(seed), NumPy())
        problem.check(with_out, problem.random_update())


@pytest.mark.parametrize(
    ("subscripts", "shapes", "result"),
    [
        ("abk,kcd->cdab", [(30, 40, 200), (200, 20, 50)], (20, 50, 30, 40)),
        ("abi,icd,dej->abcej", [(64, 4, 64)] * 3, (64, 4, 4, 4, 64)),
        ("fij,fj,fkj->fik", [(9999, 6, 6), (9999, 6), (9999, 6, 6)], (9999, 6, 6)),
        ("abc->cba", [(300, 50, 700)], (700, 50, 300)),
        ("ab->a", [(30, 50)], (30,)),
    ],
)
def test_an_update_adds_no_step(subscripts, shapes, result):
    c = bp.Spec(result, "float64")
    plain = gpu_plan(subscripts, *shapes, dtype="float64").steps
    steps = gpu_plan(subscripts, *shapes, dtype="float64", alpha=2, beta=3, c=c).steps
    assert len(steps) == len(plain)
    assert ("c", "float64") in steps[-1].arrays.values()


@pytest.mark.parametrize("subscripts", KINDS)
def test_a_beta_of_zero_does_not_read_c(engine, subscripts):
    make = Maker(engine)
    arrays, values = matrices(make, subscripts)
    for beta in 0, engine.array(np.zeros((), "float32")):
        out = make.poisoned((8, 8))
        bp.einsum(subscripts, *arrays, out=out.array, c=out.array, beta=beta, alpha=2)
        assert_right(out.read(), subscripts, values, 2)


def test_a_python_alpha_of_zero_does_not_read_the_operands(engine):
    make = Maker(engine)
    x, c = make.poisoned((8, 8)).array, make.random((8,))
    plan = bp.plan_einsum("ij,jk,kl", x, x, x, alpha=0, c=c.array, beta=2)
    for found in (
        bp.einsum("ij,jk,kl", x, x, x, alpha=0, c=c.array, beta=2),
        plan(x, x, x, c=c.array),
    ):
        np.testing.assert_array_equal(engine.host(found), np.tile(2 * c.values, (8, 1)))
    assert np.isnan(engine.host(plan(x, x, x, c=c.array, alpha=1))).all()


@pytest.mark.parametrize("subscripts", KINDS[:2])
def test_c_may_overlap_out_in_any_way_and_be_an_operand(engine, subscripts):
    make = Maker(engine)
    arrays, values = matrices(make, subscripts)
    out = make.random((8, 8))
    bp.einsum(subscripts, *arrays, out=out.array, c=out.array.T)
    assert_right(out.read(), subscripts, values, plus=out.values.T)
    bp.einsum(subscripts, *arrays, out=arrays[0], c=arrays[0], beta=-1)
    assert_right(engine.host(arrays[0]), subscripts, values, plus=-values[0])


@pytest.mark.parametrize("subscripts", ["ik,jk->ij", "aik,ajk->jia", "ik,k,jk->ij"])
@pytest.mark.parametrize("compute", [None, "f16"])
def test_alpha_brings_a_sum_into_the_range_of_float16(engine, subscripts, compute):
    terms = subscripts.split("->")[0].split(",")
    arrays = [
        engine.array(np.full((16,) * len(x), 128 if x != "k" else 1), "float16") for x in terms
    ]
    found = bp.einsum(subscripts, *arrays, alpha=2.0**-26, compute=compute)
    np.testing.assert_array_equal(engine.host(found), 2.0**-8)


def test_int32_takes_whole_numbers(engine):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 9, 16), np.int8)
    c, arrays = np.arange(9, dtype=np.int32), [engine.array(a), engine.array(b)]
    found = bp.einsum("ik,jk->ji", *arrays, alpha=3, beta=-2, c=engine.array(c))
    np.testing.assert_array_equal(engine.host(found), 3 * b.astype(int) @ a.T - 2 * c)
    with pytest.raises(TypeError, match="alpha is real"):
        bp.einsum("ik,jk->ji", *arrays, alpha=0.5)


def test_a_plan_keeps_its_numbers_and_needs_its_arrays(engine):
    make = Maker(engine)
    (arrays, values), c = matrices(make, KINDS[1]), make.random((8, 8))
    planned = bp.plan_einsum(KINDS[1], *arrays, alpha=2, beta=-1, c=c.array, max_workspace=1 << 20)
    for plan in planned, pickle.loads(pickle.dumps(planned)):
        assert plan.explain() == planned.explain()
        assert_right(engine.host(plan(*arrays, c=c.array)), KINDS[1], values, 2, -c.values)
        found = plan(*arrays, c=c.array, alpha=0.25, beta=3)
        assert_right(engine.host(found), KINDS[1], values, 0.25, 3 * c.values)
        assert plan._cache.info().misses == 1
        with pytest.raises(bp.PlanMismatchError, match="an array as c"):
            plan(*arrays)
        with pytest.raises(bp.UnsupportedError, match="max_workspace"):
            plan(*arrays, c=c.array, max_workspace=0)


def test_a_graph_reads_its_scalars_when_it_runs(gpu):
    make = Maker(gpu)
    (arrays, values), out = matrices(make, KINDS[1]), make.random((8, 8))
    alpha, beta = (gpu.array(np.ones((), "float32")) for _ in range(2))
    gpu.synchronize()
    update = {"alpha": alpha, "beta": beta, "c": out.array, "out": out.array}
    bp.plan_einsum(KINDS[1], *arrays, **update)
    replay = gpu.capture(gpu.stream(), lambda: bp.einsum(KINDS[1], *arrays, **update))
    alpha *= 3
    beta *= -2
    gpu.synchronize()
    replay()
    gpu.synchronize()
    assert_right(out.read(), KINDS[1], values, 3, -2 * out.values)


WRAPPERS = [
    (bp.batched_transpose, lambda x: x.swapaxes(-1, -2)),
    (bp.batched_adjoint, lambda x: x.swapaxes(-1, -2).conj()),
    (lambda x: bp.batched_transpose(bp.batched_adjoint(x)), np.conj),
    (lambda x: x, lambda x: x),
]


@pytest.mark.parametrize("count", [4, 20])
def test_any_operand_may_be_in_any_wrapper(lib, count):
    make, labels = Maker(lib), "abcdefghijklmnopqrstu"
    subscripts = ",".join(f"Z{labels[i : i + 2]}" for i in range(count)) + f"->Za{labels[count]}"
    operands = [make.random((2, 3, 3), "complex128") for _ in range(count)]
    plan = bp.plan_einsum(subscripts, *[bp.batched_adjoint(x.array) for x in operands])
    for turn in range(1 if lib.on_gpu else 4):
        pairs = [(WRAPPERS[(i + turn) % 4], x) for i, x in enumerate(operands)]
        wrapped = [wrap(x.array) for (wrap, _), x in pairs]
        values = [meaning(x.values) for (_, meaning), x in pairs]
        for found in bp.einsum(subscripts, *wrapped), pickle.loads(pickle.dumps(plan))(*wrapped):
            assert_right(lib.host(found), subscripts, values)


def test_a_wrapper_has_the_shape_that_it_shows():
    x = np.arange(6.0).reshape(2, 3)
    plan = bp.plan_einsum("ij,jk", bp.adjoint(bp.Spec((2, 3), "float64")), x)
    assert plan.operands[0] == ((3, 2), "float64")
    np.testing.assert_array_equal(plan(bp.transpose(x), x), x.T @ x)


def test_torchs_lazy_conjugates_and_negatives(torch_lib):
    make = Maker(torch_lib)
    x, y, c = (make.random((5, 5), "complex64") for _ in range(3))
    found = bp.einsum("ij,jk,kl", x.array.conj(), y.array, x.array.mH, c=c.array.conj())
    values = [x.values.conj(), y.values, x.values.conj().T]
    assert_right(torch_lib.host(found), "ij,jk,kl", values, plus=c.values.conj())
    found = bp.einsum("ij,jk", y.array.real, x.array.conj().imag)
    assert_right(torch_lib.host(found), "ij,jk", [y.values.real, -x.values.imag])
