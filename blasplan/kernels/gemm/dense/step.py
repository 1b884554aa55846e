"""The step that multiplies two 16-bit operands on tensor cores."""

import math
from dataclasses import dataclass

from ....core.dtypes import F32
from ....core.views import K, M, ceil_div
from ....steps.machine import Machine, bound
from ...common.kernel import LONGEST_GROUP, as_batch
from ...common.launch import Launch
from ...common.source import Struct
from ...host.memory import Memory
from ...host.product import HostProduct
from ..launch import has_long_epilogue, whole_loads
from ..panels import PANEL, Panelled
from .tiles import TALL_TILE, DenseTile


def dense_config(step: Panelled, instruction: str, stages: int) -> Struct:
    warps = step.loader_warps
    return step.config(
        "DenseConfig", instruction=instruction.upper(), stages=stages, producer_warps=warps
    )


@dataclass
class Dense(Panelled):
    """It takes K in order, whatever the tile and the loadings, unless K is split."""

    kind = "dense"
    batch_invariant: bool
    tile: DenseTile
    parts: int  # of split-K, whose sums are added in order
    is_stacked: bool  # a tile has 64 rows of two neighbours in the batch, which share `b`
    stages: int

    def _fetched(self, role: str, extent: float) -> float:
        """The bytes for one index of K. A row across two cache lines costs more."""
        pitch = max(abs(stride) for stride in self.views[role].strides[M:])
        return 2 * extent * (1 + bool(pitch % PANEL) / 2 + bool(pitch % 16))

    def _store_time(self, rates: dict[str, float]) -> float:
        epilogue, stores = self.epilogue, float(len(self.epilogue.stores))
        if not epilogue.stores_whole:
            return rates["store_start"]
        if has_long_epilogue(self):
            reads = len(whole_loads(self)) or "c" in epilogue.loads or "aux" in epilogue.loads
            stores = rates["long_epilogue"] + rates["reading_epilogue"] * reads
        stores += rates["unaligned_store"] * bool(self.views["out"].strides[M] % 8)
        stores += rates["activation"] * bool("bias" in epilogue.loads or epilogue.activation)
        stores += rates["mirror"] * stores * self.is_triangular
        stores *= 1 + (self.tile is TALL_TILE)
        return rates["store_start"] + rates["store"] * self.tile.n / 256 * stores

    def _tile_times(
        self, sides: tuple[float, float], k: int, busy: float, machine: Machine
    ) -> tuple[float, float]:
        """What a tile with so many rows and columns costs its SM, if so many are busy; and how long
        it lasts."""
        tile, k_tiles, rates = self.tile, ceil_div(k, PANEL * self.parts), machine.rates["dense"]
        each = zip(self.loadings, sides, strict=True)
        panels = [x.method for x, side in each for _ in range(math.ceil(side / PANEL))]
        scalar, realigned = panels.count("SCALAR"), panels.count("REALIGNED")
        work = tile.m * tile.n * PANEL / (rates[tile.instruction] * machine.sm_speed)
        work = max(work + rates["realign"] * realigned, rates["scalar"] * scalar)
        fetched = sum(map(self._fetched, "ab", sides)) * k / self.parts
        main = math.hypot(k_tiles * work, fetched / min(rates["load"], rates["l2"] / busy))
        if self.parts > 1:
            main += rates["cluster"] + rates["split"] * self.parts * tile.m * tile.n / 128**2
        wait = max(
            rates["latency"] / self.stages,
            rates["scalar_start"] * bool(scalar) + rates["scalar_wait"] * scalar,
            work + rates["realign_wait"] * bool(realigned),
        )
        store = self._store_time(rates) + self.function_time((tile.m, tile.n), machine)
        has_others = tile.m * tile.blocks_per_sm > PANEL  # warpgroups, which multiply meanwhile
        if tile is TALL_TILE or (self.epilogue.reductions and has_others):
            return (both := bound(2, main, store)), max(both, k_tiles * wait)
        exposed = store * rates["exposed_store"] ** (tile.blocks_per_sm - 1)
        return main + exposed, max(main, k_tiles * wait) + store

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = shape = as_batch(self.shape, self.ragged)
        tile, count, rates = self.tile, machine.multiprocessors, machine.rates["dense"]
        count -= count // 11 * (self.parts > 2)  # large clusters leave some without a block
        if self.is_stacked:
            batch[-1], m = ceil_div(batch[-1], 2), 2 * m
        tiles = self.parts * max(1, math.ceil(math.prod(batch) * self.tiles(m, n, tile.m, tile.n)))
        sides = m / self.tiles_down(m, tile.m), n / ceil_div(n, tile.n)
        used = min(tiles, count)
        cost, span = self._tile_times(sides, k, used, machine)
        is_uneven = self.ragged == K and batch[0] > 1
        longest = (
            self._tile_times(sides, LONGEST_GROUP * k, used, machine)[1] if is_uneven else span
        )
        rounds = ceil_div(tiles, count * tile.blocks_per_sm)
        busy = max(ceil_div(tiles, count) * cost, rounds * span, longest)
        factor = rates["traffic"] + rates["narrow_traffic"] * (tile.n != 2 * PANEL)
        idle = rates["tail"] * span + rates["uneven_tail"] * (longest - span)
        memory = factor * self.traffic(shape) / machine.bandwidth + idle
        return machine.launch + bound(4, memory, busy)

    def text(self) -> str:
        tile, parts = self.tile, f", K in {self.parts} parts" * (self.parts > 1)
        parts += ", from two matrices each" * self.is_stacked
        return (
            f"dense GEMM, {tile.instruction} on {self.tiles_text(tile.m, tile.n)}{parts}: "
            f"{self.product_text(self.ragged)}"
        )

    def run(self, memory: Memory) -> None:
        product = HostProduct(
            self.views, self.epilogue, F32, memory, self.gathered, self.batch_invariant
        )
        product.run(self.shape, self.ragged)

    def launch(self) -> Launch:
        tile, producers = self.tile, self.loader_warps
        return self.launch_with(
            self.scheduler(tile.m, tile.n, self.parts, self.is_stacked),
            "DenseMainloop",
            dense_config(self, tile.instruction, self.stages),
            shared_bytes=tile.shared_bytes(self.stages, self.loadings),
            # Registers are reallocated between whole warpgroups.
            threads=2 * tile.m + 32 * max(producers, 4 * (tile.m * tile.n > 128 * 128)),
            blocks_per_sm=tile.blocks_per_sm,
            arch_specific=tile.instruction == "wgmma",
            # Else the kernels for two layouts might round an epilogue differently.
            may_contract=not self.batch_invariant,
        )
