"""The usual things to do with a `Pass`: copy, clear, sum, and finish a product."""

import functools
import math
from collections.abc import Mapping

from ...core.dtypes import F32, I32, I64, U8, U32, DType, promote
from ...core.views import (
    K,
    Shape,
    View,
    Views,
    coalesce,
    memory_order,
    scratch_view,
    split,
    with_entry,
)
from ...products.product import Product
from ...steps.epilogue import Epilogue, storing
from ...steps.expressions import ACCUMULATOR, Expr
from .step import Pass

# A sum is done in two stages when it is long and too few outputs would leave the device idle.
_LONG_SUM = 128
_ENOUGH_OUTPUTS = 1 << 17


@functools.cache
def math_type(*dtypes: DType) -> DType:
    """The type in which to compute with elements of these types."""
    if all(dtype.kind in ("int", "raw") for dtype in dtypes):
        return I64 if I64 in dtypes else I32
    wide = F32
    for dtype in dtypes:
        wide = promote(wide, dtype)
    return wide


def sweep(purpose: str, shape: Shape, views: dict[str, View], epilogue: Epilogue) -> Pass:
    """A pass that sums nothing, from views over the axes of `shape`."""
    views = {role: view.restride((*view.strides, 0)) for role, view in views.items()}
    return Pass((*shape, 1), views, epilogue, purpose)


def finishing(p: Product, source: View | None, terms: int = 1) -> Pass:
    """The epilogue of `p`, given its bare product as `terms` addends along the K of `source`."""
    views = {role: p.views[role] for role in p.epilogue.roles} | ({"x": source} if source else {})
    purpose = "epilogue" if terms == 1 else f"sum of {terms} parts"
    return Pass(with_entry(p.shape, K, terms), views, p.epilogue, purpose)


def copy(shape: Shape, source: View, target: View, valid: Shape | None = None) -> Pass:
    """Copy and cast the elements that `target` has over `shape`, with zeros outside `valid`."""
    purpose = "copy" if source.dtype is target.dtype else "cast"
    if purpose == "copy" and not source.neg and (source.dtype.bits == 8 or source.dtype is U32):
        raw = I32 if source.dtype is U32 else U8  # every bit pattern must survive
        source, target = source._replace(dtype=raw), target._replace(dtype=raw)
    shape = target.extents(shape)
    epilogue = storing(math_type(source.dtype, target.dtype))
    step = sweep(purpose, shape, {"x": source, "out": target}, epilogue)
    inside = valid and tuple(map(min, valid, shape))
    if inside and inside != shape:
        step.purpose, step.valid = "pad", (*inside, 1)
    return step


def clear(shape: Shape, target: View) -> Pass:
    return sweep("clear", target.extents(shape), {"out": target}, storing(math_type(target.dtype)))


def scalar(source: View | str | None, dtype: DType, label: str) -> Pass:
    """Put a scalar in scratch: a view's, the host's of that name, or 0 for None."""
    views = {"out": scratch_view(label, dtype, (), ())}
    if isinstance(source, View):
        views["x"] = source.pick([])
    value = Expr("scalar", source) if isinstance(source, str) else ACCUMULATOR
    return sweep("stage", (), views, storing(math_type(dtype), value))


def sums(shape: Shape, source: View, target: View, loads: Mapping[str, View] = {}) -> list[Pass]:
    """Sum `source` over the axes along which `target` has stride 0, always in one order.

    The last pass also has the views `loads`, for an epilogue that the caller gives it.
    """
    wide = math_type(source.dtype, target.dtype)
    if 0 in shape:
        return [clear(shape, target)]
    shape, views = coalesce(shape, {"x": source, "out": target, **loads}, 0, "x")
    source, target, loads = views["x"], views["out"], {role: views[role] for role in loads}
    axes = [axis for axis, stride in enumerate(target.strides) if not stride and shape[axis] > 1]
    if not axes:
        return [
            sweep("copy", shape, views, storing(wide)) if loads else copy(shape, source, target)
        ]
    axis = max(axes, key=shape.__getitem__)
    terms, outputs = shape[axis], math.prod(with_entry(shape, axis, 1))
    parts = 1
    if terms >= _LONG_SUM and outputs < _ENOUGH_OUTPUTS:
        parts = min(1 << terms.bit_length() // 2, 2 * _ENOUGH_OUTPUTS // outputs)
    if parts == 1 and len(axes) == 1:
        return [_sum_axis(shape, views, axis, wide)]

    # Part i takes terms i, i + parts and so on, so that neighbouring threads read neighbours.
    reduced = with_entry(shape, axis, parts)
    order = [a for a in range(len(shape)) if a not in memory_order(source)] + memory_order(source)
    partial = scratch_view("partial sums", wide, reduced, order)
    steps = []
    rounds, longer = divmod(terms, parts)
    for start, count, length in ((0, longer, rounds + 1), (longer, parts - longer, rounds)):
        if count:
            (piece, both), *_ = split(
                with_entry(shape, axis, length * parts),
                {"x": source.skip(axis, start)},
                axis,
                parts,
            )
            into = partial.skip(axis, start)
            into = into.restride((*into.strides[:axis], 0, *into.strides[axis:]))
            piece = with_entry(piece, axis + 1, count)
            steps.append(_sum_axis(piece, both | {"out": into}, axis, wide))
    return steps + sums(reduced, partial, target, loads)


def _sum_axis(shape: Shape, views: Views, axis: int, wide: DType) -> Pass:
    axes = [*range(axis), *range(axis + 1, len(shape)), axis]
    views = {role: view.pick(axes) for role, view in views.items()}
    return Pass(tuple(shape[a] for a in axes), views, storing(wide), "sum")
