"""The ordered kernel, in NumPy."""

import itertools
import math

import numpy as np

from ...core.views import Shape, View, Views, with_entry
from ...steps.ordered import Ordered
from .epilogue import finish
from .indices import gathered_rows, group_bounds, integers
from .memory import Array, Memory
from .pieces import PIECE, pieces

_M, _N, _K = -3, -2, -1


def _terms(
    step: Ordered, role: str, shape: Shape, views: Views, first: int, memory: Memory
) -> Array:
    """An operand's terms from `first` on, over `(*batch, M or N, K)`."""
    free = _M if role == "a" else _N
    view = views[role].skip(_K, first)
    if step.gathered and (index := views.get(f"{role}_index")):
        matrix = view.restride((step.views[role].strides[free], view.strides[_K]))
        rows = integers(index, free, shape[free], memory)
        return gathered_rows(matrix, (step.gathered, shape[_K]), rows, step.sums, memory)
    axes = [*range(len(shape) - 3), free, _K]
    values = memory.load(view.pick(axes), tuple([shape[axis] for axis in axes]), step.sums)
    return np.broadcast_to(values, (*values.shape[:-2], shape[free], shape[_K]))


def _product(step: Ordered, shape: Shape, views: Views, memory: Memory) -> Array:
    total = np.zeros(shape[:_K], step.sums.numpy)
    depth = max(1, 2 * PIECE // (math.prod(shape[:_M]) * max(shape[_M:_K])))
    for first in range(0, shape[_K], depth):
        part = with_entry(shape, _K, min(depth, shape[_K] - first))
        a, b = (_terms(step, role, part, views, first, memory) for role in "ab")
        if step.batch_invariant:  # BLAS chooses its order by the extents and the alignment
            for k in range(part[_K]):
                total += a[..., :, None, k] * b[..., None, :, k]
        else:
            total += a @ b.swapaxes(-1, -2)
    return total[..., None].astype(step.formula.math.numpy, copy=False)


def _multiply(step: Ordered, shape: Shape, views: Views, memory: Memory) -> None:
    for piece in pieces(with_entry(shape, _K, 1), views["out"], 1):
        own = piece.views(views)
        y = _product(step, with_entry(piece.shape, _K, shape[_K]), own, memory)
        finish(y, piece.shape, own, step.formula, memory)


def _clear(shape: Shape, view: View, memory: Memory) -> None:
    for piece in pieces(shape, view):
        memory.store(piece.view(view), piece.shape, np.zeros((), np.int8))


def run_ordered(step: Ordered, memory: Memory) -> None:
    shape, views, axis = step.shape, dict(step.views), step.ragged
    for role, free in ("a", _M), ("b", _N):
        if f"{role}_index" in views:  # so that only the index moves from one part to the next
            views[role] = views[role].restride(with_entry(views[role].strides, free, 0))
    if axis is None:
        _multiply(step, shape, views, memory)
        return
    bounds = group_bounds(views["offsets"], shape[0], shape[axis], memory)
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if end > start or axis == _K:
            own = {role: view.skip(0, group).skip(axis, start) for role, view in views.items()}
            _multiply(step, with_entry((1, *shape[1:]), axis, end - start), own, memory)
    if axis != _K and (rest := shape[axis] - bounds[-1]):
        unowned = with_entry((1, *shape[_M:_K], 1), axis, rest)
        for role in views.keys() & (("out",) if step.formula.gradient else ("out", "aux")):
            _clear(unowned, views[role].skip(axis, bounds[-1]), memory)
