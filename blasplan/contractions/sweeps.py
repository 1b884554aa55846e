"""Multiplying and summing strided views without a product: by passes, or in boxes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from ..core.dtypes import DType
from ..core.limits import MAX_EXTENT
from ..core.views import Shape, View, coalesce, memory_order, scratch_view
from ..kernels import passes
from ..kernels.contraction.boxes import in_boxes
from ..kernels.contraction.costs import INPUTS
from ..kernels.contraction.covers import fastest_first
from ..kernels.contraction.step import Contraction
from ..steps.machine import Machine
from ..steps.step import Step, time_of
from .target import Target

WORTH_COMPILING = 8 << 20  # bytes; each box is a kernel of its own
_FEW_PARTS = 16  # which one thread adds up for each result
_LONG_ROW = 128  # bytes


def count_of(shape: Shape, view: View) -> int:
    return math.prod(itertools.compress(shape, view.strides))


def size_of(shape: Shape, view: View) -> int:
    return count_of(shape, view) * view.dtype.bits // 8


def _views(inputs: Sequence[View], out: View) -> dict[str, View]:
    return dict(zip(INPUTS, inputs, strict=False), out=out)


def suits_boxes(shape: Shape, inputs: Sequence[View], out: View, machine: Machine) -> bool:
    size = sum([size_of(shape, x) for x in (*inputs, out)])
    is_large = size >= WORTH_COMPILING and math.prod(shape) > 1
    return machine.is_gpu and is_large and all(x.dtype.bits > 8 for x in (*inputs, out))


def boxed(
    shape: Shape, inputs: Sequence[View], target: Target, wide: DType, machine: Machine
) -> list[Step]:
    """The product of the inputs, summed over the axes that the target lacks."""
    views = {**_views(inputs, target.out), **target.loads}
    if max((merged := coalesce(shape, views, 0, "a"))[0]) <= MAX_EXTENT // 2:
        shape, views = merged
    machine = machine._replace(is_estimating=True)  # no route says which box
    whole = _finished(in_boxes(shape, views, wide, False, machine), target)
    if not whole.summed or whole.is_ample(machine):
        return [whole]
    step = in_boxes(shape, views, wide, True, machine)
    return min([whole], _in_parts(step, target, machine), key=lambda x: time_of(x, machine))


def _finished(step: Contraction, target: Target) -> Contraction:
    return step if target.is_plain else replace(step, epilogue=target.epilogue(step.math))


def _in_parts(step: Contraction, target: Target, machine: Machine) -> list[Step]:
    loads = {role: step.views[role] for role in target.loads}
    target = target._replace(out=(out := step.views["out"]), loads=loads)
    partial = scratch_view("partial sums", step.math, step.shape, [0, *memory_order(out)])
    step, shape = replace(step, views=_views(step.inputs, partial)), partial.extents(step.shape)
    if step.shape[0] <= _FEW_PARTS:
        return [step, *_by_passes(shape, partial, target)]
    last = in_boxes(shape, _views([partial], out) | loads, step.math, False, machine)
    return [step, _finished(last, target)]


def _by_passes(shape: Shape, source: View, target: Target) -> list[Step]:
    *first, last = passes.sums(shape, source, target.out, target.loads)
    return [*first, replace(last, epilogue=target.epilogue(last.epilogue.math))]


def _is_straight(shape: Shape, inputs: Sequence[View], out: View) -> bool:
    """Whether large arrays are read, all in long rows along one axis. A pass is then as fast."""
    shape, views = coalesce(shape, _views(inputs, out), 0, "out")
    *read, written = views.values()
    large = [x for x in read if any(x.strides) and 8 * count_of(shape, x) > math.prod(shape)]
    axes = {fastest_first(x)[0] for x in (*large, written)}
    return bool(large) and len(axes) == 1 and out.dtype.nbytes(shape[-1]) >= _LONG_ROW


def multiplied(
    shape: Shape, factors: Sequence[View], target: Target, machine: Machine
) -> list[Step]:
    """Up to three views, element by element."""
    out = target.out
    shape, wide = out.extents(shape), passes.math_type(*[x.dtype for x in (*factors, out)])
    if suits_boxes(shape, factors, out, machine) and not _is_straight(shape, factors, out):
        return boxed(shape, factors, target, wide, machine)
    is_copy = len(factors) == 1 and target.is_plain
    if is_copy and (not out.dtype.is_fp8 or out.dtype is factors[0].dtype):
        return [passes.copy(shape, factors[0], out)]
    views = dict(zip(("x", "factor", "up"), factors, strict=False), out=out)
    epilogue = target.epilogue(wide, list(views)[1:-1])
    return [passes.sweep("multiply", shape, {**views, **target.loads}, epilogue)]


def summed(
    shape: Shape, source: View, axes: Sequence[int], target: Target, machine: Machine
) -> list[Step]:
    if not axes:
        return multiplied(shape, [source], target, machine)
    out = target.out
    shape = tuple([shape[axis] if axis in axes else n for axis, n in enumerate(out.extents(shape))])
    if suits_boxes(shape, [source], out, machine):
        return boxed(shape, [source], target, passes.math_type(source.dtype, out.dtype), machine)
    return _by_passes(shape, source, target)


def cleared(shape: Shape, target: Target) -> Step:
    """For a sum of no terms."""
    out, loads = target.out, {role: x for role, x in target.loads.items() if role != "alpha"}
    if not loads:
        return passes.clear(shape, out)
    epilogue = Target(out, loads).epilogue(passes.math_type(out.dtype))
    return passes.sweep("epilogue", out.extents(shape), {"out": out, **loads}, epilogue)
