"""The step that multiplies packed weights where they lie."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ....core.dtypes import DType
from ....core.limits import ALIGNMENT
from ....core.views import K, M, N, View, ceil_div, power_dividing, round_up, with_entry
from ....operands.formats import LEVELS
from ....products.product import Product
from ....steps.epilogue import UP
from ....steps.machine import Machine, bound
from ....steps.packed import block_of, codes_alignment, has_gaps
from ...common.format import OnPackedWeights, in_pieces
from ...common.kernel import as_batch
from ...common.launch import Accesses, Launch, access, arrays
from ...common.source import struct, template
from ..launch import ROW_STEP, SWIZZLED, Mapped, Scheduler, launch_gemm, suits_tma, tensor_map
from ..reducing import function_time
from ..stream_k import PARTIALS, share_of
from .tiles import TALL, Decoder, Pipeline, Tile

# Groups are taken to be spread evenly over these lengths, against their mean.
_LENGTHS = [0.5 + (i + 0.5) / 8 for i in range(8)]
_BOUND_BY_DECODING = 64  # rows of a tile, at most


class Variant(NamedTuple):
    tile: Tile
    parts: int = 1  # of split-K, whose sums are added in order
    is_stream_k: bool = False

    @property
    def name(self) -> str:
        parts = "stream-K" if self.is_stream_k else self.parts
        return f"{self.tile.instruction} {self.tile.m}x{self.tile.n}/{parts}"

    def margin(self, is_ragged: bool, machine: Machine) -> float:
        """By which it has to win. Heights between the powers of two suit only a few lengths each,
        so a growing length would wait for many more kernels to be compiled."""
        if self.is_stream_k:
            return machine.rates["stream_k"]["margin"]
        is_rare = self.tile.m.bit_count() > 1 and (is_ragged or self.tile.m not in TALL)
        return machine.rates["mixed_input"]["margin"] * is_rare


def _heights(m: int, tile: Tile, is_ragged: bool) -> list[tuple[int, float]]:
    """The rows that tiles have, each with how many such tiles a matrix is expected to have."""
    if not is_ragged:
        return [(min(m, tile.m), ceil_div(m, tile.m))]
    cuts, weight = [divmod(math.ceil(m * x), tile.m) for x in _LENGTHS], 1 / len(_LENGTHS)
    whole = weight * sum([count for count, _ in cuts])
    return [(tile.m, whole), *[(rest, weight) for _, rest in cuts if rest]]


def _index_time(rows: int, is_ragged: bool, bits: int, tile: Tile, machine: Machine) -> float:
    """For one index of K, in a tile that has so many rows."""
    rates, used = machine.rates[f"mixed_{tile.instruction}"], max(rows, 2.0)
    if tile.instruction != "fma":
        skipped = tile.m - round_up(rows, tile.row_step(is_ragged))
        used = tile.m - skipped * machine.rates["mixed_input"]["skipping"]
    dequantize = (1 + 16 / (min(tile.consumers, 24) + 8)) / rates["dequantize"]
    work = tile.n * math.hypot(dequantize, used / rates["rate"]) / machine.sm_speed
    return math.hypot(work, (tile.n * bits / 8 + 2 * rows) / rates["load"])


def busy_time(p: "Product | MixedInput", bits: int, variant: Variant, machine: Machine) -> float:
    """How long the busiest SM works, if memory keeps up with it."""
    *batch, m, n, k = as_batch(p.shape, p.ragged)
    (tile, parts, is_stream_k), rates = variant, machine.rates["mixed_input"]
    k, is_ragged = round_up(ceil_div(k, parts), 256), bool(p.ragged)
    adding = (rates["cluster"] + rates["split"] * parts * ceil_div(tile.m, 32)) * (parts > 1)
    down = main = store = 0.0
    for rows, count in _heights(m, tile, is_ragged):
        main += count * k * _index_time(rows, is_ragged, bits, tile, machine)
        store += count * (ceil_div(rows, 32) * rates["store"] + adding + rates["group"] * is_ragged)
        down += count
    main, store = main / down, store / down
    if p.gathered:
        main *= 1 + rates["gather"] * tile.m
    blocks = math.ceil(math.prod(batch) * down) * ceil_div(n, tile.n) * parts
    if is_stream_k:
        share = share_of(blocks, k // 256, tile.m * tile.n, 2 * m * k, machine)
        return share.tiles * main + share.stores * store + share.fix_up
    # Large clusters leave some SMs over, in each of the GPU's groups of them.
    waves = ceil_div(blocks, machine.multiprocessors * (100 if parts <= 2 else 85) // 100)
    return waves * (main + store) + (waves - 1) * rates["restart"] * (parts > 1)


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

    @property
    def _streams(self) -> bool:
        return PARTIALS in self.views

    @property
    def _shares_kernel(self) -> bool:
        return self.tile.shares_kernel(bool(self.ragged), self._streams, self.decoder)

    @property
    def _row_step(self) -> int:
        return ROW_STEP if self._shares_kernel else self.tile.row_step(bool(self.ragged))

    def time(self, machine: Machine) -> float:
        rates, variant = machine.rates["mixed_input"], Variant(self.tile, self.parts, self._streams)
        memory = self.traffic(as_batch(self.shape, self.ragged)) / machine.bandwidth
        if codes_alignment(self.views["codes"], self.format, self.shape[K]) < 4:
            memory *= rates["unaligned_traffic"]
        busy = busy_time(self, self.format.value.bits, variant, machine)
        if self.format.value.is_fp8 and self.tile.m <= _BOUND_BY_DECODING:
            busy *= rates["fp8_codes"]
        if self.tile.instruction == "wgmma":
            busy *= 1 + rates["throttling"] * busy / (busy + rates["throttling_time"])
        results = math.prod(self.shape[M:K] if self.ragged else self.shape[:K])
        busy += function_time(self, results // machine.multiprocessors, M, machine)
        return machine.launch + bound(4, memory, rates["start"] + busy)

    def text(self) -> str:
        tile, parts = self.tile, f", K in {self.parts} parts" * (self.parts > 1)
        parts += ", stream-K" * self._streams + ", of gathered rows" * bool(self.gathered)
        return (
            f"mixed-input GEMM, {tile.instruction} on tiles of {tile.m} x {tile.n}{parts}: "
            f"{self.weights_text()}"
        )

    def _tensor_map(self, role: str) -> Mapped | None:
        view, k, halves = self.views[role], self.shape[K], self.epilogue.is_gated
        shape = with_entry(self.shape, N, self.shape[N] >> halves)
        if not (self.has_tma and suits_tma(view)) or (role == "a" and self.gathered):
            return None
        if role == "a":
            return tensor_map(view, shape, M, k, (SWIZZLED // view.dtype.nbytes(1), self._row_step))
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
        found = {role: in_pieces(views[role], size) for role, size in sizes.items()}
        return found | ({"a_index": access(views["a_index"])} if self.gathered else {})

    def launch(self) -> Launch:
        pipeline, decoder = self.pipeline, self.decoder
        row_step, is_shared = self._row_step, self._shares_kernel
        tile = self.tile._replace(m=TALL[-1]) if is_shared else self.tile
        maps = [self._tensor_map(r) for r in ("a", "codes", "codes" + UP) if r in self.views]
        config = struct(
            "MixedInputConfig",
            instruction=tile.instruction.upper(),
            k_groups=tile.k_groups,
            loaders=tile.loaders,
            loader_warps=tile.loader_warps,
            a_warps=tile.a_warps,
            used_rows=2 if tile.instruction == "fma" and self.shape[M] <= 2 else tile.m,
            row_step=row_step,
            least_rows=TALL[0] if is_shared else row_step,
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
        blocks = self.blocks
        if self.ragged and row_step < tile.m:  # else the same ones get all the low tiles
            blocks = blocks - 1 | 1
        sides, names = (tile.m, tile.n, decoder.tile_k), arrays(self.views, "a", "a_index")
        scheduler = Scheduler(sides, self.parts, blocks, self.ragged, self.gathered)
        scheduler = scheduler._replace(
            is_first_short=bool(maps[0]) and tile.m >= 64 and not self.ragged,
            height=self.tile.m if is_shared else None,
        )
        return launch_gemm(
            self,
            "mixed_input",
            scheduler,
            lambda tiles: template("MixedInputMainloop", tiles, config, *names, self.weights),
            self._accesses(),
            maps,
            pipeline.shared_bytes,
            lane=M,
            threads=tile.threads,
            blocks_per_sm=1,
            arch_specific=tile.instruction == "wgmma",
        )
