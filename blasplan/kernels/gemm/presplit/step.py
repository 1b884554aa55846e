"""The step that multiplies operands which have been split into float16 pieces."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ....core.dtypes import C64, F32, F64, DType
from ....core.views import K, Shape, Views, with_entry
from ....steps.epilogue import UP
from ....steps.machine import Machine
from ...common.launch import Launch
from ...host.memory import Array, Memory
from ...host.product import HostProduct
from ..dense.step import dense_config
from ..launch import SWIZZLED
from ..panels import BARRIERS, WIDE_STAGING, Panelled
from .splitting import BLOCK

SIDE = 128  # of a tile, in which a complex column counts as two
STAGE_BYTES, OTHER_BYTES = 2 * SIDE * SWIZZLED, BARRIERS + SIDE * WIDE_STAGING
_PROMOTED_K = 4096  # pieces, after which the total is promoted in its turn


class _HostPresplit(HostProduct):
    def _scales(self, role: str, shape: Shape, views: Views, first: int) -> Array:
        scales = views[f"{role}_blocks"].skip(K, first // (2 * BLOCK))
        return self.memory.load(scales, with_entry(shape, K, 1), F64)[..., 0]

    def _sums(self, right: str, shape: Shape, views: Views) -> Array:
        halves = [role for role in ("b", "b" + UP) if role in views]
        total = np.zeros((*shape[:K], len(halves)), np.float32)
        part, span = with_entry(shape, K, 2 * BLOCK), np.zeros_like(total)
        for first in range(0, shape[K], 2 * BLOCK):
            high, low = np.split(self._operand("a", part, views, first), 2, K)
            scales = self._scales("a", shape, views, first) * self._scales("b", shape, views, first)
            for i, role in enumerate(halves):
                b_high, b_low = np.split(self._operand(role, part, views, first).mT, 2, -2)
                partial = (low @ b_high + high @ b_low + high @ b_high).astype(np.float32)
                span[..., i] += partial * scales
            if (first + 2 * BLOCK) % _PROMOTED_K == 0:
                total, span = total + span, np.zeros_like(total)
        sums = (total + span).view(np.complex64 if len(halves) > 1 else np.float32)
        return sums.astype(self.epilogue.math.numpy, copy=False)


@dataclass
class Presplit(Panelled):
    """Its K counts pieces, but that of the scales, "a_blocks" and "b_blocks", counts blocks.

    A complex `b` has a twin.
    """

    kind = "presplit"
    instruction: Literal["wgmma", "mma"]
    stages: int

    @property
    def _sums(self) -> DType:
        return C64 if "b" + UP in self.views else F32

    @property
    def _sides(self) -> tuple[int, int]:
        return SIDE, SIDE >> (self._sums is C64)

    def time(self, machine: Machine) -> float:
        rates = machine.rates["presplit"]
        k_tile = 1.5 * SIDE * SIDE * BLOCK / (rates[self.instruction] * machine.tensor_speed)
        return self.time_in_waves(self._sides, k_tile, rates, machine)

    def text(self) -> str:
        return (
            f"split-precision GEMM, 3 float16 products by {self.instruction} on "
            f"{self.tiles_text(*self._sides)}: {self.product_text()}"
        )

    def run(self, memory: Memory) -> None:
        _HostPresplit(self.views, self.epilogue, F64, memory).run(self.shape)

    def launch(self) -> Launch:
        return self.launch_with(
            self.scheduler(*self._sides),
            "PresplitMainloop",
            dense_config(self, self.instruction, self.stages),
            *(self._sums, "A_BLOCKS", "B_BLOCKS"),
            shared_bytes=self.stages * STAGE_BYTES + OTHER_BYTES,
            bits=self._sums.bits,
            long_k=_PROMOTED_K,
            threads=2 * SIDE + 128,
            blocks_per_sm=1,
            arch_specific=self.instruction == "wgmma",
        )
