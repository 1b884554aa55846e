"""The step that multiplies middling matrices out of shared memory."""

import math
from dataclasses import dataclass

from ...core.limits import ALIGNMENT
from ...core.views import K, M, N, ceil_div, round_up, with_entry
from ...steps.machine import Machine, bound
from ..common.kernel import LONG_K, Fused, interleaving, traffic
from ..common.launch import Grid, Launch, access, launch
from ..common.source import Struct, Value, struct, template
from ..host.memory import Memory
from ..host.product import HostProduct
from ..reduce.launch import reducing, with_parts
from .tiles import MediumTile, Multiply, Panel, odd_multiple, panel_of

LONGEST_STRIDE = 1 << 23  # within a matrix, so that offsets in a panel take 32 bits
_REGISTERS = 1 << 16  # of an SM
_SPARE = 72, 88  # registers beside the accumulator: with one stage, and with more
_STRIPES = 4  # the rows that a thread finishes at a time, where they are not aligned
_BATCH_AXES = 2  # one kernel serves up to so many


def rate_of(multiply: Multiply, machine: Machine) -> float:
    """One SM's multiply-adds."""
    rate = machine.rates["medium"][multiply] * machine.sm_speed
    return rate * (machine.double_speed / machine.speed if multiply == "doubles" else 1)


@dataclass
class Medium(Fused):
    """A product over `(*batch, m, n, k)` with its epilogue. It takes K in order."""

    kind = "medium"
    multiply: Multiply
    tile: MediumTile

    @property
    def _panels(self) -> tuple[Panel, Panel]:
        (rows, columns), k = self.tile.held(self.epilogue.math), self.tile.k
        return panel_of(self.views["a"], M, rows, k), panel_of(self.views["b"], N, columns, k)

    @property
    def _sums_pitch(self) -> int:
        return odd_multiple(self.tile.held(self.epilogue.math)[1], 8)

    @property
    def _has_aligned_rows(self) -> bool:
        """Whether the result can be stored in pieces of 16 bytes, or of eight elements."""
        out = self.views["out"]
        aligned = out.alignment(*with_entry(out.strides, N, 0))
        return out.strides[N] == 1 and aligned >= min(ALIGNMENT, out.dtype.nbytes(8))

    @property
    def _is_flat(self) -> bool:
        """Whether the rows are not, and their elements are so narrow that it pays to store each
        tile as the one run that it is."""
        n, out = self.shape[N], self.views["out"]
        is_run = n <= self.tile.n and out.strides[M:K] == (n, 1)
        return (
            is_run
            and out.dtype.bits <= 16
            and not (self._has_aligned_rows or self.epilogue.reductions)
        )

    @property
    def shared_bytes(self) -> int:
        """The sums leave through the room of the stages."""
        tile, wide = self.tile, self.epilogue.math
        sums = wide.nbytes(tile.held(wide)[0] * self._sums_pitch) + 2 * ALIGNMENT
        sums += self.views["out"].dtype.nbytes(tile.m * tile.n) * self._is_flat
        return tile.per_block * max(sums, tile.stages * sum([x.nbytes for x in self._panels]))

    @property
    def _registers(self) -> int:
        """That the threads of one tile may have."""
        own = self.tile.registers(self.epilogue.math, self.multiply)
        return 32 * self.tile.warps * (own + _SPARE[self.tile.stages > 1])

    def _tile_time(self, machine: Machine) -> float:
        """What a tile costs its SM."""
        tile, wide, k, rates = self.tile, self.epilogue.math, self.shape[K], machine.rates["medium"]
        rate = rate_of(self.multiply, machine)
        padded = round_up(k, tile.k if tile.stages > 1 else 4)
        work = math.prod(tile.held(wide)) * padded * (4 if wide.kind == "complex" else 1)
        loads = [x.nbytes / rates["skewed_load" if x.is_skewed else "load"] for x in self._panels]
        storing = tile.m * tile.n / rates["store" if self._has_aligned_rows else "unaligned_store"]
        busy = work / rate * tile.imbalance + ceil_div(k, tile.k) * sum(loads) + storing
        return max(busy, rates["flat"] * self._is_flat)

    def time(self, machine: Machine) -> float:
        *batch, m, n, k = self.shape
        tile, each, rates = self.tile, self._tile_time(machine), machine.rates["medium"]
        tiles = math.prod(batch) * ceil_div(m, tile.m) * ceil_div(n, tile.n)
        share = ceil_div(tiles, machine.multiprocessors)
        at_once = min(
            tile.per_block * (machine.shared_memory // (self.shared_bytes + 1024)),
            _REGISTERS // self._registers,
        )
        waits = rates["first_stage"] + rates["next_stage"] * (ceil_div(k, tile.k) - 1)
        span = waits + rates["alone"] * each * (4 / min(tile.warps, 4)) ** 1.3
        rounds = ceil_div(share, max(1, at_once))
        shape, views = self.shape, self.unreduced.items()
        moved = sum([traffic(shape, {role: x}) * interleaving(shape, role, x) for role, x in views])
        memory = rates["traffic"] * (moved + self.reduced_traffic(shape)) / machine.bandwidth
        return machine.launch + bound(3.3, share * each, rounds * span, memory)

    def text(self) -> str:
        tile = f"{self.multiply} on tiles of {self.tile.m} x {self.tile.n}"
        return f"medium kernel, {tile}: {self.product_text()}"

    def run(self, memory: Memory) -> None:
        HostProduct(self.views, self.epilogue, self.epilogue.math, memory).run(self.shape)

    def _config(self, width: int, shared_bytes: int) -> Struct:
        tile, (rows, columns) = self.tile, self.tile.held(self.epilogue.math)
        a, b = (struct("PanelLayout", **dict([*x._asdict().items()][:-1])) for x in self._panels)
        return struct(
            "MediumConfig",
            multiply=self.multiply.upper(),
            m=tile.m,
            n=tile.n,
            k=tile.k,
            held_m=rows,
            held_n=columns,
            warps_m=tile.warps_m,
            warps_n=tile.warps_n,
            stages=tile.stages,
            tiles=tile.per_block,
            a=a,
            b=b,
            sums_pitch=self._sums_pitch,
            width=width,
            has_aligned_rows=self._has_aligned_rows,
            is_flat=self._is_flat,
            promotes=self.multiply != "doubles" and self.shape[K] > LONG_K,
            shared_bytes=shared_bytes,
        )

    def launch(self) -> Launch:
        *batch, m, n, k = self.shape
        views, tile, in_rows = self.views, self.tile, self._has_aligned_rows
        axis, width = (N, min(8, 128 // views["out"].dtype.bits)) if in_rows else (M, _STRIPES)
        accesses = {
            role: access(view, axis, 1 if role in "ab" else width, striped=not in_rows, coarse=True)
            for role, view in views.items()
        }
        ending: Value = "Epilogue"
        if reduces := bool(self.epilogue.reductions):  # whose lines may lie along either axis
            accesses = {role: access(view) for role, view in views.items()}
            ending = reducing(self.epilogue, views)
        spare, shared_bytes = max(0, _BATCH_AXES - len(batch)), self.shared_bytes
        outer = [*reversed(batch), *[1] * spare]
        axes = [M, N, *reversed(range(len(batch))), *[None] * spare, K]
        extents = [ceil_div(m, tile.m), ceil_div(n, tile.n), *outer]
        found = launch(
            "medium/medium",
            template("medium", self._config(width, shared_bytes), "A", "B", ending),
            views,
            accesses,
            Grid(axes, extents, n, k, [m, n, *outer], tile.per_block),
            epilogue=self.epilogue,
            threads=32 * tile.warps * tile.per_block,
            blocks_per_sm=max(1, min(16, _REGISTERS // (tile.per_block * self._registers))),
            more_headers=("medium/reducing",) * reduces,
        )._replace(shared_bytes=shared_bytes)
        return with_parts(found, self.epilogue, views, 0) if reduces else found
