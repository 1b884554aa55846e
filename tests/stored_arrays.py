"""Random arrays for a `Quantized`, as a checkpoint would hold them, and what they stand for."""

import numpy as np

import blasplan as bp

from . import reference as ref
from .backends import np_dtype
from .quantized_problems import decode, spread, term_error, value_range


def random_arrays(scheme, shape, *, zero_points=None, scales=None, seed=0):
    """NumPy arrays by keyword, and their numbers in float64. The keywords here name types."""
    rng, top = np.random.default_rng(seed), value_range(scheme)[1]
    held, dtype = scheme.values_shape(shape), np_dtype(scheme.values_dtype)
    if scheme.value.startswith("float8"):
        values = rng.uniform(-top, top, shape).astype(np_dtype(scheme.value)).view(dtype)
    else:
        values = rng.integers(0, 256, (*held[:-1], held[-1] * dtype.itemsize), np.uint8).view(dtype)
    grid, overall = scheme.scales_shape(shape), 0.25 if scheme.global_scale else 1
    sizes = np.asarray(2 ** rng.uniform(-1, 1, grid) / top / overall)
    arrays = {"values": values, "scales": sizes.astype(np_dtype(scales or scheme.scale))}
    numbers = decode(scheme, values)
    if scheme.global_scale:
        arrays["global_scale"] = np.array(overall, np.float32)
    if zero_points:
        low = 0 if zero_points == "uint8" else -min(top, 127)
        zeros = np.asarray(rng.uniform(low, min(top, 127), grid)).astype(np_dtype(zero_points))
        arrays["zero_points"] = zeros
        numbers = numbers - spread(scheme, ref.wide(zeros), shape)
    return arrays, numbers * spread(scheme, ref.wide(arrays["scales"]), shape) * overall


def quantized(lib, arrays, scheme, dtype="float32"):
    return bp.Quantized(**{n: lib.array(x) for n, x in arrays.items()}, scheme=scheme, dtype=dtype)


def random_quantized(lib, scheme, shape, dtype="float32", **types):
    arrays, numbers = random_arrays(scheme, shape, **types)
    return quantized(lib, arrays, scheme, dtype), numbers


def assert_stands_for(lib, q, numbers):
    """A difference and two products are rounded in float32, before the result is."""
    assert q.shape == numbers.shape
    ref.assert_within(lib.host(bp.dequantize(q)), numbers, 3 * 2.0**-24 * np.abs(numbers))


def assert_linear(lib, plan, x, q, numbers):
    """A plan for `x` times the transpose of `q` must give that, into a poisoned result."""
    out = lib.poisoned((*x.shape[:-1], numbers.shape[-2]), q.dtype)
    plan(x, bp.batched_transpose(q), out=out)
    x, w = ref.wide(lib.host(x)), numbers.mT
    ref.assert_within(lib.host(out), x @ w, term_error(lib, plan, [q.dtype]) * (abs(x) @ abs(w)))
