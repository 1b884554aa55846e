"""`ordered`: our SIMT GEMM, for what cuBLASLt cannot be told: groups that only the device knows,
and sums in one fixed order. It takes every type and every layout, and needs no workspace."""

import math
from collections.abc import Iterator

from ...core.dtypes import I32, REAL
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import MAX_UNSPLIT_K
from ...core.views import K
from ...products.product import Product
from ...products.proposal import Context, Proposal, Strategy, one_step
from .step import Simt


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if p.epilogue.is_gated:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs the gate taken off first")
    views = p.views if p.shape[K] else p.without("a", "b").views
    sums = I32 if p.compute == "i32" else p.epilogue.math
    step = Simt(p.shape, views, p.epilogue, sums, p.ragged, p.gathered, p.batch_invariant)
    if p.ragged or p.batch_invariant or context.pinned:
        why = "it finds its groups on the device" if p.ragged else "each sum has one fixed order"
        yield one_step(step, context.machine)._replace(why=why)
    elif p.is_gram and not context.machine.is_gpu:
        yield one_step(step, context.machine)._replace(why="it mirrors one triangle of the result")
    elif p.shape[K] > MAX_UNSPLIT_K and context.machine.is_gpu:
        yield one_step(step, context.machine)._replace(why="it keeps the digits of a long sum")
    elif (p.views["a"].dtype in REAL) != (p.views["b"].dtype in REAL):
        # So a plan that needed no scratch for real scalars takes complex ones in its workspace.
        yield one_step(step, context.machine)._replace(cost=math.inf, why="it needs no scratch")


STRATEGY = Strategy("ordered", propose, irregular="also", is_general=True)
