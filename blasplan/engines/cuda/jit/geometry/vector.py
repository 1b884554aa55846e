"""The geometry of vector.cu."""

from .....core.limits import ALIGNMENT
from .....core.views import K, M, N, ceil_div
from .....steps.vector import ROWS, Vector
from ..source import Launch, access, in_role_order, launch
from . import epilogue, format


def for_vector(step: Vector) -> Launch:
    *outer, _, n, k = step.shape
    views, gated = in_role_order(step.views), step.formula.gated
    accesses = [
        format.in_pieces(role, view, ALIGNMENT)
        if role in ("a", "codes")
        else access(role, view, N, 1)
        for role, view in views.items()
    ]
    constants = epilogue.constants_of(step.formula) | format.constants_of(step.format, views, k)
    constants.update(V=1, LANE=1, GATED=gated)
    constants.update({name.upper(): x for name, x in step.team._asdict().items()})
    axes = [M, N, *reversed(range(len(outer))), K]
    extents = [1, ceil_div(n, ROWS), *reversed(outer)]
    numbers = n // 2 if gated else n, k
    started = launch(
        "vector", views, accesses, axes, extents, constants, numbers=numbers, per_block=1
    )
    return started._replace(block=(32 * step.team.warps,))
