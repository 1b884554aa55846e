"""The geometry of boxes.cu."""

import math
from collections.abc import Sequence

from .....core.views import Shape, View, round_up
from .....steps.boxes import BLOCK, Boxes, fastest_first, loading_spread
from ..source import Constants, Launch, access, in_role_order, launch

_BANKS = 128  # bytes


def _divisors(spread: Shape, order: list[int]) -> list[int]:
    divisors, total = [1] * len(spread), 1
    for axis in order:
        divisors[axis], total = total, total * spread[axis]
    return divisors


def _pitches(step: Boxes, view: View, order: list[int]) -> tuple[list[int], int]:
    """And the elements in all. They lie in the order of the threads that multiply.

    The axes that a warp loads along are padded, so that its elements fall in different banks.
    """
    banks, loaded, wanted = 8 * _BANKS // step.formula.math.bits, 1, {}
    for axis in fastest_first(view):
        if loaded < banks and step.box[axis] > 1:
            wanted[axis], loaded = loaded, loaded * step.box[axis]
    pitches, size = [0] * len(step.box), 1
    for axis in order:
        if view.strides[axis]:
            if axis in wanted and size >= banks:
                padded = size + (wanted[axis] - size) % banks
                size = padded if 8 * (padded - size) <= size else size | 1
            pitches[axis], size = size, size * step.box[axis]
    return pitches, size


def for_boxes(step: Boxes) -> Launch:
    views, inputs, summed = in_role_order(step.views), step.inputs, step.summed
    kept = [axis for axis in fastest_first(views["out"]) if axis]
    order, spread = kept + summed, step.spread
    # Blocks that read the same part of the largest operand run together.
    largest = max(inputs, key=lambda x: math.prod(x.extents(step.shape)))
    axes = [*sorted(kept, key=lambda axis: largest.strides[axis] != 0), 0, *summed]

    spreads = [*(loading_spread(step.box, x) for x in inputs), spread]
    divisors = list(map(_divisors, spreads, [*map(fastest_first, inputs), order]))
    pitches, sizes = zip(*[_pitches(step, x, order) for x in inputs], strict=True)
    # The threads that multiply may reach a little past the box, for results that are not stored.
    reach = [round_up(side, count) - side for side, count in zip(step.box, spread, strict=True)]
    spare = max([sum(map(math.prod, zip(reach, row, strict=True))) for row in pitches])
    elements = max(BLOCK, sum(sizes) + spare)
    rounds = step.rounds

    constants: Constants = {"Math": step.formula.math, "V": 1, "LANE": 0, "INPUTS": len(inputs)}
    tables: dict[str, Sequence[Sequence[int]]] = {
        "BOX": [step.box],
        "IS_EVEN": [[int(n % side == 0) for n, side in zip(step.shape, step.box, strict=True)]],
        "SPREAD": spreads,
        "DIVISOR": divisors,
        "PITCH": [*pitches, [0] * len(axes)],
    }
    constants |= {name: tuple([row[i] for row in x for i in axes]) for name, x in tables.items()}
    constants.update(START=tuple([sum(sizes[:i]) for i in range(len(sizes))]), ELEMENTS=elements)
    constants.update(KEPT=len(kept) + 1, LOOPS=rounds > 1, RESIDENTS=2 if rounds > 1 else 4)
    started = launch(
        "boxes",
        views,
        [access(role, view, 0, 1) for role, view in views.items()],
        [*axes, None],
        [step.counts[axis] for axis in axes],
        constants,
        valid=[step.shape[axis] for axis in axes],
        numbers=(0, rounds),
    )
    return started._replace(grid=(step.blocks,))
