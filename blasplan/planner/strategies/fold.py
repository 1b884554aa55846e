"""`fold`: batch axes that only one operand has become more rows, or more columns.

The other operand is then read once instead of once for each, and thin matrices fill their tiles.
"""

import math
from collections.abc import Iterator
from functools import partial

from ...core.errors import Refusal, UnsupportedError
from ...core.views import K, M, N, View, scratch_view
from ...kernels import passes
from ...products.folding import folded, own_axes
from ...products.product import FREE_AXIS, Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, rewriting
from ...steps.cublaslt import uses_tensor_cores
from ...steps.step import Step
from ..staging import defer_epilogue
from ..translate import contiguous_axis, result_matrix

_THIN = 128  # fewer rows than this leave cuBLASLt's best tiles partly empty


def _is_complete(p: Product) -> bool:
    """Whether nothing is left to fold, and cuBLASLt needs no copy."""
    is_read = all(contiguous_axis(p, role) and not own_axes(p, role) for role in "ab")
    return is_read and result_matrix(p, p.views["out"]) is not None


def _are_few_vectors(p: Product, q: Product) -> bool:
    """Without tensor cores, a few vectors may do better by reading one cached matrix each."""
    few = 1 in p.shape[M:K] and q.batch == 1 and 1 < min(q.shape[M:K]) <= 16
    return few and not uses_tensor_cores(p.inputs[0], p.compute)


def _gathered(p: Product, role: str) -> Rewrite:
    """Copy one operand, and the result, into an order in which its axes do fold."""
    free, view, own = FREE_AXIS[role], p.views[role], own_axes(p, role)
    shared = [axis for axis in range(len(p.shape) - 3) if axis not in own]
    before: list[Step] = []
    alone = p.bare(View("", p.views["out"].dtype, (0,) * len(p.shape)))
    if folded(alone).batch > math.prod([p.shape[axis] for axis in shared]):
        order = [*(axis for axis in shared if view.strides[axis]), *own, free, K]
        copy = scratch_view(f"copy of {view.slot}", p.inputs[role == "b"], p.shape, order)
        before.append(passes.copy(p.shape, view, copy))
        view = copy
    staged = p.over(p.shape, {**p.views, role: view})
    order = [*shared, *own, free, M + N - free]
    _, (core,), after = defer_epilogue(p, before, staged, order=order)
    return Rewrite(before, [folded(core)], after)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    own = {role: own_axes(p, role) for role in "ab"}
    if not (own["a"] or own["b"]):
        raise UnsupportedError(Refusal.SHAPE, "no batch axis belongs to one operand alone")
    q = folded(p)
    if q is not p:
        why = f"{p.batch // q.batch} products that share an operand become one"
        complete = context.variant == "in place" or _is_complete(q)
        decisive = complete and not (context.machine.is_gpu and _are_few_vectors(p, q))
        cost, build, *_ = context.solve(q)
        yield Proposal(cost, build, why, "in place", decisive)
        if complete:
            return
    for role, free in FREE_AXIS.items():
        variant = f"gather {'rows' if role == 'a' else 'columns'}"
        is_wanted = context.wants(variant) and (context.pinned or p.shape[free] < _THIN)
        if own[role] and is_wanted and not (p.has_sums or p.has_mask):
            name = p.views[role].slot
            yield rewriting(
                p, partial(_gathered, role=role), context.solve, context.machine
            )._replace(
                why=f"reordering {name} and the result lets products that share an operand merge",
                variant=variant,
            )


STRATEGY = Strategy("fold", propose, leads_to_cublaslt=True)
