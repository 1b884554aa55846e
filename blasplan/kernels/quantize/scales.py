"""The rule by which scales are chosen, and its NumPy. That gives the bits that scales.cuh gives."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...core.dtypes import E8M0, F32, I4, DType
from ..host.memory import Array

_FLOAT32 = np.finfo(np.float32)
_SMALLEST_UNIT = np.float32(2.0**-127)  # whose reciprocal is finite


class ScaleRule(NamedTuple):
    """The numbers by which both engines choose scales.

    A scale is the nearest one to `peak / limit / global_scale`. Below `normal_scale` scales lie so
    far apart that the nearest may be 0, or cut the peak off. Then the next larger one is taken.
    """

    limit: float  # what a peak becomes. Q4_0 maps it to -8, which puts all 16 codes to use.
    top: float  # the largest value
    reach: float  # up to which a magnitude rounds to the limit, and is not cut off
    normal_scale: float  # the smallest with all its digits
    largest_scale: float
    span: float  # the global scale is the array's peak over this, rounded up if it is subnormal
    largest_global: float
    faint: float = 2.0**-100  # a smaller peak is divided by the global scale before the limit
    boost: float = 2.0**64  # multiplies values and their scale, if that has no finite reciprocal


@functools.cache
def scale_rule(value: DType, scale: DType) -> ScaleRule:
    top = value.largest
    limit = -top - 1 if value is I4 else top
    step = 1.0
    if value.kind == "float":
        values = ml_dtypes.finfo(value.numpy)
        step = float(values.eps) * 2.0 ** (values.maxexp - 1)
    scales = ml_dtypes.finfo(scale.numpy)
    # Scales with the range of float32 need a global one only to reach further down. They stay
    # well below their largest, as the tensor cores multiply two of them in float32.
    highest = min(float(scales.max), 2.0**32)
    largest_global = 1.0 if highest < float(scales.max) else F32.largest
    return ScaleRule(
        limit,
        top,
        abs(limit) + step / 2,
        float(scales.smallest_normal),
        float(scales.max),
        abs(limit) * highest,
        largest_global,
    )


def signed_peak(parts: Iterable[Array]) -> Array:
    """The finite element of largest magnitude along the last two axes, or else NaN."""
    high = low = np.zeros((), np.float32)
    for x in parts:
        ends = x.max((-2, -1), keepdims=True), x.min((-2, -1), keepdims=True)
        if np.isinf(ends).any():
            x = np.where(np.isinf(x), 0, x)
            ends = x.max((-2, -1), keepdims=True), x.min((-2, -1), keepdims=True)
        high, low = np.maximum(high, ends[0]), np.minimum(low, ends[1])
    return np.where(high >= -low, np.abs(high), low)


def _is_extreme(peak: Array, rule: ScaleRule) -> Array:
    size = np.abs(peak)
    return np.asarray(((size < rule.faint) & (size != 0)) | (size > _FLOAT32.max))


def _next_from_zero(x: Array, where: Array) -> Array:
    return np.asarray(x.view(f"u{x.itemsize}") + where).view(x.dtype)


def global_scale(peak: Array, rule: ScaleRule) -> Array:
    exact = peak.astype(np.float64)
    overall = peak.astype(np.float32) / np.float32(rule.span)
    overall = np.where(_is_extreme(peak, rule), exact / rule.span, overall).astype(np.float32)
    short = (overall < _FLOAT32.smallest_normal) & (overall.astype(np.float64) * rule.span < exact)
    return np.asarray(np.minimum(_next_from_zero(overall, short), np.float32(rule.largest_global)))


def block_scales(peak: Array, overall: Array, dtype: DType, rule: ScaleRule) -> Array:
    exact, wide = peak.astype(np.float64), overall.astype(np.float64)
    if dtype is E8M0:  # the rule of the OCP microscaling formats
        size = np.where(peak == 0, 0, exact / wide)
        exponent = np.where(size == 0, -127, np.frexp(size)[1] - np.frexp(rule.top)[1])
        codes = np.where(np.isnan(size), 255, np.clip(exponent, -127, 127) + 127)
        return codes.astype(np.uint8).view(dtype.numpy)
    scale = np.where(overall == 0, 0, peak.astype(np.float32) / np.float32(rule.limit) / overall)
    if (extreme := _is_extreme(peak, rule)).any():
        scale = np.where(extreme, peak / overall / rule.limit, scale).astype(np.float32)
    scale = np.clip(scale, -rule.largest_scale, rule.largest_scale).astype(dtype.numpy)
    size = np.abs(scale.astype(np.float64))
    short = (size < rule.normal_scale) & (rule.reach * size * wide < np.abs(exact))
    return _next_from_zero(scale, short)


def divided(x: Array, peak: Array, scale: Array, overall: Array, rule: ScaleRule) -> Array:
    """`x` over its scales, in float32. A block of zeros may have none to divide by."""
    unit = scale.astype(np.float32) * overall
    values = np.asarray(x.astype(np.float32, copy=False) * (1 / unit))
    rare = np.abs(unit) < _SMALLEST_UNIT
    if x.dtype == np.float64:
        rare |= _is_extreme(peak, rule)
    if rare.any():
        unit = scale.astype(x.dtype) * (overall.astype(x.dtype) * rule.boost)
        blank = rare & (peak == 0)
        if (faint := rare & ~blank).any():
            np.copyto(values, x * rule.boost * (1 / unit), "same_kind", faint)
        np.copyto(values, 0, where=blank)
    return values
