"""The step that contracts up to three arrays."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import DType
from ...core.views import Shape, View, ceil_div, extents_text, round_up
from ...runtime._boxes import spread_by
from ...steps.epilogue import Epilogue, storing
from ...steps.machine import Machine
from ..common.kernel import Kernel, array_text
from ..common.launch import Grid, Launch, launch, striped_accesses
from ..common.source import THREADS, Template, struct, template
from ..host.epilogue import finish
from ..host.memory import Memory
from .costs import INPUTS, Costs, multiplying_wishes
from .covers import divisors_of, fastest_first, loading_spread, pitches_of

BLOCKS_WANTED = 6  # for each SM


@dataclass
class Contraction(Kernel):
    """The product of up to three views, summed over the axes along which "out" has stride 0.

    Axis 0 belongs to "out" alone, and counts partial sums: between them they have all the terms.
    """

    kind = "contraction"
    math: DType
    box: Shape
    epilogue: Epilogue | None = None  # in the type `math`; the other views are those it loads

    @property
    def inputs(self) -> list[View]:
        return [self.views[role] for role in INPUTS if role in self.views]

    @property
    def summed(self) -> list[int]:
        return [axis for axis, s in enumerate(self.views["out"].strides) if axis and not s]

    @property
    def counts(self) -> Shape:
        """Of boxes, along each axis."""
        return tuple(map(ceil_div, self.shape, self.box))

    @property
    def blocks(self) -> int:
        return math.prod(self.views["out"].extents(self.counts))

    @property
    def rounds(self) -> int:
        """The boxes of terms that each box of results has."""
        counts = self.counts
        return math.prod([counts[axis] for axis in self.summed])

    def is_ample(self, machine: Machine) -> bool:
        """Whether there are so many blocks that partial sums could not help."""
        return self.blocks >= 2 * BLOCKS_WANTED * machine.multiprocessors

    def time(self, machine: Machine) -> float:
        cost = (costs := Costs(self.shape, self.views, self.math, machine)).of(self.box)
        return machine.launch + costs.idleness(cost.blocks) * math.hypot(cost.memory, cost.work)

    def text(self) -> str:
        sources = " * ".join(map(array_text, self.inputs))
        return (
            f"contraction: {sources} -> {array_text(self.views['out'])}, over "
            f"{extents_text(self.shape[1:])} in boxes of {extents_text(self.box[1:])}"
        )

    def run(self, memory: Memory) -> None:
        """The first partial sum gets all the terms."""
        shape, out = (1, *self.shape[1:]), self.views["out"]
        factors = [memory.load(x, shape, self.math) for x in self.inputs]
        terms = np.broadcast_to(functools.reduce(operator.mul, factors), shape)
        parts = np.zeros(out.extents(self.shape), self.math.numpy)
        parts[:1] = terms.sum(tuple(self.summed), keepdims=True)
        finish(self.epilogue or storing(self.math), parts.shape, self.views, memory, parts)

    def launch(self) -> Launch:
        views, box, summed = self.views, self.box, self.summed
        spread = spread_by(box, multiplying_wishes(views))
        kept = [axis for axis in fastest_first(views["out"]) if axis]
        order, rounds = kept + summed, self.rounds
        # Blocks that read the same part of the largest operand run together.
        largest = max(self.inputs, key=lambda x: math.prod(x.extents(self.shape)))
        axes = [*sorted(kept, key=lambda axis: largest.strides[axis] != 0), 0, *summed]
        is_even = [int(n % side == 0) for n, side in zip(self.shape, box, strict=True)]

        def cover(threads: Shape, order: list[int], pitches: Sequence[int], start: int) -> Template:
            rows = box, is_even, threads, divisors_of(threads, order), pitches
            tables = [template("Table", "int", *[row[axis] for axis in axes]) for row in rows]
            return template("Cover", *tables, start)

        # The threads that multiply may reach past the box, for results that are not stored.
        reach = [round_up(side, count) - side for side, count in zip(box, spread, strict=True)]
        operands, start, spare = [], 0, 0
        for role, x in zip(INPUTS, self.inputs, strict=False):
            pitches, size = pitches_of(box, x, order, self.math)
            loading = cover(loading_spread(box, x), fastest_first(x), pitches, start)
            operands.append(template("Operand", role.upper(), loading))
            start, spare = start + size, max(spare, sum(map(operator.mul, reach, pitches)))
        work = cover(spread, order, [1] * len(box), 0)
        operands += [template("Operand", "Absent", work)] * (len(INPUTS) - len(operands))
        elements = max(THREADS, start + spare)
        config = struct(
            "ContractionConfig", kept=len(kept) + 1, loops=rounds > 1, elements=elements
        )
        extents, valid = ([row[axis] for axis in axes] for row in (self.counts, self.shape))
        epilogue = "Epilogue" if self.epilogue else "void"
        return launch(
            "contraction/contraction",
            template("contraction", config, self.math, work, "OUT", *operands, epilogue),
            views,
            striped_accesses(views),
            Grid([*axes, None], extents, 0, rounds, valid),
            epilogue=self.epilogue,
            blocks_per_sm=3 if rounds > 1 else 4,
        )._replace(grid=self.blocks)
