"""All the stages of a contraction as one program, with its intermediates in scratch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..core.dtypes import BY_NAME
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_BYTES
from ..core.views import Layout, View, contiguous_strides, scratch_view
from ..engines import Engine, engine_for
from ..kernels import passes
from ..planner.lowering import view_of
from ..planner.planning import Choice, picking
from ..problem.problem import ZERO_ALPHA
from ..problem.roles import EINSUM_SLOTS
from ..runtime._call import Routine
from ..steps.machine import Machine
from ..steps.schedule import Builder, Schedule, scratch_of
from .scheduling import Slice, add_stages
from .stages import Pairs, Stage, through, whole_of
from .sweeps import cleared
from .target import Target


class _Input(str):
    """An operand's slot, which `explain` shows by the operand's position."""

    position: int

    def __str__(self) -> str:
        return f"input {self.position}"


class Update(NamedTuple):
    """What a call has of alpha, beta and c."""

    arrays: tuple[tuple[str, Layout], ...] = ()
    numbers: frozenset[str] = frozenset()  # the names of the Python numbers, and perhaps ZERO_ALPHA


class Task(NamedTuple):
    """Everything that the program depends on."""

    device: int
    stages: tuple[Stage, ...]
    operands: tuple[Layout, ...]  # with their wrappers applied
    out: Layout | None = None  # if it is the caller's
    update: Update = Update()
    max_workspace: int | None = None
    is_overlapped: bool = False  # `out` shares memory with an input, other than by being `c`
    grams: Pairs = ()  # the inputs of each stage that is a Gram product
    slots: tuple[str, ...] = EINSUM_SLOTS  # in which the program finds the operands


def dense_layout(shape: Sequence[int], dtype: str) -> Layout:
    return Layout(BY_NAME[dtype], tuple(shape), contiguous_strides(tuple(shape)))


def result_of(stage: Stage, inputs: Sequence[Layout]) -> Layout:
    layout = dense_layout(stage.contraction.result_shape([x.shape for x in inputs]), stage.dtype)
    if (size := layout.dtype.nbytes(math.prod(layout.shape))) > MAX_BYTES:
        raise UnsupportedError(
            Refusal.LIMIT, f"{stage.contraction} gives {size:.3g} bytes; the limit is {MAX_BYTES}"
        )
    return layout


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


def _whole(task: Task, out: View) -> Slice:
    terms, result = whole = whole_of(task.stages)
    extents = whole.extents([x.shape for x in task.operands])

    def spread(view: View, term: str) -> View:
        """The view's last axes have the last of these labels."""
        strides = dict.fromkeys(extents, 0)
        for label, stride in zip(reversed(term), reversed(view.strides), strict=False):
            strides[label] += stride
        return view.restride(tuple(strides.values()))

    arrays = {}
    for position, layout in enumerate(task.operands):
        slot = _Input(task.slots[position])
        slot.position = position
        arrays[position] = spread(view_of(slot, layout), terms[position])
    loads = {name: spread(view_of(name, layout), result) for name, layout in task.update.arrays}
    target = Target(spread(out, result), loads, "alpha" in task.update.numbers)
    return Slice(extents, arrays, target, task.grams, "beta" in task.update.numbers)


def _add(task: Task, out: Layout, machine: Machine, builder: Builder) -> None:
    view, after = view_of("out", out), []
    if task.is_overlapped:
        staged = scratch_view("result", out.dtype, out.shape, range(len(out.shape)))
        view, after = staged, [passes.copy(out.shape, staged, view)]
    builder.reserve(scratch_of(after))
    whole = _whole(task, view)
    if 0 in whole.shape or ZERO_ALPHA in task.update.numbers:
        builder.add(cleared(whole.shape, whole.target))
    else:
        add_stages(task.stages, whole, machine, builder)
    builder.add(*after)


def schedule_of(task: Task, engine: Engine) -> tuple[Schedule, Layout]:
    """The steps and the layout of a new result. Call this while the engine is planning."""
    builder = Builder(picking(engine, Choice()), task.max_workspace)
    result = through(task.stages, task.operands, result_of)
    if 0 not in result.shape:
        _add(task, task.out or result, engine.machine, builder)
    return builder.finish(), result


class Contracted(Routine):
    """A task, planned and loaded."""

    def __init__(self, task: Task) -> None:
        self.task, engine = task, engine_for(task.device)
        with engine.planning():
            self.schedule, self.result = schedule_of(task, engine)
            program = engine.load(self.schedule)
        super().__init__(
            program, self.result.shape, self.result.dtype.name, self.schedule.workspace_size
        )
