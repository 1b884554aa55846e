"""The pass that splits an operand into float16 pieces."""

import math
from dataclasses import dataclass

import numpy as np

from ....core.dtypes import F32
from ....core.views import K, ceil_div, with_entry
from ....steps.epilogue import UP
from ....steps.machine import Machine
from ...common.kernel import Kernel, memory_time, sweep_text
from ...common.launch import Grid, Launch, arrays, launch, striped_accesses
from ...common.source import template
from ...host.memory import Memory
from ...host.pieces import pieces

BLOCK = 64  # the real numbers of a row that share a scale


@dataclass
class Splitting(Kernel):
    """From "x" over `(*batch, rows, k)`, as pass.cuh describes. The last axis of "out" and of its
    twin counts pieces, and that of "scales" blocks."""

    kind = "splitting"

    @property
    def _blocks(self) -> int:
        return ceil_div(self.shape[K] * self.views["x"].dtype.bits // 32, BLOCK)

    def text(self) -> str:
        return f"split into pieces: {sweep_text(self.views)}, {math.prod(self.shape)} elements"

    def time(self, machine: Machine) -> float:
        size = self.views["x"].dtype.nbytes(math.prod(self.shape))
        return memory_time(size * (len(self.views) - 1), machine)

    def launch(self) -> Launch:
        views, (*batch, rows, k) = self.views, self.shape
        *_, across, along = views["x"].strides
        extents = [self._blocks, ceil_div(rows, BLOCK), *reversed(batch)]
        axes = [*reversed(range(len(self.shape))), None]
        grid = Grid(axes, extents, rows, k, [k, rows, *reversed(batch)], 1)
        names = arrays(views, "x", "out", "out" + UP, "scales")
        call = template("presplit", bool(abs(along) <= abs(across) or not across), *names)
        return launch("gemm/presplit/pass", call, views, striped_accesses(views), grid)

    def run(self, memory: Memory) -> None:
        blocks = self._blocks
        for piece in pieces(self.shape, self.views["x"], 1):
            views, rows = piece.views(self.views), piece.shape[:K]
            values = memory.load(views["x"], piece.shape, views["x"].dtype)
            x = np.zeros((*rows, blocks * BLOCK), np.float32)
            x.view(values.dtype)[..., : piece.shape[K]] = values
            x = x.reshape(*rows, blocks, 1, BLOCK)
            most = np.where(np.isfinite(x), abs(x), 0).max(-1, keepdims=True)
            scales = (np.maximum((most.view(np.int32) >> 23) - 14, 1) << 23).view(F32.numpy)
            size = np.where(np.isfinite(x), np.maximum(abs(x / scales), (x != 0) * 2.0**-24), 1)
            high = np.copysign(size, x).astype(np.float16)
            pairs = np.concatenate([high, x / scales - high], -2).reshape(*rows, -1, 2)
            found = {"scales": scales, "out": pairs}
            if "out" + UP in views:
                found |= {"out": pairs * [1, -1], "out" + UP: pairs[..., ::-1]}
            for role, y in found.items():
                y = y.reshape(*rows, -1)
                memory.store(views[role], with_entry(piece.shape, K, y.shape[K]), y)
