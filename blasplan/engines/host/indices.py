"""Following `offsets` and `a_index`, in NumPy. Only the check raises: the rest do as a GPU does."""

import numpy as np

from ...core.dtypes import I64, DType
from ...core.views import Shape, View
from ...steps.indices import Check, Gather
from ...steps.passes import math_type
from .memory import Array, Memory, numbers
from .pieces import cut


def integers(view: View, axis: int, count: int, memory: Memory) -> Array:
    return np.broadcast_to(memory.load(view.pick([axis]), (count,), I64), count)


def group_bounds(offsets: View, groups: int, total: int, memory: Memory) -> list[int]:
    """0, and each group's end: the running maximum of `offsets`, kept within 0 to `total`."""
    ends = np.clip(integers(offsets, 0, groups, memory), 0, total)
    return [0, *np.maximum.accumulate(ends).tolist()]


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
