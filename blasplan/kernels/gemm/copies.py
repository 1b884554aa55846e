"""Aligned copies of the operands that a mainloop would load slowly, or could not load."""

from collections.abc import Collection

from ...core.views import round_up, with_entry
from ...products.copies import closest_axis, copy_of
from ...products.product import FREE_AXIS, Product
from ...products.rewriting import Rewrite
from ...steps.machine import Machine
from ...steps.step import Step
from .. import passes
from .panels import PANEL, loadings_of


def may_copy(p: Product) -> bool:
    return not (p.ragged or p.gathered or p.has_halves_apart)


def unreadable(p: Product) -> list[str]:
    """The operands that have another type, or whose complex numbers are not aligned as a whole."""
    dtype, views = p.inputs[0], p.views
    return [x for x in "ab" if views[x].dtype is not dtype or views[x].alignment() * 8 < dtype.bits]


def worth_copying(p: Product, machine: Machine) -> Collection[str]:
    slow = [x for x, how in zip(FREE_AXIS, loadings_of(p, machine), strict=True) if how.is_slow]
    return sorted({*slow, *unreadable(p)})


def copied(p: Product, machine: Machine) -> Rewrite:
    """The copies' rows are longer than they need be, and the product keeps its extents."""
    steps: list[Step] = []
    views = dict(p.views)
    for role in worth_copying(p, machine):
        axis = closest_axis(p, role)
        shape = with_entry(p.shape, axis, round_up(p.shape[axis], PANEL))
        views[role] = copy_of(p, role, shape, axis)
        steps.append(passes.copy(shape, p.views[role], views[role], p.shape))
    return Rewrite(steps, [p.over(p.shape, views)])
