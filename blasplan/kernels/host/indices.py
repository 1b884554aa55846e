"""Following `offsets` and `a_index` in NumPy, as a GPU does whatever they hold."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from ...core.dtypes import I64, DType
from ...core.views import K, N, Shape, View, Views, with_entry
from ...steps.epilogue import Epilogue
from .epilogue import finish
from .memory import Array, Memory, numbers
from .pieces import pieces
from .reductions import Reducer


def integers(view: View, axis: int, count: int, memory: Memory) -> Array:
    if count == 0:  # a view without a stride would still read one
        return np.zeros(0, np.int64)
    return np.broadcast_to(memory.load(view.pick([axis]), (count,), I64), count)


def group_bounds(offsets: View, groups: int, total: int, memory: Memory) -> list[int]:
    """0, and each group's end: the running maximum of `offsets`, kept within 0 to `total`."""
    ends = np.clip(integers(offsets, 0, groups, memory), 0, total)
    return [0, *np.maximum.accumulate(ends).tolist()]


def _unowned(epilogue: Epilogue, memory: Memory, shape: Shape, views: Views) -> None:
    if epilogue.grouped:
        zero = np.zeros((), epilogue.math.numpy)
        for piece in pieces(shape, views["out"]):
            finish(epilogue.ungrouped(), piece.shape, piece.views(views), memory, zero, zero)
        return
    for view in [views[x.args[0]] for x in epilogue.program if x.name == "store"]:
        for piece in pieces(shape, view):
            memory.store(piece.view(view), piece.shape, np.zeros((), np.int8))


def by_groups(
    shape: Shape,
    views: Views,
    axis: int | None,
    epilogue: Epilogue,
    memory: Memory,
    multiply: Callable[[Shape, Views], None],
) -> None:
    """Multiply each group along `axis`, if the product is ragged, and finish what is in none.

    Under a gate, `multiply` is given the shape of one half.
    """
    shape = with_entry(shape, N, shape[N] >> epilogue.is_gated)
    reduced = Reducer(epilogue, memory).run
    if axis is None:
        reduced(shape, views, multiply)
        return
    bounds = group_bounds(views["offsets"], shape[0], shape[axis], memory)
    wide = [role for x in epilogue.reductions for role in x.roles if axis == K]  # K is their width
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if end > start or axis == K:
            own = {role: view.skip(0, group) for role, view in views.items()}
            own |= {role: own[role].skip(axis, start) for role in own.keys() - wide}
            reduced(with_entry((1, *shape[1:]), axis, end - start), own, multiply)
    if axis != K and (rest := shape[axis] - bounds[-1]):
        _, m, n, _ = with_entry(shape, axis, rest)
        own = {role: view.skip(axis, bounds[-1]) for role, view in views.items()}
        reduced((1, m, n, 1), own, partial(_unowned, epilogue, memory))


def gathered_rows(matrix: View, shape: Shape, index: Array, dtype: DType, memory: Memory) -> Array:
    """The rows that `index` names of a matrix of this shape, and zeros where it names none."""
    inside = (index >= 0) & (index < shape[0])
    rows = numbers(memory.array(matrix, shape)[np.where(inside, index, 0)], matrix, dtype)
    rows[~inside] = 0
    return rows
