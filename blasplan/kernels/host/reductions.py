"""An epilogue's reductions, in NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import F64, I64, DType, promote
from ...core.views import K, M, N, Shape, View, Views, ceil_div, scratch_view, with_entry
from ...steps.epilogue import Epilogue
from ...steps.reductions import INDICES, Reduction, span_of
from .memory import Array, Memory
from .pieces import PIECE, cut


def _logsumexp(y: Array) -> Array:
    most = np.finfo(y.dtype).max
    shift = np.clip(np.fmax.reduce(y, -1, keepdims=True), -most, most)
    return np.asarray(shift + np.log(np.exp(y - shift).sum(-1, np.float64, keepdims=True)))


def _best(y: Array, reduction: Reduction) -> Array:
    """Their positions."""
    if reduction.kind in ("argmax", "argmin"):
        return np.asarray(getattr(y, reduction.kind)(-1, keepdims=True))
    flipped = -y if y.dtype.kind == "f" else ~y
    order = np.lexsort([flipped if reduction.kind == "largest" else y, ~np.isnan(y)])
    return np.asarray(order[..., : reduction.width])


def _worst(y: Array, reduction: Reduction) -> float:
    limits = (-math.inf, math.inf)
    if y.dtype.kind != "f":
        limits = np.iinfo(y.dtype).min, np.iinfo(y.dtype).max
    return limits[reduction.kind == "smallest"]


@dataclass
class Reducer:
    """See reduce/lines.cuh."""

    epilogue: Epilogue
    memory: Memory
    unit: int = 1

    def run(self, shape: Shape, views: Views, compute: Callable[[Shape, Views], object]) -> None:
        """`compute` runs the epilogue on a piece, as if it had no reductions."""
        reductions, wide = self.epilogue.reductions, self.epilogue.math
        if not reductions:
            compute(shape, views)
            return
        spans = [span_of(x, views, shape) for x in reductions if x.axis == M]
        rows, grid = min(max(spans, default=1), shape[M]), shape[:M]
        for start, size in cut(
            (*grid, ceil_div(shape[M], rows)), range(len(grid) + 1), PIECE // shape[N] // rows or 1
        ):
            top, own = start[-1] * rows, views
            for axis, index in enumerate([*start[:-1], top]):
                own = {role: view.skip(axis, index) for role, view in own.items()}
            piece = (*size[:-1], min(size[-1] * rows, shape[M] - top), shape[N], 1)
            held = {x.role: scratch_view("", wide, piece, range(len(piece))) for x in reductions}
            values = {role: np.empty(piece, wide.numpy) for role in held}
            self.memory.pointers.update({held[r].slot: x.ctypes.data for r, x in values.items()})
            compute(with_entry(piece, K, shape[K]), own | held)
            for reduction in reductions:
                self._reduce(reduction, values[reduction.role], own)

    def _reduce(self, reduction: Reduction, y: Array, views: Views) -> None:
        """All whole parts at once, and then a short one. Their axes are (*rest, part, element)."""
        axis, span = reduction.axis, span_of(reduction, views, y.shape)
        rest = [x for x in range(-y.ndim, K) if x != axis]
        y = np.ascontiguousarray(np.moveaxis(y[..., 0], axis + 1, -1))
        y = y if reduction.kind in ("sum", "matmul", "take") else y.real
        count, short = divmod(y.shape[-1], span)
        for first, parts, length in (0, count, span), (count * span, 1, short):
            if parts and length:
                lines = y[..., first : first + parts * length].reshape(*y.shape[:-1], parts, length)
                own = {
                    role: view.skip(axis, first).pick([*rest, axis, K])
                    for role, view in views.items()
                    if role in (*reduction.roles, INDICES)
                }
                for role, x in self._results(reduction, lines, own, span).items():
                    self.memory.store(own[role], x.shape, x)

    def _in_parts(self, view: View, shape: Shape, wide: DType) -> Array:
        """An array that has an element for each of the lines'."""
        *rest, parts, length = shape
        found = self.memory.load(view, (*rest, parts * length, 1), wide)
        return np.broadcast_to(found[..., 0], (*rest, parts * length)).reshape(shape)

    def _results(self, reduction: Reduction, y: Array, views: Views, span: int) -> dict[str, Array]:
        role, kind, _, other, width = reduction
        wide = self.epilogue.math
        total = (promote(wide, F64) if y.dtype.kind in "fc" else wide).numpy
        if kind == "sum":
            found = y.sum(-1, total, keepdims=True)
        elif kind == "matmul":
            columns = [
                self._in_parts(views[other].skip(-1, w), y.shape, wide) for w in range(width)
            ]
            found = np.stack([(y * column).sum(-1, total) for column in columns], -1)
        elif kind in ("max", "min"):
            found = getattr(y, kind)(-1, keepdims=True)
        elif kind == "logsumexp":
            found = _logsumexp(y)
        elif kind == "take":
            found = self._taken(y, views[other], span)
        else:
            return self._ranked(reduction, y, views)
        return {role: found.astype(y.dtype)}

    def _taken(self, y: Array, view: View, span: int) -> Array:
        assert view.blocks
        index, extent = self.memory.load(view, (*y.shape[:-1], 1), I64), view.blocks[-2]
        position = np.minimum(index % extent // self.unit % span, y.shape[-1] - 1)
        is_inside = (-extent <= index) & (index < extent)
        return np.where(
            is_inside, np.take_along_axis(y, position, -1), np.nan if y.dtype.kind in "fc" else 0
        )

    def _ranked(self, reduction: Reduction, y: Array, views: Views) -> dict[str, Array]:
        index = _best(y, reduction)
        values = np.take_along_axis(y, index, -1)
        if INDICES in views:
            within = np.take_along_axis(self._in_parts(views[INDICES], y.shape, I64), index, -1)
            index = index // reduction.width * self.unit + within
        missing = [(0, 0)] * (y.ndim - 1) + [(0, reduction.width - index.shape[-1])]
        values = np.pad(values, missing, constant_values=_worst(y, reduction))
        return dict(zip(reduction.roles, (np.pad(index, missing), values), strict=False))
