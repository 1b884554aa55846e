"""The tiled kernel compiles for each generation of GPU, and keeps its state in registers."""

import re

import pytest

import blasplan as bp
from blasplan.kernels.gemm.mixed_input.strategy import GEMVS
from blasplan.kernels.gemm.mixed_input.tiles import TILES

from ..backends import NumPy
from ..packed_weights import FORMATS, Weights, plan_of
from ..quantized_problems import planning_for

pytest.importorskip("nvmath.bindings", reason="needs the extra [cu13] or [cu12]")
from blasplan.engines.cuda import compiler

GENERATIONS = (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)


def tiles_of(capability):
    return [tile for tile in TILES if capability == (9, 0) or tile.instruction != "wgmma"]


def source_of(capability, tile, name, dtype, parts=1, gated=False, are_experts=False):
    """With a bias and an activation. It is None if the tile's stages do not fit on this GPU."""
    lib, dtype = NumPy(), "float32" if tile.instruction == "fma" else dtype
    w = bp.batched_transpose(Weights(lib, name, (2,) * are_experts + (256, 1536), dtype).array)
    x, bias = (lib.poisoned(shape, dtype) for shape in ((tile.m, 1536), (256,)))
    given = {"offsets": bp.Spec(2, "int32")} if are_experts else {}
    given |= {"a_index": bp.Spec(99, "int64")} if are_experts and tile.may_gather else {}
    with planning_for(capability):
        try:
            variant = f"{tile.instruction} {tile.m}x{tile.n}/{parts}"
            plan = plan_of(x, w, variant, bias=bias, activation="silu", gated=gated, **given)
        except bp.UnsupportedError as refusal:
            assert "shared memory" in str(refusal)
            return None
    return plan._compiled.schedule.steps[-1].launch().source


def faults_of(source, capability):
    """What the assembler reports of spills, and of wgmma that it had to make synchronous."""
    options = compiler.options_for(source, capability)
    options += [b"--ptxas-options=-v", b"-no-cache"]
    _, log = compiler.compiled(source.text(), options)
    assert "bytes spill stores" in log, log
    return re.findall(r"[1-9]\d* bytes (?:spill stores|stack frame)|serialized.*", log)


@pytest.mark.parametrize("number", range(len(FORMATS)))
@pytest.mark.parametrize("capability", GENERATIONS, ids=str)
def test_every_format_and_every_tile_compile_without_spills(capability, number):
    """They meet in another pairing on each GPU. The soak `spills` has every pair."""
    tiles = tiles_of(capability)
    assert len(tiles) <= len(FORMATS)
    first, dtype = number + 5 * GENERATIONS.index(capability), ("bfloat16", "float16")[number % 2]
    parts = 1 + (capability == (9, 0) and number % 3 == 0)
    found = (source_of(capability, x, FORMATS[number], dtype, parts) for x in (tiles * 4)[first:])
    assert faults_of(next(filter(None, found)), capability) == []


@pytest.mark.parametrize("number", range(len(TILES)))
def test_every_tile_compiles_with_a_gate_without_spills(number):
    name, parts = ("Q4_0", "Q4_K", "FP8_ROW")[number % 3], 1 + number % 2
    source = source_of((9, 0), TILES[number], name, "bfloat16", parts, gated=True)
    assert faults_of(source, (9, 0)) == []


@pytest.mark.parametrize("use", [{"parts": "stream-K"}, {"are_experts": True}], ids=str)
@pytest.mark.parametrize("number", [i for i, x in enumerate(TILES) if x.n in (64, 128)])
def test_stream_k_and_gathered_rows_compile_without_spills(number, use):
    tile, name = TILES[number], ("Q4_0", "Q4_K", "FP8_128x128")[number % 3]
    for capability in [(9, 0)] + [(8, 0)] * (tile.instruction != "wgmma"):
        source = source_of(capability, tile, name, "bfloat16", gated=number % 2 == 0, **use)
        assert faults_of(source, capability) == []


@pytest.mark.parametrize("tile", [x for x in TILES if x.m <= 32 and x.n == 128], ids=str)
def test_parts_of_k_for_experts_compile_without_spills(tile):
    source = source_of((9, 0), tile, "FP8_128x128", "bfloat16", 2, True, are_experts=True)
    assert faults_of(source, (9, 0)) == []


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_growing_length_meets_few_kernels(dtype):
    w = bp.transpose(bp.Spec((4096, 4096), dtype, device="cpu", scheme=bp.schemes.Q4_0))
    with planning_for((9, 0)):
        plans = [
            bp.plan_matmul(bp.Spec((m, 4096), dtype), w, strategy="tiled") for m in range(1, 600)
        ]
    assert len({plan._compiled.schedule.steps[-1].launch().source for plan in plans}) <= 10


@pytest.mark.parametrize("variant", GEMVS)
@pytest.mark.parametrize("capability", GENERATIONS, ids=str)
def test_the_vector_kernel_compiles_without_spills(capability, variant):
    lib = NumPy()
    for name, dtype, gated in ("Q4_0", "bfloat16", True), ("uint4", "float16", False):
        w = bp.transpose(Weights(lib, name, (256, 1536), dtype).array)
        x, bias = (lib.poisoned(shape, dtype) for shape in ((1, 1536), (256,)))
        with planning_for(capability):
            plan = plan_of(x, w, variant, bias=bias, activation="silu", gated=gated)
        assert faults_of(plan._compiled.schedule.steps[-1].launch().source, capability) == []
