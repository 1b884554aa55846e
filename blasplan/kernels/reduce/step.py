"""The step that runs an epilogue with reductions on a product that lies in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.views import K, M, N, Shape, Views, ceil_div
from ...steps.machine import Machine
from ...steps.reductions import span_of
from ..common.kernel import Fused, memory_time
from ..common.launch import Accesses, Grid, Launch, arrays, launch, striped_accesses
from ..common.source import THREADS, Value, struct, template
from ..host.epilogue import finish
from ..host.memory import Memory
from ..host.reductions import Reducer
from .launch import reduced_accesses, reducing, with_parts

WIDTH = 8  # elements that a lane takes at a time
_BATCH_AXES = 2  # one kernel serves up to so many


def launch_sweep(
    step: Fused,
    name: str,
    header: str,
    sweep: tuple[int, int, int],
    arguments: Sequence[Value],
    operands: Accesses,
    unit: int = 1,
) -> Launch:
    """See sweep.cuh. `sweep` has its lanes, lines and width. All its reductions are along N."""
    (*batch, m, n, k), views, epilogue = step.shape, step.views, step.epilogue
    (lanes, lines, width), span = sweep, span_of(epilogue.reductions[0], views, step.shape)
    config = struct("SweepConfig", axis=1, lanes=lanes, lines=lines, width=width, stores=True)
    accesses = striped_accesses(views, N, width)
    accesses |= reduced_accesses(epilogue, views)
    spare = max(0, _BATCH_AXES - len(batch))
    outer = [*reversed(batch), *[1] * spare]
    axes = [M, N, *reversed(range(len(batch))), *[None] * spare, K]
    extents = [ceil_div(m, lines), ceil_div(n, span), *outer]
    grid = Grid(axes, extents, n, k, [m, n, *outer], THREADS // lanes)
    call = template(name, config, *arguments, reducing(epilogue, views))
    found = launch(header, call, views, accesses | operands, grid, epilogue=epilogue)
    return with_parts(found, epilogue, views, span, unit)


@dataclass
class Reduce(Fused):
    """Its accumulator is the view "x", or else zero, over `(*batch, m, n, 1)`. It reduces rows."""

    kind = "reduce"
    lanes: int  # that share a row
    unit: int = 1  # the columns of the product for which an element stands

    def time(self, machine: Machine) -> float:
        rates, reductions = machine.rates["reduce"], self.epilogue.reductions
        length = min(self.shape[N], span_of(reductions[0], self.views, self.shape))
        serial = rates["latency"] * ceil_div(length, WIDTH * self.lanes)
        work = math.prod(self.shape) * (rates["sweep"] + self.instructions(self.lanes))
        busy = max(serial, work / (rates["issue"] * machine.speed))
        return max(memory_time(self.moved(self.shape), machine), machine.launch + busy)

    def text(self) -> str:
        return f"reduction: {self.sweep_text(math.prod(self.shape))}"

    def launch(self) -> Launch:
        sweep = self.lanes, 1, min(WIDTH, self.epilogue.most_copies)
        return launch_sweep(
            self, "reduce", "reduce/sweep", sweep, arrays(self.views, "x"), {}, self.unit
        )

    def run(self, memory: Memory) -> None:
        def compute(shape: Shape, views: Views) -> None:
            wide = self.epilogue.math
            x = memory.load(views["x"], shape, wide) if "x" in views else np.zeros((), wide.numpy)
            finish(self.epilogue, shape, views, memory, x)

        Reducer(self.epilogue, memory, self.unit).run(self.shape, self.views, compute)
