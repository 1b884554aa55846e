"""The W4A8 kernel and its pass compile, and keep their state in registers."""

import pytest

import blasplan as bp
from blasplan.kernels.gemm.w4a8.strategy import VARIANTS

from ..backends import NumPy
from ..packed_weights import Weights, plan_of
from ..quantized_problems import planning_for
from .test_tiled_kernels import faults_of


@pytest.mark.parametrize("number, variant", list(enumerate(VARIANTS)))
def test_every_variant_compiles_without_spills(number, variant):
    lib, are_experts = NumPy(), variant.endswith("/1")
    name, dtype = ("Q4_0", "uint4", "Q4_1")[number % 3], ("bfloat16", "float16")[number % 5 == 1]
    w = bp.batched_transpose(Weights(lib, name, (2,) * are_experts + (256, 1536), dtype).array)
    x, bias = (lib.poisoned(shape, dtype) for shape in ((200, 1536), (256,)))
    given = {"offsets": bp.Spec(2, "int32"), "a_index": bp.Spec(99, "int64")} if are_experts else {}
    given |= {"bias": bias, "activation": "silu", "gated": number % 2 == 0, "compute": "fp8"}
    with planning_for((9, 0)):
        steps = plan_of(x, w, variant, "w4a8", **given)._compiled.schedule.steps
    assert [faults_of(step.launch().source, (9, 0)) for step in steps] == [[], []]
