"""The mainloops for 32 bits and more, with each tile and each way to load, against float64."""

import itertools
import random

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..layouts import Maker
from ..packed_weights import plan_of
from ..ragged_problems import RandomRaggedProblem, ragged_product, run
from .test_dense import ENDS, oriented

T = bp.batched_transpose
# The strategy, the variant, the operands' type, and compute.
KERNELS = [
    ("split", "wgmma 128x128 6 bfloat16", "float32", None),
    ("split", "wgmma 128x128 6 bfloat16", "complex64", None),
    ("split", "wgmma 128x64 6 bfloat16", "float32", None),
    ("split", "mma 64x128 6 bfloat16", "float32", None),
    ("split", "mma 64x128 6 bfloat16", "complex64", None),
    ("split", "wgmma 128x128 3 bfloat16", "float32", "tf32"),
    ("double", "128x128x1", "float64", None),
    ("double", "128x64x1", "complex128", None),
    ("double", "64x64x2", "float64", None),
    ("double", "64x64x1", "complex128", None),
    ("double", "128x64x1", "float32", None),
    ("double", "64x64x1", "complex64", None),
]
SCALED = [
    ("split", "wgmma 128x128 3 float16", "float32", "f16x3"),
    ("split", "wgmma 128x128 3 float16", "complex64", "f16x3"),
    ("split", "mma 128x128 3 float16", "float32", "f16x3"),
]
DENSE = [
    ("dense", "wgmma 128x256x1", "bfloat16", None),
    ("dense", "wgmma 128x128x1", "float16", None),
    ("dense", "wgmma 64x128x2", "bfloat16", None),
    ("dense", "mma 128x128x1", "float16", None),
]


def each(kernels):
    return pytest.mark.parametrize("kernel", kernels, ids=lambda x: f"{x[1]} of {x[2]}")


def term_error(kernel):
    _, _, dtype, compute = kernel
    return ref.TERM_ERROR[compute or ("f64" if dtype in ("float64", "complex128") else "f32")]


def multiply(kernel, a, b, suffix="", **arguments):
    strategy, variant, _, compute = kernel
    plan = plan_of(a, b, variant + suffix, strategy, compute=compute, **arguments)
    plan(a, b, **arguments)
    return plan


def check_orientations(engine, kernel, form, shift, flipped):
    """More stages than a ring has, and edges inside a panel."""
    new, dtype, (m, n, k) = Maker(engine), kernel[2], (344, 204, 344 if form == "K" else 332)
    batches = {None: ((2,), (2,)), "M": ((), (len(ENDS),)), "K": ((), ())}[form]
    given = {"offsets": engine.array(ENDS, "int32")} if form else {}
    for flips in flipped:
        left, a = oriented(new, (*batches[0], m, k), dtype, flips[0], shift)
        right, b = oriented(new, (*batches[1], k, n), dtype, flips[1], shift)
        expected, size = (
            ragged_product(form, x, y, ENDS) if form else x @ y
            for x, y in ((left, right), (abs(left), abs(right)))
        )
        out = new.poisoned(expected.shape, dtype, None, shift)
        multiply(kernel, a, b, out=out.array, **given)
        ref.assert_within(out.read(), expected, term_error(kernel) * size)


@each(KERNELS + SCALED)
@pytest.mark.parametrize("shift", [0, 1])
def test_every_tile_and_orientation(engine, kernel, shift):
    flipped = itertools.product([False, True], repeat=2)
    check_orientations(
        engine, kernel, None, shift, [x for x in flipped if x[0] == x[1] or not shift]
    )


@each(KERNELS)
@pytest.mark.parametrize("form", ["M", "K"])
def test_every_tile_with_groups(engine, kernel, form):
    check_orientations(engine, kernel, form, 0, [(True, False), (False, True)])


@each(KERNELS)
@pytest.mark.parametrize("seed", range(4))
def test_random_problems_with_every_tile(engine, kernel, seed):
    strategy, variant, dtype, compute = kernel
    draw = random.Random(f"{kernel} {seed}")
    fixed = {"types": (dtype, dtype, dtype, compute), "form": [None, "M", "K", "N"][seed]}
    fixed |= {"invariant": False, "packed": False, "packed_out": False, "corrupt": engine.on_gpu}
    fixed |= {"gated": seed < 2 and "x128" in variant and "float" in dtype}
    problem = RandomRaggedProblem(draw, engine, strategy, extents=(136, 144, 100), **fixed)
    problem.arguments.pop("max_workspace", None)
    assert run(problem, plan_of(problem.a, problem.b, variant, **problem.arguments))


def gram_operands(new, dtype, shape, is_tall, conjugates):
    """The values of `a`, and the two operands."""
    x = new.random(shape if not is_tall else (*shape[:-2], *shape[:-3:-1]), dtype)
    wrap, values = bp.batched_adjoint if conjugates else T, ref.wide(x.values)
    if not is_tall:
        return values, x.array, wrap(x.array)
    return (values.conj() if conjugates else values).mT, wrap(x.array), x.array


@each(KERNELS + DENSE)
@pytest.mark.parametrize("side, is_tall, shift", [(328, False, 0), (280, True, 0), (263, False, 1)])
def test_a_triangle_is_mirrored_exactly(engine, kernel, side, is_tall, shift):
    new, dtype, conjugates = Maker(engine), kernel[2], not shift
    values, a, b = gram_operands(new, dtype, (2, side, 136), is_tall, conjugates)
    mirrored = (lambda x: x.conj().mT) if conjugates else (lambda x: x.mT)
    out = new.poisoned((2, side, side), dtype, None, shift)
    plan = multiply(kernel, a, b, " triangular", out=out.array)
    found, size = out.read(), abs(values) @ abs(values).mT
    ref.assert_within(found, values @ mirrored(values), term_error(kernel) * size)
    assert np.array_equal(ref.wide(found), mirrored(ref.wide(found)))

    other, _, b = gram_operands(new, dtype, (2, side, 136), is_tall, conjugates)
    plan(a, b, out=out.array)
    size = abs(values) @ abs(other).mT
    ref.assert_within(out.read(), values @ mirrored(other), term_error(kernel) * size)


@each([KERNELS[0], KERNELS[1], KERNELS[6], KERNELS[9], DENSE[0]])
def test_each_triangle_has_its_own_epilogue(engine, kernel):
    """With several bands of tiles, and `c` in place."""
    new, dtype, side = Maker(engine), kernel[2], 2056 + 136
    values, a, b = gram_operands(new, dtype, (side, 24), False, True)
    out, bias = new.random((side, side), dtype), new.random((side,), dtype)
    multiply(kernel, a, b, " triangular", out=out.array, c=out.array, beta=0.5, bias=bias.array)
    addend, size = ref.wide(out.values) / 2 + ref.wide(bias.values), abs(values) @ abs(values).T + 3
    ref.assert_within(out.read(), values @ values.conj().T + addend, term_error(kernel) * size)


@each([KERNELS[0], KERNELS[6], DENSE[1]])
def test_each_group_of_terms_has_a_triangle(engine, kernel):
    new, dtype = Maker(engine), kernel[2]
    values, a, b = gram_operands(new, dtype, (264, 344), True, False)
    out = new.poisoned((len(ENDS), 264, 264), dtype)
    multiply(kernel, a, b, " triangular", out=out.array, offsets=engine.array(ENDS, "int32"))
    expected, size = (ragged_product("K", x, x.T, ENDS) for x in (values, abs(values)))
    ref.assert_within(found := out.read(), expected, term_error(kernel) * size)
    assert np.array_equal(found, found.mT)
