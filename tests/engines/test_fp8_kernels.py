"""The pass that rounds operands to FP8 compiles for every source, and spills nothing."""

import pytest

import blasplan as bp

from ..backends import NumPy
from ..fp8_rounding import PINNED
from ..packed_weights import FORMATS, Weights, least_k
from ..planner.test_fp8 import spec
from ..quantized_problems import planning_for
from .test_tiled_kernels import faults_of

T = bp.batched_transpose
CAPABILITIES = (9, 0), (8, 9), (10, 0), (12, 0)


def sources(a, b, capability):
    with planning_for(capability):
        steps = bp.plan_matmul(a, b, **PINNED)._compiled.schedule.steps
    return [step.launch().source for step in steps if step.kind == "to_fp8"]


def roomy(source):
    """The engine's last resort, for one whose registers would not allow all its blocks."""
    return source._replace(blocks_per_sm=1)


@pytest.mark.parametrize("side, dtype", [(256, "bfloat16"), (260, "float16"), (259, "bfloat16")])
@pytest.mark.parametrize("capability", CAPABILITIES[:2], ids=str)
def test_plain_sources(capability, side, dtype):
    x, y = (spec(2, side, side, dtype=dtype) for _ in range(2))
    found = {*sources(x, T(y), capability), *sources(x, y, capability)}
    found |= {*sources(T(x), y, capability)}
    found = [roomy(source) if side % 2 else source for source in found]
    assert [faults_of(source, capability) for source in found] == [[]] * 4


@pytest.mark.parametrize("number", range(len(FORMATS)))
def test_packed_sources(number):
    """Orientations, types and GPUs take turns. FP8 along K would need no pass."""
    name, dtype = FORMATS[number], ("bfloat16", "float16")[number // 2 % 2]
    k, capability = least_k(name, 300), CAPABILITIES[number % 7 % 4]
    w = Weights(NumPy(), name, (k, k), dtype).array
    b = w if number % 2 or name.startswith(("FP8", "float8")) else T(w)
    _, source = sources(spec(8, k, dtype=dtype), b, capability)
    assert faults_of(roomy(source), capability) == []
