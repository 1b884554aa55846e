"""Doing a contraction a slice at a time, so that its scratch is bounded.

A label of the result is sliced by a loop around the last stage, and a summed one by a loop around
the stage that sums it. An intermediate is computed as soon as all its own labels are sliced, so it
is hoisted out of the loops that it does not depend on.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..core.dtypes import BY_NAME, DType
from ..core.limits import SCRATCH_ALIGNMENT
from ..core.views import ceil_div, round_up
from ..kernels.passes import math_type
from ..products.product import accumulator
from ..steps.cublaslt import rates_for
from ..steps.machine import Machine, bound
from .stages import Stage

Extents = dict[str, int]

_SLOWEST = 4  # times the time without slices
_SHORT = 16  # so short an extent is always sliced evenly


class Form(NamedTuple):
    labels: str  # each once, and slowest in memory first
    itemsize: float

    def nbytes(self, extents: Extents) -> int:
        return math.ceil(self.itemsize * math.prod(map(extents.__getitem__, self.labels)))


class Nest(NamedTuple):
    """A stage on its own; or a loop over the slices of a label, whose body ends in that stage."""

    number: int
    label: str = ""
    body: Sequence["Nest"] = ()

    def walk(self, loops: str = "") -> Iterator[tuple[int, str]]:
        """The stages in the order in which they run, each with the labels of the loops around."""
        if not self.body:
            yield self.number, loops
        for nest in self.body:
            yield from nest.walk(loops + self.label)


def sum_type(stage: Stage) -> DType:
    """In which the slices of a sum are added up."""
    dtype = BY_NAME[stage.dtype]
    return math_type(accumulator(stage.compute, dtype), dtype)


def _half(extent: int, size: int) -> int:
    """About half of a slice's size. It divides the extent if it can, as a rest needs more steps."""
    most = 2 * size // 3
    if extent <= _SHORT:
        return next(n for n in range(most, 0, -1) if extent % n == 0)
    counts = range(ceil_div(extent, most), 3 * extent // size + 1)[:64]
    unit = 8 if most > 256 else 32  # which keeps rows aligned, and a short side's tiles full
    return next(
        (extent // n for n in counts if extent % (unit * n) == 0), 1 << most.bit_length() - 1
    )


@dataclass
class Slicing:
    """Stages go by the numbers of their results, which follow those of the operands."""

    stages: dict[int, Stage]
    forms: dict[int, Form]  # of the operands and the results
    extents: Extents
    tile: Extents  # the extents of one slice
    machine: Machine
    copies: Sequence[Form] = ()  # that the stages need besides

    @functools.cached_property
    def sliced(self) -> set[str]:
        return {label for label, extent in self.extents.items() if self.tile[label] < extent}

    @functools.cached_property
    def nests(self) -> list[Nest]:
        return self._nested(list(self.stages), self.sliced)

    def _nested(self, numbers: list[int], labels: set[str]) -> list[Nest]:
        """These stages, which all feed the last, in loops over these labels."""
        if not labels:
            return [Nest(number) for number in numbers]
        nests, waiting = [], dict[int, list[int]]()
        for number in numbers:
            terms, result = (stage := self.stages[number]).contraction
            own = sorted([number, *[x for i in stage.inputs for x in waiting.pop(i, ())]])
            if number != numbers[-1] and labels.intersection(result):
                waiting[number] = own
            elif label := next((x for x in result + "".join(terms) if x in labels), ""):
                nests.append(Nest(number, label, self._nested(own, labels - {label})))
            else:
                nests.append(Nest(number))
        return nests

    def nbytes(self, number: int) -> int:
        return round_up(self.forms[number].nbytes(self.tile), SCRATCH_ALIGNMENT)

    def _lives(self, nests: Sequence[Nest], start: int) -> Iterator[tuple[int, range]]:
        """For each intermediate, the places in the order of stages at which it is needed."""
        born = dict[int, int]()
        for nest in nests:
            inside = [nest.number]
            if nest.body:
                yield from self._lives(nest.body, start)
                inside = [number for number, _ in nest.walk()]
            born[nest.number], start = start, start + len(inside)
            read = [i for number in inside for i in self.stages[number].inputs]
            yield from ((i, range(born[i], start)) for i in read if i in born)

    @functools.cached_property
    def offsets(self) -> dict[int, int]:
        """Of the intermediates in scratch. The largest are placed first, as low as they fit."""
        lives, offsets = dict(self._lives(self.nests, 0)), dict[int, int]()
        sizes = {number: self.nbytes(number) for number in lives}
        for number in sorted(lives, key=sizes.__getitem__, reverse=True):
            life, start = lives[number], 0
            for other in sorted(offsets, key=offsets.__getitem__):
                is_live = lives[other].start < life.stop and life.start < lives[other].stop
                if is_live and offsets[other] < start + sizes[number]:
                    start = max(start, offsets[other] + sizes[other])
            offsets[number] = start
        return offsets

    def _adds_slices(self, stage: Stage) -> bool:
        terms, result = stage.contraction
        return any(x not in result and x in "".join(terms) for x in self.sliced)

    @functools.cached_property
    def _others(self) -> list[int]:
        """The bytes of each copy, and of each sum that its result's type is too narrow for."""
        sums = [
            Form(stage.contraction.result, sum_type(stage).nbytes(1))
            for stage in self.stages.values()
            if self._adds_slices(stage) and sum_type(stage).name != stage.dtype
        ]
        return [form.nbytes(self.tile) for form in (*self.copies, *sums)]

    @functools.cached_property
    def size(self) -> int:
        """The bytes of scratch."""
        ends = [offset + self.nbytes(number) for number, offset in self.offsets.items()]
        return max(ends, default=0) + sum([round_up(n, SCRATCH_ALIGNMENT) for n in self._others])

    @property
    def _total(self) -> int:
        """Of all the buffers. Unlike `size`, it falls when any one of them shrinks."""
        intermediates = [self.forms[number].nbytes(self.tile) for number in list(self.stages)[:-1]]
        return sum(intermediates + self._others)

    def _count(self, labels: str, loops: str) -> float:
        """Of the elements that have these labels, over all turns of these loops."""
        turns = [ceil_div(self.extents[x], self.tile[x]) for x in loops if x not in labels]
        return math.prod(turns, start=1.0) * math.prod([self.extents[x] for x in {*labels}])

    def _traffic(self, form: Form, loops: str) -> float:
        run = form.itemsize  # the bytes that lie together in a slice
        for label in reversed(form.labels):
            run *= self.tile[label]
            if label in self.sliced:
                break
        gaps = 1 + self.machine.rates["contraction"]["gap"] / max(1, run)
        return form.itemsize * self._count(form.labels, loops) * gaps

    def _stage_time(self, number: int, loops: str) -> float:
        stage, machine, dtype = (
            self.stages[number],
            self.machine,
            BY_NAME[self.stages[number].dtype],
        )
        arrays = [*stage.inputs, number, *[number] * self._adds_slices(stage)]
        memory = sum([self._traffic(self.forms[i], loops) for i in arrays]) / machine.bandwidth
        copying = sum([2 * self._traffic(form, loops) for form in self.copies]) / machine.bandwidth
        speed = machine.double_speed if stage.compute == "f64" else machine.speed
        work = self._count("".join(stage.contraction.terms), loops) * (
            4 if dtype.kind == "complex" else 1
        )
        arithmetic = work / (rates_for(dtype, stage.compute, machine)["rate"] * speed)
        launches = self._count("", loops) * max(1, len(self.copies))
        return launches * machine.launch + copying + bound(2, arithmetic, memory)

    @functools.cached_property
    def time(self) -> float:
        """As if every stage were one product at its roofline. It only ranks slicings."""
        return sum([self._stage_time(*x) for nest in self.nests for x in nest.walk()])

    def _halved(self, label: str) -> "Slicing":
        return replace(self, tile=self.tile | {label: _half(self.extents[label], self.tile[label])})

    def _next(self) -> "Slicing | None":
        """With that label halved which saves the most scratch for the time that it adds."""
        total, halved = self._total, [self._halved(x) for x, n in self.tile.items() if n > 1]
        return min(
            [x for x in halved if x._total < total],
            key=lambda x: math.log(x.time / self.time) / math.log(total / x._total),
            default=None,
        )

    def within(self, room: int, is_limit: bool) -> "Slicing":
        """Sliced until its scratch fits, or as far as it can be.

        Unless `room` is the caller's limit, it stops short of repeating the work many times.
        """
        if is_limit and self.size > room:
            room -= room // 4  # for what the steps themselves need
        found = self
        while found.size > room and (smaller := found._next()):
            if not is_limit and smaller.time > _SLOWEST * self.time:
                break
            found = smaller
        return found
