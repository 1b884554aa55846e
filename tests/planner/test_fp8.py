"""`compute="fp8"`: how operands are rounded, which products take it, and where it is not used."""

import contextlib
import pickle
import random
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s
from blasplan.frontend import gated_matmul

from .. import quantized_problems
from .. import reference as ref
from ..backends import NumPy
from ..fp8_rounding import PINNED, rounded, uneven
from ..layouts import Maker, dense_strides
from ..packed_weights import FORMATS, Weights, least_k
from ..problems import E4M3, E5M2, RandomProblem
from ..quantized_problems import RandomQuantized, assert_quantized, planning_for
from ..ragged_problems import RandomRaggedProblem, ragged_product

T = bp.batched_transpose
SINGLE_TERM = 2.0**-21  # the roundings of two scales and their product


def passes(plan):
    return [(x.block_rows, x.transposes) for x in plan.steps if x.kind == "to_fp8"]


def run(lib, a, b, shape, dtype="float32", **arguments):
    out = Maker(lib).poisoned(shape, dtype)
    plan = bp.plan_matmul(a, b, out=out.array, **PINNED, **arguments)
    fixed = "activation", "gated", "max_workspace"
    plan(a, b, out=out.array, **{k: x for k, x in arguments.items() if k not in fixed})
    return out.read(), plan


def error_of(lib, left, right, multiply=np.matmul):
    return ref.TERM_ERROR["fp8" if lib.on_gpu else "f32"] * multiply(abs(left), abs(right))


def identity(lib, n, dtype="bfloat16"):
    return lib.array(np.eye(n), dtype)


# The type, the extents, the order of the axes in memory, its step, and the shift off alignment.
LAYOUTS = {
    "along K": ("bfloat16", (208, 272), (0, 1), 1, 0),
    "across K": ("bfloat16", (208, 272), (1, 0), 1, 0),
    "odd": ("float16", (131, 261), (0, 1), 1, 1),
    "odd across K": ("float16", (131, 261), (1, 0), 2, 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_element_is_rounded_under_its_blocks_scale(engine, layout):
    """A product with the identity shows the rounded operand."""
    dtype, shape, order, step, shift = LAYOUTS[layout]
    new = Maker(engine)
    x = new.of(uneven(new.rng, shape, dtype), dense_strides(shape, order, step=step), shift)
    eye, is_across = identity(engine, shape[1], dtype), order == (1, 0)
    found, plan = run(engine, x.array, T(eye), shape)
    assert passes(plan)[0] == (1, is_across)
    ref.assert_within(found, rounded(x.values), SINGLE_TERM * abs(ref.wide(x.values)))
    found, plan = run(engine, eye, T(x.array), shape[::-1])
    assert passes(plan)[1] == (128, is_across)
    ref.assert_within(found.T, rounded(x.values, 128), SINGLE_TERM * abs(ref.wide(x.values)))


def check_packed(lib, name, is_across):
    shape = 144, least_k(name, 300 if name in ("uint8", "FP8_ROW") else 288)
    w = Weights(lib, name, shape, "bfloat16")
    plain = lib.host(bp.dequantize(w.array)) if isinstance(w.array, bp.Quantized) else w.numbers
    plain = plain.T if is_across else plain
    eye = identity(lib, plain.shape[1])
    found, plan = run(lib, eye, w.array if is_across else T(w.array), plain.shape[::-1])
    is_kept = len(passes(plan)) == 1
    assert is_kept or passes(plan)[1] == (128, is_across)
    expected = w.numbers if is_kept else rounded(plain, 128)
    ref.assert_within(found.T, expected, SINGLE_TERM * abs(expected))
    return is_kept


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_rounded_in_one_pass_or_kept(name):
    is_ready = name in ("FP8_TENSOR", "FP8_MATRIX", "FP8_1x128", "FP8_128x128", E4M3, E5M2)
    assert check_packed(NumPy(), name, False) == is_ready  # FP8_ROW is not aligned here
    assert not check_packed(NumPy(), name, True)


@pytest.mark.parametrize(
    "name, is_across",
    [
        ("Q4_0", False),
        ("Q4_0", True),
        ("FP8_128x128", True),
        ("Q4_K", False),
        ("uint8", False),
        (E4M3, True),
    ],
)
def test_packed_weights_on_a_gpu(cupy_gpu, name, is_across):
    assert not check_packed(cupy_gpu, name, is_across)


@pytest.mark.parametrize("scheme", [s.FP8_ROW, s.FP8_128x128], ids=str)
def test_fp8_weights_with_16_bit_scales_are_not_rounded_again(engine, scheme):
    w = RandomQuantized(
        random.Random(0), engine, replace(scheme, scale="bfloat16"), (2, 144, 272), "bfloat16"
    )
    found, plan = run(engine, identity(engine, 272), T(w.array), (2, 272, 144))
    assert len(passes(plan)) == 1
    ref.assert_within(found.mT, w.numbers, SINGLE_TERM * abs(w.numbers))


@pytest.mark.parametrize("orders", ["NT", "NN", "TN"])
def test_the_three_products_of_a_layer(engine, orders):
    new, (m, n, k) = Maker(engine), (144, 272, 400)
    x, w = uneven(new.rng, (m, k)), uneven(new.rng, (n, k))
    a = engine.array(x) if orders[0] == "N" else T(engine.array(x.T))
    b = engine.array(w.T) if orders[1] == "N" else T(engine.array(w))
    found, _ = run(engine, a, b, (m, n))
    left, right = rounded(x), rounded(w, 128).T
    ref.assert_within(found, left @ right, error_of(engine, left, right))
    exact, sizes = ref.wide(x) @ ref.wide(w).T, ref.wide(x) ** 2 @ ref.wide(w).T ** 2
    assert 0.02 < np.sqrt(np.mean((found - exact) ** 2 / sizes)) < 0.045
    ref.assert_within(found, exact, 0.25 * np.sqrt(sizes))


@pytest.mark.parametrize("batches", [((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (2,))], ids=str)
def test_batches_with_an_epilogue(engine, batches):
    new = Maker(engine)
    x, w = uneven(new.rng, (*batches[0], 72, 272)), uneven(new.rng, (*batches[1], 256, 272))
    left, right = rounded(x), rounded(w, 128).mT
    shape = (left @ right).shape
    c, bias = new.random(shape), new.random(shape[-1:])
    terms = {"c": c.array, "bias": bias.array, "alpha": 0.5, "beta": 2.0, "activation": "relu"}
    found, _ = run(engine, engine.array(x), T(engine.array(w)), shape, **terms)
    expected = np.maximum(0.5 * left @ right + 2 * c.values + bias.values, 0)
    ref.assert_within(found, expected, error_of(engine, left, right) + 2.0**-20)


@pytest.mark.parametrize("n, rows", [(512, 128), (144, 1)])
def test_gathered_groups_under_a_gate(engine, n, rows):
    new, ends = Maker(engine), [70, 70, 201]
    x, w = uneven(new.rng, (90, 272)), uneven(new.rng, (3, n, 272))
    index, aux = new.rng.integers(0, 90, 208), new.poisoned((208, n))
    given = {"offsets": engine.array(ends, "int32"), "a_index": engine.array(index)}
    given |= {"activation": "relu", "gated": True, "aux": aux.array}
    found, plan = run(engine, engine.array(x), T(engine.array(w)), (208, n // 2), **given)
    assert passes(plan) == [(1, False), (rows, False)]
    assert x.shape in [y.shape for y in plan._compiled.schedule.steps if y.kind == "to_fp8"]
    left, right = rounded(x)[index], rounded(w, rows).mT
    multiply = partial(ragged_product, "M", ends=ends)
    ref.assert_within(aux.read(), multiply(left, right), error_of(engine, left, right, multiply))
    gate, up = np.split(ref.wide(aux.read()), 2, -1)
    ref.assert_within(found, np.maximum(gate, 0) * up, 0)


def test_columns_in_groups_share_no_scale():
    new, ends = Maker(NumPy()), [70, 150]
    w, x = uneven(new.rng, (2, 40, 272)), uneven(new.rng, (160, 272))
    x[150:] = 1e30  # in no group
    found, _ = run(NumPy(), w, x.T, (40, 160), offsets=np.array(ends, "int32"))
    left, right, multiply = rounded(w), rounded(x).T, partial(ragged_product, "N", ends=ends)
    ref.assert_within(found, multiply(left, right), error_of(NumPy(), left, right, multiply))


@pytest.mark.parametrize("name", [None, "Q4_0"])
def test_a_gate_whose_weights_lie_apart(engine, name, monkeypatch):
    new, read = Maker(engine), bp.runtime._call.read_halves
    monkeypatch.setattr(bp.runtime._call, "read_halves", lambda *x: read(*x[:-1], x[-1] | PINNED))
    x, *halves = (uneven(new.rng, (144, 288)) for _ in range(3))
    weights = [engine.array(w) for w in halves]
    if name:
        weights = [bp.quantize(w, s.Q4_0) for w in weights]
        halves = [engine.host(bp.dequantize(w)) for w in weights]
    found = gated_matmul(engine.array(x), *map(T, weights), activation="relu", compute="fp8")
    left, rights = rounded(x), [rounded(w, 128).T for w in halves]
    (gate, up), (first, second) = zip(
        *[(left @ right, error_of(engine, left, right)) for right in rights], strict=True
    )
    error = first * (abs(up) + second) + second * abs(gate)
    ref.assert_within(engine.host(found), np.maximum(gate, 0) * up, error)


def test_a_quantized_result(engine):
    new = Maker(engine)
    x, w = uneven(new.rng, (144, 272)), uneven(new.rng, (256, 272))
    out = bp.quantize(engine.array(np.zeros((144, 256)), "bfloat16"), s.FP8_1x128)
    bp.matmul(engine.array(x), T(engine.array(w)), out=out, **PINNED)
    left, right = rounded(x), rounded(w, 128).T
    parts = engine.host(out.values), engine.host(out.scales)
    assert_quantized(s.FP8_1x128, left @ right, error_of(engine, left, right), *parts)


def test_in_chunks():
    new = Maker(NumPy())
    x, w = uneven(new.rng, (1100, 256)), uneven(new.rng, (640, 256))
    found, plan = run(NumPy(), x, w.T, (1100, 640), max_workspace=400_000)
    assert plan.workspace_size <= 400_000 < x.size + w.size
    left, right = rounded(x), rounded(w, 128).T
    ref.assert_within(found, left @ right, error_of(NumPy(), left, right))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_special_values_reach_their_own_results_alone(engine, dtype):
    new = Maker(engine)
    x, w = uneven(new.rng, (144, 272), dtype), uneven(new.rng, (272, 272), dtype)
    x[7], x[9, :128], w[128:256] = 0, 0, 0
    x[11] *= x.dtype.type(2.0 ** (-16 if dtype == "float16" else -100))
    x[3, 5] = x[20, 270] = x[100, 130] = w[2, 0] = w[271, 200] = 0
    left, right = rounded(x), rounded(w, 128).T
    x[3, 5], x[20, 270], x[100, 130], w[2, 0], w[271, 200] = np.nan, np.inf, -np.inf, np.inf, np.nan
    found, _ = run(engine, engine.array(x), T(engine.array(w)), (144, 272))
    spoilt = np.zeros(found.shape, bool)
    spoilt[[3, 20, 100]] = spoilt[:, [2, 271]] = True
    assert np.array_equal(np.isnan(found), spoilt)
    error = error_of(engine, left, right)
    ref.assert_within(found[~spoilt], (left @ right)[~spoilt], error[~spoilt])


def test_other_lengths_and_a_pickle_give_the_same_rows(fresh_cache):
    new = Maker(NumPy())
    x, w = uneven(new.rng, (200, 272)), uneven(new.rng, (144, 272))
    found, plan = run(NumPy(), x, w.T, (200, 144))
    again = pickle.loads(pickle.dumps(plan))(x, w.T, out=np.empty_like(found))
    assert np.array_equal(again, found)
    left, right = rounded(x), rounded(w, 128).T
    for m in 193, 197, 199, 1:
        found = bp.matmul(x[:m], w.T, out_dtype="float32", **PINNED)
        ref.assert_within(found, left[:m] @ right, error_of(NumPy(), left[:m], right))


class Rounded:
    def _term_error(self):
        return 2.0**-3 + 2.0**-6  # each factor has 4 bits


class RandomRounded(Rounded, RandomProblem):
    pass


class RandomRoundedRagged(Rounded, RandomRaggedProblem):
    pass


@pytest.mark.parametrize("capability", [None, (9, 0)], ids=str)
def test_random_problems_stay_near_the_unrounded_product(capability):
    used = []
    with planning_for(capability) if capability else contextlib.nullcontext():
        for seed in range(100):
            draw = random.Random(seed)
            fixed = {"form": draw.choice(["M", "M", "N", None]), "invariant": False}
            fixed["types"] = (*[draw.choice(["bfloat16", "float16"])] * 3, "fp8")
            used.append(quantized_problems.run(RandomRounded(draw, NumPy(), "fp8")))
            used.append(quantized_problems.run(RandomRoundedRagged(draw, NumPy(), "fp8", **fixed)))
    assert used.count("fp8") > 0.8 * len(used)


def test_tuning_finds_that_rounded_candidates_agree(tuning_folder):
    x, w = (uneven(np.random.default_rng(n), (n, 256)) for n in (128, 256))
    with warnings.catch_warnings(action="error"):
        plan = bp.tune(x, T(w), compute="fp8")
    left, right = ref.wide(x), ref.wide(w).T
    ref.assert_within(plan(x, T(w)), left @ right, 0.25 * np.sqrt(left**2 @ right**2))


def spec(*shape, dtype="bfloat16"):
    return bp.Spec(shape, dtype, device="cpu")


def packed(scheme, *shape):
    values = spec(*scheme.values_shape(shape), dtype=scheme.values_dtype)
    scales = spec(*scheme.scales_shape(shape), dtype=scheme.scales_dtype)
    return bp.Quantized(values, scales, scheme, dtype="bfloat16")


def steps_on(capability, a, b, **arguments):
    with planning_for(capability):
        return bp.plan_matmul(a, b, **arguments).explain().partition("\n")[2]


@pytest.mark.parametrize("scheme", [None, s.FP8_128x128, s.Q4_0], ids=str)
def test_it_is_used_where_it_gains(scheme):
    w = packed(scheme, 14336, 4096) if scheme else spec(14336, 4096)
    forward, backward = (spec(4096, 4096), T(w)), (spec(4096, 14336), w)
    for a, b in forward, backward, (T(spec(4096, 14336)), spec(4096, 4096)):
        text = steps_on((9, 0), a, b, compute="fp8")
        assert "strategy: fp8" in text and "dequantize" not in text


UNUSED = {
    "few rows": ((9, 0), spec(16, 4096), T(spec(14336, 4096)), {}),
    "few rows, packed": ((9, 0), spec(64, 4096), T(packed(s.Q4_0, 14336, 4096)), {}),
    "small": ((9, 0), spec(512, 512), spec(512, 512), {}),
    "little scratch": ((9, 0), spec(8192, 8192), spec(8192, 8192), {"max_workspace": 1 << 22}),
    "many chunks": ((9, 0), T(spec(1 << 19, 4096)), spec(1 << 19, 4096), {}),
    "no FP8": ((8, 0), spec(8192, 8192), spec(8192, 8192), {}),
    "invariant": ((9, 0), spec(8192, 8192), spec(8192, 8192), {"batch_invariant": True}),
    "along the sum": (
        (9, 0),
        T(spec(8192, 8192)),
        spec(8192, 8192),
        {"offsets": spec(2, dtype="int32")},
    ),
    "float32": ((9, 0), *[spec(8192, 8192, dtype="float32")] * 2, {}),
    "int8": ((9, 0), spec(8192, 8192, dtype="int8"), T(spec(8192, 8192, dtype="int8")), {}),
}


@pytest.mark.parametrize("case", UNUSED)
def test_elsewhere_the_plan_is_as_without_it(case):
    *given, arguments = UNUSED[case]
    assert steps_on(*given, compute="fp8", **arguments) == steps_on(*given, **arguments)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_products_einsums_and_lists_keep_their_bits(engine, dtype):
    new = Maker(engine)
    x, y = (new.random((48, 48), dtype).array for _ in range(2))
    for call in (
        partial(bp.matmul, x, y),
        partial(bp.einsum, "ij,jk,kl->il", x, y, x),
        lambda **mode: bp.grouped_matmul([x, y], [y, x], **mode)[1],
    ):
        assert np.array_equal(engine.host(call(compute="fp8")), engine.host(call()))


def test_it_needs_the_permission():
    a, b = spec(256, 256), spec(256, 256)
    with pytest.raises(bp.UnsupportedError, match="it needs compute='fp8'"):
        bp.plan_matmul(a, b, strategy="fp8")
    assert all(x.strategy != "fp8" for x in bp.plan_candidates(a, b, count=64))
    assert any(x.strategy == "fp8" for x in bp.plan_candidates(a, b, count=64, **PINNED))
    with pytest.raises(bp.UnsupportedError, match="cannot multiply float64"):
        bp.matmul(np.ones((2, 2)), np.ones((2, 2)), compute="fp8")
