"""What users hold: a planned product, which checks its arguments and launches."""

import functools
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Unpack

from ..core.errors import PlanMismatchError, Refusal, UnsupportedError
from ..functions.traced import Traced
from ..operands.tracing import tracer
from ..planner.planning import Choice
from ..problem.arguments import CallArguments
from ..problem.describe import describe
from ..problem.function import results_of
from ..problem.matching import check_arrays, is_served_by
from ..problem.problem import Problem
from ..problem.roles import RESULTS
from ..runtime._call import Call
from ..runtime._router import Router, call_directly
from ..runtime._signature import scalar_kind
from ..runtime._table import Table
from .compiled import Compiled, compile_again, compile_default
from .explain import explain, schedule_facts, summary

_MAX_ROUTINES = 32


@call_directly
class Plan:
    """A product that is ready to launch. Make one with `plan_matmul`.

    It holds no arrays, and may be called from many threads and on many streams at once.

    Attributes:
        trans_a, trans_b: The flags of the wrappers around a and b: "N", "T", "C" or "R".
        options: The keyword arguments with which `matmul` means what a call of this plan means.
        arrays: The shape and the dtype's name of each array that a call must have, by argument.
    """

    def __init__(
        self,
        compiled: Compiled,
        has_out: bool,
        scalars: dict[str, complex],
        traced: Traced | None = None,
    ) -> None:
        compiled.program.settle()
        self._compiled, self._has_out, self._scalars = compiled, has_out, scalars
        self._traced = traced = traced and replace(traced, origin=None)
        # The same product for calls that its steps do not serve, each planned on first need.
        self._variant = functools.lru_cache(_MAX_ROUTINES)(compile_default)
        problem = compiled.problem
        self.trans_a, self.trans_b = trans = problem.a.trans, problem.b.trans
        self.options: dict[str, Any] = {
            **{name: x for name, x in problem.options._asdict().items() if "epilogue" not in name},
            "out_dtype": problem.out.dtype.name,
            **{name: value if value.imag else value.real for name, value in scalars.items()},
        }
        kinds, extras = problem.options.epilogue_args, None
        if traced:
            self.options["epilogue"] = traced
            if "array" not in kinds:  # then a call may leave them out, as it may alpha
                pairs = zip(kinds, traced.numbers, strict=False)
                extras = tuple([None if kind == "none" else x for kind, x in pairs])
                self.options["epilogue_args"] = extras
        self.arrays = {
            name: (layout.shape, layout.dtype.name)
            for name, layout in problem.arrays
            if has_out or name not in ("out", *RESULTS)
        }
        operands = {"a": problem.a, "b": problem.b}
        self._packed = {name: (x.scheme, x.dtype.name) for name, x in operands.items() if x.scheme}
        self._routines: Table[Compiled] = Table(_MAX_ROUTINES)
        self._router = Router(
            self._routines, Plan._route, trans, problem.options, scalars, traced, extras
        )

    def __call__(self, a: Any, b: Any, /, **arguments: Unpack[CallArguments]) -> Any:
        """Compute the product for arrays laid out as the planned ones were, and return it."""
        if traced := tracer():
            return traced.product(a, b, arguments, self)
        return self._router.call(a, b, arguments, self)

    @property
    def strategy(self) -> str:
        """The name of the strategy that was chosen."""
        return self._compiled.strategy

    @property
    def workspace_size(self) -> int:
        """The bytes of scratch that a call uses, and that a caller's `workspace` must have."""
        return self._compiled.workspace_size

    @property
    def route(self) -> list[tuple[str, str]]:
        """Every strategy on the way, outermost first, each with the name of its variant."""
        return [(leg.strategy, leg.variant) for leg in self._compiled.schedule.route]

    @property
    def steps(self) -> list[SimpleNamespace]:
        """What a call runs, in order, as plain data."""
        return schedule_facts(self._compiled.schedule, self._compiled.problem.device)

    def explain(self) -> str:
        """What was chosen and why: the steps, what is fused and what is copied."""
        return explain(self._compiled)

    def __repr__(self) -> str:
        return f"<Plan {summary(self._compiled.problem)}: {self.strategy}>"

    def _route(self, call: Call) -> Compiled:
        """Check a call whose signature is new, and find what runs it."""
        planned, reading = self._compiled.problem, call.reading()
        check_arrays(planned, reading, self._has_out, self._scalars.keys())
        options = planned.options._replace(epilogue_args=reading.options.epilogue_args)
        defaults = dict.fromkeys(planned.host_scalars, "one")
        defaults |= {name: scalar_kind(value) for name, value in self._scalars.items()}
        scalars = defaults | reading.scalars
        problem = describe(
            reading._replace(device=planned.device, options=options, scalars=scalars)
        )
        problem = problem._replace(shares_operands=planned.shares_operands)
        if (problem.a, problem.b, problem.out, results_of(problem)) != (
            planned.a,
            planned.b,
            planned.out,
            results_of(planned),
        ):
            raise PlanMismatchError(
                f"the call is {summary(problem)}, but the plan was made for {summary(planned)}"
            )
        compiled = self._compiled
        if not is_served_by(problem, planned):
            if call.has_workspace:
                problem = problem._replace(
                    options=options._replace(max_workspace=self.workspace_size)
                )
            try:
                compiled = self._variant(problem)
            except UnsupportedError as error:
                if not call.has_workspace or error.reason is not Refusal.WORKSPACE:
                    raise
                raise UnsupportedError(
                    error.reason,
                    "these arrays overlap, or are less aligned than was planned, so they need "
                    "more than the plan's workspace_size; plan with them, or leave workspace out",
                ) from None
        self._routines.add(call.key(), compiled)
        return compiled


def restored(
    problem: Problem,
    choice: Choice,
    has_out: bool,
    scalars: dict[str, complex],
    *,
    traced: Traced | None = None,
) -> Plan:
    """A plan that was pickled."""
    return Plan(compile_again(problem, choice), has_out, scalars, traced)
