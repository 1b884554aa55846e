"""A problem, planned and loaded: what the cache holds and what plans share."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ..core.errors import UnsupportedError
from ..core.views import Shape
from ..engines import engine_for
from ..planner import planning
from ..planner.families import fixed_members
from ..planner.planning import Choice
from ..planner.strategies import GENERAL, STRATEGIES
from ..problem.function import results_of
from ..problem.problem import Problem
from ..runtime._call import Routine
from ..steps.schedule import Schedule

T = TypeVar("T")


def routine_fields(problem: Problem, schedule: Schedule) -> tuple[Shape, str, int, Any]:
    """Those after its program."""
    return problem.out.shape, problem.out.dtype.name, schedule.workspace_size, results_of(problem)


class Compiled(Routine):
    def __init__(self, problem: Problem, choice: Choice, schedule: Schedule) -> None:
        """Call this while the engine is planning."""
        program = engine_for(problem.device).load(schedule)
        super().__init__(program, *routine_fields(problem, schedule))
        self.problem, self.schedule = problem, schedule
        workspaces = tuple([call.kernel.workspace for call in schedule.calls if call.kernel])
        self.choice = Choice(
            choice.strategy, choice.variant, schedule.algorithms, schedule.route, workspaces
        )

    @property
    def strategy(self) -> str:
        """The pinned strategy, or else the outermost one that changes how the work is done."""
        if pinned := self.choice.strategy or self.problem.options.strategy:
            return pinned
        legs = [leg for leg in self.schedule.route if leg != planning.SUM_PASSES]
        outermost = next(s for leg in legs if not (s := STRATEGIES[leg.strategy]).adds_no_step)
        has_passes = self.problem.overlapped or self.schedule.writes_sums_last
        return (GENERAL if outermost.is_one_call and has_passes else outermost).name


def compile_problem(problem: Problem, choice: Choice) -> Compiled:
    engine = engine_for(problem.device)
    with engine.planning():
        return Compiled(problem, choice, planning.schedule(problem, engine, choice))


def compile_again(problem: Problem, choice: Choice) -> Compiled:
    """By a stored choice, or by default if this GPU or this cuBLASLt cannot do it that way."""
    try:
        return compile_problem(problem, choice)
    except UnsupportedError:
        return compile_default(problem)


def compile_alone(problem: Problem) -> Compiled:
    """The planner's choice for these very extents."""
    return compile_problem(problem, Choice())


@functools.lru_cache(maxsize=1024)
def family_model(fixed_member: Problem) -> Schedule:
    return planning.schedule(fixed_member, engine_for(fixed_member.device), Choice())


def by_family(problem: Problem, finish: Callable[[Schedule], T]) -> T | None:
    """What `finish` makes of the steps on its family's route, if that suits this member."""
    engine = engine_for(problem.device)
    with engine.planning():
        for member in fixed_members(problem):
            with suppress(UnsupportedError):
                return finish(planning.schedule_like(problem, engine, family_model(member)))
    return None


def compile_default(problem: Problem) -> Compiled:
    if problem == next(fixed_members(problem)):
        with engine_for(problem.device).planning():
            return Compiled(problem, Choice(), family_model(problem))
    found = by_family(problem, functools.partial(Compiled, problem, Choice()))
    return found or compile_alone(problem)
