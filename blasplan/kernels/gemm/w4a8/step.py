"""The step that multiplies 4-bit weights where they lie, by FP8 activations."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ....core.dtypes import F32
from ....core.views import K, M, N, ceil_div, round_up, scratch_view, with_entry
from ....steps.epilogue import UP
from ....steps.machine import Machine, bound
from ...common.kernel import as_batch
from ...common.launch import Launch
from ...common.source import struct, template
from ...host.memory import Memory
from ..launch import SWIZZLED, Mapped, Scheduler, launch_gemm, tensor_map
from ..mixed_input.step import MixedInput
from ..mixed_input.tiles import Tile
from ..stream_k import PARTIALS, share_of
from .rounding import TILE_K, order_of_k


class W4A8Tile(Tile):
    def row_step(self, is_ragged: bool) -> int:
        """Groups may have a lower last tile."""
        return self.m - 96 if is_ragged and self.m > 96 else self.m


@dataclass
class W4A8(MixedInput):
    """The views "a" and "a_blocks" are what `RoundRows` wrote."""

    kind = "w4a8"
    turn: int = 3  # see mainloop.cuh

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = shape = as_batch(self.shape, self.ragged)
        tile, rates, k_tiles = self.tile, machine.rates["w4a8"], ceil_div(k, TILE_K * self.parts)
        down, height = float(ceil_div(m, tile.m)), float(tile.m)
        if self.ragged:  # the last tile of a group is half full
            down = max(1, m / tile.m + 0.5)
            height = min(height, (m + tile.row_step(True) / 2) / down)
        work = height * tile.n * TILE_K / (rates["wgmma"] * machine.tensor_speed)
        span = k_tiles * bound(4, work, rates["decode"] / machine.sm_speed)
        store = height / 32 * (rates["store"] + rates["split"] * self.parts * (self.parts > 1))
        tiles = math.ceil(math.prod(batch) * down) * ceil_div(n, tile.n) * self.parts
        if PARTIALS in self.views:
            share = share_of(tiles, k_tiles, tile.m * tile.n, machine)
            busy = share.tiles * span + share.stores * store + share.fix_up
        else:
            busy = ceil_div(tiles, machine.multiprocessors) * (span + store)
        memory = self.traffic(shape) / machine.bandwidth
        return machine.launch + rates["start"] + bound(4, memory, busy)

    def text(self) -> str:
        return super().text().replace("mixed-input", "W4A8", 1)

    def run(self, memory: Memory) -> None:
        """The host does not round the weights."""
        views, k = dict(self.views), self.shape[K]
        order, shape = order_of_k(k, self.format.store.planes[0].run), with_entry(self.shape, N, 1)
        values = memory.load(views["a"], with_entry(shape, K, order.size), F32)
        values *= memory.load(views.pop("a_blocks"), shape, F32)
        plain = values.take(np.argsort(order)[:k], K)
        views["a"] = scratch_view("", F32, plain.shape, range(plain.ndim))
        pointers = memory.pointers | {views["a"].slot: plain.ctypes.data}
        MixedInput.run(replace(self, views=views), memory._replace(pointers=pointers))

    def _tensor_map(self, role: str) -> Mapped | None:
        if role != "a":
            return super()._tensor_map(role)
        box = SWIZZLED, self.tile.row_step(bool(self.ragged))
        return tensor_map(self.views[role], self.shape, M, round_up(self.shape[K], TILE_K), box)

    def launch(self) -> Launch:
        tile, pipeline, decoder = self.tile, self.pipeline, self.decoder
        maps = [self._tensor_map(r) for r in ("a", "codes", "codes" + UP) if r in self.views]
        config = struct(
            "MixedInputConfig",
            instruction="WGMMA",
            k_groups=1,
            loaders=tile.loaders,
            loader_warps=tile.loader_warps,
            a_warps=1,
            row_step=tile.row_step(bool(self.ragged)),
            stages=pipeline.stages,
            a_stages=pipeline.a_stages,
            a_k=pipeline.a_k,
            a_by_tma=True,
            codes_by_tma=maps[1] is not None,
            group_k=decoder.group_k,
            group_words=decoder.group_words,
            code_pitch=decoder.code_pitch,
            scale_pitch=decoder.scale_pitch,
        )
        operands = self.turn, "A", "A_BLOCKS", self.weights
        return launch_gemm(
            self,
            self.kind,
            Scheduler((tile.m, tile.n, TILE_K), self.parts, self.blocks, self.ragged),
            lambda tiles: template("W4A8Mainloop", tiles, config, *operands),
            self._accesses(),
            maps,
            pipeline.shared_bytes,
            lane=M,
            long_k=0,
            threads=tile.threads,
            blocks_per_sm=1,
            arch_specific=True,
        )
