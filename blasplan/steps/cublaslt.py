"""The step that is one call of cuBLASLt, and how long its kernels take."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

from ..core.dtypes import DType
from ..core.limits import ALIGNMENT
from ..core.views import Buffer, Slot, ceil_div, power_dividing, round_up
from .machine import Machine, bound

# The smallest tile that each family of kernels computes efficiently. The last two share K among
# their threads: they are for one column, and in float32 for a few.
_TILES = {
    "8bit": (64, 16, 128),
    "16bit": (64, 16, 64),
    "tf32": (64, 32, 32),
    "float32": (32, 32, 8),
    "float64": (32, 32, 16),
    "gemv": (8, 1, 8),
    "few_columns": (16, 4, 8),
}
_OLDER_TILE = 64, 32, 32
_EXTRAS = {"C": "c", "A_scale": "scales", "D_scale": "out_scale", "amax": "amax"}


class Matrix(NamedTuple):
    """A batch of column-major matrices, or any other argument that cuBLASLt takes by address."""

    slot: Slot
    offset: int  # in bytes
    dtype: DType
    ld: int
    stride: int
    align: int  # of the first element of every matrix
    distinct: int = 0  # behind a table, how many of the matrices differ


def _start(matrix: Matrix) -> int:
    """The alignment in bits of the start of every column."""
    return power_dividing(8 * matrix.align, matrix.ld * matrix.dtype.bits)


class Gemm(NamedTuple):
    """One `cublasLtMatmul` in its own terms: D(m,n) = epilogue(alpha op(A) op(B) + beta C).

    `matrices` has "A", "B" and "D", and may have "C", "bias", "aux", "alpha", "beta", "A_scale",
    "B_scale", "D_scale", "D_out_scale", "amax" and "workspace".
    """

    m: int
    n: int
    k: int
    batch: int
    trans_a: str
    trans_b: str
    matrices: dict[str, Matrix]
    compute: str
    scale_type: DType
    host_alpha: bool
    epilogue: str  # a CUBLASLT_EPILOGUE_* name
    scale_modes: tuple[str, str] | None  # CUBLASLT_MATMUL_MATRIX_SCALE_* names
    fast_accum: bool
    tabled: bool = False  # A, B, C and D are pointer arrays
    may_unfuse: bool = False  # a pass is welcome in place of any part of the epilogue
    kernel: "VettedAlgorithm | None" = None

    def extents(self, role: str) -> tuple[int, int]:
        """The rows and columns of a matrix as it is stored."""
        if role == "A":
            return (self.m, self.k) if self.trans_a == "N" else (self.k, self.m)
        if role == "B":
            return (self.k, self.n) if self.trans_b == "N" else (self.n, self.k)
        return self.m, self.n

    def alignment(self, role: str) -> int:
        """In bits, of the start and the end of every column of a matrix."""
        matrix, rows = self.matrices[role], self.extents(role)[0]
        bits = matrix.dtype.bits
        return power_dividing(8 * matrix.align, matrix.ld * bits, rows * bits)

    def is_model_for(self, other: "Gemm") -> bool:
        """Whether its kernel suits `other`, which has other extents and is no worse aligned."""
        mine = {role: x for role, x in self.matrices.items() if role != "workspace"}
        if _SETTINGS(self) != _SETTINGS(other) or mine.keys() != other.matrices.keys():
            return False
        return (self.batch > 1) == (other.batch > 1) and all(
            x.dtype is mine[role].dtype
            and _start(x) >= _start(mine[role])
            and (role not in "ABCD" or other.alignment(role) >= self.alignment(role))
            for role, x in other.matrices.items()
        )

    def is_just_under(self, other: "Gemm") -> bool:
        """Whether a kernel that takes the other call takes this one: no extent is far below it.

        That does not hold for 8-bit types, whose kernels ask for multiples in every extent.
        """
        is_close = (y < 2 * x <= 2 * y for x, y in zip(self[:4], other[:4], strict=True))
        return self.matrices["A"].dtype.bits > 8 and all(is_close)

    @property
    def kind(self) -> str:
        return "gemm"

    @property
    def views(self) -> Mapping[str, Buffer]:
        return self.matrices

    def time(self, machine: Machine) -> float:
        return _time(self, machine)

    def text(self) -> str:
        a, b, d = (self.matrices[role] for role in "ABD")
        route = "pointer arrays -> " if self.tabled else f"{b.slot} @ {a.slot} -> {d.slot} "
        text = (
            f"cuBLASLt {self.trans_a}{self.trans_b}: {self.batch} x ({self.n} x {self.k}) @ "
            f"({self.k} x {self.m}), {route}({d.dtype}), compute {self.compute}"
        )
        fused = [self.epilogue] * (self.epilogue != "DEFAULT")
        fused += [name for role, name in _EXTRAS.items() if role in self.matrices]
        if fused:
            text += f", fused: {', '.join(fused)}"
        if self.kernel and (chosen := self.kernel.algorithm):
            text += f" [algorithm {chosen.id}, tile {chosen.tile}, split-K {chosen.split_k}]"
        return text


_SETTINGS = operator.attrgetter(*set(Gemm._fields) - {"m", "n", "k", "batch", "matrices", "kernel"})


class Algorithm(NamedTuple):
    """A cuBLASLt algorithm, by the fields that configure it."""

    id: int
    tile: int
    split_k: int
    reduction: int
    swizzle: int
    custom: int
    stages: int
    inner_shape: int
    cluster_shape: int


class VettedAlgorithm(NamedTuple):
    """A way to run a `Gemm` that an engine has found safe."""

    algorithm: Algorithm | None
    workspace: int
    opaque: bytes = b""  # the algorithm as cuBLASLt holds it
    welcome: int = 0  # the workspace that cuBLASLt's check names, part of which may be optional
    is_trusted: bool = False  # that check has passed it, for this call or for one a little larger


def misalignment(g: Gemm) -> int:
    """The elements that can be moved at once, where that is less than the fast kernels' 16 bytes.

    It is 0 if every column of every matrix starts and ends on such a boundary.
    """
    least = 0
    for role in "ABCD":
        if (matrix := g.matrices.get(role)) and (run := g.alignment(role)) < 8 * ALIGNMENT:
            least = min(least or ALIGNMENT, max(1, run // matrix.dtype.bits))
    return least


def _family(dtype: DType, compute: str) -> str:
    if compute == "f64":
        return "float64"
    if dtype.bits <= 16:
        return "16bit" if dtype.bits == 16 else "8bit"
    return "float32" if compute in ("f32", "f16x3", "bf16x9") else "tf32"


def uses_tensor_cores(dtype: DType, compute: str) -> bool:
    """Whether the fast kernels for this arithmetic are the ones that need alignment."""
    return _family(dtype, compute) not in ("float32", "float64")


def rates_for(dtype: DType, compute: str, machine: Machine) -> dict[str, float]:
    """Those of the kernels for aligned matrices."""
    return machine.rates[f"cublaslt_{_family(dtype, compute)}"]


def _kernels(g: Gemm, machine: Machine) -> tuple[str, dict[str, float]]:
    """The family that is likely to serve a call, and its rates there."""
    table, run = machine.rates, misalignment(g)
    family = _family(g.matrices["A"].dtype, g.compute)
    is_simt = family in ("float32", "float64")
    if 1 in (g.m, g.n) and (is_simt or run):
        changed = {} if is_simt else {"traffic": table["cublaslt"]["unaligned_gemv_traffic"]}
        return "gemv", table["cublaslt_gemv"] | changed
    if family == "float32" and g.n <= 16 and g.trans_a != "N" and g.trans_b == "N":
        family = "few_columns"
    rates = table[f"cublaslt_{family}"]
    if run and family == "float64":
        return family, rates | {"traffic": table["cublaslt"]["unaligned_float64_traffic"]}
    if run and not is_simt:
        older = table["cublaslt_older" if run > 1 else "cublaslt_oldest"]
        rate, latency = rates["rate"] / older["slower"], rates["latency"] * older["later"]
        return "older", rates | {"rate": rate, "latency": latency, "traffic": older["traffic"]}
    return family, rates


def time_of_calls(count: int, each: float, machine: Machine) -> float:
    """In a loop, as the host must keep up with them."""
    lag = machine.rates["launch"]["loop"]
    return count * each + (count - 1) * lag if machine.is_estimating else 0


def _time(g: Gemm, machine: Machine) -> float:
    (family, rates), common = _kernels(g, machine), machine.rates["cublaslt"]
    traffic = cached = 0
    for role in "ABCD":
        if matrix := g.matrices.get(role):
            rows, columns = g.extents(role)
            size = rows * columns * matrix.dtype.bits // 8
            traffic += size * (matrix.distinct or (g.batch if matrix.stride else 1))
            cached += size * g.batch
    memory = rates["traffic"] * max(traffic, cached / common["l2_speedup"]) / machine.bandwidth

    wide, narrow = max(g.m, g.n), min(g.m, g.n)
    tile_m, tile_n, tile_k = _TILES.get(family, _OLDER_TILE)
    work = g.batch * round_up(wide, tile_m) * round_up(narrow, tile_n) * round_up(g.k, tile_k)
    speed = machine.double_speed if g.compute == "f64" else machine.speed
    arithmetic = work * (4 if g.scale_type.kind == "complex" else 1) / (rates["rate"] * speed)
    arithmetic *= common["row_blocks"] ** (g.scale_modes or ()).count("VEC128_32F")

    serial = g.k * rates["latency"]
    if g.batch == 1 and family != "few_columns":  # cuBLASLt splits K for a single matrix
        idle = 2 * machine.multiprocessors // (ceil_div(g.m, 64) * ceil_div(g.n, 64))
        serial /= max(1, min(idle, g.k // 256))
    each = rates["least"]
    if g.tabled and family == "16bit":
        each = common["pointer_tile"] * ceil_div(wide, 128) * ceil_div(narrow, 128)
    busy = bound(2, arithmetic, memory, serial, g.batch * each / machine.speed)
    return machine.rates["launch"]["cublaslt"] + busy
