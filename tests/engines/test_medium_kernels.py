"""The medium kernel compiles for each generation of GPU, and keeps its sums in registers."""

import pytest

import blasplan as bp

from ..packed_weights import plan_of
from ..planner.test_medium import every_multiply
from ..quantized_problems import planning_for
from .test_tiled_kernels import faults_of


def launch_of(capability, m, n, k, dtype, multiply):
    a, b = (bp.Spec((500, *sides), dtype, device="cpu") for sides in ((m, k), (k, n)))
    with planning_for(capability):
        return plan_of(a, b, f"{multiply} 64x64", "medium")._compiled.schedule.steps[-1].launch()


@every_multiply
@pytest.mark.parametrize(
    "capability, sides",
    [((8, 0), (33, 33, 33)), ((9, 0), (64, 64, 200)), ((12, 0), (63, 63, 63))],
    ids=str,
)
def test_every_multiply_compiles_without_spills(capability, sides, dtype, multiply):
    launch = launch_of(capability, *sides, dtype, multiply)
    assert faults_of(launch.source, capability) == []
    assert launch.shared_bytes <= 99 << 10  # the least that any of these GPUs gives a block


@pytest.mark.parametrize(
    "m, n, dtype, multiply", [(40, 40, "float64", "doubles"), (4, 64, "bfloat16", "halves")]
)
def test_a_growing_length_meets_few_kernels(m, n, dtype, multiply):
    launches = [launch_of((9, 0), m, n, k, dtype, multiply) for k in range(33, 3000, 7)]
    assert len({launch.source for launch in launches}) <= 8
