"""All the stages of a contraction as one program, with its intermediates in scratch."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..core.dtypes import BY_NAME
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_BYTES
from ..core.views import Layout, Scratch, Shape, View, contiguous_strides, scratch_view
from ..engines import Engine, engine_for
from ..kernels import passes
from ..planner.lowering import view_of
from ..planner.planning import Choice, picking
from ..planner.search import first_of
from ..runtime._call import Routine
from ..steps.machine import Machine
from ..steps.schedule import Builder, Schedule
from .lowering import Way, proposals, ways
from .stages import Pairs, Stage, through

# The hot path reads arrays by a product's names for them. These are the ones that it never writes.
OPERAND_SLOTS = "a", "b", "c", "bias", "offsets", "a_index", "alpha", "beta", "out_scale"


class _Slot(str):
    """One of those, which `explain` shows under a fitting name."""

    def __str__(self) -> str:
        return f"input {OPERAND_SLOTS.index(self)}"


class Task(NamedTuple):
    """Everything that the program depends on."""

    device: int
    stages: tuple[Stage, ...]
    operands: tuple[Layout, ...]
    out: Layout | None = None  # if it is the caller's
    is_overlapped: bool = False  # an operand shares memory with it
    grams: Pairs = ()  # the inputs of each stage that is a Gram product


class Array(NamedTuple):
    shape: Shape
    view: View


def dense_layout(shape: Sequence[int], dtype: str) -> Layout:
    return Layout(BY_NAME[dtype], tuple(shape), contiguous_strides(tuple(shape)))


def grams_among(repeats: Pairs, stages: Sequence[Stage], operands: Sequence[Layout]) -> Pairs:
    """Those pairs of operands at one address that a stage multiplies as mirror images."""

    def axes(position: int, term: str, other: str) -> object:
        x = operands[position]
        moving = [axis for axis in zip(term, x.shape, x.strides, strict=True) if axis[2]]
        free = sorted([axis[1:] for axis in moving if axis[0] not in other])
        return free and (x.dtype, free, sorted([axis for axis in moving if axis[0] in other]))

    grams = []
    for stage in stages:
        if len(stage.inputs) > 1 and tuple(sorted(stage.inputs[:2])) in repeats:
            (i, j, *_), (first, second, *_) = stage.inputs, stage.contraction.terms
            if (mine := axes(i, first, second)) and mine == axes(j, second, first):
                grams.append((i, j))
    return tuple(grams)


def _sharing(found: list[Way], machine: Machine) -> list[Way]:
    """The ways of a stage that is a Gram product. The host takes one that is exactly symmetric."""
    found = [
        way._replace(product=p._replace(shares_operands=True))
        if (p := way.product) and "weight" not in p.views
        else way
        for way in found
    ]
    exact = [way for way in found if way.product and way.product.is_gram]
    return found if machine.is_gpu else exact or found


def ways_of(stage: Stage, inputs: Sequence[Array], out: Array, machine: Machine) -> list[Way]:
    extents = stage.contraction.extents([x.shape for x in inputs])
    if 0 in extents.values():
        return [Way([] if 0 in out.shape else [passes.clear(*out)], None, [])]
    labels = [label for label, extent in extents.items() if extent > 1]

    def spread(term: str, view: View) -> View:
        strides = dict.fromkeys(extents, 0)
        for label, stride in zip(term, view.strides, strict=True):
            strides[label] += stride
        return view.restride(tuple([strides[label] for label in labels]))

    terms, result = stage.contraction
    views = [spread(term, x.view) for term, x in zip(terms, inputs, strict=True)]
    shape = tuple([extents[label] for label in labels])
    return list(ways(shape, views, spread(result, out.view), stage.compute, machine))


def _add_stages(task: Task, builder: Builder, machine: Machine) -> Layout:
    """And give the layout of the result."""
    numbers = itertools.count(1)
    layouts = []

    def add(stage: Stage, inputs: list[Array]) -> Array:
        shape, number = stage.contraction.result_shape([x.shape for x in inputs]), next(numbers)
        layouts.append(layout := dense_layout(shape, stage.dtype))
        if (size := layout.dtype.nbytes(math.prod(shape))) > MAX_BYTES:
            raise UnsupportedError(
                Refusal.LIMIT,
                f"{stage.contraction} gives {size:.3g} bytes; the limit is {MAX_BYTES}",
            )
        if number == len(task.stages) and not task.is_overlapped:
            view = view_of("out", task.out or layout)
        else:
            view = scratch_view(f"result {number}", layout.dtype, shape, range(len(shape)))
            assert isinstance(view.slot, Scratch)
            builder.reserve([view.slot])
        found = ways_of(stage, inputs, Array(shape, view), machine)
        if stage.inputs[:2] in task.grams:
            found = _sharing(found, machine)
        builder.attempt(first_of(iter(proposals(found, machine))).build)
        return Array(shape, view)

    slots = map(_Slot, OPERAND_SLOTS)
    result = through(
        task.stages, [Array(x.shape, view_of(next(slots), x)) for x in task.operands], add
    )
    if task.out and task.is_overlapped:
        builder.add(passes.copy(*result, view_of("out", task.out)))
    return layouts[-1]


def schedule_of(task: Task, engine: Engine) -> tuple[Schedule, Layout]:
    """The steps and the layout of a new result. Call this while the engine is planning."""
    builder = Builder(picking(engine, Choice()), None)
    out = _add_stages(task, builder, engine.machine)
    return builder.finish(), out


class Contracted(Routine):
    """A task, planned and loaded. Its program finds the operands under `OPERAND_SLOTS`."""

    def __init__(self, task: Task) -> None:
        self.task, engine = task, engine_for(task.device)
        with engine.planning():
            self.schedule, self.result = schedule_of(task, engine)
            program = engine.load(self.schedule)
        super().__init__(
            program, self.result.shape, self.result.dtype.name, self.schedule.workspace_size
        )
