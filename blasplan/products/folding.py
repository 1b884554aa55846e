"""Making batch axes that only one operand has into more rows, or more columns."""

from ..core.limits import MAX_EXTENT
from ..core.views import M, with_entry
from .product import FREE_AXIS, Product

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
