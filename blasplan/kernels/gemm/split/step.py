"""The step that multiplies float32 or complex64 as sums of bfloat16 products."""

from dataclasses import dataclass

from ....steps.machine import Machine, bound
from ...common.launch import Launch
from ...host.memory import Memory
from ..panels import Panelled
from .host import PROMOTED_K, HostSplit
from .tiles import K_TILE, SplitTile, Stages


def products(pieces: int) -> int:
    return pieces * (pieces + 1) // 2


@dataclass
class Split(Panelled):
    kind = "split"
    tile: SplitTile
    pieces: int  # of each operand
    stages: Stages

    @property
    def _sides(self) -> tuple[int, int]:
        return self.tile.m, self.tile.n(self.views["a"].dtype)

    def time(self, machine: Machine) -> float:
        tile, rates, sides = self.tile, machine.rates["split"], self._sides
        work = products(self.pieces) * tile.m * tile.columns * K_TILE / rates[tile.instruction]
        k_tile = bound(3, work / machine.tensor_speed, rates["row"] * sum(sides) / machine.sm_speed)
        k_tile += rates["scalar_row"] * self.scalar_rows(*sides) / machine.sm_speed
        return self.time_in_waves(sides, k_tile, rates, machine)

    def text(self) -> str:
        return (
            f"split-precision GEMM, {products(self.pieces)} bfloat16 products by "
            f"{self.tile.instruction} on {self.tiles_text(*self._sides)}: "
            f"{self.product_text(self.ragged)}"
        )

    def run(self, memory: Memory) -> None:
        fields = self.views, self.epilogue, self.views["a"].dtype, memory, self.gathered
        HostSplit(*fields, pieces=self.pieces).run(self.shape, self.ragged)

    def launch(self) -> Launch:
        tile, stages, dtype = self.tile, self.stages, self.views["a"].dtype
        is_async = tile.instruction == "wgmma"
        config = self.config(
            "SplitConfig",
            instruction=tile.instruction.upper(),
            pieces=self.pieces,
            loader_warps=self.loader_warps,
            loaded_stages=stages.loaded,
            split_stages=stages.split,
        )
        return self.launch_with(
            self.scheduler(*self._sides),
            "SplitMainloop",
            config,
            shared_bytes=tile.shared_bytes(stages, dtype, self.pieces),
            bits=dtype.bits,
            long_k=PROMOTED_K,
            # Registers are reallocated between whole warpgroups.
            threads=2 * tile.m + 128 + 32 * max(self.loader_warps, 4 * is_async),
            blocks_per_sm=1,
            arch_specific=is_async,
        )
