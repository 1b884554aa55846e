"""How long steps take, in microseconds: close enough to rank strategies, and no more.

The constants were fitted to `benchmarks/sweep.py` on an H100. Other GPUs scale them by their
own bandwidth and arithmetic rate.
"""

import math
from typing import NamedTuple

from .dtypes import F64, DType
from .steps import Gemm, Loop, Pass, Quantize, Small, Step, Table
from .views import Shape, View, ceil_div, round_up


class Machine(NamedTuple):
    is_gpu: bool
    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    bandwidth: float = 3.0e6  # bytes a microsecond
    speed: float = 1.0  # arithmetic, against an H100
    double_speed: float = 1.0  # likewise for float64

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)


LAUNCH = 2.5  # what one more kernel adds, however little it does


class _Unit(NamedTuple):
    """What cuBLASLt's kernels achieve for one kind of arithmetic."""

    rate: float  # multiply-adds a microsecond
    tile: tuple[int, int, int]  # the smallest that it computes efficiently
    latency: float  # for one tile to get through one index of K
    least: float = 0.0019  # for one matrix of a batch, however small


_EIGHT_BIT = _Unit(650e6, (64, 16, 128), 0.0008)
_SIXTEEN_BIT = _Unit(360e6, (64, 16, 64), 0.0015)
_TF32 = _Unit(170e6, (64, 32, 32), 0.004)
_SINGLE = _Unit(21e6, (64, 32, 8), 0.034, 0.0025)
_DOUBLE = _Unit(28e6, (32, 32, 16), 0.0066, 0.0033)
_L2_SPEEDUP = 2  # at which an operand that a batch shares is read again
_PER_VECTOR = 0.0007  # the least for one product of a batch of vectors
_PER_TERM = 0.3  # a thread of the small kernel waits for memory about this long

# Operands that are not 16-byte aligned throughout get older kernels. By their alignment, this
# is how many times longer those take for arithmetic, and for memory.
_MISALIGNED = {1: (8.0, 4.0), 2: (7.5, 3.3), 4: (3.5, 1.7), 8: (3.5, 1.7)}


def _unit(dtype: DType, compute: str) -> _Unit:
    if compute == "f64":
        return _DOUBLE
    if dtype.bits <= 16:
        return _SIXTEEN_BIT if dtype.bits == 16 else _EIGHT_BIT
    return _SINGLE if compute in ("f32", "bf16x9") else _TF32


def uses_tensor_cores(dtype: DType, compute: str) -> bool:
    """Whether the fast kernels for this arithmetic are the ones that need alignment."""
    return _unit(dtype, compute) not in (_SINGLE, _DOUBLE)


def serial_time(k: int, dtype: DType, compute: str) -> float:
    """The time for one tile to get through all of K."""
    return k * _unit(dtype, compute).latency


def _gemm(g: Gemm, machine: Machine) -> float:
    dtype = g.matrices["A"].dtype
    unit = _unit(dtype, g.compute)
    traffic, cached, align = 0, 0, 16
    for role in "ABCD":
        if matrix := g.matrices.get(role):
            rows, columns = g.extents(role)
            bits = matrix.dtype.bits
            traffic += (
                rows * columns * bits // 8 * (matrix.distinct or (g.batch if matrix.stride else 1))
            )
            cached += rows * columns * bits // 8 * g.batch
            align = math.gcd(align, matrix.align, math.gcd(matrix.ld, rows) * bits // 8)
    wide, narrow = max(g.m, g.n), min(g.m, g.n)
    tile_m, tile_n, tile_k = unit.tile
    work = g.batch * round_up(wide, tile_m) * round_up(g.k, tile_k)
    work *= round_up(narrow, tile_n) if narrow > 1 else 2  # vectors have kernels of their own
    speed = machine.double_speed if unit is _DOUBLE else machine.speed
    arithmetic = work * (4 if dtype.kind == "complex" else 1) / (unit.rate * speed)
    memory = max(traffic, cached / _L2_SPEEDUP) / machine.bandwidth
    if narrow == 1 and g.k <= 32:  # the vector kernels leave half their lanes idle on short rows
        memory *= 2
    serial = g.k * unit.latency
    if g.batch == 1:  # cuBLASLt splits K itself, but only for a single matrix
        idle = machine.multiprocessors // (ceil_div(g.m, 64) * ceil_div(g.n, 64))
        serial /= max(1, min(idle, g.k // 256))
    if align < 16 and unit not in (_SINGLE, _DOUBLE) and narrow > 1:
        slower, thirstier = _MISALIGNED[align]
        arithmetic, memory, serial = arithmetic * slower, memory * thirstier, serial * slower
    floor = g.batch * (unit.least if narrow > 1 else _PER_VECTOR) / machine.speed
    return 2 * LAUNCH + max(arithmetic, memory, serial, floor) + 0.1 * min(arithmetic, memory)


def _bytes(shape: Shape, view: View) -> int:
    return math.prod(view.extents(shape)) * view.dtype.bits // 8


def _sweep(step: Pass | Quantize, machine: Machine) -> float:
    traffic = sum([_bytes(step.shape, view) for view in step.views.values()])
    x, out = step.views.get("x"), step.views.get("out")
    crossed = x and out and 1 in out.strides and x.strides[out.strides.index(1)] not in (0, 1)
    return LAUNCH + traffic * (2.5 if crossed else 1.25) / machine.bandwidth


def _small(step: Small, machine: Machine) -> float:
    traffic = sum([_bytes(step.shape, view) for view in step.views.values()])
    wide = step.formula.math
    speed = machine.double_speed / 2 if wide.bits >= F64.bits else machine.speed
    arithmetic = math.prod(step.shape) * (3 if wide.kind == "complex" else 1) / (8e6 * speed)
    return LAUNCH + max(1.15 * traffic / machine.bandwidth, arithmetic) + _PER_TERM * step.shape[-1]


def time_of(step: Step, machine: Machine) -> float:
    if isinstance(step, Gemm):
        return _gemm(step, machine)
    if isinstance(step, Loop):
        return step.repeats * sum(time_of(inner, machine) for inner in step.body)
    if isinstance(step, Table):
        return LAUNCH + 8 * len(step.views) * math.prod(step.shape) / machine.bandwidth
    return _small(step, machine) if isinstance(step, Small) else _sweep(step, machine)
