"""The step that contracts arrays in any layout, a box at a time, and the choice of its box.

A box has some indices of every axis. Each operand's part of it is read in that operand's own order
into shared memory, and the results are written in theirs. So no layout needs a copy.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..core.dtypes import DType
from ..core.views import Buffer, Shape, View, Views, ceil_div, extents_text, round_up, with_entry
from .cost import LAUNCH, Machine
from .formula import Formula, array_text

BLOCK, _WARP = 256, 32  # threads
INPUTS = "a", "b", "c"
# What a thread may hold: registers of loaded elements and of sums, and multiply-adds in its code.
_MOST_LOADED, _MOST_SUMS, _MOST_UNROLLED = 32, 32, 512
_MOST_SHARED = 40 << 10
_REUSE = 4  # results along an axis that one thread keeps, to use each term again
_GAP = 20  # bytes that each jump in memory costs
_CACHED = 0.25  # of the first reading's time, for each further one
_ISSUE = 23e6  # instructions of one thread that an H100 gets through in a microsecond
_BLOCKS_WANTED = 6  # for each multiprocessor


def fastest_first(view: View) -> list[int]:
    strides = view.strides
    return sorted([i for i, s in enumerate(strides) if s], key=lambda axis: abs(strides[axis]))


def _spread(box: Shape, wishes: Iterable[tuple[int, int, int]]) -> Shape:
    """Threads along each axis. A wish has an axis, and the most threads along it and in all."""
    spread, total = [1] * len(box), 1
    for axis, along, in_all in wishes:
        others = total // spread[axis]
        if (count := min(along, in_all // others)) > spread[axis]:
            spread[axis] = ceil_div(box[axis], ceil_div(box[axis], count))
            total = others * spread[axis]
    return tuple(spread)


def loading_spread(box: Shape, view: View) -> Shape:
    return _spread(box, [(axis, box[axis], BLOCK) for axis in fastest_first(view)])


class Boxes(NamedTuple):
    """The product of up to three views, summed over the axes along which "out" has stride 0.

    Axis 0 belongs to "out" alone, and counts partial sums: between them they have all the terms.
    """

    shape: Shape
    views: Views
    formula: Formula
    box: Shape

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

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
        wishes = [(axis, box[axis], _WARP // 2) for axis in kept]
        wishes += [(i, box[i] // (_REUSE if i in reused else 1), BLOCK) for i in kept]
        wishes += [(axis, box[axis], BLOCK) for axis in kept + self.summed]
        return _spread(box, wishes)

    def _span(self, view: View) -> int:
        """The bytes that lie together in a view's part of a box."""
        run = 1
        for axis in fastest_first(view):
            if abs(view.strides[axis]) != run:
                break
            run *= min(self.box[axis], self.shape[axis])
        return view.dtype.nbytes(run)

    def _memory_time(self, machine: Machine) -> float:
        once = again = 0.0
        counts = self.counts[1:]
        for role, view in self.views.items():
            size = view.dtype.nbytes(math.prod(view.extents(self.shape)))
            once += (moved := size * (1 + _GAP / self._span(view)))
            if role != "out":
                times = [n for n, s in zip(counts, view.strides[1:], strict=True) if not s]
                again += moved * (math.prod(times) - 1)
        return (once + again * _CACHED) / machine.bandwidth

    def _work(self, machine: Machine) -> tuple[float, bool]:
        """The time for its instructions, and whether a block has room for the box."""
        wide, box, out = self.formula.math, self.box, self.views["out"]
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
        return BLOCK * total / (_ISSUE * machine.speed), fits

    def is_ample(self, machine: Machine) -> bool:
        """Whether there are so many blocks that partial sums could not help."""
        return self.blocks >= 2 * _BLOCKS_WANTED * machine.multiprocessors

    def time(self, machine: Machine) -> float:
        busy = math.hypot(self._memory_time(machine), self._work(machine)[0])
        return LAUNCH + _idleness(self.blocks, machine) * busy

    def text(self) -> str:
        sources = " * ".join(map(array_text, self.inputs))
        return (
            f"box kernel: {sources} -> {array_text(self.views['out'])}, over "
            f"{extents_text(self.shape[1:])} in boxes of {extents_text(self.box[1:])}"
        )


def _idleness(blocks: int, machine: Machine) -> float:
    """How many times longer it takes for want of blocks."""
    return math.cbrt(1 + (2.5 * machine.multiprocessors / blocks) ** 3)


def _is_double(wide: DType) -> bool:
    return wide.bits == (128 if wide.kind == "complex" else 64)


def _whole(extent: int) -> int:
    """Lengths that are alike share a box, and so a search and a kernel."""
    return extent if extent <= 32 else round_up(extent, 1 << extent.bit_length() - 4)


def _rounded(shape: Shape, view: View) -> View:
    """A view with the same order and the same gaps, over the extents that `_whole` gives."""
    strides, dense, longer = [0] * len(shape), 1, 1
    for axis in fastest_first(view):
        strides[axis] = longer + (abs(view.strides[axis]) != dense)
        dense, longer = abs(view.strides[axis]) * shape[axis], strides[axis] * _whole(shape[axis])
    return View("", view.dtype, tuple(strides))


def _merit(step: Boxes, may_part: bool, machine: Machine) -> float:
    """Less is better. Unlike the time, this gains from all that a box improves."""
    work, fits = step._work(machine)
    memory, blocks = step._memory_time(machine), step.blocks
    if may_part:  # each block's sums go to memory and back
        blocks = min(math.prod(step.counts), max(blocks, _BLOCKS_WANTED * machine.multiprocessors))
        sums = blocks * math.prod(step.views["out"].extents(step.box))
        memory += 2 * step.formula.math.nbytes(sums) / machine.bandwidth
    return _idleness(blocks, machine) * (work + 2 * memory) if fits else math.inf


@functools.lru_cache(maxsize=256)
def _best_box(
    shape: Shape,
    views: tuple[tuple[str, View], ...],
    formula: Formula,
    may_part: bool,
    machine: Machine,
) -> Shape:
    """Double whichever side gains most, while one does. Then try that at the cost of another."""
    step = Boxes(shape, dict(views), formula, (1,) * len(shape))

    def larger(box: Shape) -> list[Shape]:
        return [
            with_entry(box, axis, min(2 * side, extent))
            for axis, (side, extent) in enumerate(zip(box, shape, strict=True))
            if side < extent
        ]

    def traded(box: Shape) -> list[Shape]:
        halves = [1 << (side - 1).bit_length() >> 1 for side in box]
        return [y for i, n in enumerate(halves) if n for y in larger(with_entry(box, i, n))]

    @functools.cache
    def merit(box: Shape) -> float:
        return _merit(step._replace(box=box), may_part, machine)

    box = step.box
    while True:
        for moves in larger, traded:
            if merit(best := min(moves(box), key=merit, default=box)) < 0.999 * merit(box):
                box = best
                break
        else:
            return box


def in_boxes(
    shape: Shape, views: Views, formula: Formula, may_part: bool, machine: Machine
) -> Boxes:
    """The step for these views, with the partial sums that it takes to keep a machine busy.

    Its view "out" has stride 0 along those, for the caller to replace if there are several.
    """
    shape, views = (1, *shape), {role: view.with_first_axis() for role, view in views.items()}
    rounded = tuple([(role, _rounded(shape, view)) for role, view in views.items()])
    box = _best_box(tuple(map(_whole, shape)), rounded, formula, may_part, machine)
    step = Boxes(shape, views, formula, box)
    parts = (
        min(step.rounds, _BLOCKS_WANTED * machine.multiprocessors // step.blocks) if may_part else 1
    )
    return step._replace(shape=with_entry(shape, 0, max(1, parts)))
