"""What new extents share, and that sharing it costs neither speed nor the same bits."""

import itertools
import math
import random
import re

import numpy as np
import opt_einsum
import pytest

import blasplan as bp
from blasplan.contractions import estimates, families, ordering, scheduling, stages
from blasplan.contractions.following import Guide
from blasplan.contractions.subscripts import parse
from blasplan.runtime._symbols import Tape
from blasplan.steps.machine import Machine
from blasplan.steps.schedule import Leg
from blasplan.steps.step import time_of

from ..backends import NumPy
from ..quantized_problems import planning_for
from .random_contractions import RandomContraction
from .test_plans import gpu_plan

HAMILTONIAN = "awb,astc,wsux,xtvy,cyd->buvd"
NETWORKS = "ab,bc,cd,de,ef->af", "pi,qj,pqrs,rk,sl->ijkl", "fij,fj,fkj->fik", HAMILTONIAN
PAIRS = "ij,jk->ik", "bshd,bthd->bhst", "abk,kcd->acbd", "kib,kjb->ijb", "aebf,dfce->abcd"


def shapes_of(subscripts, extents):
    return [tuple(extents[x] for x in term) for term in subscripts.split("->")[0].split(",")]


def drawn(subscripts, draw, most):
    return shapes_of(subscripts, {x: draw.randint(2, most) for x in subscripts})


def site(left, right):
    bonds = dict.fromkeys("ab", left) | dict.fromkeys("cd", right)
    return shapes_of(HAMILTONIAN, bonds | dict.fromkeys("wxy", 5) | dict.fromkeys("stuv", 2))


def forget():
    for cache in stages._along, families._searched, families._guide:
        cache.cache_clear()


def cost_of(path, whole, extents):
    live, total = [{*term} for term in whole.terms], 0
    for positions in path:
        labels = set().union(*[live.pop(i) for i in sorted(positions, reverse=True)])
        live.append(labels & set(whole.result).union(*live))
        work, size = (math.prod(extents[x] for x in each) for each in (labels, live[-1]))
        total += work + ordering._ELEMENT_COST * size
    return total


@pytest.mark.parametrize("subscripts", NETWORKS)
def test_the_order_is_the_best_for_the_very_extents(subscripts):
    draw = random.Random(0)
    peer = opt_einsum.DynamicProgramming(f"combo-{ordering._ELEMENT_COST}", False, True)
    for _ in range(20):
        whole = parse(subscripts, shapes := drawn(subscripts, draw, 40))
        extents = whole.extents(shapes)
        theirs = peer([*map(frozenset, whole.terms)], frozenset(whole.result), extents)
        ours = ordering.path_of(whole, extents, "auto")
        assert cost_of(ours, whole, extents) == cost_of(theirs, whole, extents)


def test_new_bond_dimensions_share_stages_and_routes():
    caches = stages._along, families._searched
    gpu_plan(HAMILTONIAN, *site(70, 90), dtype="float64")
    before = [cache.cache_info().misses for cache in caches]
    for bonds in (71, 93), (65, 100), (77, 81):
        gpu_plan(HAMILTONIAN, *site(*bonds), dtype="float64")
    assert [cache.cache_info().misses for cache in caches] == before


def test_a_hamiltonian_is_applied_without_copying_the_state():
    steps = gpu_plan(HAMILTONIAN, *site(300, 250), dtype="float64").steps
    assert [step.kind for step in steps[-3:]] == ["gemm"] * 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_steps_do_not_depend_on_what_came_first(dtype):
    draw = random.Random(1)
    cases = [(x, drawn(x, draw, 700 // len(x))) for x in 6 * (*PAIRS, *NETWORKS[:3])]

    def explained(order):
        forget()
        return {i: gpu_plan(cases[i][0], *cases[i][1], dtype=dtype).explain() for i in order}

    assert explained(range(len(cases))) == explained(reversed(range(len(cases))))


def everything_in(schedule):
    """With each buffer by its label, its size and its place."""
    steps = re.sub(r",?[()\[\]]", "|", repr(schedule.steps))  # a recording has tuples for lists
    for buffer, offset in schedule.offsets.items():
        steps = steps.replace(repr(buffer), f"{buffer}, {buffer.nbytes} at {offset}")
    return steps, schedule.scratch_size, [(leg, str(why)) for leg, why in schedule.reasons]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_a_recording_gives_the_very_steps_that_following_does(monkeypatch, dtype):
    draw, routes, tapes, stages_met = random.Random(4), set(), [], []

    def schedule(self, slots, words, original=Guide.schedule):
        blanks = [f"{{{i}}}" for i in range(len(slots))]
        found = original(self, slots, words)
        assert everything_in(original(self, blanks, words)) == everything_in(self.follow(words))
        routes.update(strategy for strategy, _ in found.route)
        stages_met.append(self)
        return found

    forget()
    monkeypatch.setattr(Guide, "schedule", schedule)
    monkeypatch.setattr("blasplan.contractions.following.Tape", lambda: tapes.append(1) or Tape())
    for subscripts in 25 * (*PAIRS, *NETWORKS[:3], "ijk->j", "ij,j->ji"):
        gpu_plan(subscripts, *drawn(subscripts, draw, 700 // len(subscripts)), dtype=dtype)
    assert {"direct", "pointer_array", "general"} <= routes
    assert len(tapes) < len(stages_met) / 2


def test_two_stages_from_one_recording_have_scratch_of_their_own(engine):
    """Each sums an operand ahead, and the second does so while the first's result is held."""
    with planning_for((9, 0)):
        for shapes in [(6, 7), (7, 9, 3), (9, 5, 3)], [(5, 6), (6, 70, 3), (70, 40, 3)]:
            draw = random.Random(0)
            problem = RandomContraction(draw, engine, "ij,jkx,kly->il", shapes, "float64", tidy=1)
            problem.check(True, optimize=False)
            plan = bp.plan_einsum(problem.subscripts, *problem.arrays, optimize=False)
            assert "(result 1, sum of input 1, sum of input 2)" in plan.explain()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex128"])
def test_every_member_is_right_on_its_familys_route(engine, dtype):
    draw = random.Random(2)
    with planning_for((9, 0)):
        for subscripts, most in zip(PAIRS, (300, 40, 24, 70, 12), strict=True):
            for _ in range(1 if engine.on_gpu else 3):
                shapes = drawn(subscripts, draw, most)
                RandomContraction(draw, engine, subscripts, shapes, dtype, tidy=1).check(True)


@pytest.mark.parametrize("wrong", [{"route": (Leg("small", ""),)}, {"way": "boxes"}], ids=str)
def test_a_way_or_a_route_that_does_not_suit_is_replaced(monkeypatch, wrong):
    def guide(kind, way, route):
        return Guide(kind, **{"way": way, "route": route} | wrong)

    monkeypatch.setattr(families, "_guide", guide)
    monkeypatch.setattr(families, "_searched", families._searched.__wrapped__)
    shapes = [(50, 70), (70, 60)]
    assert gpu_plan("ij,jk", *shapes, dtype="float64").route == [("direct", "")]
    with planning_for((9, 0)):
        RandomContraction(random.Random(0), NumPy(), "ij,jk", shapes, "float64", tidy=1).check(True)


@pytest.mark.parametrize("k", [72, 77, 320, 333])
def test_a_factor_is_applied_whether_or_not_the_small_kernel_takes_so_many_terms(k):
    shapes = [(3, 100, k), (3, k), (3, 4, k)]
    with planning_for((9, 0)):
        RandomContraction(random.Random(0), NumPy(), "fij,fj,fkj->fik", shapes, "float32", 1).check(
            True
        )


def test_no_family_takes_a_short_sum_to_the_split_kernel():
    """What it truncates there can be more than float32's roundings."""
    for k in range(33, 128, 9):
        assert "split" not in dict(gpu_plan("ij,jk", (1000, k), (k, 1000)).route)
    for side in range(200, 700, 50):  # whose fixed members have 400 terms
        assert "split" not in dict(gpu_plan("ijk,jkl", (side, 9, 10), (9, 10, side)).route)


def test_rough_times_and_families_choose_nearly_as_well_as_exact_ones(monkeypatch):
    draw, cases = random.Random(3), []
    for subscripts, dtype in itertools.product(PAIRS, ("float32", "float64", "bfloat16")):
        cases += [
            (subscripts, drawn(subscripts, draw, x // len(subscripts)), dtype) for x in (600, 1500)
        ]

    def times():
        plans = [gpu_plan(x, *shapes, dtype=dtype) for x, shapes, dtype in cases]
        return np.array([time_of(x._routines[0].schedule.steps, Machine(True)) for x in plans])

    rough = times()
    for name in "_OPTIMISM", "_LEAST_GAIN":
        monkeypatch.setattr(estimates, name, 0)
    monkeypatch.setattr(scheduling, "by_family", lambda *_: None)
    ratios = rough / times()
    assert ratios.mean() < 1.03 and ratios.max() < 1.3
