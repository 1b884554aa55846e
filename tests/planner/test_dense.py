"""The dense kernel, with each tile and each way to load, against float64."""

import itertools
import random

import numpy as np
import pytest

import blasplan as bp
from blasplan.kernels.gemm.dense.strategy import VARIANTS
from blasplan.kernels.gemm.dense.tiles import DENSE_TILES

from .. import reference as ref
from ..layouts import Maker, Placed
from ..packed_weights import plan_of
from ..quantized_problems import planning_for
from ..ragged_problems import RandomRaggedProblem, ragged_product, run

T = bp.batched_transpose
ENDS = [3, 3, 200, 264, 329]  # of 344
WHOLE = {name: x for name, x in VARIANTS.items() if not x.is_triangular}  # test_wide has the rest
every_tile = pytest.mark.parametrize("tile", DENSE_TILES, ids=lambda tile: tile.name)


def oriented(new, shape, dtype, is_flipped, shift):
    """Random values, and an operand that has them."""
    x = new.of(
        ref.random(new.rng, (*shape[:-2], *shape[-2:][:: -1 if is_flipped else 1]), dtype),
        None,
        shift,
    )
    values = ref.wide(x.values)
    return (values.swapaxes(-1, -2), T(x.array)) if is_flipped else (values, x.array)


@every_tile
@pytest.mark.parametrize("form", [None, "M", "K"])
@pytest.mark.parametrize("shift", [0, 1])
def test_every_tile_and_orientation(engine, tile, form, shift):
    """More stages than a ring has, and edges inside a panel."""
    new, (m, n, k) = Maker(engine), (344, 328, 344 if form == "K" else 840)
    dtype = ("bfloat16", "float16")[DENSE_TILES.index(tile) % 2]
    batches = {None: ((2,), (2,)), "M": ((), (len(ENDS),)), "K": ((), ())}[form]
    given = {"offsets": engine.array(ENDS, "int32")} if form else {}
    for flips in itertools.product([False, True], repeat=2):
        result = dtype if flips[1] else "float32"  # which take different ways out
        left, a = oriented(new, (*batches[0], m, k), dtype, flips[0], shift)
        right, b = oriented(new, (*batches[1], k, n), dtype, flips[1], shift)
        expected, size = (
            ragged_product(form, x, y, ENDS) if form else x @ y
            for x, y in ((left, right), (abs(left), abs(right)))
        )
        out = new.poisoned(expected.shape, result, None, shift)
        plan = plan_of(a, b, tile.name, "dense", out=out.array, **given)
        plan(a, b, out=out.array, **given)
        ref.assert_within(out.read(), expected, ref.TERM_ERROR["f32"] * size)


@pytest.mark.parametrize(
    "name", [name for name, x in WHOLE.items() if x[1:4] != (1, False, False) and x.parts != 4]
)
def test_parts_of_k_stacked_matrices_and_copies(engine, name):
    """The last pair of a stack lacks one, and some parts have no terms."""
    new, number = Maker(engine), list(WHOLE).index(name)
    flips, result = divmod(number // 2 % 4, 2), ("float16", "float32")[number // 8 % 2]
    left, a = oriented(new, (3, 2, 70, 395), "float16", flips[0], 0)
    right, b = oriented(new, (1, 2, 395, 264), "float16", flips[1], 0)
    bias, out = new.random((3, 1, 1, 264), "float16"), new.poisoned((3, 2, 70, 264), result)
    plan = plan_of(a, b, name, "dense", bias=bias.array, out=out.array)
    plan(a, b, bias=bias.array, out=out.array)
    ref.assert_product(out.read(), left, right, plus=bias.values, mode="f32")


@pytest.mark.parametrize("name", [name for name, x in WHOLE.items() if x[1:4] == (4, False, False)])
@pytest.mark.parametrize("count", [1, 5, 64, 75])
def test_parts_of_groups_of_terms(engine, name, count):
    """Uneven groups, at times more than the 32 whose ends a warp reads at once."""
    new = Maker(engine)
    ends = sorted(new.rng.integers(700, size=count).tolist())
    x, y = (new.random((700, n), "bfloat16") for n in (72, 136))
    given = {"offsets": engine.array(ends, "int32")}
    out = new.poisoned((count, 72, 136), "bfloat16")
    given["out"] = out.array
    plan_of(T(x.array), y.array, name, "dense", **given)(T(x.array), y.array, **given)
    left, right = ref.wide(x.values).T, ref.wide(y.values)
    size = ragged_product("K", abs(left), abs(right), ends)
    ref.assert_within(
        out.read(), ragged_product("K", left, right, ends), ref.TERM_ERROR["f32"] * size
    )


@pytest.mark.parametrize("name", ["wgmma 64x128x1 in 2 parts", "wgmma 64x128x2 in 4 parts"])
@pytest.mark.parametrize("ends, rows", [([0, 1, 1, 2], 2), ([0, 0, 3, 3], 5), (ENDS, 344)])
def test_parts_of_k_for_groups_of_rows(engine, name, ends, rows):
    """Each row has a tile, or some clusters have none; and some rows are in no group."""
    new = Maker(engine)
    x, w = (new.random(shape, "bfloat16") for shape in ((rows, 840), (len(ends), 264, 840)))
    out = new.poisoned((rows, 264), "bfloat16")
    given = {"offsets": engine.array(ends, "int32"), "out": out.array}
    plan_of(x.array, T(w.array), name, "dense", **given)(x.array, T(w.array), **given)
    left, right = ref.wide(x.values), ref.wide(w.values).swapaxes(1, 2)
    error = ref.TERM_ERROR["f32"] * ragged_product("M", abs(left), abs(right), ends)
    ref.assert_within(out.read(), ragged_product("M", left, right, ends), error)


@pytest.mark.parametrize("scheme", [None, bp.schemes.Q4_0])
def test_two_rows_in_groups_get_blocks_for_most_of_the_gpu(scheme):
    x, w = bp.Spec((2, 8192), "bfloat16"), bp.Spec((8, 4096, 8192), "bfloat16", scheme=scheme)
    with planning_for((9, 0)):
        plan = bp.plan_matmul(x, T(w), offsets=bp.Spec(8, "int32", device="cpu"))
    step = plan._compiled.schedule.steps[-1]
    assert 2 * (4096 // step.tile.n) * step.parts == step.launch().grid == 128


@every_tile
@pytest.mark.parametrize("seed", range(6))
def test_random_problems_with_every_tile(engine, tile, seed):
    draw = random.Random(f"{tile.name} {seed}")
    dtype = draw.choice(["bfloat16", "float16"])
    fixed = {"types": (dtype, dtype, draw.choice([dtype, "float32"]), None), "invariant": False}
    fixed |= {"form": [None, "M", "K"][seed % 3], "gated": seed > 2 and tile.may_halve}
    problem = RandomRaggedProblem(draw, engine, "dense", extents=(136, 272, 200), **fixed)
    problem.arguments.pop("max_workspace", None)
    assert run(problem, plan_of(problem.a, problem.b, tile.name, **problem.arguments))


@pytest.mark.parametrize("form", ["M", "K"])
def test_no_group_sees_the_values_of_another(engine, form):
    new = Maker(engine)
    x, y = (ref.random(new.rng, (344, n), "bfloat16") for n in (72, 136))
    x[200:264] = y[200:264] = x[329:] = y[329:] = np.nan
    w = new.random((len(ENDS), 72, 136), "bfloat16")
    operands = (new.of(x).array, w.array) if form == "M" else (T(new.of(x).array), new.of(y).array)
    out = new.poisoned((344, 136) if form == "M" else w.values.shape, "float32")
    bp.matmul(*operands, offsets=engine.array(ENDS, "int32"), out=out.array, strategy="dense")
    lost = np.isnan(out.read()).reshape(len(out.values), -1).any(1)
    assert np.flatnonzero(lost).tolist() == (list(range(200, 264)) if form == "M" else [3])


@every_tile
@pytest.mark.parametrize("n, gated", [(1, False), (13, False), (301, False), (2 * 163, True)])
def test_a_light_epilogue_on_rows_at_every_alignment(engine, tile, n, gated):
    new, gated = Maker(engine), gated and tile.may_halve
    x, w = new.random((344, 72), "float16"), new.random((len(ENDS), 72, n), "float16")
    alpha, bias = new.random((344, 1)), new.random((len(ENDS), 1, n), "float16")
    out = new.poisoned((344, n >> gated), "float16")
    given = {"alpha": alpha.array, "bias": bias.array, "out": out.array}
    given["offsets"] = engine.array(ENDS, "int32")
    plan = plan_of(x.array, w.array, tile.name, "dense", activation="relu", gated=gated, **given)
    plan(x.array, w.array, **given)
    left = np.hstack([ref.wide(x.values) * alpha.values, np.ones((344, 1))])
    right = np.concatenate([ref.wide(w.values), ref.wide(bias.values)], 1)
    y = ragged_product("M", left, right, ENDS)
    error = ref.TERM_ERROR["f32"] * ragged_product("M", abs(left), abs(right), ENDS)
    if gated:
        (y, up), (error, up_error) = np.split(y, 2, -1), np.split(error, 2, -1)
        error = error * (abs(up) + up_error) + abs(y) * up_error
    ref.assert_within(out.read(), np.maximum(y, 0) * (up if gated else 1), error)


@pytest.mark.parametrize("n", [40, 96, 200, 203])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_halves_of_a_gate_that_are_not_whole_panels(engine, n, dtype):
    new = Maker(engine)
    x, w = new.random((2, 150, 136), "bfloat16"), new.random((2 * n, 136), "bfloat16")
    out, aux = new.poisoned((2, 150, n), dtype), new.poisoned((2, 150, 2 * n), dtype)
    given = {"out": out.array} | ({"aux": aux.array} if n > 100 else {})
    options = {"activation": "relu", "gated": True}
    with planning_for((9, 0)):
        plan = plan_of(x.array, T(w.array), "wgmma 128x192x1", "dense", **options, **given)
    plan(x.array, T(w.array), **given)
    left, right = ref.wide(x.values), ref.wide(w.values).T
    z, error = left @ right, ref.TERM_ERROR["f32"] * (abs(left) @ abs(right))
    if "aux" in given:
        ref.assert_within(aux.read(), z, error)
    (y, up), (error, up_error) = np.split(z, 2, -1), np.split(error, 2, -1)
    error = error * (abs(up) + up_error) + abs(y) * up_error
    ref.assert_within(out.read(), np.maximum(y, 0) * up, error)


def test_every_tile_gives_the_same_bits(engine):
    new = Maker(engine)
    a, b, bias = (new.random(shape, "bfloat16") for shape in ((130, 520), (520, 264), (264,)))
    given = {"bias": bias.array, "alpha": 0.3}
    found = set()
    for tile in (x for x in DENSE_TILES if x.instruction == "wgmma"):
        out = new.poisoned((130, 264), "float32")
        options = {"out": out.array, "activation": "gelu", "batch_invariant": True}
        plan_of(a.array, b.array, tile.name, "dense", **given, **options)(
            a.array, b.array, out=out.array, **given
        )
        found.add(out.read().tobytes())
    assert len(found) == 1


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (12, 0)], ids=str)
def test_an_expert_layer_is_two_launches(capability):
    x, h, w13, w2 = (
        bp.Spec(shape, "bfloat16", device="cpu")
        for shape in ((100, 512), (400, 384), (16, 768, 512), (16, 512, 384))
    )
    ends, token, weights = bp.Spec(16, "int32"), bp.Spec(400, "int64"), bp.Spec((400, 1), "float32")
    with planning_for(capability):
        plans = [
            bp.plan_matmul(x, T(w13), offsets=ends, a_index=token, activation="silu", gated=True),
            bp.plan_matmul(h, T(w2), offsets=ends, alpha=weights),
        ]
    assert [(x.strategy, len(x.steps), x.workspace_size) for x in plans] == [("dense", 1, 0)] * 2


@pytest.mark.parametrize("shift", range(8))
@pytest.mark.parametrize(
    "strategy, variant", [("pad", "copy"), ("dense", "wgmma 128x128x1 copied")]
)
def test_a_padded_copy_takes_nothing_from_around_its_rows(engine, strategy, variant, shift):
    """Rows start and end anywhere in a piece of 16 bytes, with NaNs between them."""
    new, k, dtype = Maker(engine), 257 + shift, ("bfloat16", "float16")[shift % 2]
    a, b = (
        Placed(engine, ref.random(new.rng, (2, m, n), dtype), (m * (n + 2), n + 2, 1), shift)
        for m, n in ((131, k), (k, 133))
    )
    out = new.poisoned((2, 131, 133), "float32")
    plan = plan_of(a.array, b.array, variant, strategy, out=out.array)
    assert [step.kind for step in plan.steps[:2]] == ["pass"] * 2
    plan(a.array, b.array, out=out.array)
    ref.assert_product(out.read(), a.values, b.values, mode="f32")
