"""The dense kernel compiles for each generation of GPU, and keeps its state in registers."""

import pytest

import blasplan as bp
from blasplan.kernels.gemm.dense.tiles import DENSE_TILES

from ..packed_weights import plan_of
from ..quantized_problems import planning_for
from .test_tiled_kernels import GENERATIONS, faults_of

T = bp.batched_transpose


def spec(shape, dtype="bfloat16"):
    return bp.Spec(shape, dtype, device="cpu")


ENDS = {"offsets": spec(8, "int32")}
GATE = {"a_index": spec(512, "int64"), "activation": "silu", "gated": True}
USES = {
    "gate": (spec((64, 256)), T(spec((8, 512, 256))), ENDS | GATE),
    "saved gate": (
        spec((64, 256)),
        T(spec((8, 512, 256))),
        ENDS | GATE | {"aux": spec((512, 512))},
    ),
    "weighted": (
        spec((512, 256)),
        spec((8, 256, 512)),
        ENDS | {"alpha": spec((512, 1), "float32")},
    ),
    "groups of terms": (T(spec((512, 256))), spec((512, 256)), ENDS),
    "unaligned": (spec((3, 197, 197)), spec((3, 197, 199)), {"bias": spec(199)}),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("capability", GENERATIONS, ids=str)
def test_every_tile_compiles_without_spills(capability, use):
    a, b, arguments = USES[use]
    multiply = "wgmma" if capability == (9, 0) else "mma"
    tiles = [
        x for x in DENSE_TILES if x.instruction == multiply and (x.may_halve or "gate" not in use)
    ]
    for tile in tiles:
        with planning_for(capability):
            step = plan_of(a, b, tile.name, "dense", **arguments)._compiled.schedule.steps[-1]
        assert faults_of(step.launch().source, capability) == [], tile


def test_halves_of_a_gate_that_are_not_whole_panels_compile_without_spills():
    with planning_for((9, 0)):
        plan = bp.plan_matmul(
            spec((200, 3072)), T(spec((12288, 3072))), gated=True, activation="silu"
        )
    (step,) = plan._compiled.schedule.steps
    assert step.tile.n == 192
    assert faults_of(step.launch().source, (9, 0)) == []


@pytest.mark.parametrize("use", ["gate", "weighted"])
def test_parts_of_k_for_groups_of_rows_compile_without_spills(use):
    a, b, arguments = USES[use]
    for tile in [x for x in DENSE_TILES if x.may_split and x.may_halve]:
        with planning_for((9, 0)):
            plan = plan_of(a, b, f"{tile.name} in 2 parts", "dense", **arguments)
        assert faults_of(plan._compiled.schedule.steps[-1].launch().source, (9, 0)) == [], tile


def test_a_growing_length_meets_few_kernels():
    w = T(spec((64, 1024, 2048)))
    with planning_for((9, 0)):
        plans = [
            bp.plan_matmul(spec((t, 2048)), w, offsets=spec(64, "int32"))
            for t in (*range(1, 200), *range(200, 50000, 499))
        ]
    assert len({plan._compiled.schedule.steps[-1].launch().source for plan in plans}) <= 5
