"""The step that multiplies float32 or complex64 as sums of 16-bit products."""

from dataclasses import dataclass

from ....steps.machine import Machine, bound
from ...common.launch import Launch, arrays
from ...host.memory import Memory
from ..panels import Panelled
from .host import PROMOTED_K, HostSplit
from .tiles import K_TILE, SplitTile, Splitting, Stages

TRIAL = [8]


@dataclass
class Split(Panelled):
    """For float16 pieces it has the views "a_exponents" and "b_exponents"."""

    kind = "split"
    tile: SplitTile
    splitting: Splitting
    stages: Stages

    @property
    def _sides(self) -> tuple[int, int]:
        return self.tile.m, self.tile.n(self.views["a"].dtype)

    def time(self, machine: Machine) -> float:
        tile, rates, sides = self.tile, machine.rates["split"], self._sides
        work = self.splitting.products * tile.m * tile.columns * K_TILE / rates[tile.instruction]
        scalar = sum([x.is_slow * side for x, side in zip(self.loadings, sides, strict=True)])
        rest = rates["row"] * sum(sides) + rates["scalar_row"] * scalar
        return self.time_in_waves(sides, bound(2, work, rest) / machine.sm_speed, rates, machine)

    def text(self) -> str:
        return (
            f"split-precision GEMM, {self.splitting.name} products by {self.tile.instruction} on "
            f"{self.tiles_text(*self._sides)}: {self.product_text(self.ragged)}"
        )

    def run(self, memory: Memory) -> None:
        dtype = self.views["a"].dtype
        product = HostSplit(self.views, self.epilogue, dtype, memory, self.gathered, splitting=self.splitting)
        product.run(self.shape, self.ragged)

    def launch(self) -> Launch:
        tile, stages, is_async = self.tile, self.stages, self.tile.instruction == "wgmma"
        config = self.config(
            "SplitConfig",
            instruction=tile.instruction.upper(),
            pieces=self.splitting.pieces,
            loader_warps=self.loader_warps,
            loaded_stages=stages.loaded,
            split_stages=stages.split,
            trial=TRIAL[0],
        )
        return self.launch_with(
            *(self.scheduler(*self._sides), "SplitMainloop", config, self.splitting.dtype),
            *arrays(self.views, "a_exponents", "b_exponents"),
            shared_bytes=tile.shared_bytes(stages, self.views["a"].dtype, self.splitting),
            may_stage=False,
            long_k=PROMOTED_K,
            # Registers are reallocated between whole warpgroups.
            threads=2 * tile.m + 128 + 32 * max(self.loader_warps, 4 * is_async),
            blocks_per_sm=1,
            arch_specific=is_async,
        )
