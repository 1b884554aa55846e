"""What a product would cost on a machine, by the cost model alone.

No kernel is compiled and cuBLASLt is not asked, so the machine need not be this one.
"""

from ..engines.host import HostEngine
from ..planner import planning
from ..planner.planning import Choice
from ..problem.problem import Problem
from ..steps.machine import Machine
from ..steps.step import Step, time_of


class ModelEngine(HostEngine):
    def __init__(self, machine: Machine) -> None:
        self.machine = machine


def likely_steps(problem: Problem, machine: Machine, choice: Choice | None = None) -> list[Step]:
    """Those of the plan, unless the machine's cuBLASLt turns one of them down."""
    return list(planning.schedule(problem, ModelEngine(machine), choice or Choice()).steps)


def estimate(problem: Problem, machine: Machine, choice: Choice | None = None) -> float:
    """In microseconds."""
    return time_of(likely_steps(problem, machine, choice), machine)
