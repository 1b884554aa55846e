"""Rough times from extents and strides alone, which say what is worth pricing exactly.

They take a few microseconds each, where building a way and searching its product take hundreds.
"""

import functools
import math
from collections.abc import Sequence

from ..core.dtypes import C64, F32, DType
from ..core.limits import MAX_SIDE
from ..core.views import Shape, View, round_up
from ..kernels.common.kernel import memory_time
from ..kernels.medium.tiles import TILE_SIDE
from ..steps.cublaslt import rates_for
from ..steps.machine import Machine
from .sweeps import WORTH_COMPILING, count_of, size_of

_BOXES = 1.05  # the least by which any box misses the roofline
_TENSOR_CORES = 2.5  # times as fast as cuBLASLt, for 32-bit operands
_SPLIT, _MEDIUM = 6, 4.5  # microseconds that split-K adds, and that the medium kernel has to save
_SMALL = 4  # microseconds that cuBLASLt must spend on starting tiles, for the small kernel to run
_OPTIMISM, _LEAST_GAIN = 0.95, 0.5  # a factor, and microseconds


def may_beat(rough: float, best: float) -> bool:
    return _OPTIMISM * rough + _LEAST_GAIN < best


def sweep_time(shape: Shape, source: View, target: View, machine: Machine) -> float:
    size, strides = size_of(shape, source) + size_of(shape, target), target.strides
    crosses = size < WORTH_COMPILING and 1 in strides and source.strides[strides.index(1)] > 1
    return memory_time(size, machine, "transposed_traffic" if crosses else "traffic")


def boxes_time(
    shape: Shape, inputs: Sequence[View], out: View, wide: DType, machine: Machine
) -> float:
    """A thread reads one number from shared memory for every two multiply-adds, at best."""
    memory = sum([size_of(shape, x) for x in (*inputs, out)]) / machine.bandwidth
    words, issue = wide.bits // 32, machine.rates["contraction"]["issue"] * machine.speed
    loads = sum([count_of(shape, x) for x in inputs])
    work = 2 * words * math.prod(shape) + (5 + 4 * words) * loads + 6 * count_of(shape, out)
    return machine.launch + _BOXES * math.hypot(memory, work / issue)


class Roofline:
    """For products of one type."""

    def __init__(self, dtype: DType, compute: str, machine: Machine) -> None:
        speed = machine.double_speed if compute == "f64" else machine.speed
        speed /= 4 if dtype.kind == "complex" else 1
        self._machine, self._launch = machine, machine.rates["launch"]
        self._rates, self._small = rates_for(dtype, compute, machine), machine.rates["small"]
        self._rate, self._small_rate = (x["rate"] * speed for x in (self._rates, self._small))
        self._gain = _TENSOR_CORES if dtype in (F32, C64) and compute == "f32" else 1
        self._tile = 64 if dtype.bits <= 16 else 32
        self._cached = machine.rates["cublaslt"]["l2_speedup"] * machine.bandwidth * 8 / dtype.bits

    def least(self, work: int, size: int) -> float:
        """Of a call of cuBLASLt with so many multiply-adds and bytes."""
        arithmetic, memory = work / (self._gain * self._rate), size / self._machine.bandwidth
        return self._launch["cublaslt"] + math.hypot(arithmetic, memory)

    def time(self, lengths: Sequence[int], size: int, preparing: float) -> float:
        """`preparing` is what cuBLASLt needs besides, and kernels that take any strides do not."""
        batch, m, n, k = lengths
        rates, launch, (narrow, wide) = self._rates, self._launch["kernel"], sorted((m, n))
        memory, work = size / self._machine.bandwidth, batch * m * n * k
        padded = batch * round_up(wide, self._tile) * round_up(narrow, 32) * round_up(k, 16)
        arithmetic = (work if narrow == 1 else padded) / self._rate
        arithmetic /= self._gain if narrow > MAX_SIDE and k >= MAX_SIDE else 1
        reading = max(memory, batch * (m * k + k * n + m * n) / self._cached)
        serial = min(k * rates["latency"], _SPLIT) * (narrow > 1)
        starting = batch * rates["least"]
        busy = math.hypot(arithmetic, reading, serial, starting)
        best = self._launch["cublaslt"] + preparing + busy
        is_many = batch >= self._machine.multiprocessors * (1 if k <= TILE_SIDE else 4)
        is_fixed = k > TILE_SIDE or min(narrow, k) > MAX_SIDE or size >= WORTH_COMPILING
        if narrow > 1 and wide <= TILE_SIDE and is_many and is_fixed:
            best = min(best, launch + _MEDIUM + math.hypot(arithmetic / 2, memory))
        if max(narrow, k) <= MAX_SIDE and starting * max(1, wide // MAX_SIDE) >= _SMALL:
            busy = math.hypot(self._small["traffic"] * memory, work / self._small_rate)
            best = min(best, launch + busy + self._small["latency"] * k)
        return best


roofline_of = functools.cache(Roofline)
