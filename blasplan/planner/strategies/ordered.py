"""`ordered`: a plain kernel of our own, for what cuBLASLt cannot be told: groups that only the
device knows, and sums in one fixed order. It takes every type and every layout."""

from collections.abc import Iterator

from ...core.dtypes import I32
from ...core.errors import Refusal, UnsupportedError
from ...core.views import K
from ...steps.ordered import Ordered
from ...steps.steps import time_of
from ..product import Product
from ..proposal import Context, Proposal, Strategy


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if p.formula.gated:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs the gate taken off first")
    if not (p.ragged or p.batch_invariant or context.pinned):
        return
    views = p.views if p.shape[K] else p.without("a", "b").views
    sums = I32 if p.compute == "i32" else p.formula.math
    step = Ordered(p.shape, views, p.formula, sums, p.ragged, p.gathered, p.batch_invariant)
    why = "it finds its groups on the device" if p.ragged else "each sum has one fixed order"
    yield Proposal(time_of([step], context.machine), lambda builder: builder.add(step), why)


STRATEGY = Strategy("ordered", propose, irregular="only", is_general=True)
