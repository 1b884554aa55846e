"""`direct`: one cuBLASLt call on the caller's own memory."""

import math
from collections.abc import Iterator

from ...steps.cost import Machine
from ...steps.formula import Formula
from ...steps.schedule import Builder
from ...steps.steps import time_of
from ..product import Product
from ..proposal import Context, Proposal, Strategy
from ..translate import translate


def one_call(p: Product, machine: Machine) -> Proposal:
    steps = translate(p.coalesced())
    cost = time_of(steps, machine)
    return Proposal(cost, lambda builder: builder.add(*steps), "one call does it all", "", True)


def _relu_apart(p: Product, machine: Machine, builder: Builder) -> None:
    """ReLU and rounding commute, so it can be done in place afterwards."""
    call = p.without("aux")._replace(formula=p.formula._replace(activation=None))
    one_call(call, machine).build(builder)
    views = {role: view for role, view in p.views.items() if role in ("out", "aux")}
    rest = p._replace(views=views, formula=Formula(p.formula.math, activation="relu"))
    builder.add(rest.epilogue(views["out"]))


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    machine, formula = context.machine, p.formula
    fused = one_call(p, machine)
    yield fused
    if formula.activation == "relu" and not formula.gradient and formula.limit is None:
        yield fused._replace(
            cost=math.nextafter(fused.cost, math.inf),  # only for when the engine refuses that
            build=lambda builder: _relu_apart(p, machine, builder),
            why="one call, and a pass for ReLU, which its kernel gets wrong for NaN",
            variant="relu apart",
        )


STRATEGY = Strategy("direct", propose, is_one_call=True, fuses_sums=True)
