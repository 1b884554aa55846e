"""The pass that rounds an operand of a product to FP8, whatever its storage and its orientation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import E4M3, F32, DType
from ...core.views import ceil_div, round_up
from ...operands.formats import Format
from ...steps.machine import Machine, bound
from ...steps.packed import packed_traffic
from ..common.format import packed_operand
from ..common.kernel import Kernel, array_text, traffic
from ..common.launch import Grid, Launch, access, launch, striped_accesses
from ..common.source import struct, template
from ..dequantize import decoding_type, packed_accesses
from ..host.decoding import decoded
from ..host.memory import Array, Memory
from ..host.pieces import Piece, cut

BLOCK = 128  # of K, and of the rows that share a scale
_LEAST_SCALE = np.finfo(np.float32).smallest_normal


@dataclass
class ToFp8(Kernel):
    """Write "x", or packed values in this `format`, to "out" and the scales "out_blocks".

    The source is read along the last axis, which is K unless the step `transposes`. "out" is
    contiguous along K, and padded to whole blocks. A scale follows from its block's largest finite
    magnitude, and any other number becomes NaN.
    """

    kind = "to_fp8"
    format: Format | None
    dtype: DType  # the 16-bit type that the source has, or stands for
    block_rows: int
    transposes: bool
    is_second: bool  # it follows another such step, and may run beside it

    def text(self) -> str:
        source = self.views["codes" if self.format else "x"].slot
        return (
            f"quantize{' and transpose' * self.transposes}: "
            f"{source} ({self.format.value if self.format else self.dtype}) -> "
            f"{array_text(self.views['out'])}, in blocks of {self.block_rows} x {BLOCK}"
        )

    def time(self, machine: Machine) -> float:
        rates, count = machine.rates["to_fp8"], math.prod(self.shape)
        if self.format:
            read = packed_traffic(self.shape, self.views, self.format)
        else:
            read = traffic(self.shape, {"x": self.views["x"]})
        memory = (read + count) * rates["traffic"] / machine.bandwidth
        work = count / (rates["packed" if self.format else "plain"] * machine.speed)
        overlaps = self.is_second and machine.has("pdl")
        return machine.launch * (not overlaps) + bound(4, memory, work)

    def launch(self) -> Launch:
        views, (*batch, lines, length) = self.views, self.shape
        if self.format:
            accesses = packed_accesses(views, self.format, length)
            packed = packed_operand(self.format, views, length)
            source = template("PackedSource", self.dtype, decoding_type(views), packed)
        else:
            accesses = striped_accesses(views) | {"x": access(views["x"], -1, 8)}
            source = template("PlainSource", "X")
        rows = max(self.block_rows, BLOCK // 2)
        is_even = bool(length % 16 == 0)
        config = struct(
            "ToFp8Config",
            rows=rows,
            transposes=self.transposes,
            is_even=is_even,
            is_second=self.is_second,
        )
        along, across = (rows, BLOCK) if self.transposes else (BLOCK, rows)
        tiles = [ceil_div(length, along), ceil_div(lines, across), *reversed(batch)]
        axes = [*reversed(range(len(self.shape))), None]
        grid = Grid(axes, tiles, length, lines, self.shape[::-1], 1)
        call = template("to_fp8", config, source, "OUT", "OUT_BLOCKS")
        return launch("quantize/fp8", call, views, accesses, grid, blocks_per_sm=4)

    def _bands(self) -> Iterator[Piece]:
        """Pieces of whole blocks, each with all of the last axis."""
        *batch, lines, length = self.shape
        grid = (*batch, ceil_div(lines, BLOCK), BLOCK * length)
        for (*start, first, _), (*extents, count, _) in cut(grid, range(len(batch) + 1)):
            height = min(BLOCK * count, lines - BLOCK * first)
            yield Piece((*start, BLOCK * first, 0), (*extents, height, length))

    def run(self, memory: Memory) -> None:
        axes = [*range(len(self.shape) - 2), *((-1, -2) if self.transposes else (-2, -1))]
        for band in self._bands():
            if self.format:
                x = decoded(band, self.views, self.format, self.dtype, memory).astype(np.float32)
            else:
                x = memory.load(band.view(self.views["x"]), band.shape, F32)
            found = _rounded(np.broadcast_to(x, band.shape).transpose(axes), self.block_rows)
            for role, y in zip(("out", "out_blocks"), found, strict=True):
                view = self.views[role]
                for axis, start in enumerate(band.start):
                    view = view.skip(axis, start)
                memory.store(view.pick(axes), y.shape, y)


def _rounded(x: Array, block_rows: int) -> tuple[Array, Array]:
    """The values and the scales of matrices whose rows lie along K."""
    *batch, rows, k = x.shape
    padded = np.zeros((*batch, round_up(rows, block_rows), round_up(k, BLOCK)), np.float32)
    padded[..., :rows, :k] = np.where(np.isinf(x), np.nan, x)
    blocks = padded.reshape(*batch, -1, block_rows, ceil_div(k, BLOCK), BLOCK)
    peaks = np.fmax.reduce(np.abs(blocks), (-3, -1), keepdims=True, initial=0)
    scales = np.maximum(peaks / np.float32(E4M3.largest), _LEAST_SCALE)
    blocks *= 1 / scales
    return padded[..., :rows, :k], scales[..., 0, :, 0]
