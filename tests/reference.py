"""What a product should be, in float64, and how far from that each element may lie."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from .backends import np_dtype

_erf = np.vectorize(math.erf, otypes=[float])
_C = math.sqrt(2 / math.pi)

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(_C * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}

# The error of one term, relative to its size, for each way of multiplying and adding.
TERM_ERROR = {
    "f64": 2.0**-49,
    "f32": 2.0**-20,
    "bf16x9": 2.0**-20,
    "f16x3": 2.0**-20,
    "tf32": 2.0**-9,
    "fast_f16": 2.0**-9,
    "fast_bf16": 2.0**-6,
    "f16": 2.0**-7,
    "fp8": 2.0**-9,  # Hopper's FP8 tensor cores keep 13 bits of each running sum
    "i32": 0.0,
}


class Leeway(NamedTuple):
    """What the epilogues of cuBLASLt itself add to the error, as docs/limits.md states it."""

    rounds_twice: bool = False  # a 16-bit result is stored before its epilogue is done
    gelu: float = 0.0  # times the magnitude of the pre-activation
    slope: float = 0.0  # in the derivative of GELU


def leeway(plan):
    """None of it applies on the host, or to blasplan's own kernels."""
    calls = [step for step in plan.steps if step.algorithm]
    fused = [(x.compute, x.epilogue, x.algorithm["id"]) for x in calls if x.epilogue != "DEFAULT"]
    twice = any(name.startswith("D") or algorithm != 66 for _, name, algorithm in fused)
    twice |= any("C" in x.arrays and x.algorithm["id"] == 66 for x in calls)  # adding in place
    for compute, name, _ in fused:
        if "GELU" in name and compute != "f64":
            return Leeway(twice, 2.0**-17, 2.0**-15)
        if "GELU" in name and plan.options["strategy"] == "direct":
            return Leeway(twice, 2.0**-31, 2.0**-31)
    return Leeway(twice)


def derivative(name, x):
    h = 1e-3
    f = ACTIVATIONS[name]
    return (8 * (f(x + h) - f(x - h)) - (f(x + 2 * h) - f(x - 2 * h))) / (12 * h)


def wide(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def rounding(dtype, values):
    """The most that one rounding to `dtype` moves these values."""
    dtype = np_dtype(str(dtype))
    if dtype.kind in "iu":
        return 0.0
    info = ml_dtypes.finfo(dtype)
    return float(info.eps) / 2 * np.abs(values) + float(info.smallest_subnormal)


def random(rng, shape, dtype):
    """Values that are exact in `dtype`."""
    dtype = np_dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(-128, 128, shape).astype(dtype)
    values = rng.uniform(-1, 1, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.uniform(-1, 1, shape)
    return np.asarray(values).astype(dtype)


def assert_within(found, expected, error, what="out"):
    """Each element must be one rounding away from something within `error` of the expected."""
    assert found.shape == np.shape(expected), f"{what}: {found.shape}, not {np.shape(expected)}"
    allowed = error + rounding(found.dtype, np.abs(expected) + error)
    wrong = ~(np.abs(wide(found) - expected) <= allowed)
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{what}: {wrong.sum()} of {wrong.size} elements are wrong; {at} is {found[at]}, not "
            f"{np.asarray(expected)[at]} +- {np.broadcast_to(allowed, wrong.shape)[at]:.3g}"
        )


def assert_product(found, a, b, *, plus=0, activation=None, mode=None, twice=False, plan=None):
    """`twice` allows the one more rounding of a pass after the product."""
    mode = mode or ("f64" if np.asarray(a).dtype.name in ("float64", "complex128") else "f32")
    a, b, plus = wide(a), wide(b), wide(plus)
    product = a @ b
    error = TERM_ERROR[mode] * (np.abs(a) @ np.abs(b) + np.abs(plus))
    error = error + twice * rounding(found.dtype, product)
    expected = product + plus
    if activation:
        error = 1.2 * error + (leeway(plan).gelu if plan else 0) * np.abs(expected)
        expected = ACTIVATIONS[activation](expected)
    assert_within(found, expected, error)


def unpack_mask(mask, shape):
    bits = np.unpackbits(mask, axis=-1, bitorder="little")
    return bits[..., : shape[-1] if shape else 1].reshape(shape).astype(bool)
