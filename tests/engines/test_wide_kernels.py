"""The mainloops for 32 bits and more compile for each generation of GPU, and do not spill."""

import numpy as np
import pytest

import blasplan as bp

from ..quantized_problems import planning_for
from .test_dense_kernels import ENDS, GATE, T, spec
from .test_kernels import sources
from .test_tiled_kernels import faults_of

SIDE = 2560


def uses(dtype):
    x, odd, w = spec((SIDE, SIDE), dtype), spec((300, 301), dtype), spec((8, SIDE, SIDE), dtype)
    same = np.empty((2048, 256), dtype)
    deep = spec((2, 1, 3, 256, 256), dtype), spec((1, 2, 3, 256, 256), dtype)
    found = {
        "three batch axes": (*deep, {}),
        "accumulating": (x, T(x), {"c": x}),
        "unaligned": (odd, T(odd), {"max_workspace": 0}),
        "Gram": (same, bp.adjoint(same), {}),
        "groups of rows": (x, w, ENDS),
        "groups of terms": (T(x), x, ENDS),
    }
    if "float" in dtype:
        found["saved activation"] = (
            x,
            x,
            {"bias": spec(SIDE, dtype), "activation": "gelu", "aux": x},
        )
        found["gate"] = x, w, ENDS | GATE
        found["saved in groups"] = x, w, ENDS | {"c": x, "activation": "gelu_erf", "aux": x}
    return found


def spills_of(plan, capability):
    """Long sums and special values have arrays in local memory on purpose. A kernel that would
    spill with two blocks on an SM is compiled for one."""
    kernels = sources(plan._compiled.schedule.steps)
    found = [
        faults_of(x._replace(blocks_per_sm=min(x.blocks_per_sm, 1)), capability) for x in kernels
    ]
    return [fault for each in found for fault in each if "stack frame" not in fault]


@pytest.mark.parametrize(
    "strategy, dtype",
    [("split", "float32"), ("split", "complex64"), ("double", "float64"), ("double", "complex128")],
)
@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)], ids=str)
def test_nothing_spills(capability, strategy, dtype):
    for name, (a, b, arguments) in uses(dtype).items():
        with planning_for(capability):
            plan = bp.plan_matmul(a, b, strategy=strategy, **arguments)
        assert spills_of(plan, capability) == [], name


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)], ids=str)
def test_float16_pieces_spill_nothing(capability, dtype):
    x = spec((SIDE, SIDE), dtype)
    with planning_for(capability):
        plan = bp.plan_matmul(x, x, c=x, compute="f16x3")
    assert [step.kind for step in plan.steps[:3]] == ["splitting", "splitting", "presplit"]
    assert spills_of(plan, capability) == []


@pytest.mark.parametrize("capability", [(8, 9), (12, 0)], ids=str)
def test_a_tile_of_each_fits_the_least_shared_memory(capability):
    for strategy, dtype in ("split", "float32"), ("double", "complex128"):
        x = spec((SIDE, SIDE), dtype)
        with planning_for(capability):
            plan = bp.plan_matmul(x, x, strategy=strategy)
        assert spills_of(plan, capability) == []
