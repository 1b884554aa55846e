"""The step that finds the scales under which float16 can hold the rows of an operand."""

import math
from dataclasses import dataclass

import numpy as np

from ....core.dtypes import I32
from ....core.views import K, M, ceil_div, scratch_view
from ....products.product import FREE_AXIS, Product
from ....steps.machine import Machine
from ...common.kernel import Kernel, sweep_text
from ...common.launch import Grid, Launch, launch, striped_accesses
from ...common.source import template
from ...host.memory import Memory
from ...host.pieces import pieces

_ROWS = 32  # of a block


@dataclass
class Exponents(Kernel):
    """From "x" over `(*batch, rows, k)` to "out", which is constant along k. See exponents.cuh."""

    kind = "exponents"

    def text(self) -> str:
        return f"exponents: {sweep_text(self.views)}, {math.prod(self.shape[:K])} rows"

    def time(self, machine: Machine) -> float:
        *batch, rows, k = self.shape
        waves = ceil_div(math.prod(batch) * ceil_div(rows, _ROWS), machine.multiprocessors)
        each = self.views["x"].dtype.nbytes(_ROWS * k) / machine.rates["split"]["exponents"]
        return max(super().time(machine), machine.launch + waves * each)

    def launch(self) -> Launch:
        (*batch, rows, k), (*_, across, along) = self.shape, self.views["x"].strides
        axes = [-2, *reversed(range(len(batch))), K]
        extents = [ceil_div(rows, _ROWS), *reversed(batch)]
        grid = Grid(axes, extents, rows, k, [rows, *reversed(batch)], 1)
        call = template("exponents", bool(abs(along) <= abs(across) or not across), "X", "OUT")
        accesses = striped_accesses(self.views)
        return launch("gemm/split/exponents", call, self.views, accesses, grid, threads=32 * _ROWS)

    def run(self, memory: Memory) -> None:
        for piece in pieces(self.shape, self.views["x"], 1):
            views = piece.views(self.views)
            x = memory.load(views["x"], piece.shape, views["x"].dtype)
            fields = np.stack([x.real, x.imag]).view(np.int32) >> 23 & 255
            largest = np.where(fields < 255, fields, 0).max((0, -1))[..., None] - 127
            memory.store(views["out"], (*piece.shape[:K], 1), np.minimum(14 - largest, 126))


def with_exponents(p: Product) -> tuple[list[Exponents], Product]:
    """The product gets the views "a_exponents" and "b_exponents"."""
    steps, views = [], dict(p.views)
    for role, free in FREE_AXIS.items():
        x, batch = p.views[role], range(len(p.shape) + M)
        shape, axes = x.extents(p.shape), [*batch, free, K]
        out = views[f"{role}_exponents"] = scratch_view(f"exponents of {x.slot}", I32, shape, axes[:K])
        own = {"x": x.pick(axes), "out": out.pick(axes)}
        steps.append(Exponents(tuple([shape[axis] for axis in axes]), own))
    return steps, p.over(p.shape, views)
