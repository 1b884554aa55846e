"""Scratch is bounded, by default and by `max_workspace`."""

import contextlib
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blasplan as bp
from blasplan.contractions import lowering, pricing, scheduling
from blasplan.core.limits import EINSUM_BYTES

from ..backends import NumPy
from ..quantized_problems import planning_for
from .random_contractions import RandomContraction, random_subscripts
from .test_plans import gpu_plan

TRANSFORM = "pi,qj,pqrs,rk,sl->ijkl"


def transform_shapes(n):
    return [(n, n), (n, n), (n, n, n, n), (n, n), (n, n)]


def loops_of(plan):
    return [step for step in plan.steps if step.kind == "loop"]


def test_a_transform_of_12_gib_needs_under_one():
    assert gpu_plan(TRANSFORM, *transform_shapes(200), dtype="float64").workspace_size < 1 << 30
    on_host = bp.plan_einsum(
        TRANSFORM, *[bp.Spec(x, "float64", device="cpu") for x in transform_shapes(200)]
    )
    assert on_host.workspace_size < 1 << 30


@pytest.mark.parametrize("limit", [1 << 12, 1 << 20, 10**8, 1 << 32])
def test_it_keeps_to_any_limit(limit):
    plan = gpu_plan(TRANSFORM, *transform_shapes(200), dtype="float64", max_workspace=limit)
    assert limit / 8 < plan.workspace_size <= limit


def test_given_room_it_is_not_sliced_and_reuses_a_buffer():
    plan = gpu_plan(TRANSFORM, *transform_shapes(200), dtype="float64", max_workspace=1 << 40)
    assert len(plan.steps) == 4
    assert plan.workspace_size == 2 * 8 * 200**4 + 256


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk,kl", [(16384, 16384)] * 3),
        ("eki,ekl,elj->eij", [(10**7, 6, 12), (10**7, 6, 6), (10**7, 6, 12)]),
    ],
)
def test_a_label_that_repeats_no_work_is_sliced_first(subscripts, shapes):
    sliced, whole = (gpu_plan(subscripts, *shapes, max_workspace=n) for n in (None, 1 << 40))
    assert sliced.workspace_size <= EINSUM_BYTES < whole.workspace_size
    times = [sum(x.estimate for x in plan.steps if not x.depth) for plan in (sliced, whole)]
    assert times[0] < 1.03 * times[1]


def test_copies_are_bounded_too():
    plan = gpu_plan("aebf,dfce->abcd", *[(200,) * 4] * 2, dtype="float64")
    assert 0 < plan.workspace_size < 1 << 30


def test_what_no_slice_changes_is_computed_once():
    shapes = (10**6, 512), (512, 8), (8, 512), (512, 512)
    plan = gpu_plan("ij,jk,kl,lm->im", *shapes, optimize=[(1, 2), (0, 2), (0, 1)])
    depths = [step.depth for step in plan.steps if ("input 1", "float32") in step.arrays.values()]
    assert loops_of(plan) and depths == [0]


CASES = [
    (TRANSFORM, transform_shapes(11), "float64", 6000),
    (TRANSFORM, transform_shapes(12), "complex64", 3000),
    ("ij,jk,kl,lm->im", [(3, 9), (9, 900), (900, 9), (9, 3)], "float16", 4000),
    ("ia,ib,ic,id->", [(1001, 2)] * 4, "bfloat16", 2500),
    ("ab,bc,cd,da,ae,ec->", [(40, 40)] * 6, "float32", 5000),
]


@pytest.mark.parametrize(("subscripts", "shapes", "dtype", "limit"), CASES)
def test_slices_give_the_same_numbers(engine, subscripts, shapes, dtype, limit):
    problem = RandomContraction(random.Random(0), engine, subscripts, shapes, dtype, tidy=1)
    options = {"max_workspace": limit, "optimize": subscripts == TRANSFORM}
    plan = bp.plan_einsum(subscripts, *problem.arrays, **options)
    assert loops_of(plan) and plan.workspace_size <= limit
    problem.check(True, **options)
    for _ in range(1 if engine.on_gpu else 4):
        problem.check(True, problem.random_update(), **options)


def test_a_graph_holds_the_loops(gpu):
    subscripts, shapes, dtype, limit = CASES[0]
    problem = RandomContraction(random.Random(0), gpu, subscripts, shapes, dtype, tidy=1)
    expected = gpu.host(bp.einsum(subscripts, *problem.arrays, max_workspace=limit))
    out = problem.poisoned()
    plan = bp.plan_einsum(subscripts, *problem.arrays, out=out.array, max_workspace=limit)
    gpu.synchronize()
    gpu.capture(gpu.stream(), lambda: plan(*problem.arrays, out=out.array))()
    gpu.synchronize()
    np.testing.assert_array_equal(out.read(), expected)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.booleans())
def test_random_contractions_in_half_their_scratch(seed, as_gpu):
    draw = random.Random(seed)
    with planning_for((9, 0)) if as_gpu else contextlib.nullcontext():
        needed = 0
        while needed < 8000:
            subscripts, shapes = random_subscripts(
                draw, draw.randint(2, 5), (2, 3, 5, 1, 6, 17, 24)
            )
            if max(map(np.prod, shapes)) < 20_000:
                plan = bp.plan_einsum(
                    subscripts, *[bp.Spec(x, "float32", device="cpu") for x in shapes]
                )
                needed = plan.workspace_size * (np.prod(plan._routines[0].result.shape) < 50_000)
        problem = RandomContraction(draw, NumPy(), subscripts, shapes)
        limit = int(needed) // 2
        assert (
            bp.plan_einsum(subscripts, *problem.arrays, max_workspace=limit).workspace_size <= limit
        )
        problem.check(True, problem.random_update(), max_workspace=limit)


@pytest.mark.parametrize("rank", range(0, 12, 3))
def test_the_copies_of_any_way_are_sliced(rank, monkeypatch):
    def one(found, machine):
        copying = [x for x in found if x.build().staged] or found
        return pricing.proposals(copying[rank % max(1, len(copying)) :][:1], machine)

    monkeypatch.setattr(scheduling, "proposals", one)
    monkeypatch.setattr(scheduling, "by_family", lambda *_: None)
    monkeypatch.setattr(scheduling, "candidates", lambda *x: lowering.candidates(*x[:-1], False))
    shapes = [(6, 17, 5, 8), (7, 8, 9, 17)]
    with planning_for((9, 0)):
        problem = RandomContraction(
            random.Random(rank), NumPy(), "aebf,dfce->abcd", shapes, "float32", 1
        )
        assert bp.plan_einsum(problem.subscripts, *problem.arrays).workspace_size > 5000
        problem.check(True, problem.random_update(), max_workspace=5000)


def test_a_way_with_copies_is_sliced_where_a_faster_one_cannot_be_made_to_fit():
    shapes = [(30, 8), (2, 8, 30)]
    with planning_for((9, 0)):
        problem = RandomContraction(random.Random(0), NumPy(), "ix,dxi->x", shapes, "float16", 1)
        problem.check(True, max_workspace=1000)


def test_one_stage_needs_no_scratch(engine):
    shapes = [(3, 5, 4, 6), (2, 6, 7, 5)]
    problem = RandomContraction(random.Random(0), engine, "aebf,dfce->abcd", shapes, "float32", 1)
    problem.check(True, max_workspace=0)


def test_a_sliced_sum_is_rounded_once(engine):
    """In bfloat16 itself, adding a slice would soon change nothing."""
    x = engine.array(np.ones((4096, 2)), "bfloat16")
    plan = bp.plan_einsum("ia,ib,ia,ib->", x, x, x, x, optimize=False, max_workspace=1024 + 256)
    assert loops_of(plan)
    assert float(engine.host(plan(x, x, x, x))) == 4 * 4096


@pytest.mark.parametrize("count", [3, 20])
def test_where_nothing_fits_out_is_untouched(engine, count):
    labels = "abcdefghijklmnopqrstu"
    subscripts = ",".join(labels[i : i + 2] for i in range(count))
    problem = RandomContraction(
        random.Random(0), engine, subscripts, [(9, 9)] * count, "float64", 1
    )
    out = problem.poisoned()
    with pytest.raises(bp.UnsupportedError, match="max_workspace") as error:
        bp.einsum(subscripts, *problem.arrays, out=out.array, max_workspace=300)
    assert error.value.reason is bp.Refusal.WORKSPACE
    out.assert_untouched()
    problem.check(True, max_workspace=1 << 14)


def test_the_default_bound_gives_way_where_slices_would_take_too_long(monkeypatch, fresh_cache):
    shapes = [(1 << 15, 8), (8, 8), (8, 8)]
    problem = RandomContraction(random.Random(0), NumPy(), "ij,jk,kl", shapes, "float64", tidy=1)
    for bound, is_kept in (1 << 20, True), (1 << 10, False):
        monkeypatch.setattr(scheduling, "EINSUM_BYTES", bound)
        bp.cache_clear()
        plan = bp.plan_einsum("ij,jk,kl", *problem.arrays, optimize=False)
        assert loops_of(plan) and (plan.workspace_size <= bound + 256) == is_kept
        problem.check(True, problem.random_update(), optimize=False)
