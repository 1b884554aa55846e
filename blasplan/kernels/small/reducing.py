"""The step that multiplies with a short K, and reduces the rows of that as it goes."""

import math
from dataclasses import dataclass

from ...core.dtypes import C128, F64
from ...core.views import K, M, N, ceil_div
from ...steps.machine import Machine
from ...steps.reductions import span_of
from ..common.kernel import Fused
from ..common.launch import Launch, access
from ..common.source import struct
from ..host.memory import Memory
from ..host.product import HostProduct
from ..reduce.step import launch_sweep

_COLUMNS = 4  # that a thread takes at a time
_SHORT = 256  # columns, which four lanes share
_ENOUGH_ROWS = 1 << 17  # likewise, counting each part of a row


@dataclass
class SmallReducing(Fused):
    """A product over `(*batch, m, n, k)`, whose epilogue reduces along N."""

    kind = "small"

    @property
    def _span(self) -> int:
        return min(self.shape[N], span_of(self.epilogue.reductions[0], self.views, self.shape))

    @property
    def _sweep(self) -> tuple[int, int, int]:
        """Its lanes, rows and columns. A thread has as many rows as it has registers for."""
        lines = math.prod(self.shape[:N]) * ceil_div(self.shape[N], self._span)
        lanes = 4 if self._span <= _SHORT or lines >= _ENOUGH_ROWS else 32
        is_crowded = self.epilogue.is_crowded or self.epilogue.math.bits > 32
        return lanes, 1 if is_crowded or self.shape[M] == 1 else 4, _COLUMNS

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = self.shape
        (lanes, rows, columns), rates, wide = (
            self._sweep,
            machine.rates["reduce"],
            self.epilogue.math,
        )
        speed = machine.double_speed / 2 if wide in (F64, C128) else machine.speed
        turns = ceil_div(self._span, lanes * columns)
        count = math.prod(batch) * ceil_div(m, rows) * ceil_div(n, self._span) * lanes * turns
        each = rates["sweep"] + self.instructions(lanes) + k * (3 if wide.kind == "complex" else 1)
        work = rows * columns * each + rates["operand"] * (rows + columns) * (k + 2)
        serial = turns * (work / rates["alone"] + rates["latency"])
        memory = machine.rates["small"]["traffic"] * self.moved(self.shape) / machine.bandwidth
        busy = max(count * work / (rates["issue"] * speed), serial)
        return machine.launch + math.hypot(memory, busy)

    def text(self) -> str:
        return f"small kernel: {self.product_text()}"

    def run(self, memory: Memory) -> None:
        HostProduct(self.views, self.epilogue, self.epilogue.math, memory).run(self.shape)

    def launch(self) -> Launch:
        """The kernel itself looks whether the vectors along K are aligned."""
        (_, rows, columns), operands = self._sweep, {x: self.views[x] for x in "ab"}
        depth = min(4, 128 // max([x.dtype.bits for x in operands.values()]))
        accesses = {
            role: access(x)._replace(mode="VECTOR", align=x.dtype.nbytes(depth))
            if x.strides[K] == 1
            else access(x)
            for role, x in operands.items()
        }
        tile = struct(
            "SmallTile",
            rows=rows,
            columns=columns,
            k=depth,
            is_striped=True,
            is_b_k_major=accesses["b"].mode == "VECTOR",
        )
        return launch_sweep(
            self, "small_reducing", "small/reducing", self._sweep, [tile, "A", "B"], accesses
        )
