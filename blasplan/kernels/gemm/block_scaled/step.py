"""The step that multiplies two 8-bit operands, and applies their scales as it goes."""

import math
from dataclasses import dataclass

from ....core.views import M, ceil_div
from ....steps.machine import Machine, bound
from ...common.kernel import as_batch
from ...common.launch import Launch, arrays, power_of_two
from ...common.source import Struct, struct
from ...host.memory import Memory
from ..launch import SWIZZLED, has_long_epilogue
from ..panels import PANEL, Panelled
from . import host
from .scales import block_of, promotes_columns
from .tiles import STAGED_COLUMNS, BlockScaledTile


@dataclass
class BlockScaled(Panelled):
    """The views "a_blocks" and "b_blocks" have the scales, if an operand has any. With
    "out_blocks" the result is FP8_1x128."""

    kind = "block_scaled"
    tile: BlockScaledTile
    parts: int  # of split-K, whose sums are added in order
    multicast: int  # the blocks along M that load `b` together
    stages: int

    def box_rows(self, role: str) -> int:
        return max(8, power_of_two(self.shape[M], PANEL)) if role == "a" else PANEL

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = shape = as_batch(self.shape, self.ragged)
        tile, count, rates = self.tile, machine.multiprocessors, machine.rates["block_scaled"]
        count -= count // 11 * (self.parts > 2)  # large clusters leave some without a block
        tiles = self.parts * math.ceil(math.prod(batch) * self.tiles(m, n, tile.m, tile.n))
        k_tiles = ceil_div(k, SWIZZLED * self.parts)

        work = tile.m * tile.n * SWIZZLED / (rates[tile.instruction] * machine.tensor_speed)
        promotion = tile.n * rates["promote_columns" if promotes_columns(self.views) else "promote"]
        wait = max(
            work * PANEL / tile.m + promotion + rates["turn"], rates["latency"] / self.stages
        )
        loaded = (min(m, tile.m) + tile.n / self.multicast) * SWIZZLED
        busy = min(tiles, count)
        work = bound(4, work, loaded / min(rates["load"], rates["l2"] / busy))
        store = rates["store_start"] + rates["store"] * tile.n / 256 * (
            rates["long_epilogue"] if has_long_epilogue(self) else 1
        )
        if self.parts > 1:
            store += rates["cluster"] + rates["split"] * self.parts * tile.m * tile.n / 128**2
        span = k_tiles * bound(6, work, wait)
        rounds = ceil_div(tiles, count * tile.blocks_per_sm)
        time = max(ceil_div(tiles, count) * k_tiles * work + store, rounds * (span + store))
        memory = rates["traffic"] * self.traffic(shape) / machine.bandwidth + rates["tail"] * span
        return machine.launch + rates["start"] + bound(6, memory, time)

    def text(self) -> str:
        tile, parts = self.tile, f", K in {self.parts} parts" * (self.parts > 1)
        parts += ", multicast" * (self.multicast > 1)
        return (
            f"block-scaled GEMM, {tile.instruction} on {self.tiles_text(tile.m, tile.n)}{parts}: "
            f"{self.product_text(self.ragged)}"
        )

    def run(self, memory: Memory) -> None:
        host.multiply(self, memory)

    def _block_struct(self, role: str) -> Struct:
        rows, k = map(int, block_of(self.views, role))
        return struct("ScaleBlock", rows=rows, k=k)

    def launch(self) -> Launch:
        tile = self.tile
        producer, consumer = tile.registers(copies=self.loader_warps > 1)
        config = self.config(
            "BlockScaledConfig",
            instruction=tile.instruction.upper(),
            stages=self.stages,
            producer_registers=producer,
            consumer_registers=consumer,
            multicast=self.multicast,
            a_rows=self.box_rows("a"),
            a_block=self._block_struct("a"),
            b_block=self._block_struct("b"),
            experiment=tile.experiment,
        )
        found = self.launch_with(
            self.scheduler(tile.m, tile.n, self.parts),
            "BlockScaledMainloop",
            config,
            *arrays(self.views, "a_blocks", "b_blocks"),
            shared_bytes=tile.shared_bytes(self.stages),
            staged_columns=STAGED_COLUMNS,
            long_k=0,
            threads=tile.threads,
            blocks_per_sm=tile.blocks_per_sm,
            arch_specific=tile.instruction == "wgmma",
        )
        return found._replace(cluster=self.parts * self.multicast)
