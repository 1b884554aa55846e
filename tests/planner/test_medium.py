"""The medium kernel, with each multiply and each way to load, against float64."""

import itertools

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..layouts import Maker, dense_strides
from ..packed_weights import plan_of
from ..quantized_problems import planning_for
from .test_dense import oriented

MULTIPLIES = [
    *[(dtype, "halves") for dtype in ("float16", "bfloat16")],
    *[(dtype, "doubles") for dtype in ("float32", "float64", "complex64", "complex128")],
    *[(dtype, "singles") for dtype in ("float32", "complex64")],
]
every_multiply = pytest.mark.parametrize("dtype, multiply", MULTIPLIES)


def multiplied(new, a, b, shape, dtype, multiply):
    out = new.poisoned(shape, dtype)
    plan_of(a, b, f"{multiply} 64x64", "medium", out=out.array)(a, b, out=out.array)
    return out.read()


@every_multiply
@pytest.mark.parametrize(
    "m, n, k, shift",
    [
        (24, 24, 24, 0),
        (33, 33, 33, 0),
        (49, 14, 63, 1),
        (64, 64, 64, 0),
        (70, 131, 203, 0),
        (2, 5, 301, 1),
    ],
)
def test_every_multiply_and_orientation(engine, dtype, multiply, m, n, k, shift):
    new = Maker(engine)
    for flips in [(False, False), (True, True)]:
        left, a = oriented(new, (7, m, k), dtype, flips[0], shift)
        right, b = oriented(new, (7, k, n), dtype, flips[1], shift)
        found = multiplied(new, a, b, (7, m, n), dtype, multiply)
        mode = "f64" if dtype in ("float64", "complex128") else "f32"
        ref.assert_product(found, left, right, mode=mode)


@every_multiply
def test_no_sum_sees_what_lies_around_its_rows(engine, dtype, multiply):
    """The gaps between the rows, and the matrices on either side, are NaN."""
    new = Maker(engine)
    for order, step in itertools.product([(0, 1, 2), (0, 2, 1)], [1, 2]):
        x, y = (ref.random(new.rng, (3, 21, 21), dtype) for _ in range(2))
        x[::2] = y[::2] = np.nan
        a, b = (new.of(z, dense_strides(z.shape, order, (0, 2, 2), step), 1) for z in (x, y))
        found = multiplied(new, a.array, b.array, x.shape, dtype, multiply)
        assert np.isnan(ref.wide(found[::2])).all()
        ref.assert_product(found[1], x[1], y[1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_it_is_the_default_for_a_large_batch_of_odd_sides(dtype):
    many, few = (bp.Spec((count, 37, 37), dtype, device="cpu") for count in (20000, 4))
    with planning_for((9, 0)):
        assert bp.plan_matmul(many, many).strategy == "medium"
        assert bp.plan_matmul(few, few).strategy != "medium"


@pytest.mark.parametrize("m, n, k", [(5, 10, 900), (2, 3, 100), (8, 8, 128)])
def test_it_is_the_default_for_many_small_results_of_long_sums(m, n, k):
    a, b = (bp.Spec((4000, *sides), "bfloat16", device="cpu") for sides in ((m, k), (k, n)))
    with planning_for((9, 0)):
        assert bp.plan_matmul(a, b).strategy == "medium"
