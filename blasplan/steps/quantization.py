"""The steps that turn plain numbers into quantized storage."""

import functools
from typing import NamedTuple

import ml_dtypes

from ..core.constants import Constant
from ..core.dtypes import F32, F64, I4, DType
from ..core.views import Shape, View, Views, coalesce, scratch_view, split, with_entry
from ..operands.schemes import QuantScheme
from . import passes
from .formula import Formula
from .steps import Quantize, Step


class ScaleRule(NamedTuple):
    """The numbers by which both engines choose scales.

    A scale is the nearest one to `peak / limit / global_scale`. Below `normal_scale` scales lie so
    far apart that the nearest may be 0, or cut the peak off. Then the next larger one is taken.
    """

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
    top, limit = Constant.highest(value).value.real, abs(_limit(value).value)
    step = 1.0
    if value.kind == "float":
        values = ml_dtypes.finfo(value.numpy)
        step = float(values.eps) * 2.0 ** (values.maxexp - 1)
    scales = ml_dtypes.finfo(scale.numpy)
    # Scales with the range of float32 need a global one only to reach further down. They stay
    # well below their largest, as the tensor cores multiply two of them in float32.
    highest = min(float(scales.max), 2.0**32)
    largest_global = 1.0 if highest < float(scales.max) else Constant.highest(F32).value.real
    return ScaleRule(
        top,
        limit + step / 2,
        float(scales.smallest_normal),
        float(scales.max),
        limit * highest,
        largest_global,
    )


def _limit(value: DType) -> Constant:
    """Q4_0 maps the element of largest magnitude to -8, which puts all 16 codes to use."""
    return Constant.lowest(value) if value is I4 else Constant.highest(value)


def quantize(shape: Shape, scheme: QuantScheme, source: View, packed: Views) -> list[Step]:
    """Write `source` to the views of a quantized "out". Blocks lie along the last two axes."""
    views = {"x": source, "out": packed["out"], "scale": packed["out_blocks"]}
    if len(shape) == 1:
        shape, views = (1, *shape), {role: view.with_first_axis() for role, view in views.items()}
    rank = len(shape)
    rows, columns = scheme.block_dims(shape)[-2:]
    steps: list[Step] = []
    whole_matrices = scheme.block is None or scheme.block == (None, None)
    if whole_matrices or scheme.global_scale:
        # Too large for one group of threads, so the peak is found first.
        each = range(0 if scheme.block is None or scheme.global_scale else rank - 2)
        wide = F64 if source.dtype is F64 else F32
        views["peak"] = peak = scratch_view("largest magnitude", wide, shape, each)
        steps.append(passes.clear(shape, peak))
        measure = Formula(wide, finite_amax=True)
        steps.append(passes.sweep("measure", shape, {"x": views["x"], "amax": peak}, measure))
    if whole_matrices:
        rows = 1
    if scheme.global_scale:
        views["global"] = packed["out_global"].restride((0,) * rank)

    limit = _limit(scheme.value_type)
    for band, banded in split(shape, views, rank - 2, rows):
        for piece, parts in split(band, banded, rank, columns):
            parts["out"] = parts["out"].restride(
                with_entry(
                    parts["out"].strides, -1, 1 if views["out"].blocks else views["out"].strides[-1]
                )
            )
            axes = [*range(rank - 1), rank, rank - 1, rank + 1]
            parts = {role: view.pick(axes) for role, view in parts.items()}
            piece, parts = coalesce(tuple(piece[axis] for axis in axes), parts, 2, "x")
            steps.append(Quantize(piece, parts, limit, scheme.store == "halves"))
    return steps
