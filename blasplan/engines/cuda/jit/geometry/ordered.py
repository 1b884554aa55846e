"""The geometry of ordered.cu."""

from .....core.limits import MAX_EXTENT
from .....core.views import ceil_div
from .....steps.ordered import TILE, Ordered
from ..source import Launch, access, in_role_order, launch
from .epilogue import constants_of, writes_mask

_ACROSS = 16  # threads, along each side of a tile
_KERNEL_AXES = {None: -1, -2: 0, -3: 1, -1: 2}  # RAGGED, for no groups and for those along N, M, K


def for_ordered(step: Ordered) -> Launch:
    """No stride or alignment makes another kernel, so none of them can change a bit."""
    views, (*batch, m, n, k) = in_role_order(step.views), step.shape
    masked = writes_mask(views, step.formula)
    width = 8 if masked else TILE // _ACROSS
    accesses = [
        access(role, view, -2, width if masked and role == "aux" else 1)
        for role, view in views.items()
    ]
    ragged = _KERNEL_AXES[step.ragged]
    batch_axes: list[int | None] = [*reversed(range(len(batch)))] or [None]
    valid = [n, m, *(reversed(batch) if batch else [1]), step.gathered or 0]
    extents = [ceil_div(n, _ACROSS * width), ceil_div(m, TILE), *valid[2:-1], 1]
    if ragged in (0, 1):  # each group may begin a new tile, and so may what is in none
        extents[ragged] += batch[0]
        extents[2] = 1
    constants = constants_of(step.formula)
    constants.update(Sum=step.sums, RAGGED=ragged, LANE=0, STRIPED=not masked)
    constants.update(ACROSS=_ACROSS, ROWS=TILE // _ACROSS, V=width)
    axes = [-2, -3, *batch_axes, None, -1]
    found = launch(
        "ordered",
        views,
        accesses,
        axes,
        extents,
        constants,
        valid=valid,
        numbers=(n, k),
        per_block=1,
    )
    return found._replace(grid=(min(found.grid[0], MAX_EXTENT),))
