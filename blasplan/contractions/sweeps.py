"""Multiplying and summing strided views without a product: by passes, or in boxes."""

import math
from collections.abc import Sequence

from ..core.constants import Constant
from ..core.dtypes import DType
from ..core.limits import MAX_EXTENT
from ..core.views import Shape, View, coalesce, memory_order, scratch_view
from ..steps import passes
from ..steps.boxes import INPUTS, Boxes, fastest_first, in_boxes, part_counts
from ..steps.cost import Machine
from ..steps.formula import Formula, traffic
from ..steps.steps import Step, time_of

_WORTH_COMPILING = 8 << 20  # bytes; each box is a kernel of its own
_LONG_ROW = 128  # bytes


def formula_for(wide: DType, out: View) -> Formula:
    return Formula(wide, limit=Constant.highest(out.dtype) if out.dtype.is_fp8 else None)


def _views(inputs: Sequence[View], out: View) -> dict[str, View]:
    return dict(zip(INPUTS, inputs, strict=False), out=out)


def suits_boxes(shape: Shape, inputs: Sequence[View], out: View, machine: Machine) -> bool:
    is_large = traffic(shape, _views(inputs, out)) >= _WORTH_COMPILING and math.prod(shape) > 1
    return machine.is_gpu and is_large and all(x.dtype.bits > 8 for x in (*inputs, out))


def boxed(
    shape: Shape, inputs: Sequence[View], out: View, wide: DType, machine: Machine
) -> list[Step]:
    """The product of the inputs, summed over the axes that `out` lacks."""
    views = _views(inputs, out)
    if max((merged := coalesce(shape, views, 0, "a"))[0]) <= MAX_EXTENT // 2:
        shape, views = merged
    step = in_boxes(shape, views, Formula(wide), machine)
    found: list[list[Step]] = [[step], *[_in_parts(step, n) for n in part_counts(step, machine)]]
    return min(found, key=lambda steps: time_of(steps, machine))


def _in_parts(step: Boxes, count: int) -> list[Step]:
    shape, out = (count, *step.shape[1:]), step.views["out"]
    partial = scratch_view("partial sums", step.formula.math, shape, [0, *memory_order(out)])
    step = step._replace(shape=shape, views=step.views | {"out": partial})
    return [step, *passes.sums(partial.extents(shape), partial, out)]


def _is_straight(shape: Shape, inputs: Sequence[View], out: View) -> bool:
    """Whether every large array has long rows along the same axis, as a pass needs for speed."""
    shape, views = coalesce(shape, _views(inputs, out), 0, "out")
    sizes = {role: math.prod(x.extents(shape)) for role, x in views.items()}
    axes = {
        fastest_first(x)[0] for role, x in views.items() if 8 * sizes[role] > max(sizes.values())
    }
    return len(axes) == 1 and out.dtype.nbytes(shape[axes.pop()]) >= _LONG_ROW


def multiplied(shape: Shape, factors: Sequence[View], out: View, machine: Machine) -> list[Step]:
    """Up to three views, element by element."""
    shape, wide = out.extents(shape), passes.math_type(*[x.dtype for x in (*factors, out)])
    if suits_boxes(shape, factors, out, machine) and not _is_straight(shape, factors, out):
        return boxed(shape, factors, out, wide, machine)
    if len(factors) == 1 and (not out.dtype.is_fp8 or out.dtype is factors[0].dtype):
        return [passes.copy(shape, factors[0], out)]
    views = dict(zip(("x", "alpha", "up"), factors, strict=False), out=out)
    return [passes.sweep("multiply", shape, views, formula_for(wide, out))]


def summed(
    shape: Shape, source: View, axes: Sequence[int], out: View, machine: Machine
) -> list[Step]:
    if not axes:
        return multiplied(shape, [source], out, machine)
    shape = tuple([shape[axis] if axis in axes else n for axis, n in enumerate(out.extents(shape))])
    if suits_boxes(shape, [source], out, machine):
        return boxed(shape, [source], out, passes.math_type(source.dtype, out.dtype), machine)
    *first, last = passes.sums(shape, source, out)
    return [*first, last._replace(formula=formula_for(last.formula.math, out))]
