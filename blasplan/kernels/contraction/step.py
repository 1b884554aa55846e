"""The step that contracts up to three arrays."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import DType
from ...core.views import Shape, View, ceil_div, extents_text, round_up
from ...steps.epilogue import Epilogue, storing
from ...steps.machine import Machine
from ..common.kernel import Kernel, array_text
from ..common.launch import Grid, Launch, launch, striped_accesses
from ..common.source import THREADS, Template, struct, template
from ..host.epilogue import finish
from ..host.memory import Memory
from .covers import divisors_of, fastest_first, loading_spread, pitches_of, spread_by

INPUTS = "a", "b", "weight"
# What a thread may hold: registers of loaded elements and of sums, and multiply-adds in its code.
_MOST_LOADED, _MOST_SUMS, _MOST_UNROLLED = 32, 32, 512
_MOST_SHARED = 40 << 10
_REUSE = 4  # results along an axis that one thread keeps, to use each term again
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

    @property
    def spread(self) -> Shape:
        """Of the threads that multiply. A warp follows the result, and terms are shared last."""
        box, inputs, kept = self.box, self.inputs, fastest_first(self.views["out"])
        reused = [i for i in kept if self.summed and not all(x.strides[i] for x in inputs[:2])]
        wishes = [(axis, box[axis], 16) for axis in kept]
        wishes += [(i, box[i] // (_REUSE if i in reused else 1), THREADS) for i in kept]
        wishes += [(axis, box[axis], THREADS) for axis in kept + self.summed]
        return spread_by(box, wishes)

    def _span(self, view: View) -> int:
        """The bytes that lie together in a view's part of a box."""
        run = 1
        for axis in fastest_first(view):
            if abs(view.strides[axis]) != run:
                break
            run *= min(self.box[axis], self.shape[axis])
        return view.dtype.nbytes(run)

    def memory_time(self, machine: Machine) -> float:
        once = again = 0.0
        counts, rates = self.counts[1:], machine.rates["contraction"]
        for role, view in self.views.items():
            size = view.dtype.nbytes(math.prod(view.extents(self.shape)))
            once += (moved := size * (1 + rates["gap"] / self._span(view)))
            if role in INPUTS:
                times = [n for n, s in zip(counts, view.strides[1:], strict=True) if not s]
                again += moved * (math.prod(times) - 1)
        return (once + again * rates["cached"]) / machine.bandwidth

    def work(self, machine: Machine) -> tuple[float, bool]:
        """The time for its instructions, and whether a block has room for the box."""
        wide, box, out = self.math, self.box, self.views["out"]
        own, words = tuple(map(ceil_div, box, self.spread)), wide.bits // 32
        loads = sum([
            math.prod(x.extents(tuple(map(ceil_div, box, loading_spread(box, x)))))
            for x in self.inputs
        ])  # fmt: skip
        reads = sum([math.prod(x.extents(own)) for x in self.inputs])
        results, terms = math.prod(out.extents(own)), math.prod(own)
        fits = (
            loads * words <= _MOST_LOADED
            and results * words <= _MOST_SUMS
            and terms <= _MOST_UNROLLED
            and wide.nbytes(sum([math.prod(x.extents(box)) for x in self.inputs])) <= _MOST_SHARED
        )
        slower = 2 * machine.speed / machine.double_speed if _is_double(wide) else 1
        arithmetic = terms * slower * (4 if wide.kind == "complex" else 1)
        each = 40 + (5 + 4 * words) * loads + max(4 * words * reads, reads + arithmetic)
        total = math.prod(self.counts[1:]) * each + self.blocks * (80 + 6 * results)
        return THREADS * total / (machine.rates["contraction"]["issue"] * machine.speed), fits

    def is_ample(self, machine: Machine) -> bool:
        """Whether there are so many blocks that partial sums could not help."""
        return self.blocks >= 2 * BLOCKS_WANTED * machine.multiprocessors

    def time(self, machine: Machine) -> float:
        busy = math.hypot(self.memory_time(machine), self.work(machine)[0])
        return machine.launch + idleness(self.blocks, machine) * busy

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
        views, box, summed, spread = self.views, self.box, self.summed, self.spread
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


def idleness(blocks: int, machine: Machine) -> float:
    """How many times longer it takes for want of blocks."""
    wanted = machine.rates["contraction"]["occupancy"] * machine.multiprocessors
    return math.cbrt(1 + (wanted / blocks) ** 3)


def _is_double(wide: DType) -> bool:
    return wide.bits == (128 if wide.kind == "complex" else 64)
