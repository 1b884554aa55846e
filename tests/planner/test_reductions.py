"""An epilogue's reductions and gates: fused into each kernel, and by every other route."""

import numpy as np
import pytest

import blasplan as bp
from blasplan.kernels.gemm.dense.tiles import REDUCING_TILES, TALL_TILE

from .. import reference as ref
from ..layouts import Maker, dense_strides
from ..packed_weights import Weights, plan_of
from ..quantized_problems import planning_for
from ..reduction_problems import (
    BF16,
    BOTH,
    COLUMNS,
    E4M3,
    FUSED,
    REDUCTIONS,
    ROWS,
    Reducing,
    Reference,
    whole_numbers,
)

T = bp.batched_transpose


def is_fused(plan, strategy):
    (first, variant), (second, _), *_ = plan.route
    return (first, second) == ("reduce", strategy) and variant.startswith("fused")


@pytest.mark.parametrize("number", range(len(FUSED)), ids=[f"{x[0]} {x[1]}" for x in FUSED])
def test_each_kernel_reduces_as_it_multiplies(engine, number):
    strategy, *case = FUSED[number]
    for seed in range(4):
        assert is_fused(Reducing(engine, *case, seed=seed).check(strategy), strategy)


@pytest.mark.parametrize("tile", [x.name for x in REDUCING_TILES])
def test_every_tile_along_runs_with_ragged_ends(engine, tile):
    """`a` stays in its stages for some K, not for others. On a GPU, blocks take several runs."""
    m = 17_000 if engine.on_gpu else 300
    for seed, k in enumerate([64, 128, 192, 520]):
        problem = Reducing(engine, "vectors", ROWS, (m, 1100, k), BF16, 1, seed % 2)
        assert is_fused(problem.check("dense", tile), "dense")


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("axes", [ROWS, COLUMNS])
def test_chunks_within_a_small_workspace(engine, name, axes):
    shape = (2, 70, 5000, 8) if axes == ROWS else (2, 5000, 70, 8)
    problem = Reducing(engine, name, axes, shape, "float32", seed=len(name), max_workspace=1 << 18)
    assert problem.check("reduce", "in chunks").workspace_size <= 1 << 18


@pytest.mark.parametrize(
    ("name", "dtype"), [("linear", "complex128"), ("extremes", "int8"), ("sums", E4M3)]
)
def test_chunks_along_both_axes_in_any_type(engine, name, dtype):
    Reducing(engine, name, BOTH, (70, 2500, 16), dtype).check("reduce", "in chunks")


def test_each_axis_may_have_a_product_of_its_own(engine):
    Reducing(engine, "largest", BOTH, (300, 400, 64), BF16).check("reduce", "by axis")


@pytest.mark.parametrize(
    ("name", "count", "shape", "dtypes", "pin"),
    [
        ("largest", 1, (1, 4_300_000, 1), "float32", ("reduce", "in chunks")),
        ("sums", 3, (2, 40_000, 32), (BF16, E4M3), ("tiled",)),
        ("nearest", 1, (2, 40_000, 32), (BF16, E4M3), ("tiled",)),
    ],
)
def test_partial_results_are_combined_in_several_steps(engine, name, count, shape, dtypes, pin):
    plan = Reducing(engine, name, ROWS, shape, dtypes).check(*pin)
    assert plan.explain().count("reduction: partial results") == 2 * count


@pytest.mark.parametrize("axes", [ROWS, COLUMNS])
def test_a_wide_matrix_multiplies_chunks(engine, axes):
    problem = Reducing(engine, "stored", axes, (300, 400, 16), "float32", 40, max_workspace=1 << 18)
    problem.extras[0][:] = 1  # an infinity would leave little to compare
    assert problem.check(None).route[0] == ("reduce", "stored")


@pytest.mark.parametrize(
    ("strategy", "dtype", "axes"),
    [
        ("dense", BF16, ROWS),
        ("split", "float32", ROWS),
        ("dense", BF16, COLUMNS),
        ("ordered", "float32", BOTH),
    ],
)
def test_gathered_groups_and_the_rows_in_none(engine, strategy, dtype, axes):
    problem = Reducing(engine, "sums", axes, (300, 520, 64), dtype)
    rng, ends = problem.new.rng, [0, 130, 131, 270]
    index, problem.b = rng.integers(0, 300, 300), whole_numbers(rng, (4, 520, 64), dtype)
    problem.z[:] = 0
    for start, end, w in zip([0, *ends], ends, problem.b, strict=False):
        problem.z[start:end] = ref.wide(problem.a[index[start:end]]) @ ref.wide(w).T
    problem.arguments = {"offsets": engine.array(ends, "int32"), "a_index": engine.array(index)}
    assert is_fused(problem.check(strategy), strategy) == (axes == ROWS)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_float16_pieces_along_runs(engine, dtype):
    m = 9000 if engine.on_gpu else 140
    problem = Reducing(engine, "vectors", ROWS, (m, 1100, 64), dtype, compute="f16x3")
    assert is_fused(problem.check("split", "wgmma 128x128 3 float16"), "split")


def test_a_function_that_reads_a_whole_array(engine):
    new = Maker(engine)
    a, b, c = (whole_numbers(new.rng, x, BF16) for x in ((300, 64), (64, 520), (300, 260)))

    def function(z, c):
        y = (z[..., :260] - z[..., 260:]) * c
        return y.sum(-1), y

    total, y = new.poisoned((300,)), new.poisoned((300, 260))
    given = {"epilogue_args": (new.of(c).array,), "out": (total.array, y.array)}
    bp.matmul(new.of(a).array, new.of(b).array, epilogue=function, strategy="dense", **given)
    expected = function(ref.wide(a) @ ref.wide(b), ref.wide(c))
    assert np.array_equal(total.read(), expected[0])
    assert np.array_equal(y.read(), expected[1])


def test_groups_along_the_sum(engine):
    problem, ends = Reducing(engine, "largest", ROWS, (70, 300, 200), BF16), [64, 64, 190]
    a, b = ref.wide(problem.a), ref.wide(problem.b)
    problem.z = np.stack([a[:, i:j] @ b[:, i:j].T for i, j in zip([0, *ends], ends, strict=False)])
    problem.arguments = {"offsets": engine.array(ends, "int32")}
    assert is_fused(problem.check("dense"), "dense")


@pytest.mark.parametrize("strategy", ["tiled", "dequantize"])
def test_scaled_weights_on_random_numbers(engine, strategy):
    new, w = Maker(engine), Weights(engine, "Q4_0", (700, 256), BF16)
    x = new.random((9, 256), BF16)
    z = (ref.wide(x.values) @ w.numbers.T).view(Reference)
    error = w.term_error(BF16) * (np.abs(ref.wide(x.values)) @ np.abs(w.numbers.T)).max(-1)
    function = lambda z: (z.logsumexp(-1), z.argmax(-1))  # noqa: E731
    total, best = map(
        engine.host, bp.matmul(x.array, T(w.array), epilogue=function, strategy=strategy)
    )
    ref.assert_within(total, z.logsumexp(-1), error)
    ref.assert_within(np.asarray(z)[range(9), best], z.max(-1), 2 * error)


def test_a_long_sum_keeps_its_digits(engine):
    a, b = np.full((2, 1), 0.1, np.float32), np.ones((1, 3_000_000), np.float32)
    found = bp.matmul(engine.array(a), engine.array(b), epilogue=lambda z: z.sum(-1))
    ref.assert_within(engine.host(found), 3e6 * ref.wide(a[:, 0]), 3e5 * 4e-6)


def gated(z, limit):
    return np.minimum(z[..., 0::2], limit) * (z[..., 1::2] + 1)


@pytest.mark.parametrize(
    ("strategy", "dtype", "order"),
    [
        ("dense", BF16, (0, 1)),
        ("dense", BF16, (1, 0)),
        ("split", "float32", (0, 1)),
        ("double", "float64", (0, 1)),
        ("gate", "float32", (0, 1)),
    ],
)
@pytest.mark.parametrize("reduces", [False, True])
def test_a_gate_of_alternate_columns(engine, strategy, dtype, order, reduces):
    new = Maker(engine)
    a, b, bias = (whole_numbers(new.rng, x, dtype) for x in ((150, 64), (64, 600), (600,)))
    limit = whole_numbers(new.rng, (150, 1), "float32")
    function = (lambda z, limit: gated(z, limit).argmax(-1)) if reduces else gated
    expected = function(ref.wide(a) @ ref.wide(b) + ref.wide(bias), limit)
    out = new.poisoned(expected.shape, "int64" if reduces else dtype)
    bp.matmul(
        *(new.of(a).array, new.of(b, dense_strides(b.shape, order)).array),
        bias=new.of(bias).array,
        out=out.array,
        epilogue=function,
        epilogue_args=(new.of(limit).array,),
        strategy=strategy,
    )
    assert np.array_equal(out.read(), expected.astype(out.values.dtype))


def test_alternate_columns_of_groups_of_columns(engine):
    rng = np.random.default_rng(0)
    a, b, limit = (whole_numbers(rng, x, "float32") for x in ((2, 5, 8), (8, 40), (5, 1)))
    given = {"epilogue": gated, "epilogue_args": (engine.array(limit),), "strategy": "ordered"}
    found = bp.matmul(engine.array(a), engine.array(b), offsets=engine.array([13, 40]), **given)
    z = np.concatenate([a[0] @ b[:, :13], a[1] @ b[:, 13:]], -1)
    assert np.array_equal(engine.host(found), gated(z, limit))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_tall_tile_stores_a_gate_of_groups(engine, order):
    new, ends = Maker(engine), [300, 301, 700]
    a, b, limit = (whole_numbers(new.rng, x, BF16) for x in ((720, 64), (3, 64, 272), (720, 1)))
    z = np.zeros((720, 272))
    for start, end, w in zip([0, *ends], ends, ref.wide(b), strict=False):
        z[start:end] = ref.wide(a[start:end]) @ w
    out, strides = new.poisoned((720, 136), BF16), dense_strides(b.shape, (0, *np.add(order, 1)))
    operands = new.of(a).array, new.of(b, strides).array
    given = {
        "offsets": engine.array(ends),
        "epilogue_args": (new.of(limit).array,),
        "out": out.array,
    }
    plan_of(*operands, TALL_TILE.name, "dense", epilogue=gated, **given)(*operands, **given)
    assert np.array_equal(out.read(), gated(z, ref.wide(limit)).astype(out.values.dtype))


def test_z_is_not_rounded_on_its_way_to_a_pass(engine):
    a, b = engine.array([[256, 1]] * 8, BF16), engine.array(np.ones((2, 8)), BF16)
    found = bp.matmul(a, b, epilogue=lambda z: z - 256, strategy="general")
    assert (ref.wide(engine.host(found)) == 1).all()


def spec(*shape, dtype=BF16):
    return bp.Spec(shape, dtype, device="cpu")


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (200_000, 3000, 96, BF16),
        (8, 5_000_000, 128, BF16),
        (5_000_000, 40, 128, BF16),
        (50_000, 50_000, 48, "float32"),
        (50_000, 50_000, 3, "float32"),
        (50_000, 50_000, 64, "float64"),
        (9000, 50_000, 2048, E4M3),
    ],
)
@pytest.mark.parametrize("axis", [-1, -2])
def test_a_large_product_is_never_stored(m, n, k, dtype, axis):
    with planning_for((9, 0)):
        plan = bp.plan_matmul(
            spec(m, k, dtype=dtype), T(spec(n, k, dtype=dtype)), epilogue=lambda z: z.argmin(axis)
        )
    assert plan.route[0][1].startswith("fused")
    assert plan.workspace_size < m * n
    assert plan._compiled.schedule.steps[0].launch().grid >= 100


def test_new_lengths_meet_one_kernel():
    function = lambda z: z.argmin(-1)  # noqa: E731
    with planning_for((9, 0)):
        plans = [
            bp.plan_matmul(spec(m, 128), T(spec(n, 128)), epilogue=function)
            for m in (100, 333, *range(1000, 300_000, 29_989))
            for n in (50, 1001, 4096)
        ]
    assert len({plan._compiled.schedule.steps[0].launch().source for plan in plans}) == 1


def test_tuning_sees_each_way():
    with planning_for((9, 0)):
        plans = bp.plan_candidates(spec(512, 128), spec(128, 4096), epilogue=lambda z: z.max(-1))
        routes = {(plan.route[0][1].split()[0], plan.route[1]) for plan in plans}
    assert len([x for way, x in routes if way == "fused"]) > 1
    assert any(way == "in" for way, _ in routes)
