"""The kernels that cut groups into spans and add them up compile, and spill nothing."""

import pytest

import blasplan as bp

from ..planner.test_grouped_split_k import NAME, plan_for
from ..problems import E4M3
from ..quantized_problems import planning_for
from .test_tiled_kernels import faults_of

AMAX, BIAS = bp.Spec((), "float32", device="cpu"), bp.Spec((33,), "float32", device="cpu")


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)], ids=str)
@pytest.mark.parametrize(
    "groups, n, dtype, arguments",
    [
        (2, 128, "bfloat16", {}),
        (200, 33, "float32", {"bias": BIAS, "activation": "gelu_erf"}),
        (2, 33, "float64", {"activation": "silu"}),
        (2, 64, "complex64", {}),
        (2, 64, "complex128", {}),
        (2, 64, "int8", {"out_dtype": "float32"}),
        (2, 64, E4M3, {"out_dtype": E4M3, "amax": AMAX}),
    ],
)
def test_they_compile_without_spills(capability, groups, n, dtype, arguments):
    with planning_for(capability):
        plan = plan_for(groups, 100_000, 64, n, dtype, strategy=NAME, **arguments)
    steps = [x for x in plan._compiled.schedule.steps if x.kind in ("cut", "addspans")]
    assert [faults_of(step.launch().source, capability) for step in steps] == [[], []]
