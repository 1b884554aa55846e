"""Split precision stays float32 in every way that can be seen."""

import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..layouts import Maker
from ..quantized_problems import planning_for
from .test_wide import KERNELS, SCALED, each, multiply

EXACT = [x for x in KERNELS if x[1].endswith("6 bfloat16")]
LIMITS = np.finfo(np.float32)


def product(engine, kernel, a, b):
    new = Maker(engine)
    out = new.poisoned((len(a), b.shape[1]), kernel[2])
    multiply(kernel, *[new.of(x.astype(kernel[2])).array for x in (a, b)], out=out.array)
    return out.read()


@each(EXACT)
def test_the_identity_keeps_every_bit(engine, kernel):
    """Of any exponent, so subnormals and the largest floats too."""
    bits = np.random.default_rng(0).integers(0, 1 << 32, (200, 200), np.uint32)
    bits[::3] &= 0x80FFFFFF
    bits[1::3] &= 0xBFFFFFFF
    x = np.nan_to_num(bits.view(np.float32))
    x[0, :3] = LIMITS.smallest_subnormal, LIMITS.smallest_normal, -LIMITS.smallest_subnormal
    x[2, :2] = LIMITS.max, LIMITS.min
    assert np.array_equal(product(engine, kernel, x, np.eye(200)), x)
    assert np.array_equal(product(engine, kernel, np.eye(200), x.T), x.T)


@each(EXACT + SCALED)
def test_small_integers_multiply_exactly(engine, kernel):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-40000, 40000, (136, 40)), rng.integers(-5, 6, (40, 136))
    assert np.array_equal(product(engine, kernel, a, b), a @ b)
    a, b = np.diag(rng.integers(-4095, 4096, 136)), rng.integers(-2047, 2048, (136, 136))
    assert np.array_equal(product(engine, kernel, a, b), a @ b)


@each(EXACT + SCALED)
def test_special_values_follow_ieee_and_change_no_other_bit(engine, kernel):
    rng = np.random.default_rng(0)
    a, b = (ref.random(rng, shape, "float32") for shape in ((200, 2200), (2200, 136)))
    before = product(engine, kernel, a, b)
    a[3, 5], a[70, 2199], a[199, 0], b[2100, 9], b[7, 135] = np.inf, -np.inf, np.nan, np.inf, np.nan
    a[130], a[131], b[:, 40], b[:, 41] = 0, 0, 0, 0
    a[130, 1], a[131, 2], b[2, 40], b[1, 41] = LIMITS.max, 1.1e30, -1.3e30, 0.5
    found = product(engine, kernel, a, b)
    with np.errstate(all="ignore"):
        expected, size = (
            x @ y for x, y in (map(ref.wide, (a, b)), map(abs, map(ref.wide, (a, b))))
        )
        rounded = expected.astype(np.float32)
    is_finite = np.isfinite(rounded)
    assert np.array_equal(np.isfinite(found), is_finite)
    if kernel[2] == "float32":
        assert np.array_equal(found[~is_finite], rounded[~is_finite], equal_nan=True)
    ref.assert_within(
        found[is_finite], expected[is_finite], ref.TERM_ERROR["f32"] * size[is_finite]
    )
    rows, columns = np.setdiff1d(range(200), [3, 70, 199, 130, 131]), np.r_[:9, 10:40, 42:135]
    assert np.array_equal(found[rows][:, columns], before[rows][:, columns])


DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.uniform(0, 1, shape),
    "wide": lambda rng, shape: rng.standard_normal(shape) * 2.0 ** rng.uniform(-12, 12, shape),
    "badly scaled": lambda rng, shape: (
        rng.standard_normal(shape) * 2.0 ** rng.integers(-55, 55, (shape[0], 1))
    ),
    "tiny": lambda rng, shape: rng.uniform(0, 1e-21, shape),
}


@each([EXACT[0], EXACT[3]])
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("k", [256, 5000])
def test_its_error_is_no_larger_than_that_of_float32(engine, kernel, data, k):
    """Which adds one exact product after another, as cuBLAS does for a large result."""
    rng = np.random.default_rng(k)
    a, b = (DATA[data](rng, (72, k)).astype(np.float32) for _ in range(2))
    left, right, plain = ref.wide(a), ref.wide(b).T, np.zeros((72, 72), np.float32)
    for i in range(k):
        plain = (plain + left[:, i, None] * right[i]).astype(np.float32)
    ours, theirs = (
        np.linalg.norm((x - left @ right) / (abs(left) @ abs(right)))
        for x in (product(engine, kernel, a, b.T), plain)
    )
    assert ours <= theirs


@each(SCALED)
@pytest.mark.parametrize("data", ["normal", "positive", "badly scaled"])
def test_float16_pieces_keep_22_bits_of_each_row(engine, kernel, data):
    rng = np.random.default_rng(0)
    a, b = (DATA[data](rng, (n, 2500)).astype(np.float32) for n in (136, 72))
    a[0], a[1], a[2] = 0, a[1] / abs(a[1]).max() * 1e-39, a[2] / abs(a[2]).max() * 1e20
    b[b.max(1) > 1e12] = 1
    left, right = ref.wide(a), ref.wide(b).T
    underflow = 2500 / 64 * float(LIMITS.smallest_subnormal)  # half of it for each promotion
    error = ref.TERM_ERROR["f16x3"] * (abs(left) @ abs(right)) + underflow
    ref.assert_within(product(engine, kernel, a, b.T), left @ right, error)


def planned(shape, dtype="float32", capability=(9, 0), **options):
    *batch, m, n, k = shape
    a, b = (bp.Spec((*batch, *x), dtype, device="cpu") for x in ((m, k), (k, n)))
    with planning_for(capability):
        return bp.plan_matmul(a, b, **options)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("shape", [(3000, 2500, 2052), (24, 700, 900, 1100), (50000, 768, 512)])
def test_it_is_the_default_for_large_products_and_needs_no_scratch(shape, dtype):
    plan = planned(shape, dtype)
    assert (plan.strategy, len(plan.steps), plan.workspace_size) == ("split", 1, 0)
    assert "3 float16" in planned(shape, dtype, compute="f16x3").explain()


def test_it_is_not_used_where_it_would_not_gain():
    assert planned((96, 96, 96)).strategy != "split"
    assert planned((1, 8192, 8192), compute="f16x3").strategy != "split"
    assert planned((4096, 4096, 4096), compute="tf32").strategy == "direct"
    assert planned((4096, 4096, 4096), capability=(7, 5)).strategy == "direct"
    assert planned((4096, 4096, 4096), capability=(8, 9)).strategy == "direct"
