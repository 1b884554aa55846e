"""Racing the candidates."""

import random
import statistics
import sys
import time
import warnings
from collections.abc import Sequence
from functools import partial

from ...engines import engine_for
from ...problem.problem import Problem
from ..candidates import candidates
from ..compiled import Compiled
from ..explain import summary
from .store import Result
from .workload import Workload

_MIN_ROUNDS, _MAX_ROUNDS = 5, 40
_MIN_GAIN = 0.02
_QUIET_SECONDS = 3.0


class _Progress:
    """Says how far a run is, once it has gone on long enough for someone to wonder."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._start = problem, time.monotonic()
        self._next = _QUIET_SECONDS

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def report(self, state: str) -> None:
        if self.elapsed() >= self._next:
            self._next = self.elapsed() + _QUIET_SECONDS
            print(f"tuning {summary(self._problem)}: {state}", file=sys.stderr, flush=True)


def _noise(times: list[float]) -> float:
    """About the standard error of the median."""
    low, _, high = statistics.quantiles(times)
    return float((high - low) / len(times) ** 0.5)


def pick(times: list[list[float]]) -> int:
    """The fastest, unless its gain over the default, which is first, could be chance."""
    medians = [statistics.median(each) for each in times]
    best = medians.index(min(medians))
    margin = max(_MIN_GAIN * medians[0], 2 * (_noise(times[0]) + _noise(times[best])))
    return best if medians[0] - medians[best] > margin else 0


def _verified(
    problem: Problem, workload: Workload, progress: _Progress, seconds: float
) -> list[Compiled]:
    """The default, and those of the others that there is time for and that agree with it."""
    remaining = candidates(problem)
    field = [next(remaining)]
    expected = workload.sample(field[0])
    for compiled in remaining:
        if workload.agree(expected, workload.sample(compiled)):
            field.append(compiled)
        else:
            warnings.warn(
                f"strategy {compiled.strategy!r} disagrees with the default on {summary(problem)}, "
                "so it is left out; please report this",
                stacklevel=4,
            )
        progress.report(f"{len(field)} candidates checked")
        if progress.elapsed() > seconds:
            break
    return field


def run(problem: Problem, stream: int, budget: float, numbers: Sequence[complex] = ()) -> Result:
    engine, progress = engine_for(problem.device), _Progress(problem)
    with engine.planning(), engine.bench(stream) as bench:
        workload = Workload(problem, bench, numbers)
        field = _verified(problem, workload, progress, 0.75 * budget)
        times: list[list[float]] = [[] for _ in field]
        order, shuffler = list(range(len(field))), random.Random(0)
        for turn in range(_MAX_ROUNDS):
            if turn >= _MIN_ROUNDS and progress.elapsed() > budget:
                break
            shuffler.shuffle(order)  # so that drifting clocks favour nobody
            for i in order:
                times[i].append(bench.time(partial(workload.run, field[i])))
            progress.report(f"round {turn + 1} of {len(field)} candidates")
    best = pick(times)
    return Result(field[best], statistics.median(times[best]), statistics.median(times[0]))
