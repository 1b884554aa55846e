"""Choosing a contraction's box."""

import functools
import itertools
import math
from dataclasses import replace

from ...core.dtypes import DType
from ...core.views import Shape, View, Views, round_up, with_entry
from ...steps.machine import Machine
from .costs import INPUTS, Costs
from .covers import fastest_first
from .step import BLOCKS_WANTED, Contraction


def _whole(extent: int) -> int:
    """Lengths that are alike share a box, and so a search and a kernel. An octave has eight such
    families; past 1024, where no side of a box comes near the extent, two."""
    if extent <= 32:
        return extent
    return round_up(extent, 1 << extent.bit_length() - (4 if extent <= 1024 else 2))


def _rounded(shape: Shape, view: View) -> View:
    """A view with the same order and the same gaps, over the extents that `_whole` gives."""
    strides, dense, longer = [0] * len(shape), 1, 1
    for axis in fastest_first(view):
        strides[axis] = longer + (abs(view.strides[axis]) != dense)
        dense, longer = abs(view.strides[axis]) * shape[axis], strides[axis] * _whole(shape[axis])
    return View("", view.dtype, tuple(strides))


@functools.lru_cache(maxsize=256)
def _best_box(
    shape: Shape,
    views: tuple[tuple[str, View], ...],
    wide: DType,
    may_part: bool,
    machine: Machine,
) -> Shape:
    """Double whichever side gains most, while one does. Then try that at the cost of another."""
    costs, out = Costs(shape, dict(views), wide, machine), dict(views)["out"]

    def larger(box: Shape) -> list[Shape]:
        return [
            (*box[:axis], min(2 * side, extent), *box[axis + 1 :])
            for axis, (side, extent) in enumerate(zip(box, shape, strict=True))
            if side < extent
        ]

    def traded(box: Shape) -> list[Shape]:
        halves = [1 << (side - 1).bit_length() >> 1 for side in box]
        return [y for i, n in enumerate(halves) if n for y in larger(with_entry(box, i, n))]

    @functools.cache
    def merit(box: Shape) -> float:
        """Less is better. Unlike the time, this gains from all that a box improves."""
        memory, work, boxes, blocks, fits = costs.of(box)
        if not fits:
            return math.inf
        if may_part:  # each block's sums go to memory and back
            blocks = min(boxes, max(blocks, BLOCKS_WANTED * machine.multiprocessors))
            sums = blocks * math.prod(itertools.compress(box, out.strides))
            memory += 2 * wide.nbytes(sums) / machine.bandwidth
        return costs.idleness(blocks) * (work + 2 * memory)

    box = (1,) * len(shape)
    while True:
        for moves in larger, traded:
            if merit(best := min(moves(box), key=merit, default=box)) < 0.999 * merit(box):
                box = best
                break
        else:
            return box


def in_boxes(
    shape: Shape, views: Views, wide: DType, may_part: bool, machine: Machine
) -> Contraction:
    """The step for these views, with the partial sums that it takes to keep a machine busy.

    Its view "out" has stride 0 along those, for the caller to replace if there are several.
    """
    shape, views = (1, *shape), {role: view.with_first_axis() for role, view in views.items()}
    roles = *INPUTS, "out"
    rounded = tuple([(role, _rounded(shape, x)) for role, x in views.items() if role in roles])
    box = _best_box(tuple(map(_whole, shape)), rounded, wide, may_part, machine)
    step = Contraction(shape, views, wide, box)
    parts = (
        min(step.rounds, BLOCKS_WANTED * machine.multiprocessors // step.blocks) if may_part else 1
    )
    return replace(step, shape=with_entry(shape, 0, max(1, parts)))
