"""Building and pricing those ways of a stage that may be its cheapest."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from ..core.errors import UnsupportedError
from ..core.views import M
from ..kernels.common.kernel import traffic
from ..planner.search import Search
from ..planner.strategies import STRATEGIES
from ..products.product import Product
from ..products.proposal import Proposal
from ..steps.machine import Machine
from ..steps.schedule import Builder, scratch_of
from ..steps.step import time_of
from .estimates import may_beat
from .lowering import Candidate, Way


class Priced(NamedTuple):
    proposal: Proposal
    way: Way
    name: Hashable  # its candidate's


def add_way(way: Way, core: Proposal | None, builder: Builder) -> None:
    """`core` is for its product."""
    builder.reserve(scratch_of(way.before + way.after))
    builder.add(*way.before)
    if core:
        builder.attempt(core.build)
    builder.add(*way.after)


def _scattering(p: Product, machine: Machine) -> float:
    """The time that is lost where neighbours in memory belong to different matrices."""
    apart = {role: x for role, x in p.views.items() if 1 in x.strides[:M] and any(x.strides[M:])}
    return 2 * traffic(p.shape, apart) / machine.bandwidth


def _proposal_for(way: Way, machine: Machine) -> Proposal:
    """Only the small kernel takes a weight. All that `fold` could do is a way of its own."""
    cost, core = time_of(way.before + way.after, machine), None
    if p := way.product:
        pin = STRATEGIES["small"] if "weight" in p.views else None
        core = Search(machine, pin).solve(p, without=STRATEGIES["fold"])
        cost += core.cost + _scattering(p, machine)
    return Proposal(cost, partial(add_way, way, core))


def proposals(found: Sequence[Candidate], machine: Machine) -> list[Priced]:
    """Of those that may be the cheapest, with that one first."""
    ranked, best = [], math.inf
    for time, build, name in sorted(found, key=lambda candidate: candidate.time):
        if not may_beat(time, best):
            break
        with contextlib.suppress(UnsupportedError):
            ranked.append(Priced(proposal := _proposal_for(way := build(), machine), way, name))
            best = min(best, proposal.cost)
    return sorted(ranked, key=lambda priced: priced.proposal.cost)
