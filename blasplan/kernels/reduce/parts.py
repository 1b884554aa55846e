"""Cutting the lines that are reduced into parts, and combining the results of those in order."""

import math
from collections.abc import Mapping

from ...core.dtypes import I64, REAL, DType
from ...core.views import K, M, N, Shape, View, Views, ceil_div, scratch_view, with_entry
from ...steps.epilogue import Epilogue
from ...steps.expressions import ACCUMULATOR, store
from ...steps.reductions import INDICES, Reduction
from ..passes import math_type
from .step import Reduce

_ENOUGH_THREADS = 1 << 17
_LARGE = 1 << 20  # elements, from which loads have to coalesce
_LEAST_EACH, _MOST_EACH = 64, 512  # elements of a line that one lane takes


def lanes_for(epilogue: Epilogue, lines: int, length: int, is_contiguous: bool) -> int:
    """That share a line."""
    if not is_contiguous and lines >= 8 and lines * length >= _LARGE:
        return 4 if any(x.is_topk for x in epilogue.reductions) else 1
    return 32 if length > _LEAST_EACH else 4


def span_for(lanes: int, lines: int, length: int) -> int:
    """The longest that leaves enough threads."""
    each = _MOST_EACH
    while each > _LEAST_EACH and lines * ceil_div(length, each) < _ENOUGH_THREADS:
        each //= 2
    return each * lanes


def along_rows(shape: Shape, views: Views, axis: int) -> tuple[Shape, Views]:
    """With `axis` as N."""
    axes = [*range(len(shape) - 3), M + N - axis, axis, K]
    return tuple([shape[x] for x in axes]), {role: x.pick(axes) for role, x in views.items()}


def in_parts(
    shape: Shape,
    views: Views,
    epilogue: Epilogue,
    spans: Mapping[int, int],
    unit: int = 1,
) -> tuple[Views, Epilogue, list[Reduce]]:
    """The views and the epilogue with which a kernel reduces parts of these lengths, by axis; and
    the steps that follow it. A kernel always writes the values that it ranks, so that one kernel
    serves any number of parts."""
    views, reductions, after = dict(views), [], []
    for whole in epilogue.reductions:
        axis, span = whole.axis, spans[whole.axis]
        blocks, count = with_entry((1,) * len(shape), axis, span), ceil_div(shape[axis], span)
        own, wide = whole, epilogue.math
        if whole.kind not in ("sum", "matmul", "take"):
            wide = REAL.get(wide, wide)
        if whole.kind == "take" and not views[whole.other].blocks:
            extents = with_entry(blocks, axis, shape[axis])
            views[whole.other] = views[whole.other]._replace(blocks=extents)
        elif whole.is_ranking and not whole.other:
            own = whole._replace(other=f"values_of_{whole.role}")
        types = dict(zip(own.roles, [I64, wide] if own.is_ranking else [wide], strict=False))
        grid = with_entry(with_entry(shape, axis, count), K, whole.width)
        partial = {
            role: _scratch(own, grid, dtype) if count > 1 or role not in views else views[role]
            for role, dtype in types.items()
        }
        if count > 1:
            stride = unit * span // (whole.width if INDICES in views else 1)
            after += _combining(whole, grid, [*partial.values()], views, stride)
        views |= {role: view._replace(blocks=blocks) for role, view in partial.items()}
        reductions.append(own)
    return views, epilogue.with_reductions(reductions), after


def _scratch(reduction: Reduction, grid: Shape, dtype: DType) -> View:
    """The lists of a line's parts make one longer list. Otherwise, neighbouring lines write
    neighbours."""
    rest, axis = [*range(len(grid) - 3), M + N - reduction.axis], reduction.axis
    order = [*rest, axis, K] if reduction.is_topk else [axis, *rest, K]
    return scratch_view("partial results", dtype, grid, order)


def _combining(
    whole: Reduction, grid: Shape, partial: list[View], outer: Views, unit: int
) -> list[Reduce]:
    """The same reduction, of the parts' results."""
    views = {"x": partial[-1], "out": outer[whole.role]}
    own, wide = Reduction("out", whole.kind, N, "", whole.width), partial[-1].dtype
    if whole.kind in ("sum", "matmul"):
        own = Reduction("out", "sum", N)
        wide = math_type(wide, views["out"].dtype)
    elif whole.other:
        own, views["other"] = own._replace(other="other"), outer[whole.other]
    if whole.is_ranking:
        views[INDICES] = partial[0]
    (*batch, m, n, width), views = along_rows(grid, views, whole.axis)
    if whole.kind == "matmul":  # each column of the result is one more matrix
        views = {role: x.restride((x.strides[K], *x.strides[:K], 0)) for role, x in views.items()}
        batch = [width, *batch]
    elif whole.is_topk:
        for role in "x", INDICES:
            views[role] = views[role].restride((*views[role].strides[:N], 1, 0))
        n *= width
    shape, epilogue = (*batch, m, n, 1), Epilogue(wide, (store("out", ACCUMULATOR),), (own,))
    lines = math.prod(shape[:N])
    lanes = lanes_for(epilogue, lines, n, views["x"].strides[N] == 1)
    spans = {N: span_for(lanes, lines, n) * own.width}
    views, epilogue, after = in_parts(shape, views, epilogue, spans, unit)
    return [Reduce(shape, views, epilogue, lanes, unit), *after]
