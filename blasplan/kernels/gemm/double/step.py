"""The step that multiplies on the tensor cores for float64."""

from dataclasses import dataclass
from typing import NamedTuple

from ....core.dtypes import F64, DType, promote
from ....steps.machine import Machine
from ...common.launch import Launch
from ...host.memory import Memory
from ...host.product import HostProduct
from ..launch import SWIZZLED
from ..panels import BARRIERS, WIDE_STAGING, Loadings, Panelled

_MOST_STAGES = 6
_MOST_SCALAR_STAGES = 3  # loads of single elements go through L1, which is what they leave


class DoubleTile(NamedTuple):
    m: int
    n: int
    blocks_per_sm: int = 1

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.blocks_per_sm}"

    def accumulators(self, dtype: DType) -> int:
        return self.m * self.n << (dtype.kind == "complex")

    def is_large(self, dtype: DType) -> bool:
        """Whether its consumers need some of the producers' registers."""
        return self.accumulators(dtype) > 128 * 64

    def shared_bytes(self, stages: int) -> int:
        return stages * (self.m + self.n) * SWIZZLED + BARRIERS + self.m * WIDE_STAGING

    def stages(self, loadings: Loadings, machine: Machine) -> int:
        most = _MOST_SCALAR_STAGES if any(x.is_slow for x in loadings) else _MOST_STAGES
        room = machine.shared_memory // self.blocks_per_sm - 1024 - self.shared_bytes(0)
        return min(most, room // ((self.m + self.n) * SWIZZLED))


DOUBLE_TILES = DoubleTile(128, 128), DoubleTile(128, 64), DoubleTile(64, 64, 2), DoubleTile(64, 64)


@dataclass
class Double(Panelled):
    """Its sums are float64 or complex128, whatever the operands' width."""

    kind = "double"
    tile: DoubleTile
    stages: int

    def time(self, machine: Machine) -> float:
        (m, n, _), rates = self.tile, machine.rates["double"]
        work = m * n * self.tile_k << 2 * (self.views["a"].dtype.kind == "complex")
        rate = rates["rate"] * machine.sm_speed * machine.double_speed / machine.speed
        k_tile = work / rate + rates["row"] * (m + n) + rates["scalar_row"] * self.scalar_rows(m, n)
        return self.time_in_waves((m, n), k_tile, rates, machine)

    def text(self) -> str:
        return (
            f"float64 GEMM on {self.tiles_text(*self.tile[:2])}: {self.product_text(self.ragged)}"
        )

    def run(self, memory: Memory) -> None:
        sums = promote(self.views["a"].dtype, F64)
        product = HostProduct(self.views, self.epilogue, sums, memory, self.gathered)
        product.run(self.shape, self.ragged)

    def launch(self) -> Launch:
        tile, producers = self.tile, self.loader_warps
        is_large = tile.is_large(self.views["a"].dtype)
        return self.launch_with(
            self.scheduler(tile.m, tile.n),
            "DoubleMainloop",
            self.config("DoubleConfig", stages=self.stages, producer_warps=producers),
            shared_bytes=tile.shared_bytes(self.stages),
            bits=self.views["a"].dtype.bits,
            long_k=0,
            # Registers are reallocated between whole warpgroups.
            threads=2 * tile.m + 32 * max(producers, 4 * is_large),
            blocks_per_sm=tile.blocks_per_sm,
            arch_specific=is_large,
        )
