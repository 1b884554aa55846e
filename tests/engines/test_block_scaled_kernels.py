"""The block-scaled kernel compiles for each generation of GPU, and keeps its state in registers."""

import contextlib

import pytest

import blasplan as bp
from blasplan import schemes as s
from blasplan.kernels.gemm.block_scaled.strategy import VARIANTS

from ..packed_weights import plan_of
from ..quantized_problems import planning_for
from .test_tiled_kernels import faults_of

T = bp.batched_transpose


def spec(shape, dtype="bfloat16", scheme=None):
    return bp.Spec(shape, dtype, device="cpu", scheme=scheme)


X, RESULT = spec((512, 1024), scheme=s.FP8_1x128), spec((512, 512))
W = T(spec((512, 1024), scheme=s.FP8_128x128))
GATE = {
    "offsets": spec(8, "int32"),
    "a_index": spec(512, "int64"),
    "activation": "silu",
    "gated": True,
    "out": spec((512, 256), scheme=s.FP8_1x128),
}
USES = {
    "residual": (X, W, {"c": RESULT}),
    "long epilogue": (X, W, {"c": RESULT, "activation": "gelu_erf", "aux": RESULT}),
    "columns": (X, T(X), {}),
    "experts": (X, T(spec((8, 512, 1024), scheme=s.FP8_ROW)), GATE),
    "gathered": (X, W, {"a_index": GATE["a_index"]}),
    "int8": (spec((512, 1024), scheme=s.INT8_ROW), T(spec((512, 1024), scheme=s.INT8_ROW)), {}),
}


@pytest.mark.parametrize(
    "capability, use",
    [
        *[((9, 0), use) for use in USES],
        ((8, 0), "int8"),
        ((8, 9), "gathered"),
        ((10, 0), "columns"),
        ((12, 0), "long epilogue"),
    ],
    ids=str,
)
def test_every_tile_compiles_without_spills(capability, use):
    a, b, arguments = USES[use]
    found = {}
    for name, (tile, parts) in VARIANTS.items():
        is_wanted = parts == 1 or (parts == 4 and use == "residual")
        if is_wanted and (tile.instruction == "wgmma") == (capability == (9, 0)):
            with planning_for(capability), contextlib.suppress(bp.UnsupportedError):
                steps = plan_of(a, b, name, "block_scaled", **arguments)._compiled.schedule.steps
                if len(steps) == 1:
                    found[name] = faults_of(steps[0].launch().source, capability)
    assert len(found) >= 2 and not any(found.values()), found
