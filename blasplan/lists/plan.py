"""What users hold: a planned list of products."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..core.errors import OrientationError, PlanMismatchError
from ..core.views import ceil_div
from ..engines import default_device
from ..operands.hooks import FLAGS
from ..operands.libraries import ANY_DEVICE, device_name
from ..operands.tracing import tracer
from ..plan.cache import CACHE
from ..plan.explain import schedule_facts, summary
from ..runtime._lists import Lists
from . import calls
from .overlap import check_apart

Form = tuple[int, int, str, bool]  # rows and columns as it is wrapped; its flag; if it is quantized
Types = tuple[str | None, str | None, str | None]


def _forms(lists: Lists) -> tuple[Form, ...]:
    rows = np.frombuffer(lists.forms(), np.int64).reshape(-1, 4).tolist()
    return tuple([(m, n, FLAGS[flag], bool(is_packed)) for m, n, flag, is_packed in rows])


def _form_text(form: Form) -> str:
    rows, columns, flag, is_packed = form
    return f"a {'quantized ' * is_packed}{rows} x {columns} matrix with orientation {flag!r}"


@dataclass(eq=False, repr=False)
class GroupedPlan:
    """A list of products whose kernels are loaded. Make one with `plan_grouped_matmul`.

    It holds no arrays, and may be called from many threads and on many streams at once.

    Attributes:
        forms: For `a` and `b` of each entry in turn: its rows and columns with its wrappers
            applied, their flag, and whether it is quantized.
        types: The names of the operands' type, of the results' and of that of `c`, or None.
        options: `compute`, and the numbers that were given as `alpha` and `beta`.
    """

    forms: tuple[Form, ...]
    types: Types
    options: dict[str, Any]
    _device: int
    _has_out: bool
    _steps: list[dict[str, Any]]
    _lines: list[str]

    def __call__(
        self,
        a: Any,
        b: Any,
        /,
        *,
        out: Any = None,
        c: Any = None,
        alpha: Any = None,
        beta: Any = None,
        stream: Any = None,
    ) -> list[Any]:
        """Multiply matrices of the planned shapes, types and wrappers, with any strides."""
        arguments = {**self.options, **calls.given(out, c, alpha, beta, None, stream)}
        if traced := tracer():
            return traced.grouped(a, b, arguments, self)
        return calls.multiply(a, b, arguments, self._check)

    @property
    def steps(self) -> list[SimpleNamespace]:
        """What a call runs on arrays that lie as the planned ones, in order, as plain data."""
        return [SimpleNamespace(**facts) for facts in self._steps]

    def explain(self) -> str:
        """Which entries share a launch, and which run as ordinary products."""
        return "\n".join([self._summary(), *self._lines])

    def _summary(self) -> str:
        return f"{len(self.forms) // 2} products on {device_name(self._device)}"

    def __repr__(self) -> str:
        return f"<GroupedPlan {self._summary()}>"

    @functools.cached_property
    def _packed_forms(self) -> bytes:
        rows = [(m, n, FLAGS.index(flag), is_packed) for m, n, flag, is_packed in self.forms]
        return np.array(rows, np.int64).tobytes()

    def _completed(self, operands: str | None, out: str | None, c: str | None) -> Types:
        """`out` may be left out, unless it was planned."""
        return operands, out or (None if self._has_out else self.types[1]), c

    def suits(self, forms: list[Any], *types: str | None) -> bool:
        """For a compiler, which traces this: whether it takes arrays of these forms and types."""
        return forms == list(self.forms) and self._completed(*types) == self.types

    def _check(self, lists: Lists) -> None:
        if 2 * len(lists) != len(self.forms):
            raise PlanMismatchError(
                f"the lists have {len(lists)} entries, but the plan was made for {self._summary()}"
            )
        if lists.forms() != self._packed_forms:
            pairs = enumerate(zip(_forms(lists), self.forms, strict=True))
            i, (found, planned) = next((i, pair) for i, pair in pairs if pair[0] != pair[1])
            raise (PlanMismatchError if found[2] == planned[2] else OrientationError)(
                f"entry {i // 2}: {'ab'[i % 2]} is {_form_text(found)}, but the plan was made for "
                f"{_form_text(planned)}"
            )
        if not lists:
            return
        if lists.device not in (self._device, ANY_DEVICE):
            raise PlanMismatchError(
                f"the arrays are on {device_name(lists.device)}, but the plan was made for "
                f"{device_name(self._device)}"
            )
        types = self._completed(*lists.types())
        for name, dtype, wanted in zip(("a", "out", "c"), types, self.types, strict=True):
            if dtype != wanted:
                raise PlanMismatchError(
                    f"{name} is {dtype or 'left out'}, but the plan was made for "
                    f"{wanted or 'a call without it'}"
                )


def plan_for(a: Any, b: Any, arguments: calls.Arguments) -> GroupedPlan:
    lists, shared = calls.read(a, b, arguments)
    options = {name: x for name, x in shared.items() if name == "compute"}
    if not lists:
        device = default_device()
        return GroupedPlan((), (None, None, None), options, device, False, [], [])
    (lead,) = calls.for_each([lists.lead], lambda i: lists.call(i, shared, True))
    kernels, tables, alone = calls.prepare(lists, lead)
    own = calls.for_each(alone, lambda i: CACHE.compiled(lists.call(i, shared, True)))
    for compiled in own:
        compiled.program.settle()
    if lists.out is not None and not lists.has_spec and (crowded := lists.crowded(lead)):
        check_apart(crowded)

    device = default_device() if lead.device == ANY_DEVICE else lead.device
    steps, lines = [], []
    for _, count, (schedule, _) in tables:
        assert kernels.tiling
        launches = ceil_div(count, kernels.tiling.capacity)
        (facts,) = schedule_facts(schedule, device)
        del facts.shape, facts.estimate  # which are those of one product, and not of the table
        steps += [facts] * launches
        times = "1 launch" if launches == 1 else f"{launches} launches"
        lines.append(f"  {count} of them in {times}: {schedule.steps[0].text()}")
    for i, compiled in zip(alone, own, strict=True):
        steps += schedule_facts(compiled.schedule, device)
        lines.append(f"  entry {i} alone: {summary(compiled.problem)}: {compiled.strategy}")
    options |= {name: x if x.imag else x.real for name, x in lead.scalars.items()}
    operands, out, c = lists.types()
    types, plain = (operands, kernels.dtype, c), [vars(step) for step in steps]
    return GroupedPlan(_forms(lists), types, options, device, out is not None, plain, lines)
