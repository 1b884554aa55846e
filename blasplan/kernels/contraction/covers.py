"""How a block's threads cover a box, and how its operands lie in shared memory. See cover.cuh."""

from ...core.dtypes import DType
from ...core.views import Shape, View
from ...runtime._boxes import spread_by
from ..common.source import THREADS

_BANKS = 128  # bytes


def fastest_first(view: View) -> list[int]:
    strides = view.strides
    return sorted([i for i, s in enumerate(strides) if s], key=lambda axis: abs(strides[axis]))


def loading_spread(box: Shape, view: View) -> Shape:
    return spread_by(box, [(axis, 1, THREADS) for axis in fastest_first(view)])


def divisors_of(spread: Shape, order: list[int]) -> list[int]:
    divisors, total = [1] * len(spread), 1
    for axis in order:
        divisors[axis], total = total, total * spread[axis]
    return divisors


def pitches_of(box: Shape, view: View, order: list[int], wide: DType) -> tuple[list[int], int]:
    """And the elements in all. They lie in `order`, that of the threads that multiply.

    The axes that a warp loads along are padded, so that its elements fall in different banks.
    """
    banks, loaded, wanted = 8 * _BANKS // wide.bits, 1, {}
    for axis in fastest_first(view):
        if loaded < banks and box[axis] > 1:
            wanted[axis], loaded = loaded, loaded * box[axis]
    pitches, size = [0] * len(box), 1
    for axis in order:
        if view.strides[axis]:
            if axis in wanted and size >= banks:
                padded = size + (wanted[axis] - size) % banks
                size = padded if 8 * (padded - size) <= size else size | 1
            pitches[axis], size = size, size * box[axis]
    return pitches, size
