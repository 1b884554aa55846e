"""Multiplying and summing strided views without a product: by passes, or in boxes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..core.dtypes import DType
from ..core.limits import MAX_EXTENT
from ..core.views import Shape, View, coalesce, memory_order, scratch_view
from ..kernels import passes
from ..kernels.common.kernel import traffic
from ..kernels.contraction.boxes import in_boxes
from ..kernels.contraction.covers import fastest_first
from ..kernels.contraction.step import INPUTS, Contraction
from ..steps.epilogue import Builtin, Epilogue
from ..steps.expressions import load
from ..steps.machine import Machine
from ..steps.step import Step, time_of

_WORTH_COMPILING = 8 << 20  # bytes; each box is a kernel of its own
_FEW_PARTS = 16  # which one thread adds up for each result
_LONG_ROW = 128  # bytes


def epilogue_for(wide: DType, out: View, factors: Iterable[str] = ()) -> Epilogue:
    return Builtin(wide, limit=out.dtype.saturation).epilogue().with_factors(map(load, factors))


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
    whole = in_boxes(shape, views, wide, False, machine)
    if not whole.summed or whole.is_ample(machine):
        return [whole]
    step = in_boxes(shape, views, wide, True, machine)
    return min([whole], _in_parts(step, machine), key=lambda steps: time_of(steps, machine))


def _in_parts(step: Contraction, machine: Machine) -> list[Step]:
    out, parts = step.views["out"], step.shape[0]
    partial = scratch_view("partial sums", step.math, step.shape, [0, *memory_order(out)])
    step, shape = replace(step, views=step.views | {"out": partial}), partial.extents(step.shape)
    if parts <= _FEW_PARTS:
        return [step, *passes.sums(shape, partial, out)]
    return [step, in_boxes(shape, {"a": partial, "out": out}, step.math, False, machine)]


def _is_straight(shape: Shape, inputs: Sequence[View], out: View) -> bool:
    """Whether large arrays are read, all in long rows along one axis. A pass is then as fast."""
    shape, views = coalesce(shape, _views(inputs, out), 0, "out")
    *read, written = views.values()
    large = [
        x for x in read if any(x.strides) and 8 * math.prod(x.extents(shape)) > math.prod(shape)
    ]
    axes = {fastest_first(x)[0] for x in (*large, written)}
    return bool(large) and len(axes) == 1 and out.dtype.nbytes(shape[-1]) >= _LONG_ROW


def multiplied(shape: Shape, factors: Sequence[View], out: View, machine: Machine) -> list[Step]:
    """Up to three views, element by element."""
    shape, wide = out.extents(shape), passes.math_type(*[x.dtype for x in (*factors, out)])
    if suits_boxes(shape, factors, out, machine) and not _is_straight(shape, factors, out):
        return boxed(shape, factors, out, wide, machine)
    if len(factors) == 1 and (not out.dtype.is_fp8 or out.dtype is factors[0].dtype):
        return [passes.copy(shape, factors[0], out)]
    views = dict(zip(("x", "alpha", "up"), factors, strict=False), out=out)
    epilogue = epilogue_for(wide, out, list(views)[1:-1])
    return [passes.sweep("multiply", shape, views, epilogue)]


def summed(
    shape: Shape, source: View, axes: Sequence[int], out: View, machine: Machine
) -> list[Step]:
    if not axes:
        return multiplied(shape, [source], out, machine)
    shape = tuple([shape[axis] if axis in axes else n for axis, n in enumerate(out.extents(shape))])
    if suits_boxes(shape, [source], out, machine):
        return boxed(shape, [source], out, passes.math_type(source.dtype, out.dtype), machine)
    *first, last = passes.sums(shape, source, out)
    return [*first, replace(last, epilogue=epilogue_for(last.epilogue.math, out))]
