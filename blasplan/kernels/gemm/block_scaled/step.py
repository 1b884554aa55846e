"""The step that multiplies two 8-bit operands, and applies their scales as it goes."""

import math
from dataclasses import dataclass

from ....core.limits import ALIGNMENT
from ....core.views import K, ceil_div
from ....steps.machine import Machine, bound
from ...common.kernel import as_batch
from ...common.launch import Launch, arrays
from ...common.source import Struct, struct
from ...host.memory import Memory
from ..launch import SWIZZLED, has_long_epilogue
from ..panels import PANEL, Panelled
from . import host
from .scales import SCALES, block_of, promotes_columns
from .tiles import STAGED_COLUMNS, BlockScaledTile


@dataclass
class BlockScaled(Panelled):
    """The views "a_blocks" and "b_blocks" have the scales, if an operand has any. With
    "out_blocks" the result is FP8_1x128."""

    kind = "block_scaled"
    tile: BlockScaledTile
    parts: int  # of split-K, whose sums are added in order
    stages: int

    def _k_tile_time(self, rows: int, machine: Machine) -> float:
        """For a tile that has so many rows."""
        tile, rates = self.tile, machine.rates["block_scaled"]
        work = tile.m * tile.n * SWIZZLED / (rates[tile.instruction] * machine.tensor_speed)
        work *= rates["by_column"] if promotes_columns(self.views) else 1
        work *= rates["alone"] if tile.is_wide and tile.m == PANEL else 1
        copied = rates["copied_row"] * (tile.m + rows) * (self.loader_warps > 1)
        return bound(3, work, rates["wait"] + copied)

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = shape = as_batch(self.shape, self.ragged)
        tile, count, rates = self.tile, machine.multiprocessors, machine.rates["block_scaled"]
        count -= count // 11 * (self.parts > 2)  # large clusters leave some without a block
        tiles = self.parts * math.ceil(math.prod(batch) * self.tiles(m, n, tile.m, tile.n))
        main = ceil_div(k, SWIZZLED * self.parts) * self._k_tile_time(min(m, tile.m), machine)
        store = rates["store"] * tile.n * (rates["long_epilogue"] if has_long_epilogue(self) else 1)
        store += rates["split"] * self.parts * tile.m * tile.n * (self.parts > 1)
        store += self.function_time((tile.m, tile.n), machine)
        busy = ceil_div(tiles, count) * (main + rates["tile"] + store)
        memory = rates["traffic"] * self.traffic(shape) / machine.bandwidth
        return machine.launch + bound(6, memory, busy)

    def text(self) -> str:
        tile, parts = self.tile, f", K in {self.parts} parts" * (self.parts > 1)
        return (
            f"block-scaled GEMM, {tile.instruction} on {self.tiles_text(tile.m, tile.n)}{parts}: "
            f"{self.product_text(self.ragged)}"
        )

    def run(self, memory: Memory) -> None:
        host.multiply(self, memory)

    def _is_in_fours(self, role: str) -> bool:
        """Producers that copy, or that feed a low tile, have no time to wait for such a load."""
        if block_of(self.views, role) != (1, SWIZZLED):
            return False
        scales, k_tiles = self.views[SCALES[role]], ceil_div(self.shape[K], SWIZZLED)
        return (
            self.tile.m > PANEL
            and self.loader_warps == 1
            and scales.strides[K] == 1
            and scales.alignment(k_tiles, *scales.strides[:K]) >= ALIGNMENT
        )

    def _block(self, role: str) -> Struct:
        rows, k = map(int, block_of(self.views, role))
        return struct("ScaleBlock", rows=rows, k=k, is_in_fours=self._is_in_fours(role))

    def launch(self) -> Launch:
        tile = self.tile
        config = self.config(
            "BlockScaledConfig",
            instruction=tile.instruction.upper(),
            stages=self.stages,
            a_block=self._block("a"),
            b_block=self._block("b"),
        )
        return self.launch_with(
            self.scheduler(tile.m, tile.n, self.parts),
            "BlockScaledMainloop",
            config,
            *arrays(self.views, "a_blocks", "b_blocks"),
            shared_bytes=tile.shared_bytes(self.stages),
            staged_columns=STAGED_COLUMNS,
            long_k=0,
            threads=2 * tile.m + 128,
            blocks_per_sm=1,
            arch_specific=tile.instruction == "wgmma",
        )
