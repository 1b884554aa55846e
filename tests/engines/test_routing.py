"""The sort of a layer's ids, and the sum of its rows."""

import numpy as np
import pytest

from blasplan.arrays import routing
from blasplan.core.dtypes import BF16, F32, I32, I64
from blasplan.core.views import View
from blasplan.kernels.rows.sort import sort
from blasplan.kernels.rows.sum import SumRows
from blasplan.steps.machine import Machine

from ..expert_problems import ROUTINGS, SUMS, check_routing, check_sum
from .test_tiled_kernels import GENERATIONS, faults_of


@pytest.mark.parametrize("case", ROUTINGS, ids=str)
def test_ids_are_sorted_stably(engine, case):
    check_routing(engine, *case)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_without_ids_every_group_is_empty(engine, shape):
    found = routing.route(engine.array(np.zeros(shape, np.int64)), 5)
    assert engine.host(found.offsets).tolist() == [0] * 5


@pytest.mark.parametrize("case", SUMS, ids=str)
def test_rows_are_summed(engine, case):
    check_sum(engine, *case)


def test_the_sum_is_in_float32_and_in_the_order_of_the_choices(engine):
    x = engine.array([[2.0**25], [1], [-(2.0**25)], [256]], "bfloat16")
    index = engine.array([[0, 1, 2, -1], [0, 2, 1, -1], [3, 1, 1, -1]], "int32")
    assert engine.host(routing.sum_rows(x, index)).tolist() == [[0], [1], [258]]


def _sort(tokens, capability, keys=128):
    views = {role: View(role, I32, (1,)) for role in ("ends", "order", "tokens", "places")}
    views["x"] = View("a_index", I64, (8, 1))
    return sort((tokens, 8), views, keys, Machine(True, capability))


def test_a_sort_is_one_launch_while_a_block_or_a_cluster_has_room():
    def launches(*arguments):
        return [(x.grid, x.cluster) for x in (step.launch() for step in _sort(*arguments))]

    assert launches(1, (9, 0)) == launches(512, (8, 0)) == [(1, 1)]
    assert launches(4096, (9, 0)) == [(8, 8)]
    assert launches(4096, (9, 0), 256) == [(16, 8)]
    assert launches(4096, (8, 0)) == [(8, 1)] * 2
    assert launches(1 << 17, (9, 0)) == [(64, 1)] * 2


@pytest.mark.parametrize("capability", GENERATIONS, ids=str)
def test_the_kernels_compile_without_spills(capability):
    views = {role: View(role, BF16, (2048, 1)) for role in ("x", "out")}
    views |= {"a_index": View("a_index", I32, (8, 1)), "alpha": View("alpha", F32, (8, 1))}
    steps = [step for tokens in (1, 8, 512, 4096, 1 << 17) for step in _sort(tokens, capability)]
    steps += [SumRows((tokens, 2048), views, 8, 8 * tokens) for tokens in (1, 4096)]
    for source in {step.launch().source for step in steps}:
        assert faults_of(source, capability) == []
