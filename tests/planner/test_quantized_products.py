"""Products of quantized operands, against the product of the numbers that they stand for."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s

from .. import reference as ref
from ..backends import backend
from ..problems import E4M3, E5M2
from ..quantized_problems import (
    NAMED,
    SCHEMES,
    STRATEGIES,
    Linear,
    RandomQuantized,
    RandomQuantizedProblem,
    each,
    is_dequantized,
    planning_for,
    run,
    sums_integers,
    term_error,
    whole,
)

ADA, AMPERE, HOPPER, BLACKWELL = (8, 9), (8, 0), (9, 0), (10, 0)
BLOCKS = (s.FP8_1x128, s.FP8_128x128)
FP8_PAIRS = {
    "tensor": (s.FP8_TENSOR, s.FP8_TENSOR),
    "matrix": (s.FP8_MATRIX, s.FP8_MATRIX),
    "row": (s.FP8_ROW, s.FP8_ROW),
    "row-tensor": (s.FP8_ROW, s.FP8_TENSOR),
    "bare-row": (E4M3, s.FP8_ROW),
    "1x128": (s.FP8_1x128, s.FP8_1x128),
    "128x128": BLOCKS,
    "e5m2-128x128": (SCHEMES["FP8_1x128-e5m2"], s.FP8_128x128),
}


def tensor_cores(lib, kinds):
    """The strategy that keeps these operands off the dequantized route."""
    if kinds[1] not in BLOCKS:
        return "scaled"
    specs = [bp.Spec((128, 256), "bfloat16", device=lib.device, scheme=x) for x in BLOCKS]
    try:
        bp.plan_matmul(specs[0], bp.transpose(specs[1]), strategy="blockwise")
    except bp.UnsupportedError as error:
        if error.reason is not bp.Refusal.DEVICE:
            raise
        pytest.skip(str(error))
    return "blockwise"


@pytest.mark.parametrize("seed", range(4))
def test_random_problems(lib, seed):
    for i in range(15):
        run(RandomQuantizedProblem(random.Random(f"{seed} {i}"), lib))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_random_problems_with_a_strategy_pinned(engine, strategy):
    draws = [random.Random(f"{strategy} {i}") for i in range(20)]
    assert strategy in [run(RandomQuantizedProblem(draw, engine, strategy)) for draw in draws]


@pytest.mark.parametrize("capability", [AMPERE, ADA, HOPPER, BLACKWELL], ids=str)
def test_random_problems_as_each_gpu_would_plan_them(capability):
    with planning_for(capability):
        for i in range(40):
            run(RandomQuantizedProblem(random.Random(f"{capability} {i}"), backend("numpy")))


@pytest.mark.parametrize("scheme", each(SCHEMES))
def test_every_scheme_matches_its_dequantized_operands(lib, scheme):
    for first, x_batch, w_batch in (
        (scheme, (2,), (2,)),
        (scheme, (2, 1), (3,)),
        ("bfloat16", (2,), ()),
    ):
        Linear(lib, (first, scheme), (*x_batch, 20, 288), (*w_batch, 136, 288)).check()


@pytest.mark.parametrize("kinds", each(FP8_PAIRS))
@pytest.mark.parametrize(
    "x_shape, w_shape",
    [((256, 640), (256, 640)), ((3, 127, 256), (3, 130, 256)), ((2, 24, 1368), (136, 1368))],
    ids=["whole blocks", "odd M and N", "odd K"],
)
def test_fp8_on_the_tensor_cores(engine, kinds, x_shape, w_shape):
    linear = Linear(engine, kinds, x_shape, w_shape)
    linear.check()
    for fast_accum in (False, True):
        plan = linear.check(strategy=tensor_cores(engine, kinds), fast_accum=fast_accum)
        assert plan.route[0][0] in ("scaled", "blockwise") and not is_dequantized(plan)


@pytest.mark.parametrize("scheme", [s.FP8_TENSOR, s.FP8_ROW, s.FP8_128x128], ids=str)
def test_fp8_with_a_row_major_b(engine, scheme):
    draw = random.Random(0)
    kinds = (s.FP8_1x128 if scheme in BLOCKS else scheme, scheme)
    by_column = replace(scheme, block=scheme.block and scheme.block[::-1])
    a = RandomQuantized(draw, engine, kinds[0], (2, 127, 300))
    b = RandomQuantized(draw, engine, by_column, (2, 300, 264))
    out = engine.poisoned((2, 127, 264), "float32")
    bp.matmul(a.array, b.array, out=out, strategy=tensor_cores(engine, kinds))
    ref.assert_product(engine.host(out), a.numbers, b.numbers, mode="fp8")


@pytest.mark.parametrize("kinds", each(FP8_PAIRS | {"int8": (s.INT8_ROW, s.INT8_ROW)}))
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
def test_bias_and_activation_follow_the_scales(engine, kinds, activation):
    linear = Linear(engine, kinds, (2, 32, 256), (2, 144, 256))
    bias = ref.random(np.random.default_rng(1), (2, 1, 144), "bfloat16")
    out = engine.poisoned((2, 32, 144), "bfloat16")
    options = {"activation": activation, "strategy": tensor_cores(engine, kinds)}
    bp.matmul(linear.a, linear.b, bias=engine.array(bias), out=out, **options)
    ref.assert_product(
        engine.host(out),
        linear.left,
        linear.right,
        plus=bias,
        activation=activation,
        mode="fp8",
        twice=True,
    )


@pytest.mark.parametrize("kinds", each(FP8_PAIRS | {"dequantized": (s.Q4_0, s.MXFP4)}))
def test_every_candidate_is_right(engine, kinds):
    linear = Linear(engine, kinds, (3, 16, 256), (144, 256))
    plans = bp.plan_candidates(linear.a, linear.b, out_dtype="float32")
    assert plans
    for plan in plans:
        linear.check(plan)


@pytest.mark.parametrize("kinds", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)], ids=str)
def test_bare_fp8(lib, kinds):
    Linear(lib, kinds, (3, 32, 64), (3, 48, 64)).check()
    linear = Linear(lib, kinds, (3, 5, 37), (11, 37))
    linear.check()
    with pytest.raises(TypeError, match="out_dtype"):
        bp.matmul(linear.a, linear.b)


@pytest.mark.parametrize("dtype, top", [(E4M3, 448), (E5M2, 57344)])
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("on_device", [False, True])
def test_fp8_output_is_scaled_and_saturates(lib, dtype, top, batch, on_device):
    a, b = (lib.array(np.ones((*batch, 16, 16)), x) for x in (dtype, E4M3))
    for scale, expected in ((0.5, 8), (1e5, top), (-1e5, -top)):
        out, amax = lib.poisoned((*batch, 16, 16), dtype), lib.poisoned((), "float32")
        scale = lib.array(scale, "float32") if on_device else scale
        bp.matmul(a, bp.batched_transpose(b), out=out, out_scale=scale, amax=amax)
        assert (ref.wide(lib.host(out)) == expected).all() and lib.host(amax) == 16


@pytest.mark.parametrize("kinds", each(FP8_PAIRS))
def test_amax_covers_the_whole_batch_before_out_scale(engine, kinds):
    linear = Linear(engine, kinds, (3, 32, 256), (3, 144, 256))
    out, amax = engine.poisoned((3, 32, 144), E4M3), engine.poisoned((), "float32")
    arguments = {"out": out, "out_scale": 64.0, "amax": amax}
    plan = bp.plan_matmul(linear.a, linear.b, strategy=tensor_cores(engine, kinds), **arguments)
    plan(linear.a, linear.b, **arguments)
    error = linear.error(plan)
    ref.assert_within(engine.host(out), np.clip(64 * linear.product, -448, 448), 64 * error)
    ref.assert_within(engine.host(amax), np.abs(linear.product).max(), error.max(), "amax")


@pytest.mark.parametrize("shapes", [((3, 32, 64), (3, 48, 64)), ((2, 5, 1367), (7, 1367))], ids=str)
def test_row_scaled_int8_is_summed_in_integers(lib, shapes):
    plan = Linear(lib, (s.INT8_ROW, s.INT8_ROW), *shapes).check()
    assert plan.route[0][0] == "scaled" and sums_integers(plan)


def test_a_long_int8_sum_does_not_wrap_around(engine):
    k = 2**17 + 16
    values, scales = (
        engine.array(np.full((4, k), -128), "int8"),
        engine.array(np.ones(4), "float32"),
    )
    q = bp.Quantized(values, scales, s.INT8_ROW, dtype="float32")
    assert (engine.host(bp.matmul(q, bp.transpose(q))) == k * 128.0**2).all()


@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
def test_no_strategy_reads_stored_values_as_the_logical_type(engine, strategy):
    """float32 by float32 in a matrix-vector or a tiny shape is what a shortcut would look for."""
    shapes = [
        ((32,), (24, 32)),
        ((3, 24, 32), (32,)),
        ((5, 1, 32), (8, 32)),
        ((5, 4, 32), (5, 4, 32)),
    ]
    for scheme in (s.FP8_TENSOR, s.INT8_ROW, s.MXFP4, s.Q4_0, SCHEMES["Q8_0-words"]):
        for kinds in ((scheme, scheme), ("float32", scheme), (scheme, "float32")):
            for x_shape, w_shape in shapes:
                linear = Linear(engine, kinds, x_shape, w_shape, "float32")
                if bp.supported(linear.a, linear.b, strategy=strategy):
                    linear.check(strategy=strategy)
                else:
                    assert strategy not in (None, "dequantize", "general", "small")


@pytest.mark.parametrize("scheme", [s.FP8_ROW, s.MXFP4, s.Q4_0], ids=str)
def test_a_huge_batch_of_tiny_quantized_matrices(engine, scheme):
    Linear(engine, (scheme, scheme), (2500, 3, 32), (2500, 2, 32), "float32").check()


@pytest.mark.parametrize(
    "kinds", each({name: FP8_PAIRS[name] for name in ("matrix", "row", "1x128")})
)
def test_broadcast_values_keep_their_own_scales(engine, kinds):
    """One matrix of values under three sets of scales is three matrices, which must not fold."""
    linear = Linear(engine, kinds, (3, 15, 256), (3, 1, 256))
    values = ref.random(np.random.default_rng(1), (15, 256), E4M3)
    shared = engine.strided(
        engine.upload(values.view(np.uint8).ravel()), E4M3, 0, (3, 15, 256), (0, 256, 1)
    )
    scales = ref.wide(engine.host(linear.a.scales))
    left = ref.wide(values) * np.repeat(scales, 256 // scales.shape[-1], -1)
    a = bp.Quantized(shared, linear.a.scales, kinds[0], dtype="bfloat16")
    for plan in bp.plan_candidates(
        a, linear.b, out_dtype="float32", strategy=tensor_cores(engine, kinds)
    ):
        out = engine.poisoned((3, 15, 1), "float32")
        ref.assert_product(engine.host(plan(a, linear.b, out=out)), left, linear.right, mode="fp8")


def test_the_scheme_is_part_of_the_cache_key(engine, fresh_cache):
    """These read arrays of the same shapes, strides and types in three different ways."""
    lookalikes = [s.Q4_0, SCHEMES["Q4_0-bytes"], replace(s.MXFP4, scale="float16")]
    linears = [Linear(engine, ("float32", x), (8, 64), (16, 64), "float32") for x in lookalikes]
    plans = [linear.check() for linear in linears]
    assert bp.cache_info().currsize == len(lookalikes)
    with pytest.raises(bp.PlanMismatchError, match=r"b is stored as .*made for Q4_0"):
        plans[0](linears[1].a, linears[1].b, out=engine.poisoned((8, 16), "float32"))


def test_a_plan_tells_quantized_from_bare_values(engine):
    linear = Linear(engine, FP8_PAIRS["tensor"], (16, 32), (16, 32))
    plan = bp.plan_matmul(linear.a, linear.b)
    with pytest.raises(bp.PlanMismatchError, match="a is stored as plain"):
        plan(linear.a.values, linear.b)
    with pytest.raises(bp.OrientationError):
        plan(linear.a, linear.b.parent)


FP8, INT8, BF16 = (f"the {name} tensor cores" for name in ("FP8", "int8", "bfloat16"))
NATIVE, EXPANDED = "one launch applies the scales", "dequantized to bfloat16"
ROUTES = [  # on Ampere, Ada, Hopper and Blackwell
    *[((x, x), (BF16, FP8, FP8, FP8)) for x in (s.FP8_TENSOR, s.FP8_MATRIX)],
    *[((x, s.FP8_ROW), (BF16, FP8, NATIVE, FP8)) for x in (s.FP8_ROW, SCHEMES["FP8_ROW-e5m2"])],
    ((SCHEMES["FP8_ROW-e5m2"],) * 2, (BF16, BF16, NATIVE, BF16)),
    ((s.INT8_ROW, s.INT8_ROW), (INT8,) * 4),
    *[
        (x, (EXPANDED, EXPANDED, NATIVE, EXPANDED))
        for x in (BLOCKS, *zip(BLOCKS, BLOCKS, strict=True))
    ],
    (BLOCKS[::-1], (EXPANDED, EXPANDED, "the tensor cores apply the block scales", EXPANDED)),
    *[((x, x), (EXPANDED,) * 4) for x in (s.MXFP8, s.MXFP4, s.NVFP4, s.Q4_0, s.Q8_0, s.Q8_1)],
    ((None, s.FP8_ROW), (EXPANDED, EXPANDED, "dequantized in registers", EXPANDED)),
    ((s.INT8_ROW, s.FP8_ROW), (EXPANDED,) * 4),
]


def explained(kinds, device):
    a, b = (bp.Spec((4, 2048, 4096), "bfloat16", device=device, scheme=x) for x in kinds)
    return bp.plan_matmul(a, bp.batched_transpose(b)).explain()


@pytest.mark.parametrize("kinds, routes", ROUTES, ids=[f"{x}@{y}" for (x, y), _ in ROUTES])
def test_explain_names_the_route_of_each_gpu(kinds, routes):
    for capability, route in zip((AMPERE, ADA, HOPPER, BLACKWELL), routes, strict=True):
        with planning_for(capability):
            assert route in explained(kinds, "cpu"), capability


def test_a_real_gpu_takes_those_routes(cupy_gpu):
    capability = divmod(int(cupy_gpu.xp.cuda.Device().compute_capability), 10)
    column = sum(capability >= newer for newer in (ADA, HOPPER, BLACKWELL))
    for kinds, routes in ROUTES:
        assert routes[column] in explained(kinds, cupy_gpu.device), kinds


@pytest.mark.parametrize("scheme", each(NAMED))
def test_scratch_stays_within_max_workspace(engine, scheme):
    linear = Linear(engine, (scheme, scheme), (3, 70, 256), (3, 300, 256))
    for strategy in (None, "dequantize"):
        assert linear.check(max_workspace=100_000, strategy=strategy).workspace_size <= 100_000
    with pytest.raises(bp.UnsupportedError, match="max_workspace") as refused:
        bp.plan_matmul(linear.a, linear.b, max_workspace=0, strategy="dequantize")
    assert refused.value.reason is bp.Refusal.WORKSPACE


@pytest.mark.parametrize("scheme", [s.FP8_ROW, s.FP8_128x128, s.INT8_ROW, s.NVFP4, s.Q4_0], ids=str)
def test_scratch_is_bounded_for_huge_operands(engine, scheme):
    a, b = (
        bp.Spec((64, n, 8192), "float16", device=engine.device, scheme=scheme)
        for n in (4096, 28672)
    )
    assert bp.plan_matmul(a, bp.batched_transpose(b)).workspace_size < 2**30


@pytest.mark.parametrize("scheme", [s.FP8_MATRIX, s.FP8_ROW, s.INT8_ROW, s.FP8_1x128], ids=str)
def test_an_unscaled_intermediate_does_not_overflow_float16(engine, scheme):
    shape = (3, 16, 256)
    values = engine.array(np.full(shape, 64), scheme.value)
    scales = engine.array(np.full(scheme.scales_shape(shape), 1 / 64), "float32")
    q = bp.Quantized(values, scales, scheme, dtype="float16")
    plans = bp.plan_candidates(q, bp.batched_transpose(q), count=20)
    assert plans
    for plan in plans:
        out = plan(q, bp.batched_transpose(q), out=engine.poisoned((3, 16, 16), "float16"))
        assert (engine.host(out) == 256).all(), plan.explain()


@pytest.mark.parametrize("scheme", each(NAMED))
def test_a_plan_from_specs_survives_pickling(lib, scheme):
    shapes = whole(scheme, (2, 9, 150)), whole(scheme, (20, 150))
    a, b = (bp.Spec(shape, "bfloat16", device=lib.device, scheme=scheme) for shape in shapes)
    plan = bp.plan_matmul(a, bp.batched_transpose(b), out_dtype="float32")
    copy = pickle.loads(pickle.dumps(plan))
    assert copy.explain() == plan.explain()
    draw = random.Random(0)
    x, w = (RandomQuantized(draw, lib, scheme, shape, "bfloat16") for shape in shapes)
    found = lib.host(
        copy(x.array, bp.batched_transpose(w.array), out=lib.poisoned((2, 9, 20), "float32"))
    )
    size = np.abs(x.numbers) @ np.abs(w.numbers.T)
    ref.assert_within(found, x.numbers @ w.numbers.T, term_error(lib, copy, ["bfloat16"]) * size)


@pytest.mark.parametrize("scheme", each(SCHEMES))
def test_a_quantized_out(lib, scheme):
    linear = Linear(lib, FP8_PAIRS["row"], (2, 130, 48), (160, 48))
    out = RandomQuantized(random.Random(0), lib, scheme, (2, 130, 160), written=True)
    plan = bp.plan_matmul(linear.a, linear.b, out=out.array)
    assert plan(linear.a, linear.b, out=out.array) is out.array
    out.assert_holds(linear.product, linear.error(plan))


@pytest.mark.parametrize("scheme", each(NAMED))
def test_a_quantized_out_is_made_in_chunks_of_whole_blocks(engine, scheme):
    shape = (2, 100, 224) if scheme is s.FP8_MATRIX else (2, 257, 288)
    linear = Linear(engine, ("float32", "float32"), (*shape[:2], 8), (shape[2], 8))
    out = RandomQuantized(random.Random(0), engine, scheme, shape, written=True)
    arguments = {"out": out.array, "max_workspace": 100_000}
    if scheme in (s.FP8_TENSOR, s.NVFP4):  # one of their scales depends on every element
        assert not bp.supported(linear.a, linear.b, **arguments)
    else:
        bp.matmul(linear.a, linear.b, **arguments)
        error = ref.TERM_ERROR["f32"] * (np.abs(linear.left) @ np.abs(linear.right))
        out.assert_holds(linear.product, error)


@pytest.mark.parametrize("scheme", [s.FP8_TENSOR, s.NVFP4], ids=str)
@pytest.mark.parametrize("m, k", [(0, 32), (4, 0)], ids=["no rows", "no terms"])
def test_the_scales_of_a_quantized_out_are_always_written(engine, scheme, m, k):
    linear = Linear(engine, ("float32", "float32"), (m, k), (16, k))
    out = RandomQuantized(random.Random(0), engine, scheme, (m, 16), written=True)
    bp.matmul(linear.a, linear.b, out=out.array)
    out.assert_holds(linear.product, 0)


def test_sums_of_a_quantized_operand_are_refused(engine):
    linear = Linear(engine, FP8_PAIRS["row"], (16, 32), (16, 32))
    with pytest.raises(bp.UnsupportedError, match="dequantize it first"):
        bp.matmul(linear.a, linear.b, a_sum=engine.poisoned((16,), "float32"))
