"""`einsum` gives NumPy's values, by whichever way a stage is done."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blasplan as bp
from blasplan.contractions import lowering, pricing, scheduling

from ..backends import NumPy
from ..layouts import Maker
from ..quantized_problems import planning_for
from .random_contractions import RandomContraction, assert_right

SEEDS = st.integers(0, 2**32)
# Between them: each place for a factor, sides and terms in several runs, and each kind of copy.
HARD = [
    ("fij,fj,fkj->ikf", [(5, 3, 4), (5, 4), (5, 6, 4)]),
    ("fij,jkf,fk->fik", [(5, 3, 4), (4, 6, 5), (5, 6)]),
    ("bij,bij,bjk->kib", [(2, 3, 4), (2, 3, 4), (2, 4, 5)]),
    ("eqia,eq,eqja->eij", [(3, 4, 5, 2), (3, 4), (3, 4, 5, 2)]),
    ("bhsd,hbtd->tsh", [(2, 3, 4, 8), (3, 2, 5, 8)]),
    ("aebf,dfce->abcd", [(2, 3, 4, 5), (3, 5, 2, 3)]),
    ("ijb,jkb->ikb", [(3, 4, 9), (4, 2, 9)]),
]


def test_random_contractions(lib):
    @settings(max_examples=4 if lib.on_gpu else 200)
    @given(SEEDS, st.booleans())
    def check(seed, with_out):
        RandomContraction(random.Random(seed), lib).check(with_out)

    check()


@settings(max_examples=200)
@given(SEEDS, st.booleans())
def test_random_contractions_by_the_steps_of_a_gpu(seed, with_out):
    with planning_for((9, 0)):
        RandomContraction(random.Random(seed), NumPy()).check(with_out)


@pytest.mark.parametrize(("subscripts", "shapes"), HARD, ids=[x for x, _ in HARD])
@pytest.mark.parametrize("is_update", [False, True])
def test_every_way_is_right(engine, subscripts, shapes, is_update, monkeypatch, fresh_cache):
    problem = RandomContraction(random.Random(0), engine, subscripts, shapes, "float32", tidy=1)
    counts = [1]

    def only(found, machine):
        counts.append(len(found))
        return pricing.proposals([found[rank % len(found)]], machine)

    monkeypatch.setattr(scheduling, "proposals", only)
    monkeypatch.setattr(scheduling, "by_family", lambda *_: None)
    monkeypatch.setattr(scheduling, "candidates", lambda *x: lowering.candidates(*x[:-1], False))
    with planning_for((9, 0)):
        rank = 0
        while rank < max(counts):
            bp.cache_clear()
            problem.check(True, problem.random_update() if is_update else {})
            rank += (15 if is_update else 5) if engine.on_gpu else 1
    assert max(counts) >= 5


@pytest.mark.parametrize(
    ("dtype", "batch", "k"), [("float32", 1 << 14, 8), ("complex64", 50, 5), ("bfloat16", 50, 32)]
)
def test_the_small_kernels_take_a_factor_along_k(engine, dtype, batch, k):
    shapes = [(batch, 4, k), (batch, k), (batch, 3, k)]
    problem = RandomContraction(random.Random(0), engine, "fij,fj,fkj->fik", shapes, dtype, tidy=1)
    with planning_for((9, 0)):
        (step,) = bp.plan_einsum(problem.subscripts, *problem.arrays).steps
        assert (step.kind, step.arrays["weight"][0]) == ("small", "input 1")
        problem.check(with_out=True)


@pytest.mark.parametrize("position", range(4))
def test_out_may_be_an_operand(engine, position):
    operands = [Maker(engine, seed).random((6, 6)) for seed in range(4)]
    arrays = [x.array for x in operands]
    bp.einsum("ij,jk,kl,lm->mi", *arrays, out=arrays[position])
    assert_right(operands[position].read(), "ij,jk,kl,lm->mi", [x.values for x in operands])


def test_a_transposition_in_place(engine):
    x = Maker(engine).random((7, 7))
    bp.einsum("ij->ji", x.array, out=x.array)
    np.testing.assert_array_equal(x.read(), x.values.T)


@pytest.mark.parametrize("count", [9, 17, 18, 22])
def test_more_operands_than_a_product_has_arrays(engine, count):
    labels = "abcdefghijklmnopqrstuvw"
    subscripts = ",".join(labels[i : i + 2] for i in range(count))
    problem = RandomContraction(
        random.Random(0), engine, subscripts, [(3, 3)] * count, "float64", 1
    )
    problem.check(with_out=True)
    problem.check(True, problem.random_update())
    found = bp.plan_einsum(subscripts, *problem.arrays)(*problem.arrays)
    assert_right(engine.host(found), subscripts, problem.values)


def test_int8_is_summed_in_int32(engine):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 4, 9, 16), np.int8)
    found = engine.host(bp.einsum("xik,yjk->ji", engine.array(a), engine.array(b)))
    assert found.dtype == np.int32
    np.testing.assert_array_equal(found, np.einsum("xik,yjk->ji", a, b, dtype=np.int32))


@pytest.mark.parametrize("subscripts", ["ik,jk->ji", "ij,ij->ij", "ij,kl->ik"])
def test_an_fp8_result_saturates(engine, subscripts):
    x = engine.array(np.full((16, 16), 32), "float8_e4m3fn")
    found = bp.einsum(subscripts, x, x, out_dtype="float8_e4m3fn")
    np.testing.assert_array_equal(engine.host(found).astype(float), 448)


def test_float16_may_give_what_only_float32_holds(engine):
    x = engine.array(np.full((3, 4, 64), 64), "float16")
    found = bp.einsum("bik,bjk->jbi", x, x, out_dtype="float32")
    np.testing.assert_array_equal(engine.host(found), 64**3)


def test_numbers_and_sublists():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    total = bp.einsum(x, [0, 1], x, [0, 1])
    assert (type(total), total) == (np.float32, 55)
    found = bp.einsum(",,ij->ji", 2, total, x)
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found, 110 * x.T)
    np.testing.assert_array_equal(bp.einsum(x, [..., 27], [27, ...]), x.T)


def test_scratch_past_what_the_pool_keeps_comes_from_the_library(engine, monkeypatch):
    monkeypatch.setattr("blasplan.contractions.calls.RETAINED_BYTES", 0)
    shapes = [(9, 8), (8, 7), (7, 6)]
    problem = RandomContraction(random.Random(0), engine, "ij,jk,kl", shapes, "float64", tidy=1)
    assert bp.plan_einsum("ij,jk,kl", *problem.arrays).workspace_size
    problem.check(with_out=False)


def test_streams_and_graphs(gpu):
    shapes = [(40, 5, 6), (40, 6, 6), (40, 6, 5)]
    problem = RandomContraction(random.Random(0), gpu, "eik,ekl,elj->eij", shapes, "float32", 1)
    stream, out = gpu.stream(), problem.poisoned()
    gpu.synchronize()
    found = bp.einsum(problem.subscripts, *problem.arrays, stream=stream)
    gpu.capture(stream, lambda: bp.einsum(problem.subscripts, *problem.arrays, out=out.array))()
    gpu.synchronize()
    assert_right(gpu.host(found), problem.subscripts, problem.values)
    np.testing.assert_array_equal(out.read(), gpu.host(found))


def test_arrays_that_blasplan_cannot_make_need_only_out(numba_gpu):
    values = list(np.random.default_rng(0).normal(size=(3, 5, 5)))
    operands = [numba_gpu.cuda.to_device(x) for x in values]
    out = numba_gpu.cuda.to_device(np.full((5, 5), np.nan))
    bp.einsum("ij,jk,kl->li", *operands, out=out)
    assert_right(out.copy_to_host(), "ij,jk,kl->li", values)
    with pytest.raises(TypeError, match="out="):
        bp.einsum("ij,jk,kl->li", *operands)


def test_an_ellipsis_that_the_result_lacks_is_summed(lib):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(2, 5, 3)), rng.normal(size=(5, 4))
    found = lib.host(bp.einsum("...i,...o->io", lib.array(x), lib.array(g)))
    np.testing.assert_allclose(found, x.sum(0).T @ g, rtol=0, atol=1e-13)


def test_any_number_of_labels(engine):
    import opt_einsum

    matrices = np.random.default_rng(0).normal(size=(120, 2, 2))
    expected, operands = np.linalg.multi_dot(matrices), list(map(engine.array, matrices))
    sublists = [x for i, m in enumerate(operands) for x in (m, [1000 * i, 1000 * (i + 1)])]
    letters = [opt_einsum.get_symbol(i) + opt_einsum.get_symbol(i + 1) for i in range(120)]
    for found in bp.einsum(*sublists), bp.einsum(",".join(letters), *operands):
        np.testing.assert_allclose(engine.host(found), expected, rtol=1e-9)


def test_letters_of_any_alphabet():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 3))
    np.testing.assert_allclose(bp.einsum("μλ,λξ->ξμ", a, b), (a @ b).T, rtol=0, atol=1e-14)
    with pytest.raises(ValueError, match="must be letters"):
        bp.einsum("…i,…i", a, b)


@pytest.mark.parametrize("optimize", [("greedy", 10**6), ["optimal", 2.0**40], ("dp", 1), None])
def test_optimize_as_numpy_spells_it(optimize):
    a, b, c = np.random.default_rng(0).normal(size=(3, 6, 6))
    found = bp.einsum("ij,jk,kl", a, b, c, optimize=optimize)
    np.testing.assert_allclose(found, a @ b @ c, rtol=0, atol=1e-13)
