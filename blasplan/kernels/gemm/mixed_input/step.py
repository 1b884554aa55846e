"""The step that multiplies packed weights where they lie."""

import math
from dataclasses import dataclass

from ....core.dtypes import DType
from ....core.limits import ALIGNMENT
from ....core.views import K, M, N, Shape, View, ceil_div, power_dividing, round_up, with_entry
from ....operands.formats import LEVELS, Format
from ....steps.epilogue import UP
from ....steps.machine import Machine, bound
from ....steps.packed import block_of, codes_alignment, has_gaps
from ...common.format import OnPackedWeights, in_pieces
from ...common.kernel import as_batch
from ...common.launch import Accesses, Launch
from ...common.source import struct, template
from ..launch import SWIZZLED, Mapped, Scheduler, launch_gemm, suits_tma, tensor_map
from .tiles import Decoder, Pipeline, Tile

_TALL = 256  # rows of a tile


def tail_of(shape: Shape, tile: Tile, parts: int, is_gated: bool, machine: Machine) -> int:
    """The last columns, if their tall tiles would leave half of the GPU idle for a whole wave."""
    *batch, m, n, _ = shape
    if batch or is_gated or parts > 1 or tile.m < _TALL:
        return 0
    down = ceil_div(m, tile.m)
    waves, rest = divmod(down * ceil_div(n, tile.n), machine.multiprocessors)
    across = waves * machine.multiprocessors // down
    tail = n - across * tile.n
    is_idle = rest and across and 2 * down * ceil_div(tail, tile.n) <= machine.multiprocessors
    return tail if is_idle else 0


def busy_time(
    shape: Shape, format: Format, tile: Tile, parts: int, is_gated: bool, machine: Machine
) -> float:
    """How long the busiest SM works, if memory keeps up with it."""
    (*batch, m, n, k), rates = shape, machine.rates["mixed_input"]
    blocks = math.prod(batch) * ceil_div(m, tile.m) * ceil_div(n, tile.n) * parts
    # Large clusters leave some SMs over, in each of the GPU's groups of them.
    waves = ceil_div(blocks, machine.multiprocessors * (100 if parts <= 2 else 85) // 100)
    k = round_up(ceil_div(k, parts), 256)
    dequantize = (1 + 16 / (min(tile.consumers, 24) + 8)) / rates["dequantize"]
    rows = min(tile.m, max(m, 2)) if tile.instruction == "fma" else tile.m
    work = tile.n * k * math.hypot(dequantize, rows / rates[tile.instruction]) / machine.sm_speed
    loaded = k * (tile.n * format.value.bits / 8 + 2 * min(m, tile.m)) / rates["load"]
    store = rates["store"] if parts == 1 else rates["split_store"] + rates["split"] * parts
    each = math.hypot(work, loaded) + ceil_div(min(m, tile.m), 32) * store
    saved = rates["tail"] * bool(tail_of(shape, tile, parts, is_gated, machine))
    return (waves - saved) * each + (waves - 1) * rates["restart"] * (parts > 1)


def _large_value(value: DType) -> int:
    """A power of two that a block's largest value is sure to reach, and not far beyond."""
    if value not in LEVELS:
        return 1 << value.bits - 2
    return 1 << int(max(map(abs, LEVELS[value]))).bit_length() - 1


@dataclass
class MixedInput(OnPackedWeights):
    kind = "tiled"
    tile: Tile
    pipeline: Pipeline
    decoder: Decoder
    parts: int  # of split-K, whose sums are added in order
    blocks: int  # the most that the GPU runs at once
    has_tma: bool

    def time(self, machine: Machine) -> float:
        shape, is_gated = as_batch(self.shape, self.ragged), self.epilogue.is_gated
        memory = self.traffic(shape) / machine.bandwidth
        if codes_alignment(self.views["codes"], self.format, self.shape[K]) < 4:
            memory *= machine.rates["mixed_input"]["unaligned_traffic"]
        busy = busy_time(shape, self.format, self.tile, self.parts, is_gated, machine)
        return machine.launch + bound(4, memory, busy)

    def text(self) -> str:
        tile, parts = self.tile, f", K in {self.parts} parts" * (self.parts > 1)
        return (
            f"mixed-input GEMM, {tile.instruction} on tiles of {tile.m} x {tile.n}{parts}: "
            f"{self.weights_text()}"
        )

    def _tensor_map(self, role: str) -> Mapped | None:
        view, k, halves = self.views[role], self.shape[K], self.epilogue.is_gated
        shape = with_entry(self.shape, N, self.shape[N] >> halves)
        if not (self.has_tma and suits_tma(view)):
            return None
        if role == "a":
            return tensor_map(view, shape, M, k, (SWIZZLED // view.dtype.nbytes(1), self.tile.m))
        if has_gaps(view, self.format, k) or (view.strides[N] == 0 and shape[N] > 1):
            return None
        box = self.decoder.code_pitch, self.tile.n >> halves
        return tensor_map(view, shape, N, self.format.value.nbytes(k), box)

    def _scale_piece(self, view: View) -> int:
        """The bytes of scales, or of zero points, that one load takes."""
        record, size, tile_k = self.format.record, view.dtype.nbytes(1), self.decoder.tile_k
        entry = record.size if record else size
        block = self.format.span if record else block_of(self.views, K)
        if size * view.strides[K] == entry and power_dividing(block, tile_k) == block:
            runs = entry * tile_k // block, entry * ceil_div(self.shape[K], block)
            return power_dividing(view.alignment(*view.strides[:K]), *runs)
        return power_dividing(view.alignment(*view.strides), entry)

    def _accesses(self) -> Accesses:
        views, k = self.views, self.shape[K]
        piece = codes_alignment(views["codes"], self.format, k)
        if piece < 4:  # only cp.async can stop inside a piece
            piece = power_dividing(piece, self.format.value.nbytes(k))
        sizes = {"a": ALIGNMENT, "codes": piece}
        sizes |= {r: self._scale_piece(views[r]) for r in ("scale", "zero") if r in views}
        return {role: in_pieces(views[role], size) for role, size in sizes.items()}

    def launch(self) -> Launch:
        tile, pipeline, decoder = self.tile, self.pipeline, self.decoder
        maps = [self._tensor_map(r) for r in ("a", "codes", "codes" + UP) if r in self.views]
        config = struct(
            "MixedInputConfig",
            instruction=tile.instruction.upper(),
            k_groups=tile.k_groups,
            loaders=tile.loaders,
            loader_warps=tile.loader_warps,
            used_rows=2 if tile.instruction == "fma" and self.shape[M] <= 2 else tile.m,
            stages=pipeline.stages,
            a_stages=pipeline.a_stages,
            a_k=pipeline.a_k,
            a_by_tma=maps[0] is not None,
            codes_by_tma=maps[1] is not None,
            is_paired=decoder.is_paired,
            group_k=decoder.group_k,
            group_words=decoder.group_words,
            code_pitch=decoder.code_pitch,
            scale_pitch=decoder.scale_pitch,
            large_value=_large_value(self.format.value),
        )
        return launch_gemm(
            self,
            "mixed_input",
            Scheduler((tile.m, tile.n, decoder.tile_k), self.parts, self.blocks, self.ragged),
            lambda scheduler: template("MixedInputMainloop", scheduler, config, "A", self.weights),
            self._accesses(),
            maps,
            pipeline.shared_bytes,
            lane=M,
            threads=tile.threads,
            blocks_per_sm=1,
            arch_specific=tile.instruction == "wgmma",
        )
