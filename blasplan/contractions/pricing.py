"""Building and pricing those ways of a stage that may be its cheapest."""

import contextlib
import math
from collections.abc import Sequence

from ..core.errors import UnsupportedError
from ..core.views import M
from ..kernels.common.kernel import traffic
from ..products.product import Product
from ..products.proposal import Proposal
from ..steps.machine import Machine
from ..steps.schedule import Builder, scratch_of
from ..steps.step import time_of
from .estimates import may_beat
from .families import by_family, searched
from .lowering import Candidate, Way
from .sweeps import WORTH_COMPILING, size_of

_BRIEF = 12  # microseconds, which is about what a call takes the host


def _scattering(p: Product, machine: Machine) -> float:
    """The time that is lost where neighbours in memory belong to different matrices."""
    apart = {role: x for role, x in p.views.items() if 1 in x.strides[:M] and any(x.strides[M:])}
    return 2 * traffic(p.shape, apart) / machine.bandwidth


def _is_brief(p: Product, time: float) -> bool:
    """A weight rules it out, as only a search can tell whether a kernel takes that."""
    if time >= _BRIEF or p.shares_operands or "weight" in p.views:
        return False
    return sum([size_of(p.shape, x) for x in p.views.values()]) < WORTH_COMPILING


def _proposal_for(way: Way, time: float, machine: Machine) -> Proposal:
    """For a brief way, the rough `time` stands as its cost."""
    p, core = way.product, None
    if p and _is_brief(p, time):
        core, cost = by_family(p, time, machine), time
    else:
        cost = time_of(way.before + way.after, machine)
        if p:
            cost += (core := searched(p, machine)).cost + _scattering(p, machine)

    def build(builder: Builder) -> None:
        builder.reserve(scratch_of(way.before + way.after))
        builder.add(*way.before)
        if core:
            builder.attempt(core.build)
        builder.add(*way.after)

    return Proposal(cost, build)


def proposals(found: Sequence[Candidate], machine: Machine) -> list[tuple[Proposal, Way]]:
    """Of those that may be the cheapest, with that one first."""
    ranked, best = [], math.inf
    for time, build in sorted(found, key=lambda candidate: candidate.time):
        if not may_beat(time, best):
            break
        with contextlib.suppress(UnsupportedError):
            ranked.append((proposal := _proposal_for(way := build(), time, machine), way))
            best = min(best, proposal.cost)
    return sorted(ranked, key=lambda pair: pair[0].cost)
