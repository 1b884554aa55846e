"""The tiled kernel, which multiplies packed weights where they lie."""

import random

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s

from .. import quantized_problems
from .. import reference as ref
from ..layouts import Maker
from ..packed_weights import (
    EDGES,
    FORMATS,
    GGUF,
    GROUPED,
    KINDS,
    TALL,
    Weights,
    check,
    check_edges,
    check_gate,
    check_gathered,
    least_k,
    plan_of,
)
from ..problems import E4M3
from ..quantized_problems import NAMED, RandomQuantizedProblem, each, planning_for
from ..ragged_problems import ragged_product

GENERATIONS = (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)
ENDS = np.cumsum([0, 1, 64, 65, 0, 128, 129, 192, 193, 256 + 70]).tolist()


@pytest.mark.parametrize("dtype, m", [("bfloat16", 3), ("float16", 40), ("float32", 2)])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(engine, name, dtype, m):
    w = Weights(engine, name, (150, least_k(name, 601)), dtype)
    check(engine, w, ref.random(w.rng, (m, w.numbers.shape[-1]), dtype))


@pytest.mark.parametrize("name", FORMATS)
def test_each_single_weight_keeps_its_digits(engine, name):
    w = Weights(engine, name, (130, 256), "bfloat16")
    check(engine, w, np.eye(256, dtype="bfloat16"), "wgmma 128x128/1")


@pytest.mark.parametrize("name", [*GGUF, *GROUPED])
def test_dequantize_rounds_each_weight_once(engine, name):
    w = Weights(engine, name, (2, 37, least_k(name, 301)), "bfloat16", shift=len(name) % 2)
    found = engine.host(bp.dequantize(w.array))
    ref.assert_within(found, w.numbers, 2.0**-22 * np.abs(w.numbers))


@pytest.mark.parametrize("number", range(len(EDGES)))
def test_the_ragged_edges_of_every_tile(engine, number):
    check_edges(engine, number)


@pytest.mark.parametrize("number", range(len(EDGES)))
def test_a_gate_at_the_edges_of_every_tile(engine, number):
    check_edges(engine, number, gated=True)


@pytest.mark.parametrize("name", ["Q4_0", "Q6_K", "FP8_128x128"])
@pytest.mark.parametrize("variant", [None, "wgmma 64x128/1"])
def test_gated_experts(engine, name, variant):
    w = Weights(engine, name, (5, 2 * 203, 768), "bfloat16")
    x = ref.random(w.rng, (170, 768), "bfloat16")
    assert check_gate(engine, w, x, variant, [0, 1, 1, 150, 157]).workspace_size == 0


@pytest.mark.parametrize("name", ["Q4_1", "Q5_0", "Q6_K"])
def test_values_between_their_scales_are_read_in_place(engine, name):
    w = Weights(engine, name, (70, 768), "bfloat16", shift="gaps")
    assert check(engine, w, ref.random(w.rng, (5, 768), "bfloat16")).workspace_size == 0


@pytest.mark.parametrize("m", [5, 100])
@pytest.mark.parametrize(
    "left, right", [((301,), (301,)), ((), (3,)), ((2, 1), (1, 3)), ((2, 1, 2), (1, 3, 2))], ids=str
)
def test_batches(engine, left, right, m):
    """With more tiles than multiprocessors, a block goes on from one to the next."""
    w = Weights(engine, "Q4_0", (*right, 24, 1280), "bfloat16")
    check(engine, w, ref.random(w.rng, (*left, m, 1280), "bfloat16"))


@pytest.mark.parametrize("number", [i for i, x in enumerate(KINDS) if x[0] not in TALL])
def test_gathered_rows_of_groups_of_every_height(engine, number):
    (tile, name), dtype = KINDS[number], ("bfloat16", "float16")[number // 2 % 2]
    plan = check_gathered(engine, f"{tile}/1", name, ENDS, number % 2 == 0, dtype)
    assert plan.workspace_size == 0


@pytest.mark.parametrize("variant", ["mma 16x48/2", "wgmma 128x128/1", "wgmma 64x64/stream-K"])
def test_gathered_rows_without_groups(engine, variant):
    check_gathered(engine, variant, "Q4_0")


@pytest.mark.parametrize("variant", ["mma 8x128/2", "wgmma 32x128/2"])
def test_parts_of_k_for_gathered_rows_of_groups(engine, variant):
    """Some clusters have no tile."""
    check_gathered(engine, variant, "Q4_0", [0, 1, 1, 3, 40], gated=True)


@pytest.mark.parametrize("height", [128, 192, 256])
def test_a_tall_tile_takes_groups_of_every_height(engine, height):
    w = Weights(engine, "Q4_0", (len(ENDS), 2 * 203, 768), "bfloat16")
    x = ref.random(w.rng, (ENDS[-1] + 9, 768), "bfloat16")
    check_gate(engine, w, x, f"wgmma {height}x128/1", ENDS)


@pytest.mark.parametrize("k, shift", [(64, 1), (60, 0)])
def test_unaligned_rows_are_gathered_by_a_copy(engine, k, shift):
    new, w = Maker(engine), Weights(engine, "FP8_ROW", (40, k), "bfloat16")
    x, index = new.random((9, k), "bfloat16", (64, 1), shift), [8, 0, 3, 3]
    given = {"a_index": engine.array(index, "int32"), "out_dtype": "float32"}
    plan = plan_of(x.array, bp.transpose(w.array), **given)
    found = engine.host(plan(x.array, bp.transpose(w.array), a_index=given["a_index"]))
    left, right = ref.wide(x.values)[index], w.numbers.T
    ref.assert_within(found, left @ right, w.term_error("bfloat16") * (abs(left) @ abs(right)))
    assert [name for name, _ in plan.route] == ["gather", "tiled"]


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_and_epilogues(engine, seed):
    draw = random.Random(seed)
    ran = [quantized_problems.run(RandomQuantizedProblem(draw, engine, "tiled")) for _ in range(8)]
    assert "tiled" in ran


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "FP8_ROW"])
def test_infinities_and_nans_come_out_as_in_float64(engine, name, dtype):
    w = Weights(engine, name, (40, 288), dtype)
    x = ref.random(w.rng, (4, 288), dtype)
    x[0, 7], x[1, 287], x[2, 100] = np.inf, -np.inf, np.nan
    out = engine.poisoned((4, 40), "float32")
    bp.matmul(engine.array(x), bp.transpose(w.array), out=out, strategy="tiled")
    with np.errstate(invalid="ignore"):
        expected = (ref.wide(x)[:, None] * w.numbers).sum(-1)
    np.testing.assert_array_equal(engine.host(out)[:3], expected[:3])
    assert np.isfinite(engine.host(out)[3]).all()


def test_a_nan_among_fp8_weights_is_kept(engine):
    w = np.ones((20, 64), E4M3)
    w[3, 60] = np.nan
    x = engine.array(np.ones((2, 64)), "bfloat16")
    found = engine.host(bp.matmul(x, bp.transpose(engine.array(w)), strategy="tiled"))
    np.testing.assert_array_equal(ref.wide(found), np.ones((2, 64)) @ ref.wide(w).T)


def test_faint_weights_keep_what_digits_float16_has(engine):
    """Their scales are far too small for float16."""
    rng = np.random.default_rng(0)
    values, scales = ref.random(rng, (16, 64), "int8"), rng.uniform(1e-7, 1e-6, (16, 2))
    scales = scales.astype(np.float32)
    w = bp.Quantized(engine.array(values), engine.array(scales), s.Q8_1, dtype="float16")
    found = bp.matmul(engine.array(np.eye(64), "float16"), bp.transpose(w), strategy="tiled")
    expected = (values * ref.wide(scales).repeat(32, 1)).T
    ref.assert_within(engine.host(found), expected, 2.0**-11 * np.abs(expected) + 2.0**-24)


def test_float32_is_rounded_only_where_compute_allows(engine):
    w, make = Weights(engine, "Q8_0", (40, 256), "float32"), Maker(engine)
    x = make.random((3, 256), "float32")
    for compute, read in ((None, "float32"), ("fast_bf16", "bfloat16"), ("fast_f16", "float16")):
        plan = bp.plan_matmul(x.array, bp.transpose(w.array), compute=compute, strategy="tiled")
        assert plan.steps[-1].arrays["a"][1] == read
        found = engine.host(plan(x.array, bp.transpose(w.array)))
        ref.assert_product(found, x.values, w.numbers.T, mode=compute)


def test_the_same_call_gives_the_same_bits(engine):
    w = Weights(engine, "Q4_0", (64, 8192), "bfloat16")
    x = engine.array(ref.random(w.rng, (8, 8192), "bfloat16"))
    plan = bp.plan_matmul(x, bp.transpose(w.array), out_dtype="float32", strategy="tiled")
    assert not plan.route[0][1].endswith("/1")
    assert len({engine.host(plan(x, bp.transpose(w.array))).tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("m", [16, 64, 256])
def test_no_stage_is_loaded_again_while_it_is_being_read(torch_gpu, m):
    """That shows only when long rows keep the whole GPU busy."""
    torch, (scheme, _), shape = torch_gpu.torch, GROUPED["uint4"], (28672, 8192)
    x = torch.randn(m, shape[1], device="cuda", dtype=torch.bfloat16)
    values, zeros = (
        torch.randint(high, size, dtype=torch.uint8, device="cuda")
        for high, size in ((256, scheme.values_shape(shape)), (16, scheme.scales_shape(shape)))
    )
    scales = torch.rand(zeros.shape, device="cuda", dtype=torch.float16)
    w = bp.Quantized(values, scales, scheme, dtype=x.dtype, zero_points=zeros)
    results = [bp.matmul(x, bp.transpose(w)) for _ in range(50)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("kind", [*each(NAMED), E4M3, "int8"])
def test_up_to_64_rows_no_gpu_writes_the_weights_out(kind, dtype):
    is_bare = isinstance(kind, str)
    w = bp.Spec(
        (5120, 4096), kind if is_bare else dtype, device="cpu", scheme=None if is_bare else kind
    )
    for capability in GENERATIONS:
        with planning_for(capability):
            for m in (1, 16, 64):
                plan = bp.plan_matmul(bp.Spec((m, 4096), dtype), bp.transpose(w))
                assert (plan.strategy, plan.workspace_size) == ("tiled", 0), (capability, m)


@pytest.mark.parametrize("m, room", [(1, None), (64, None), (4096, 0)])
def test_packed_experts_write_no_halves_and_need_copy_no_rows(m, room):
    x, w = bp.Spec((m, 2048), "bfloat16"), bp.Spec((16, 1536, 2048), "bfloat16", scheme=s.Q4_0)
    given = {"offsets": bp.Spec(16, "int32"), "a_index": bp.Spec(2 * m, "int64", device="cpu")}
    given["max_workspace"] = room
    with planning_for((9, 0)):
        plan = bp.plan_matmul(x, bp.batched_transpose(w), activation="silu", gated=True, **given)
    assert (plan.strategy, len(plan.steps), plan.workspace_size) == ("tiled", 1, 0)


def test_hopper_offers_both_multiplies():
    w = bp.Spec((4096, 4096), "float16", device="cpu", scheme=s.Q4_0)
    with planning_for((9, 0)):
        plans = bp.plan_candidates(
            bp.Spec((64, 4096), "float16"), bp.transpose(w), strategy="tiled"
        )
    assert {plan.route[0][1].split()[0] for plan in plans} == {"mma", "wgmma"}


@pytest.mark.parametrize(
    "dtype, wrap, capability, reason",
    [
        ("float64", bp.transpose, (9, 0), bp.Refusal.DTYPE),
        ("bfloat16", lambda w: w, (9, 0), bp.Refusal.LAYOUT),
        ("bfloat16", bp.transpose, (7, 5), bp.Refusal.DEVICE),
    ],
)
def test_what_it_cannot_take_is_dequantized(dtype, wrap, capability, reason):
    x, w = bp.Spec((8, 256), dtype), wrap(bp.Spec((256, 256), dtype, device="cpu", scheme=s.Q4_0))
    with planning_for(capability):
        assert bp.plan_matmul(x, w).strategy == "dequantize"
        with pytest.raises(bp.UnsupportedError) as refused:
            bp.plan_matmul(x, w, strategy="tiled")
    assert refused.value.reason is reason


@pytest.mark.parametrize("name", ["Q4_0", "Q6_K", "FP8_128x128"])
@pytest.mark.parametrize("variant", [None, "mma 8x64/1", "wgmma 64x128/1", "fma 8x32/1"])
def test_packed_experts(engine, name, variant):
    """With empty groups, one of several tiles, rows in none, and a bias for each."""
    new, dtype = Maker(engine), "float32" if "fma" in str(variant) else "bfloat16"
    ends, w = [0, 1, 1, 150, 157], Weights(engine, name, (5, 200, 768), dtype)
    x, bias = new.random((170, 768), dtype), new.random((5, 1, 200), dtype)
    out = new.poisoned((170, 200), "float32")
    given = {"offsets": engine.array(ends, "int32"), "bias": bias.array, "out": out.array}
    b = bp.batched_transpose(w.array)
    plan = plan_of(x.array, b, variant, **given)
    plan(x.array, b, **given)
    left, right = ref.wide(x.values), w.numbers.swapaxes(1, 2)
    added = ragged_product("M", np.ones((170, 1)), ref.wide(bias.values), ends)
    size = ragged_product("M", abs(left), abs(right), ends) + abs(added)
    error = w.term_error(dtype) * size
    ref.assert_within(out.read(), ragged_product("M", left, right, ends) + added, error)
