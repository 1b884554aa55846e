"""Following `offsets` and `a_index`, in NumPy. Only the check raises: the rest do as a GPU does."""

import itertools
from collections.abc import Callable

import numpy as np

from ...core.dtypes import I64, DType
from ...core.views import Shape, View, Views, with_entry
from ...steps.formula import Formula
from ...steps.indices import Check, Gather
from ...steps.passes import math_type
from .memory import Array, Memory, numbers
from .pieces import cut, pieces


def integers(view: View, axis: int, count: int, memory: Memory) -> Array:
    return np.broadcast_to(memory.load(view.pick([axis]), (count,), I64), count)


def _group_bounds(offsets: View, groups: int, total: int, memory: Memory) -> list[int]:
    """0, and each group's end: the running maximum of `offsets`, kept within 0 to `total`."""
    ends = np.clip(integers(offsets, 0, groups, memory), 0, total)
    return [0, *np.maximum.accumulate(ends).tolist()]


def _clear(shape: Shape, view: View, memory: Memory) -> None:
    for piece in pieces(shape, view):
        memory.store(piece.view(view), piece.shape, np.zeros((), np.int8))


def by_groups(
    shape: Shape,
    views: Views,
    axis: int | None,
    formula: Formula,
    memory: Memory,
    multiply: Callable[[Shape, Views], None],
) -> None:
    """Multiply each group along `axis`, if the product is ragged, and clear what is in none."""
    if axis is None:
        multiply(shape, views)
        return
    bounds = _group_bounds(views["offsets"], shape[0], shape[axis], memory)
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if end > start or axis == -1:
            own = {role: view.skip(0, group).skip(axis, start) for role, view in views.items()}
            multiply(with_entry((1, *shape[1:]), axis, end - start), own)
    if axis != -1 and (rest := shape[axis] - bounds[-1]):
        _, m, n, _ = with_entry(shape, axis, rest)
        for role in views.keys() & (("out",) if formula.gradient else ("out", "aux")):
            width = n // 2 if formula.gated and role == "out" else n
            _clear((1, m, width, 1), views[role].skip(axis, bounds[-1]), memory)


def gathered_rows(matrix: View, shape: Shape, index: Array, dtype: DType, memory: Memory) -> Array:
    """The rows that `index` names of a matrix of this shape, and zeros where it names none."""
    inside = (index >= 0) & (index < shape[0])
    rows = numbers(memory.array(matrix, shape)[np.where(inside, index, 0)], matrix, dtype)
    rows[~inside] = 0
    return rows


def run_gather(step: Gather, memory: Memory) -> None:
    source, wide = step.views["x"], math_type(step.views["x"].dtype)
    for piece in cut(step.shape, [0]):
        index = integers(piece.view(step.views["a_index"]), 0, piece.shape[0], memory)
        rows = gathered_rows(source, (step.gathered, step.shape[1]), index, wide, memory)
        memory.store(piece.view(step.views["out"]), piece.shape, rows)


def run_check(step: Check, memory: Memory) -> None:
    if not step.length:
        return
    values = integers(step.view, 0, step.length, memory)
    if step.are_ends:
        wrong = (values < np.append(0, values[:-1])) | (values > step.extent)
        rule = f"running ends must never fall, and must lie from 0 to {step.extent}"
    else:
        wrong = (values < 0) | (values >= step.extent)
        rule = f"a has {step.extent} rows, and an index must be 0 or more and less than that"
    if wrong.any():
        at = int(wrong.argmax())
        raise ValueError(f"{step.view.slot}[{at}] is {values[at]}, but {rule}")
