"""The ordered and the dense kernel, in NumPy."""

import math
from functools import partial

import numpy as np

from ...core.views import K, M, N, Shape, Views, with_entry
from ...steps.dense import Dense
from ...steps.ordered import Ordered
from .epilogue import finish, second_half
from .indices import by_groups, gathered_rows, integers
from .memory import Array, Memory
from .pieces import PIECE, pieces

Step = Ordered | Dense


def _terms(step: Step, role: str, shape: Shape, views: Views, first: int, memory: Memory) -> Array:
    """An operand's terms from `first` on, over `(*batch, M or N, K)`."""
    free = M if role == "a" else N
    view = views[role].skip(K, first)
    if step.gathered and (index := views.get(f"{role}_index")):
        matrix = view.restride((step.views[role].strides[free], view.strides[K]))
        rows = integers(index, free, shape[free], memory)
        return gathered_rows(matrix, (step.gathered, shape[K]), rows, step.sums, memory)
    axes = [*range(len(shape) - 3), free, K]
    values = memory.load(view.pick(axes), tuple([shape[axis] for axis in axes]), step.sums)
    return np.broadcast_to(values, (*values.shape[:-2], shape[free], shape[K]))


def _product(step: Step, shape: Shape, views: Views, memory: Memory) -> Array:
    total = np.zeros(shape[:K], step.sums.numpy)
    depth = max(1, 2 * PIECE // (math.prod(shape[:M]) * max(shape[M:K])))
    for first in range(0, shape[K], depth):
        part = with_entry(shape, K, min(depth, shape[K] - first))
        a, b = (_terms(step, role, part, views, first, memory) for role in "ab")
        if step.batch_invariant:  # BLAS chooses its order by the extents and the alignment
            for k in range(part[K]):
                total += a[..., :, None, k] * b[..., None, :, k]
        else:
            total += a @ b.swapaxes(-1, -2)
    return total[..., None].astype(step.formula.math.numpy, copy=False)


def _multiply(step: Step, memory: Memory, shape: Shape, views: Views) -> None:
    formula = step.formula
    width = shape[N] // 2 if formula.gated else shape[N]
    for piece in pieces((*shape[:N], width, 1), views["out"], 1):
        own, terms, up = piece.views(views), with_entry(piece.shape, K, shape[K]), None
        if formula.gated:
            second = {role: view.skip(N, width) for role, view in own.items()}
            sums = _product(step, terms, second, memory)
            up = second_half(sums, piece.shape, second, formula, memory)
        finish(_product(step, terms, own, memory), piece.shape, own, formula, memory, up)


def run_ordered(step: Step, memory: Memory) -> None:
    views = dict(step.views)
    for role, free in ("a", M), ("b", N):
        if f"{role}_index" in views:  # so that only the index moves from one part to the next
            views[role] = views[role].restride(with_entry(views[role].strides, free, 0))
    by_groups(
        step.shape, views, step.ragged, step.formula, memory, partial(_multiply, step, memory)
    )
