"""What a contraction costs in boxes of any size.

A search asks about some sixty boxes, so all that they have in common is worked out once.
"""

import math
from typing import NamedTuple

from ...core.dtypes import DType
from ...core.views import Shape, View, Views
from ...runtime._boxes import tally
from ...steps.machine import Machine
from ..common.source import THREADS
from .covers import fastest_first

INPUTS = "a", "b", "weight"
# What a thread may hold: registers of loaded elements and of sums, and multiply-adds in its code.
_MOST_LOADED, _MOST_SUMS, _MOST_UNROLLED = 32, 32, 512
_MOST_SHARED = 40 << 10
_REUSE = 4  # results along an axis that one thread keeps, to use each term again


class Cost(NamedTuple):
    memory: float
    work: float  # the time for its instructions
    boxes: int
    blocks: int
    fits: bool  # a block has room for the box


class _Array(NamedTuple):
    axes: list[tuple[int, int]]  # each with its stride, fastest first
    itemsize: int
    size: int  # in bytes
    is_input: bool


def multiplying_wishes(views: Views) -> list[tuple[int, int, int]]:
    """For the threads that multiply. A warp follows the result, and terms are shared last."""
    out, inputs = views["out"], [views[role] for role in INPUTS[:2] if role in views]
    kept, summed = fastest_first(out), [i for i, s in enumerate(out.strides) if i and not s]
    reused = [i for i in kept if summed and not all(x.strides[i] for x in inputs)]
    wishes = [(axis, 1, 16) for axis in kept]
    wishes += [(axis, _REUSE if axis in reused else 1, THREADS) for axis in kept]
    return wishes + [(axis, 1, THREADS) for axis in reused + summed]


class Costs:
    def __init__(self, shape: Shape, views: Views, wide: DType, machine: Machine) -> None:
        def array(role: str, x: View) -> _Array:
            axes = [(axis, abs(x.strides[axis])) for axis in fastest_first(x)]
            size = x.dtype.nbytes(math.prod(x.extents(shape)))
            return _Array(axes, x.dtype.nbytes(1), size, role in INPUTS)

        self._shape, self._machine, self._rates = shape, machine, machine.rates["contraction"]
        self._arrays = [array(role, x) for role, x in views.items()]
        self._kept, self._wishes = fastest_first(views["out"]), multiplying_wishes(views)
        self._words, is_complex = wide.bits // 32, wide.kind == "complex"
        is_double = wide.bits == (128 if is_complex else 64)
        slower = 2 * machine.speed / machine.double_speed if is_double else 1
        self._instructions = slower * (4 if is_complex else 1)  # for a multiply-add

    def idleness(self, blocks: int) -> float:
        """How many times longer it takes for want of blocks."""
        wanted = self._rates["occupancy"] * self._machine.multiprocessors
        return math.cbrt(1 + (wanted / blocks) ** 3)

    def of(self, box: Shape) -> Cost:
        shape, words, rates, machine = self._shape, self._words, self._rates, self._machine
        once, again, boxes, blocks, loads, reads, terms, results, shared = tally(
            shape, box, self._arrays, self._kept, self._wishes, THREADS, rates["gap"]
        )
        fits = (
            loads * words <= _MOST_LOADED
            and results * words <= _MOST_SUMS
            and terms <= _MOST_UNROLLED
            and 4 * words * shared <= _MOST_SHARED
        )
        multiplying = max(4 * words * reads, reads + terms * self._instructions)
        total = boxes * (40 + (5 + 4 * words) * loads + multiplying) + blocks * (80 + 6 * results)
        memory = (once + again * rates["cached"]) / machine.bandwidth
        return Cost(memory, THREADS * total / (rates["issue"] * machine.speed), boxes, blocks, fits)
