"""What users hold: a planned contraction."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from ..core.views import Layout, extents_text
from ..engines import default_device, engine_for
from ..operands.libraries import ANY_DEVICE, device_name
from ..operands.tracing import tracer
from ..plan.cache import CACHE, PlanCache
from ..plan.explain import schedule_facts, schedule_lines
from . import calls
from .compiled import OPERAND_SLOTS, Contracted, Task, dense_layout, grams_among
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

    def __init__(
        self, request: Request, device: int, layouts: tuple[Layout, ...], out: Layout | None
    ) -> None:
        stages = calls.stages_for(request, layouts, out)
        self.operands = tuple([(x.shape, x.dtype.name) for x in layouts])
        self._request = request._replace(out_dtype=stages[-1].dtype, planned=self.operands)
        self._device, self._layouts, self._out = device, layouts, out
        self.subscripts = str(request.subscripts)
        self.stages = [str(stage.contraction) for stage in stages]
        self._cache = PlanCache()  # so that no eviction touches it
        self._cache.resize(_MAX_VARIANTS + len(stages))
        shared = functools.partial(CACHE.made, make=Contracted)
        self._routines = [self._cache.made(task, shared) for task in self._tasks(stages)]

    def _tasks(self, stages: tuple[Stage, ...]) -> list[Task]:
        if len(self._layouts) <= len(OPERAND_SLOTS):
            grams = grams_among(self._request.repeats, stages, self._layouts)
            return [Task(self._device, stages, self._layouts, self._out, grams=grams)]
        tasks = []

        def add(stage: Stage, inputs: list[Layout]) -> Layout:
            out = self._out if stage is stages[-1] else None
            alone = calls.stages_for(stage.request, inputs, out)
            tasks.append(Task(self._device, alone, tuple(inputs), out))
            shape = stage.contraction.result_shape([x.shape for x in inputs])
            return dense_layout(shape, stage.dtype)

        through(stages, self._layouts, add)
        return tasks

    def __call__(self, *operands: Any, out: Any = None, stream: Any = None) -> Any:
        """Contract arrays of the planned shapes and types. Other strides are planned anew."""
        arguments = calls.given(out, stream)
        if traced := tracer():
            return traced.contraction(self._request, operands, arguments)
        return calls.contract(self._request, operands, arguments, self._cache)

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
        operands = ", ".join(map(_array_text, self._layouts))
        return f"{self.subscripts}: {operands} -> {result} on {device_name(self._device)}"

    def __repr__(self) -> str:
        return f"<EinsumPlan {self._summary()}>"


def plan_for(request: Request, operands: Sequence[Any], out: Any) -> EinsumPlan:
    operands = calls.as_arrays(operands)
    each = calls.read_each(operands)
    with_out = calls.read(operands[:1], calls.given(out, None))
    devices = {with_out.device, *[call.device for call, _ in each]} - {ANY_DEVICE}
    device = devices.pop() if devices else default_device()
    layouts = tuple([layout for _, layout in each])
    if 1 < len(operands) <= len(OPERAND_SLOTS):
        request = request._replace(repeats=calls.repeats_in(calls.read(operands, {})))
    return EinsumPlan(request, device, layouts, with_out.reading().arrays.get("out"))
