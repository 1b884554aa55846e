"""Rough times from extents and strides alone, which say what is worth pricing exactly.

They take a few microseconds each, where building a way and searching its product take hundreds.
"""

import math
from collections.abc import Sequence

from ..core.dtypes import C64, F32, DType
from ..core.limits import MAX_SIDE
from ..core.views import Shape, View, round_up
from ..kernels.common.kernel import memory_time
from ..kernels.medium.tiles import TILE_SIDE
from ..steps.cublaslt import rates_for
from ..steps.machine import Machine
from .sweeps import WORTH_COMPILING

_BOXES = 1.15  # the least by which any box misses the roofline
_SPLIT, _MEDIUM = 6, 4.5  # microseconds that split-K adds, and that the medium kernel has to save


def size_of(shape: Shape, view: View) -> int:
    return math.prod(view.extents(shape)) * view.dtype.bits // 8


def sweep_time(shape: Shape, source: View, target: View, machine: Machine) -> float:
    size, strides = size_of(shape, source) + size_of(shape, target), target.strides
    crosses = size < WORTH_COMPILING and 1 in strides and source.strides[strides.index(1)] > 1
    return memory_time(size, machine, "transposed_traffic" if crosses else "traffic")


def boxes_time(shape: Shape, views: Sequence[View], wide: DType, machine: Machine) -> float:
    """A thread reads a word from shared memory for every two multiply-adds, at best."""
    sizes = [math.prod(x.extents(shape)) for x in views]
    memory = sum([n * x.dtype.bits // 8 for n, x in zip(sizes, views, strict=True)])
    words, issue = wide.bits // 32, machine.rates["contraction"]["issue"] * machine.speed
    work = 2 * words * math.prod(shape) + (5 + 4 * words) * sum(sizes[:-1]) + 6 * sizes[-1]
    return machine.launch + _BOXES * math.hypot(memory / machine.bandwidth, work / issue)


class Roofline:
    """For the products of one stage, which have the same types and the same arithmetic."""

    def __init__(self, dtype: DType, compute: str, machine: Machine) -> None:
        self._machine, self._itemsize = machine, dtype.bits / 8
        self._rates = rates_for(dtype, compute, machine)
        speed = machine.double_speed if compute == "f64" else machine.speed
        self._speed = speed / (4 if dtype.kind == "complex" else 1)
        self._gain = 2.5 if dtype in (F32, C64) and compute == "f32" else 1  # by tensor cores
        self._tile = 64 if dtype.bits <= 16 else 32

    def least(self, work: int, size: int) -> float:
        """For so many multiply-adds and bytes, in any layout."""
        arithmetic = work / (self._gain * self._rates["rate"] * self._speed)
        return self._machine.launch + math.hypot(arithmetic, size / self._machine.bandwidth)

    def time(self, batch: int, m: int, n: int, k: int, size: int, preparing: float) -> float:
        """`preparing` is what cuBLASLt needs besides, and kernels that take any strides do not."""
        machine, rates, narrow, wide = self._machine, self._rates, min(m, n), max(m, n)
        memory, work = size / machine.bandwidth, batch * m * n * k
        again = batch * (m * k + k * n + m * n) * self._itemsize / machine.bandwidth
        padded = batch * round_up(wide, self._tile) * round_up(narrow, 32) * round_up(k, 16)
        arithmetic = (work if narrow == 1 else padded) / (rates["rate"] * self._speed)
        arithmetic /= self._gain if narrow > MAX_SIDE and k >= MAX_SIDE else 1
        reading = max(memory, again / machine.rates["cublaslt"]["l2_speedup"])
        serial = min(k * rates["latency"], _SPLIT) * (batch > 1 and narrow > 1)
        busy = math.hypot(arithmetic, reading, serial, batch * rates["least"])
        best = machine.rates["launch"]["cublaslt"] + preparing + busy
        if narrow > 1 and wide <= TILE_SIDE and batch >= machine.multiprocessors:
            best = min(best, machine.launch + _MEDIUM + math.hypot(arithmetic / 2, memory))
        if max(narrow, k) <= MAX_SIDE and batch * max(1, wide // MAX_SIDE) * rates["least"] >= 4:
            small = machine.rates["small"]
            busy = math.hypot(small["traffic"] * memory, work / (small["rate"] * self._speed))
            best = min(best, machine.launch + busy + small["latency"] * k)
        return best
