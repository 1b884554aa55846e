"""What the kernels that end in epilogue.cuh have in common."""

from .....core.dtypes import BIT
from .....core.views import Views
from .....problem.arguments import ACTIVATIONS
from .....problem.roles import SCALARS
from .....steps.formula import Formula
from ..source import Access, Constants, access


def constants_of(formula: Formula) -> Constants:
    return {
        "Math": formula.math,
        "FACTOR": SCALARS.index(formula.factor) if formula.factor else -1,
        "ACTIVATION": ACTIVATIONS.index(formula.activation) if formula.activation else -1,
        "GRADIENT": formula.gradient,
        "HOST_OUT_SCALE": formula.host_out_scale,
        "LIMIT": formula.limit or 0,
        "FINITE_AMAX": formula.finite_amax,
    }


def writes_mask(views: Views, formula: Formula) -> bool:
    """Then each thread must own whole bytes of it."""
    return "aux" in views and views["aux"].dtype is BIT and not formula.gradient


def striped_accesses(views: Views, axis: int, width: int) -> list[Access]:
    return [access(role, view, axis, width, blocked=False) for role, view in views.items()]


def row_accesses(
    views: Views, axis: int, width: int, must_block: bool, *, coarse: bool = False
) -> tuple[list[Access], bool]:
    """A thread's elements are neighbours if that lets it store them at once. Otherwise they are
    striped across the row, so that the narrow accesses of neighbouring threads still coalesce."""
    blocked = [access(role, view, axis, width, coarse=coarse) for role, view in views.items()]
    lead = next(a for role in ("out", "x") for a in blocked if a.role == role)
    if must_block or width == 1 or lead.align >= min(16, lead.dtype.nbytes(width)):
        return blocked, False
    return striped_accesses(views, axis, width), True
