"""The machine as the cost model sees it. Each step estimates its own time from this, in
microseconds: close enough to rank strategies, and no more.

The constants were fitted to `benchmarks/sweep.py` on an H100. Other GPUs scale them by their
own bandwidth and arithmetic rate.
"""

from typing import NamedTuple

from ..core.dtypes import DType


class Machine(NamedTuple):
    is_gpu: bool
    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    bandwidth: float = 3.0e6  # bytes a microsecond
    speed: float = 1.0  # arithmetic, against an H100
    double_speed: float = 1.0  # likewise for float64
    is_estimating: bool = True  # not while a route is followed, as nothing is ranked then

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def is_hopper(self) -> bool:
        """The only GPU on which our kernels use wgmma, the copy engine and clusters."""
        return self.capability == (9, 0)

    @property
    def pace(self) -> float:
        """The arithmetic of one multiprocessor, against one of an H100."""
        return self.speed * 132 / self.multiprocessors

    @property
    def shared_memory(self) -> int:
        """The bytes that a multiprocessor has for its blocks, each of which takes 1 KiB more."""
        if self.capability[0] in (9, 10, 11):
            return 228 << 10
        return (164 if self.capability in ((8, 0), (8, 7)) else 100) << 10


def credited_bandwidth(rate: float, speed: float) -> float:
    """That of a GPU whose memory has this `rate`, or 0 if it is not known.

    The factors on traffic also stand for instructions, such as unaligned loads. So memory is not
    taken to have outgrown arithmetic since the H100, as an H200's has.
    """
    fitted = Machine(True).bandwidth
    return min(rate or fitted, fitted * max(speed, 1))


LAUNCH = 2.5  # what one more kernel adds, however little it does
CALL = 3.5  # likewise for a cuBLASLt call
HOST_CALL = 10.0  # what the host takes to issue one


def bound(power: float, *times: float) -> float:
    """The largest rules, but times that are alike do not quite hide behind each other."""
    return float(sum([time**power for time in times]) ** (1 / power))


class Unit(NamedTuple):
    """What one family of cuBLASLt's kernels achieves."""

    rate: float  # multiply-adds a microsecond
    tile: tuple[int, int, int]  # the smallest that it computes efficiently
    latency: float  # for one tile to get through one index of K
    traffic_factor: float = 1.1  # its time for memory traffic, over the least possible
    least: float = 0.0025  # for one matrix of a batch, however small


EIGHT_BIT = Unit(680e6, (64, 16, 128), 0.0007)
SIXTEEN_BIT = Unit(380e6, (64, 16, 64), 0.0013)
TF32 = Unit(180e6, (64, 32, 32), 0.004)
SINGLE = Unit(20e6, (32, 32, 8), 0.031, 1.3, 0.002)
DOUBLE = Unit(26e6, (32, 32, 16), 0.0063, 1.0, 0.0037)
# The kernels for one column, and in float32 for a few, share K among their threads.
VECTOR = Unit(20e6, (8, 1, 8), 0.0001, 1.2, 0.0011)
FEW_COLUMNS = Unit(9e6, (16, 4, 8), 0.0076, 1.8)


def unit_for(dtype: DType, compute: str) -> Unit:
    if compute == "f64":
        return DOUBLE
    if dtype.bits <= 16:
        return SIXTEEN_BIT if dtype.bits == 16 else EIGHT_BIT
    return SINGLE if compute in ("f32", "bf16x9") else TF32


def uses_tensor_cores(dtype: DType, compute: str) -> bool:
    """Whether the fast kernels for this arithmetic are the ones that need alignment."""
    return unit_for(dtype, compute) not in (SINGLE, DOUBLE)


def serial_time(k: int, dtype: DType, compute: str) -> float:
    """The time for one tile to get through all of K."""
    return k * unit_for(dtype, compute).latency
