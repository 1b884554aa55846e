"""What users hold: a planned contraction."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from ..core.errors import PlanMismatchError
from ..core.views import Layout, extents_text
from ..engines import engine_for
from ..operands.libraries import ANY_DEVICE, device_name
from ..operands.tracing import tracer
from ..plan.cache import CACHE, PlanCache
from ..plan.explain import schedule_facts, schedule_lines
from ..problem.arguments import Options, byte_count
from ..problem.problem import Reading
from ..problem.roles import EINSUM_SLOTS
from ..runtime._signature import scalar_kind
from . import calls
from .compiled import Contracted, Task, Update, result_of
from .reading import Arguments, oriented, read, read_each, stages_for, unwrapped
from .stages import Request, Stage, through

_MAX_VARIANTS = 32


def _array_text(x: Layout) -> str:
    return f"{x.dtype}[{extents_text(x.shape, ',')}]"


class EinsumPlan:
    """A contraction that is ready to launch. Make one with `plan_einsum`.

    It holds no arrays, and may be called from many threads and on many streams at once.

    Attributes:
        subscripts: As they were given.
        operands: The shape and the dtype's name of each operand.
        stages: The subscripts of each stage, in the order in which they run.
    """

    def __init__(self, request: Request, whole: Task, scalars: dict[str, complex]) -> None:
        self._whole, self._device, self._scalars = whole, whole.device, scalars
        self.operands = tuple([(x.shape, x.dtype.name) for x in whole.operands])
        self._request = request._replace(out_dtype=whole.stages[-1].dtype, planned=self.operands)
        self._arrays = [name for name, _ in whole.update.arrays]
        self.subscripts = str(request.subscripts)
        self.stages = [str(stage.contraction) for stage in whole.stages]
        self._cache = PlanCache()  # so that no eviction touches it
        self._cache.resize(_MAX_VARIANTS + len(whole.stages))
        shared = functools.partial(CACHE.made, make=Contracted)
        self._routines = [self._cache.made(task, shared) for task in _tasks(whole)]
        for routine in self._routines:
            routine.program.settle()

    def __call__(
        self,
        *operands: Any,
        out: Any = None,
        c: Any = None,
        alpha: Any = None,
        beta: Any = None,
        max_workspace: int | None = None,
        stream: Any = None,
    ) -> Any:
        """Contract arrays of the planned shapes and types. Other strides are planned anew.

        Python numbers and `max_workspace` default to the planned ones.
        """
        request, arguments = self._request, calls.given(out, alpha, beta, c, stream)
        for name in self._arrays:
            if name not in arguments:
                raise PlanMismatchError(f"the plan was made with an array as {name}; pass one")
        if self._scalars:
            arguments = {**self._scalars, **arguments}
        if max_workspace is not None:
            request = Request(*request[:-1], byte_count(max_workspace))
        if traced := tracer():
            return traced.contraction(request, operands, arguments)
        return calls.contract(request, operands, arguments, self._cache)

    @property
    def steps(self) -> list[SimpleNamespace]:
        """What a call runs, in order, as plain data."""
        return [step for x in self._routines for step in schedule_facts(x.schedule, self._device)]

    @property
    def route(self) -> list[tuple[str, str]]:
        """The strategies of all its products, in order, each with the name of its variant."""
        return [(leg.strategy, leg.variant) for x in self._routines for leg in x.schedule.route]

    @property
    def workspace_size(self) -> int:
        """The most bytes of scratch that a call holds at once."""
        return max([x.workspace_size for x in self._routines])

    def explain(self) -> str:
        """What was chosen and why: the stages, the steps and what is copied."""
        lines, machine = [self._summary()], engine_for(self._device).machine
        for routine in self._routines:
            lines.append(f"stages: {'; '.join([str(x.contraction) for x in routine.task.stages])}")
            lines += schedule_lines(routine.schedule, machine)
        return "\n".join(lines)

    def _summary(self) -> str:
        result = _array_text(self._routines[-1].result)
        operands = ", ".join(map(_array_text, self._whole.operands))
        return f"{self.subscripts}: {operands} -> {result} on {device_name(self._device)}"

    def __repr__(self) -> str:
        return f"<EinsumPlan {self._summary()}>"


def _tasks(whole: Task) -> list[Task]:
    if len(whole.operands) <= len(EINSUM_SLOTS):
        return [whole]
    requests, tasks = calls.requests_by_stage(whole), []

    def add(stage: Stage, inputs: list[Layout]) -> Layout:
        request, is_last = requests[stage], stage is whole.stages[-1]
        out, update = (whole.out, whole.update) if is_last else (None, Update())
        alone = stages_for(request, inputs, out)
        tasks.append(Task(whole.device, alone, tuple(inputs), out, update, request.max_workspace))
        return result_of(stage, inputs)

    through(whole.stages, whole.operands, add)
    return tasks


def restored(
    request: Request,
    device: int,
    operands: tuple[Layout, ...],
    arrays: dict[str, Layout],
    scalars: dict[str, complex],
) -> EinsumPlan:
    """`arrays` are the other arguments. A plan is not made for the shortcut that a zero allows."""
    kinds = {name: scalar_kind(value or 1) for name, value in scalars.items()}
    reading = Reading(device, arrays, (), ("N", "N"), {}, kinds, (), Options())
    numbers = {name: value if value.imag else value.real for name, value in scalars.items()}
    return EinsumPlan(request, calls.task_of(request, operands, reading), numbers)


def plan_for(request: Request, operands: Sequence[Any], arguments: Arguments) -> EinsumPlan:
    arrays, flags = unwrapped(operands)
    each, call = read_each(arrays), read(arrays[:1], arguments)
    devices = {call.device, *[own.device for own, _ in each]} - {ANY_DEVICE}
    others = {name: x for name, x in call.reading().arrays.items() if name in arguments}
    layouts = oriented([layout for _, layout in each], flags)
    if len(arrays) <= len(EINSUM_SLOTS):
        request = request._replace(repeats=calls.repeats_in(read(arrays, {})))
    return restored(request, min(devices, default=ANY_DEVICE), layouts, others, call.scalars)
