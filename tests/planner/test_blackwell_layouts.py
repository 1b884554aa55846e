"""Blackwell's native route for MXFP8, MXFP4 and NVFP4, as far as the host engine can show it."""

import random

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s
from blasplan.engines import host
from blasplan.kernels.host.memory import raw_bytes

from ..backends import backend
from ..quantized_problems import (
    SCHEMES,
    Linear,
    RandomQuantized,
    each,
    is_dequantized,
    planning_for,
)

PAIRS = {
    "MXFP8": (s.MXFP8, s.MXFP8),
    "MXFP8-e5m2": (SCHEMES["MXFP8-e5m2"], s.MXFP8),
    "MXFP8-MXFP4": (s.MXFP8, s.MXFP4),
    "MXFP4": (s.MXFP4, s.MXFP4),
    "NVFP4": (s.NVFP4, s.NVFP4),
}
HOST = backend("numpy")


def tiled(scales):
    """A matrix of scales in cuBLASLt's documented layout: zero-padded tiles of 128 by 4."""
    rows, blocks = scales.shape
    across = -(-blocks // 4)
    tiles = np.zeros(-(-rows // 128) * across * 512, np.uint8)
    r, c = np.indices(scales.shape)
    at = r // 128 * 512 * across + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    tiles[at] = scales.view(np.uint8)
    return tiles


@pytest.fixture
def calls(monkeypatch):
    """Each cuBLASLt call's scale modes, and the scales that it found or left in memory."""
    seen, run = [], host.gemm.run

    def spy(g, memory):
        run(g, memory)
        width = 16 if g.scale_modes[0] == "VEC16_UE4M3" else 32
        grids = {"A_scale": (g.m, g.k), "B_scale": (g.n, g.k), "D_out_scale": (g.n, g.m)}
        seen.append({"modes": g.scale_modes})
        for role in grids.keys() & g.matrices.keys():
            (rows, length), matrix = grids[role], g.matrices[role]
            address = memory.pointers[matrix.slot] + matrix.offset
            assert address % 16 == 0
            size = tiled(np.zeros((rows, length // width), np.uint8)).size
            seen[-1][role] = raw_bytes(address, size).copy()

    monkeypatch.setattr(host.gemm, "run", spy)
    return seen


@pytest.mark.parametrize("kinds", each(PAIRS))
@pytest.mark.parametrize("m, n, k", [(128, 256, 128), (1, 8, 32), (33, 160, 96), (300, 136, 352)])
def test_scales_reach_cublaslt_in_tiles(calls, kinds, m, n, k):
    linear = Linear(HOST, kinds, (2, m, k), (2, n, k))
    plan = bp.plan_matmul(linear.a, linear.b, out_dtype="float32", strategy="blockwise")
    linear.check(plan)
    assert not is_dequantized(plan)
    mode = "VEC16_UE4M3" if s.NVFP4 in kinds else "VEC32_UE8M0"
    for call, a, b in zip(calls, linear.a.scales, linear.b.parent.scales, strict=True):
        assert call["modes"] == (mode, mode)
        # cuBLASLt computes the transpose, so its A is our b.
        assert np.array_equal(call["A_scale"], tiled(b))
        assert np.array_equal(call["B_scale"], tiled(a))


@pytest.mark.parametrize("m, n", [(128, 128), (5, 32), (161, 288)])
def test_cublaslt_writes_an_mxfp8_result_and_its_scales(calls, m, n):
    linear = Linear(HOST, PAIRS["MXFP8"], (2, m, 64), (2, n, 64))
    out = RandomQuantized(random.Random(0), HOST, s.MXFP8, (2, m, n), written=True)
    plan = bp.plan_matmul(linear.a, linear.b, out=out.array, strategy="blockwise")
    plan(linear.a, linear.b, out=out.array)
    out.assert_holds(linear.product, linear.error(plan))
    for call, scales in zip(calls, out.array.scales, strict=True):
        written = tiled(np.ones(scales.shape, np.uint8)) > 0
        assert np.array_equal(call["D_out_scale"][written], tiled(scales)[written])


@pytest.mark.parametrize("scheme", [s.MXFP4, s.NVFP4], ids=str)
def test_other_results_are_quantized_after_the_native_call(calls, scheme):
    linear = Linear(HOST, (scheme, scheme), (40, 64), (96, 64))
    out = RandomQuantized(random.Random(0), HOST, scheme, (40, 96), written=True)
    plan = bp.plan_matmul(linear.a, linear.b, out=out.array, strategy="blockwise")
    plan(linear.a, linear.b, out=out.array)
    out.assert_holds(linear.product, linear.error(plan))
    assert [call.keys() for call in calls] == [{"modes", "A_scale", "B_scale"}]


@pytest.mark.parametrize("kinds", each(PAIRS))
@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (10, 0), (12, 0)], ids=str)
def test_the_route_needs_blackwell_and_a_pin(kinds, capability):
    a, b = (bp.Spec((4096, 4096), "bfloat16", device="cpu", scheme=x) for x in kinds)
    with planning_for(capability):
        assert bp.supported(a, bp.transpose(b), strategy="blockwise") == (capability >= (10, 0))
        assert is_dequantized(bp.plan_matmul(a, bp.transpose(b)))


def test_tuning_does_not_count_as_a_pin():
    a = bp.Spec((4096, 4096), "bfloat16", device="cpu", scheme=s.MXFP8)
    with planning_for((10, 0)):
        plans = bp.plan_candidates(a, bp.transpose(a), count=50)
        assert plans and all(map(is_dequantized, plans))
