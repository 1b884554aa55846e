"""The block-scaled mainloop, with each tile and each kind of scale, against float64."""

import random
from dataclasses import replace

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s
from blasplan.kernels.gemm.block_scaled.strategy import VARIANTS

from .. import reference as ref
from ..layouts import Maker
from ..packed_weights import plan_of
from ..problems import E4M3, E5M2
from ..quantized_problems import RandomQuantized, each
from ..ragged_problems import ragged_product

T = bp.batched_transpose
BLOCKS, COLUMNS, ROWS = ((s.FP8_1x128, x) for x in (s.FP8_128x128, s.FP8_1x128, s.FP8_ROW))
PAIRS = {
    "squares": BLOCKS,
    "columns": COLUMNS,
    "squares first": BLOCKS[::-1],
    "rows": (s.FP8_ROW, s.FP8_ROW),
    "tensor": (s.FP8_TENSOR, s.FP8_MATRIX),
    "e5m2": (replace(s.FP8_1x128, value=E5M2), s.FP8_128x128),
    "both e5m2": (replace(s.FP8_ROW, value=E5M2),) * 2,
    "16-bit scales": tuple(replace(x, scale="bfloat16") for x in BLOCKS),
    "global": (s.FP8_1x128, replace(s.FP8_ROW, scale="float16", global_scale="float32")),
    "other blocks": tuple(replace(s.FP8_128x128, block=x) for x in ((48, 256), (192, 384))),
    "int8": (s.INT8_ROW, s.INT8_ROW),
    "int8 blocks": tuple(replace(x, value="int8") for x in BLOCKS),
}
PLAIN = [name for name, (_, parts) in VARIANTS.items() if parts == 1]
ENDS = [3, 3, 200, 264, 329]  # of 344
GATE = {"activation": "silu", "gated": True}


def operand(lib, scheme, shape, seed=0):
    return RandomQuantized(random.Random(seed), lib, scheme, shape, "bfloat16")


def term_error(lib, schemes):
    return ref.TERM_ERROR["fp8" if lib.on_gpu and schemes[0].value != "int8" else "f32"]


def multiply(variant, a, b, **arguments):
    plan = plan_of(a, b, variant, "block_scaled", **arguments)
    plan(a, b, **{name: x for name, x in arguments.items() if name not in GATE})
    assert plan.route[0][0] == "block_scaled"
    return plan


def check(lib, schemes, variant, shape, dtype="bfloat16", batch=(2,)):
    m, n, k = shape
    x, w = operand(lib, schemes[0], (*batch, m, k)), operand(lib, schemes[1], (*batch, n, k), 1)
    out = Maker(lib).poisoned((*batch, m, n), dtype)
    multiply(variant, x.array, T(w.array), out=out.array)
    error = term_error(lib, schemes) * (abs(x.numbers) @ abs(w.numbers.mT))
    ref.assert_within(out.read(), x.numbers @ w.numbers.mT, error)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_with_edges_inside_its_tiles(engine, variant):
    """There are more k-tiles than stages, and the last is short."""
    check(engine, BLOCKS, variant, (200, 331, 1808))


@pytest.mark.parametrize("variant", ["wgmma 128x256", "wgmma 64x64"])
def test_a_block_takes_many_tiles(engine, variant):
    check(engine, BLOCKS, variant, (136, 392, 272), batch=(40,))


@pytest.mark.parametrize("variant", ["wgmma 128x128", "wgmma 128x128 in 4 parts", "mma 128x128"])
def test_scales_that_are_loaded_four_at_a_time(engine, variant):
    """A part of K begins inside such a four."""
    check(engine, COLUMNS, variant, (140, 150, 2560), "float32")


@pytest.mark.parametrize("k", [16, 256, 384, 512])
def test_few_k_tiles(engine, k):
    check(engine, ROWS, "wgmma 128x128", (140, 150, k))


@pytest.mark.parametrize("variant", ["wgmma 128x128", "mma 64x128"])
@pytest.mark.parametrize("schemes", each(PAIRS))
def test_every_kind_of_scale(engine, schemes, variant):
    check(engine, schemes, variant, (150, 400, 912), "float32")


@pytest.mark.parametrize("rows", [1, 7, 9, 31])
def test_few_rows(engine, rows):
    check(engine, BLOCKS, None, (rows, 264, 2048), batch=())


def gated(product, error):
    (gate, up), errors = np.split(product, 2, -1), np.split(error, 2, -1)
    gate = ref.ACTIVATIONS["silu"](gate)
    return gate * up, 1.2 * errors[0] * (abs(up) + errors[1]) + abs(gate) * errors[1]


@pytest.mark.parametrize("variant", ["wgmma 128x128", "wgmma 64x128 in 2 parts"])
@pytest.mark.parametrize("schemes", [COLUMNS, ROWS], ids=["columns", "rows"])
def test_a_gate(engine, schemes, variant):
    x, w = operand(engine, schemes[0], (200, 1040)), operand(engine, schemes[1], (400, 1040), 1)
    out = Maker(engine).poisoned((200, 200), "bfloat16")
    multiply(variant, x.array, T(w.array), out=out.array, **GATE)
    error = term_error(engine, schemes) * (abs(x.numbers) @ abs(w.numbers.T))
    ref.assert_within(out.read(), *gated(x.numbers @ w.numbers.T, error))


def gated_experts(lib, schemes, half, k=400):
    """Operands and arguments, the result, and its error."""
    x, w = operand(lib, schemes[0], (50, k)), operand(lib, schemes[1], (len(ENDS), 2 * half, k), 1)
    index = np.random.default_rng(2).integers(0, 50, 344)
    arguments = {"offsets": lib.array(ENDS, "int32"), "a_index": lib.array(index, "int64")}
    left, right = x.numbers[index], w.numbers.mT
    error = term_error(lib, schemes) * ragged_product("M", abs(left), abs(right), ENDS)
    return (
        x.array,
        T(w.array),
        arguments | GATE,
        *gated(ragged_product("M", left, right, ENDS), error),
    )


@pytest.mark.parametrize(
    "variant", [*(x for x in PLAIN if VARIANTS[x][0].n >= 128), "wgmma 64x128 in 2 parts"]
)
@pytest.mark.parametrize("schemes, half", [(BLOCKS, 384), (ROWS, 200)], ids=["squares", "rows"])
def test_gathered_and_gated_groups(engine, schemes, half, variant):
    a, b, arguments, expected, error = gated_experts(engine, schemes, half)
    out = Maker(engine).poisoned(expected.shape, "bfloat16")
    assert len(multiply(variant, a, b, out=out.array, **arguments).steps) <= 3
    ref.assert_within(out.read(), expected, error)


@pytest.mark.parametrize("variant", ["wgmma 128x256", "wgmma 64x256"])
def test_a_gate_writes_its_result_quantized(engine, variant):
    a, b, arguments, expected, error = gated_experts(engine, ROWS, 208)
    out = RandomQuantized(
        random.Random(0), engine, s.FP8_1x128, expected.shape, "bfloat16", written=True
    )
    plan = multiply(variant, a, b, out=out.array, **arguments)
    assert len(plan.route) == 1
    out.assert_holds(expected, error)


@pytest.mark.parametrize("variant", ["wgmma 128x256", "wgmma 64x128 in 2 parts", "mma 64x128"])
def test_a_quantized_result_has_the_bits_that_quantize_gives(engine, variant):
    """Also for rows that are zero, faint, infinite or NaN."""
    x, w = operand(engine, s.FP8_1x128, (2, 70, 1024)), operand(engine, s.FP8_128x128, (400, 1024))
    alpha = np.ones((70, 1), np.float32)
    alpha[:6, 0] = 0, 1e-37, 1e-42, 1e38, np.inf, np.nan
    alpha, plain = engine.array(alpha), engine.poisoned((2, 70, 400), "float32")
    out = RandomQuantized(
        random.Random(0), engine, s.FP8_1x128, (2, 70, 400), "bfloat16", written=True
    )
    with np.errstate(all="ignore"):
        for result in plain, out.array:
            assert len(multiply(variant, x.array, T(w.array), alpha=alpha, out=result).route) == 1
        expected = bp.quantize(plain, s.FP8_1x128)
    for name, part in out.parts.items():
        found, wanted = part.read(), engine.host(getattr(expected, name))
        np.testing.assert_array_equal(ref.wide(found), ref.wide(wanted))


def test_groups_with_weights_for_their_rows(engine):
    x, w = operand(engine, s.FP8_1x128, (344, 256)), operand(engine, s.FP8_128x128, (5, 300, 256))
    new = Maker(engine)
    alpha, out = new.random((344, 1)), new.poisoned((344, 300), "bfloat16")
    offsets = engine.array(ENDS, "int64")
    multiply(
        "wgmma 128x256", x.array, T(w.array), offsets=offsets, alpha=alpha.array, out=out.array
    )
    left, right = x.numbers * alpha.values, w.numbers.mT
    error = term_error(engine, BLOCKS) * ragged_product("M", abs(left), abs(right), ENDS)
    ref.assert_within(out.read(), ragged_product("M", left, right, ENDS), error)


def test_bad_indices_and_offsets_give_zeros(gpu):
    x, w = operand(gpu, s.FP8_1x128, (9, 256)), operand(gpu, s.FP8_128x128, (3, 128, 256))
    index = np.array([0, -1, 8, 9, 1 << 40, 3, -(1 << 62), 5])
    offsets, out = gpu.array([5, -2, 1 << 30], "int32"), Maker(gpu).poisoned((8, 128))
    multiply(None, x.array, T(w.array), offsets=offsets, a_index=gpu.array(index), out=out.array)
    left = np.where(((index >= 0) & (index < 9))[:, None], x.numbers[index % 9], 0)
    expected, size = (
        ragged_product("M", f(left), f(w.numbers.mT), [5, 5, 8]) for f in (np.asarray, abs)
    )
    ref.assert_within(out.read(), expected, term_error(gpu, BLOCKS) * size)


def test_operands_that_share_their_values_but_not_their_scales(engine):
    x = operand(engine, s.FP8_1x128, (40, 256))
    scales = x.parts["scales"].values
    factors = np.arange(1, 41, dtype=np.float32)[:, None]
    y = bp.Quantized(x.array.values, engine.array(scales * factors), s.FP8_1x128, dtype="bfloat16")
    out, right = Maker(engine).poisoned((40, 40)), (x.numbers * factors).T
    multiply(None, x.array, T(y), out=out.array)
    error = term_error(engine, BLOCKS) * (abs(x.numbers) @ abs(right))
    ref.assert_within(out.read(), x.numbers @ right, error)


@pytest.mark.parametrize("k", [1024, 16384])
def test_long_positive_sums_are_as_exact_as_cublaslts(gpu, k):
    rng = np.random.default_rng(k)
    x, w = (gpu.array(rng.uniform(0, 4, (256, k)), E4M3) for _ in range(2))
    expected, errors = ref.wide(gpu.host(x)) @ ref.wide(gpu.host(w)).T, []
    for strategy in "block_scaled", "direct":
        found = gpu.host(bp.matmul(x, T(w), out_dtype="float32", strategy=strategy))
        errors.append(np.sqrt(np.mean((found / expected - 1) ** 2)))
    assert errors[0] <= 1.01 * errors[1]


@pytest.mark.parametrize(
    "schemes, k, words",
    [
        ((s.MXFP8, s.MXFP8), 256, "multiple of 128"),
        (BLOCKS, 200, "aligned rows"),
        ((s.FP8_ROW, s.INT8_ROW), 256, "both operands"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name_and_done_otherwise(engine, schemes, k, words):
    x, w = operand(engine, schemes[0], (64, k)), operand(engine, schemes[1], (320, k))
    with pytest.raises(bp.UnsupportedError, match=words):
        plan_of(x.array, T(w.array), "wgmma 128x128", "block_scaled")
    assert bp.supported(x.array, T(w.array))


def test_a_gate_that_cuts_a_block_of_scales_is_taken_off(engine):
    a, b, arguments, expected, error = gated_experts(engine, BLOCKS, 160)
    out = Maker(engine).poisoned(expected.shape, "bfloat16")
    plan = bp.plan_matmul(a, b, out=out.array, strategy="block_scaled", **arguments)
    plan(a, b, out=out.array, offsets=arguments["offsets"], a_index=arguments["a_index"])
    assert [name for name, _ in plan.route] == ["gate", "block_scaled"]
    ref.assert_within(out.read(), expected, error)
