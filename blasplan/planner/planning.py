"""From a `Problem` to the schedule of steps that an engine runs."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..core.errors import Refusal, UnsupportedError
from ..core.limits import MAX_UNSPLIT_K
from ..core.views import K
from ..engines import Engine
from ..kernels import mask
from ..problem.arguments import one_of
from ..problem.function import graph_of
from ..problem.problem import ZERO_ALPHA, Problem
from ..problem.roles import SUMS
from ..products.product import Product
from ..products.proposal import Proposal, Strategy
from ..products.rewriting import rewriting
from ..steps.cublaslt import Algorithm, Gemm, VettedAlgorithm
from ..steps.schedule import Builder, Leg, Pick, Route, Schedule
from ..steps.step import time_of
from .function import phases
from .lowering import Lowered, lower
from .search import Follower, Search, first_of
from .strategies import GENERAL, STRATEGIES

_MAX_ALGORITHMS = 8
_HOPELESS = 4  # times the default's estimate; the cost model is never that far out
SUM_PASSES = Leg(GENERAL.name, "sums")


class Choice(NamedTuple):
    """What it takes to get the same schedule again. The default leaves it all to the planner."""

    strategy: str | None = None
    variant: str | None = None
    algorithms: int | tuple[Algorithm | None, ...] = 0  # a rank among cuBLASLt's, or each by name
    route: Route | None = None  # every strategy on the way, and not only the one above
    workspaces: tuple[int, ...] = ()  # that the named algorithms had


def _with_mask(p: Product, solver: Search | Follower) -> Proposal:
    """cuBLASLt fuses ReLU's mask, or else it goes through bytes. Routes do not say which."""
    if not p.has_mask:
        return solver.solve(p)
    proposals = [rewriting(p, mask.in_bytes, solver.solve, solver.machine)]
    with contextlib.suppress(UnsupportedError):
        proposals.insert(0, solver.solve(p))
    return first_of(iter(sorted(proposals, key=lambda proposal: proposal.cost)))


def _proposal(lowered: Lowered, solver: Search | Follower, pin: Strategy | None) -> Proposal:
    p = lowered.product
    assert p is not None
    if pin and pin.is_one_call:
        return solver.solve(p)
    rest = _with_mask(p.without(*SUMS), solver)
    if not p.has_sums:
        return rest

    def with_passes(builder: Builder) -> None:
        builder.reasons.append((SUM_PASSES, "passes do the sums"))
        builder.attempt(rest.build)
        builder.add(*lowered.sums)

    proposals = [Proposal(rest.cost + time_of(lowered.sums, solver.machine), with_passes)]
    if p.shape[K] <= MAX_UNSPLIT_K:  # cuBLASLt adds a fused sum up in one run
        with contextlib.suppress(UnsupportedError):
            proposals.append(solver.solve(p))
    if isinstance(solver, Follower):
        return proposals[0 if solver.starts_with(SUM_PASSES) else -1]
    return first_of(iter(sorted(proposals, key=lambda proposal: proposal.cost)))


def _is_one_call(problem: Problem) -> bool:
    """Whether the caller, and not a tuner, has asked for that."""
    pin = _pin(problem)
    return pin is not None and pin.is_one_call


def _schedule(
    problem: Problem,
    solver: Search | Follower,
    pin: Strategy | None,
    pick: Pick,
    way: str | None = None,
) -> Schedule:
    """`way` may be one of those to run an epilogue function."""
    lowered = lower(problem, solver.machine, _is_one_call(problem))
    has_passes = problem.overlapped or (lowered.after and lowered.product)
    if pin and pin.is_one_call and has_passes:
        cause = f"{problem.overlapped[0]} overlaps an output" if problem.overlapped else "of a sum"
        raise UnsupportedError(Refusal.LAYOUT, f"one call is not enough, because {cause}")
    builder = Builder(pick, problem.options.max_workspace)
    builder.add(*lowered.before)
    if problem.options.epilogue:
        graph, p = graph_of(problem), lowered.product
        builder.attempt(phases.proposal_for(graph, lowered.slots, p, solver, pin, way).build)
    elif lowered.product is None:
        builder.reasons.append((Leg((pin or GENERAL).name, ""), "the result is empty"))
    else:
        builder.attempt(_proposal(lowered, solver, pin).build)
    builder.add(*lowered.after)
    return builder.finish()


def _pin(problem: Problem, name: str | None = None) -> Strategy | None:
    if (name := name or problem.options.strategy) is None:
        return None
    strategy = STRATEGIES[one_of("strategy", name, STRATEGIES)]
    return None if ZERO_ALPHA in problem.host_scalars else strategy  # no product is left to pin


def picking(engine: Engine, choice: Choice) -> Pick:
    """Takes each call's algorithm by its rank, or by name if the engine finds that one sound."""

    wanted = choice.algorithms

    def pick(gemm: Gemm, room: int, position: int) -> VettedAlgorithm:
        if isinstance(wanted, int):
            *_, kernel = itertools.islice(engine.vet(gemm, room), wanted + 1)
            return kernel
        for algorithm in filter(None, wanted[position:][:1]):
            with contextlib.suppress(UnsupportedError):
                workspace = next(iter(choice.workspaces[position:]), None)
                return engine.revive(gemm, algorithm, workspace, room)
        return next(engine.vet(gemm, room))

    return pick


def schedule(problem: Problem, engine: Engine, choice: Choice) -> Schedule:
    """The steps for a problem on its own, or UnsupportedError."""
    pin, machine = _pin(problem, choice.strategy), engine.machine
    solver = (
        Follower(machine, choice.route) if choice.route else Search(machine, pin, choice.variant)
    )
    try:
        return _schedule(problem, solver, pin, picking(engine, choice), choice.variant)
    except UnsupportedError as error:
        if pin is None:
            raise
        message = f"strategy {pin.name!r} cannot do this product: {error}; leave strategy out"
        raise UnsupportedError(error.reason, message) from None


def schedule_like(problem: Problem, engine: Engine, model: Schedule) -> Schedule:
    """The steps by the route and the algorithms of `model`, with no estimate and no heuristic."""

    def pick(gemm: Gemm, room: int, position: int) -> VettedAlgorithm:
        for chosen in model.calls[position:][:1]:
            if chosen.kernel and chosen.kernel.workspace <= room and chosen.is_model_for(gemm):
                kernel = chosen.kernel._replace(is_trusted=gemm.is_just_under(chosen))
                return engine.adapt(gemm, kernel)
        raise UnsupportedError(Refusal.NO_ALGORITHM, "its family's algorithm does not suit it")

    return _schedule(problem, Follower(engine.machine, model.route), _pin(problem), pick)


def choices(problem: Problem, engine: Engine) -> Iterator[Choice]:
    """Choices worth trying, best guess first. Some may be refused, or repeat another."""
    yield Choice()
    if problem.options.batch_invariant:  # any other would give other bits
        return
    pinned = _pin(problem)
    if problem.options.epilogue and not pinned:
        yield from (Choice(variant=way) for way in phases.WAYS)
    found: list[tuple[float, Choice]] = []
    for strategy in [pinned] if pinned else STRATEGIES.values():
        search = Search(engine.machine, strategy)
        with contextlib.suppress(UnsupportedError):
            _schedule(problem, search, strategy, picking(engine, Choice()))
            found += [
                (proposal.cost, Choice(strategy.name, variant))
                for variant, proposal in search.variants.items()
                if pinned or not proposal.untried
            ]
    found.sort(key=lambda entry: entry[0])
    bound = math.inf if pinned or not found else _HOPELESS * found[0][0] + 10
    yield from (choice for cost, choice in found if cost <= bound)
    yield from (Choice(algorithms=rank) for rank in range(1, _MAX_ALGORITHMS))
