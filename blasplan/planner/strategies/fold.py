"""`fold`: batch axes that only one operand has become more rows, or more columns.

The other operand is then read once instead of once for each, and thin matrices fill their tiles.
"""

import math
from collections.abc import Iterator
from functools import partial

from ...core.errors import Refusal, UnsupportedError
from ...core.limits import MAX_EXTENT
from ...core.views import K, M, N, View, scratch_view, with_entry
from ...steps import passes
from ...steps.cost import uses_tensor_cores
from ...steps.steps import Step
from ..product import FREE_AXIS, Product
from ..proposal import Context, Proposal, Strategy
from ..rewriting import Rewrite, rewriting
from ..staging import defer_epilogue
from ..translate import contiguous_axis, result_matrix

_THIN = 128  # fewer rows than this leave cuBLASLt's best tiles partly empty
_OTHER = {
    role: [other + part for part in ("", "_scale", "_blocks", "_zeros")]
    for role, other in ("ab", "ba")
}


def _merge(p: Product, axis: int, free: int) -> Product | None:
    """Make batch `axis` part of `free`, if every view steps over the two as over one."""
    count, extent = p.shape[axis], p.shape[free]
    if count * extent > MAX_EXTENT:
        return None
    views = {}
    for role, view in p.views.items():
        strides = view.strides
        if view.blocks and view.blocks[free] > 1:
            return None
        if extent > 1 and strides[axis] != strides[free] * extent:
            return None
        merged = strides if extent > 1 else with_entry(strides, free, strides[axis])
        views[role] = view.restride(with_entry(merged, axis, 0), view.blocks)
    return p.over(with_entry(with_entry(p.shape, axis, 1), free, count * extent), views)


def own_axes(p: Product, role: str) -> list[int]:
    """The batch axes along which the other operand, scales and all, stays the same."""
    other, *scales = _OTHER[role]
    strides = p.views[other].strides[:M]
    if 0 not in strides or f"{other}_sum" in p.views:  # which counts it once for each matrix
        return []
    axes = [axis for axis, stride in enumerate(strides) if not stride and p.shape[axis] > 1]
    for name in scales:
        if view := p.views.get(name):
            axes = [axis for axis in axes if not view.strides[axis]]
    return axes


def folded(p: Product) -> Product:
    """`p` with every axis folded that can be without a copy."""
    if p.ragged or p.gathered:
        return p
    original = p
    for role, free in FREE_AXIS.items():
        for axis in reversed(own_axes(p, role) if p.may_cut(free) else []):
            p = _merge(p, axis, free) or p
    return p if p is original else p.coalesced().row_major()


def _in_place(p: Product) -> bool:
    return bool(
        contiguous_axis(p, "a") and contiguous_axis(p, "b") and result_matrix(p, p.views["out"])
    )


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
        complete = _in_place(q) and not (own_axes(q, "a") or own_axes(q, "b"))
        decisive = complete and not (context.machine.is_gpu and _are_few_vectors(p, q))
        cost, build, *_ = context.solve(q)
        yield Proposal(cost, build, why, "in place", decisive)
        if complete:
            return
    for role, free in FREE_AXIS.items():
        if own[role] and not p.has_sums and (context.pinned or p.shape[free] < _THIN):
            name = p.views[role].slot
            yield rewriting(
                p, partial(_gathered, role=role), context.solve, context.machine
            )._replace(
                why=f"reordering {name} and the result lets products that share an operand merge",
                variant=f"gather {'rows' if role == 'a' else 'columns'}",
            )


STRATEGY = Strategy("fold", propose, fuses_sums=True)
