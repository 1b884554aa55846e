"""The step that multiplies one row by weights of 4-bit integers."""

import math
from dataclasses import dataclass

from ...core.dtypes import BF16, F16, I4, I8, U4, U8
from ...core.limits import ALIGNMENT, MAX_UNSPLIT_K
from ...core.views import K, M, N, Shape, Views, ceil_div
from ...operands.formats import STORES, Format
from ...steps.machine import Machine, bound
from ...steps.packed import block_of, codes_alignment
from ..common.format import OnPackedWeights, in_pieces
from ..common.launch import Grid, Launch, launch, striped_accesses
from ..common.source import template

WARPS = 4, 8, 16, 32  # of a block. An SM has at least 32 in all.
_ROWS = 16  # of weights, for each block
_STORE = STORES["runs", 4]
_WARP_K = 4 * _STORE.unit  # that a warp multiplies at a time
_MOST_WEIGHTS = 20_000_000  # beyond which the mixed-input GEMM's pipeline keeps memory the busier


def busy_time(shape: Shape, warps: int, machine: Machine) -> float:
    *batch, _, n, k = shape
    waves = ceil_div(math.prod(batch) * ceil_div(n, _ROWS), 32 // warps * machine.multiprocessors)
    return machine.rates["gemv"]["latency"] * waves * ceil_div(k, warps * _WARP_K)


def suits(shape: Shape, views: Views, format: Format) -> bool:
    """Whether it is brief, with one row of 16 bits and aligned runs of integers with one scale."""
    zero = views.get("zero")
    return (
        format.value in (I4, U4)
        and format.store == _STORE
        and not format.record
        and "global" not in views
        and (zero is None or zero.dtype in (I8, U8))
        and views["a"].dtype in (F16, BF16)
        and shape[M] == 1
        and math.prod(shape) <= _MOST_WEIGHTS
        and shape[K] <= MAX_UNSPLIT_K
        and block_of(views, K) % _STORE.unit == 0
        and codes_alignment(views["codes"], format, shape[K]) >= ALIGNMENT
    )


@dataclass
class Gemv(OnPackedWeights):
    """For a product that `suits`. A block's warps share K, and their sums are added in order."""

    kind = "vector"
    warps: int

    def time(self, machine: Machine) -> float:
        memory = self.traffic(self.shape) / machine.bandwidth
        return machine.launch + bound(4, busy_time(self.shape, self.warps, machine), memory)

    def text(self) -> str:
        return f"GEMV, K in {self.warps} parts: {self.weights_text()}"

    def launch(self) -> Launch:
        *outer, _, n, k = self.shape
        views, is_gated = self.views, self.epilogue.is_gated
        accesses = striped_accesses(views)
        accesses |= {role: in_pieces(views[role], ALIGNMENT) for role in ("a", "codes")}
        axes = [M, N, *reversed(range(len(outer))), K]
        return launch(
            "gemv/gemv",
            template("gemv", self.warps, is_gated, "A", self.weights, "Epilogue"),
            views,
            accesses,
            Grid(axes, [1, ceil_div(n, _ROWS), *reversed(outer)], n >> is_gated, k, per_block=1),
            epilogue=self.epilogue,
            threads=32 * self.warps,
            blocks_per_sm=(32 if "zero" in views else 40) // self.warps,
        )
