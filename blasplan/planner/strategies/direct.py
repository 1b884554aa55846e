"""`direct`: one cuBLASLt call on the caller's own memory."""

import math
from collections.abc import Iterator

from ...kernels import mask, passes
from ...products.product import Product
from ...products.proposal import Context, Proposal, Strategy
from ...steps.epilogue import Builtin
from ...steps.machine import Machine
from ...steps.schedule import Builder
from ...steps.step import time_of
from ..translate import translate


def one_call(p: Product, machine: Machine) -> Proposal:
    steps = translate(p.coalesced())
    cost = time_of(steps, machine)
    return Proposal(cost, lambda builder: builder.add(*steps), "one call does it all", "", True)


def _relu_apart(p: Product, arguments: Builtin, machine: Machine, builder: Builder) -> None:
    """ReLU and rounding commute, so it can be done in place afterwards."""
    call = p.without("aux")._replace(epilogue=arguments._replace(activation=None).epilogue())
    one_call(call, machine).build(builder)
    rest = p._replace(epilogue=Builtin(arguments.math, activation="relu").epilogue())
    out = p.views["out"]
    builder.add(mask.between(p, out) if p.has_mask else passes.finishing(rest, out))


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    machine, arguments = context.machine, p.epilogue.builtin
    fused = one_call(p, machine)
    yield fused
    if (
        arguments
        and arguments.activation == "relu"
        and not (arguments.is_gradient or arguments.limit)
    ):
        yield fused._replace(
            cost=math.nextafter(fused.cost, math.inf),  # only for when the engine refuses that
            build=lambda builder: _relu_apart(p, arguments, machine, builder),
            why="one call, and a pass for ReLU, which its kernel gets wrong for NaN",
            variant="relu apart",
        )


STRATEGY = Strategy("direct", propose, is_one_call=True, leads_to_cublaslt=True)
