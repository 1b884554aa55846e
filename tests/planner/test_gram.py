"""Seeing that `b` is the transpose of `a` in the same memory, and what follows from it."""

import json
import pickle
import random

import numpy as np
import pytest

import blasplan as bp
from blasplan.core.views import M
from blasplan.engines import engine_for
from blasplan.plan.tuning import store, trial
from blasplan.plan.tuning.workload import Workload
from blasplan.planner.lowering import lower
from blasplan.planner.strategies import pad, split_k
from blasplan.steps.machine import Machine

from .. import reference as ref
from ..backends import NumPy
from ..layouts import Maker, place
from ..quantized_problems import planning_for

T, H = bp.batched_transpose, bp.batched_adjoint


def values(*shape, dtype="float32", seed=0):
    return ref.random(np.random.default_rng(seed), shape, dtype)


def problem_of(a, b, **arguments):
    return bp.plan_matmul(a, b, **arguments)._compiled.problem


def product_of(a, b, **arguments):
    return lower(problem_of(a, b, **arguments), Machine(True), False).product


def test_gram_products_are_seen(lib):
    x, z = lib.array(values(3, 20, 12)), lib.array(values(20, 12, dtype="complex64"))
    first, ends = x[0], lib.array([5, 12], "int32")
    for a, b in [
        (x, T(x)),
        (T(x), x),
        (x, x.swapaxes(1, 2)),
        (T(x), T(x.swapaxes(1, 2))),
        (x[:1], first.T),
        (x[:, 2:9, ::2], T(x[:, 2:9, ::2])),
        (H(z), z),
        (z, T(z)),
    ]:
        assert product_of(a, b).is_gram
    assert product_of(first, first.T, offsets=ends).is_gram
    assert product_of(first, first.T, out=lib.poisoned((20, 20), "float32").T).is_gram


def test_what_only_begins_at_one_address_shares_a_plan(fresh_cache):
    x, y = values(4, 44, 44), values(4, 44, 44, seed=1)
    for pick in [
        lambda x, y: (x, y),
        lambda x, y: (T(x), T(y)),
        lambda x, y: (x[:, :30], T(y)),
        lambda x, y: (x, T(y[0])),
        lambda x, y: (x[:, :22], T(y[:, ::2])),
        lambda x, y: (x[0, 0], y[0, 0]),
        lambda x, y: (x[0, :1], y[0, :1].T),
        lambda x, y: (x[..., :22], T(y.view("float16")[..., :22])),
    ]:
        bp.matmul(*pick(x, y))
        before = bp.cache_info()
        bp.matmul(*pick(x, x))
        assert bp.cache_info() == before._replace(hits=before.hits + 1)
        assert not problem_of(*pick(x, x)).shares_operands
    for subscripts in "bij,bjk->bik", "bij,bij->b":
        bp.einsum(subscripts, x, y)
        misses = bp.cache_info().misses
        bp.einsum(subscripts, x, x)
        assert bp.cache_info().misses == misses


def test_what_is_no_gram_product():
    x, spec = values(40, 24), bp.Spec((40, 24), "float32", device="cpu")
    assert not problem_of(spec, T(spec)).shares_operands
    assert not problem_of(x, x.T, batch_invariant=True).shares_operands
    assert not problem_of(x, x.T, activation="silu", gated=True).shares_operands
    assert not problem_of(x, x.T, a_index=np.arange(40)).shares_operands
    square = values(24, 24)
    assert not product_of(square, square.T, out=square).is_gram


def test_it_survives_a_cut_along_k_alone():
    x = values(2, 40, 1001, dtype="float16")
    p = product_of(x, T(x))
    assert [core.is_gram for core in split_k._split(p, 4).cores] == [True, True]
    assert p.transposed().is_gram and p.take(0, 1, 1).is_gram
    assert not p.take(M, 0, 20).is_gram
    assert not pad._padded(p).cores[0].is_gram


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(20001, 3001), (8000, 3001), (30000, 2900)])
def test_the_parts_of_k_never_cost_the_triangle(dtype, shape):
    """It would be lost if their partial sums had to be made in chunks."""
    x = np.empty(shape, dtype)
    with planning_for((9, 0)):
        assert "triangular" in str(bp.plan_matmul(T(x), x).route)


@pytest.mark.parametrize("seed", range(24))
def test_the_hosts_result_is_exactly_symmetric(seed):
    draw = random.Random(seed)
    dtype = draw.choice(["bfloat16", "float16", "float32", "float64", "complex64", "complex128"])
    shape = draw.choice([(7, 300), (5, 33, 70), (2, 3, 9, 5), (401, 37), (2, 750, 3)])
    x, wrap = place(draw, NumPy(), values(*shape, dtype=dtype)), draw.choice([T, H])

    def mirrored(y):
        return y.conj().mT if wrap is H and y.dtype.kind == "c" else y.mT

    out = place(draw, NumPy(), NumPy().poisoned((*shape[:-1], shape[-2]), dtype), written=True)
    bp.matmul(x.array, wrap(x.array), out=out.array)
    found = out.read()
    ref.assert_product(found, x.values, mirrored(x.values))
    assert np.array_equal(found, mirrored(found))
    other = bp.matmul(wrap(x.array), x.array)
    assert np.array_equal(other, mirrored(other))


def test_the_epilogue_need_not_be_symmetric(engine):
    x, c, bias = values(400, 16), values(400, 400, seed=1), values(400, seed=2)
    array, out = engine.array(x), engine.array(c)
    bp.matmul(array, array.T, c=out, out=out, bias=engine.array(bias), activation="relu")
    ref.assert_product(engine.host(out), x, x.T, plus=ref.wide(c) + bias, activation="relu")


def test_each_group_along_the_sum_is_hermitian():
    x = values(90, 21, dtype="complex64")
    found = bp.matmul(H(x), x, offsets=np.array([50, 50, 87]))
    for each, rows in zip(found, (x[:50], x[:0], x[50:87]), strict=True):
        ref.assert_product(each, rows.conj().T, rows)
    assert np.array_equal(found, found.conj().mT)


def test_a_plan_takes_one_array_or_two_on_its_own_route(engine):
    given = [values(400, 24, dtype="complex64", seed=seed) for seed in (0, 1)]
    x, y = map(engine.array, given)
    one, two = bp.plan_matmul(x, H(x)), bp.plan_matmul(x, H(y))
    for plan in one, two, pickle.loads(pickle.dumps(one)):
        assert plan._compiled.problem.shares_operands == (plan is not two)
        for b, expected in zip((x, y), given, strict=True):
            ref.assert_product(engine.host(plan(x, H(b))), given[0], expected.conj().T)
        assert plan._variant.cache_info().misses == 0
    assert pickle.loads(pickle.dumps(one)).route == one.route


def test_a_bound_length_is_still_a_gram_product(fresh_cache, monkeypatch):
    x = values(140, 100, dtype="complex64")
    bp.matmul(x[:130], H(x[:130]))
    bp.matmul(x[:130], H(x[:130].copy()))
    monkeypatch.setattr("blasplan.plan.cache.problem_of", None)  # binding needs none
    for rows in x[:134], x[:138]:
        found = bp.matmul(rows, H(rows))
        assert np.array_equal(found, found.conj().T)
        ref.assert_product(bp.matmul(rows, H(rows * 2)), rows, 2 * rows.conj().T)


@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("ik,jk->ij", [(33, 70)]),
        ("bki,bkj->bji", [(3, 70, 33)]),
        ("abk,cdk->abcd", [(5, 7, 70)]),
        ("kil,kjl->ij", [(6, 33, 40)]),
        ("ik,jk,jl->il", [(9, 700), (9, 80)]),
    ],
)
def test_einsum_sees_one_array_twice(gram_products, subscripts, shapes):
    x, *rest = [values(*shape, dtype="float64") for shape in shapes]
    y = values(*x.shape, dtype="float64", seed=1)
    bp.einsum(subscripts, x, y, *rest)
    assert not gram_products
    found = bp.einsum(subscripts, x, x, *rest)
    assert gram_products
    np.testing.assert_allclose(found, np.einsum(subscripts, x, x, *rest), atol=1e-10)
    for planned, called in (x, y), (y, x):
        plan = pickle.loads(pickle.dumps(bp.plan_einsum(subscripts, x, planned, *rest)))
        assert (("ordered", "") in plan.route) == (planned is x)
        expected = np.einsum(subscripts, x, called, *rest)
        np.testing.assert_allclose(plan(x, called, *rest), expected, atol=1e-10)
        assert plan._cache.info().misses == 1


def test_a_trials_operands_share_their_memory(engine):
    x = Maker(engine).random((3, 20, 12), strides=(-240, 12, 1)).array
    problem = problem_of(x, T(x))
    with (owner := engine_for(problem.device)).planning(), owner.bench(0) as bench:
        pointers = Workload(problem, bench)._pointers
    assert pointers["a"] == pointers["b"]


def test_tuning_results_for_one_array_and_for_two(tuning_folder, monkeypatch):
    monkeypatch.setattr(trial, "pick", lambda times: len(times) - 1)
    x, y = values(3, 8, 512), values(3, 8, 512, seed=1)

    def routes():
        store._winners.clear()
        bp.cache_clear()
        return [bp.plan_matmul(x, T(b)).route for b in (x, y)]

    default, _ = routes()
    winner = bp.tune(x, T(y), budget=1e-9).route
    assert routes() == [default, winner] != [winner, winner]

    (path,) = tuning_folder.iterdir()
    record = json.loads(path.read_text())
    del record["shares_operands"]  # as the releases wrote it, for either
    path.write_text(json.dumps(record))
    assert routes() == [winner, winner]

    monkeypatch.setattr(trial, "pick", lambda times: 0)
    bp.tune(x, T(x), budget=1e-9)
    assert routes() == [default, winner]
