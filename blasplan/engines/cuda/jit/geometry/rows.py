"""The geometries of invert.cu, add_rows.cu and weigh.cu."""

from .....core.views import ceil_div
from .....steps.passes import math_type
from .....steps.rows import AddRows, Invert, Weigh
from ..source import THREADS, Constants, Launch, access, in_role_order, launch
from .epilogue import row_accesses

_WARP = 32
_TURNS = 2  # that every thread of a block must have in a row, for the block to share it


def for_invert(step: Invert) -> Launch:
    accesses = [access(role, view, 0, 1) for role, view in step.views.items()]
    extents, numbers = [step.rows + 1], (0, step.terms)
    found = launch(
        "invert",
        step.views,
        accesses,
        [None, 0],
        extents,
        {"WARPS": _WARP, "V": 1, "LANE": 0},
        numbers=numbers,
    )
    return found._replace(block=(_WARP * _WARP,))


def for_add_rows(step: AddRows) -> Launch:
    """The terms are a third axis, along which each thread finds its own way."""
    rows, columns = step.shape
    source, order = step.views["x"], step.views["a_index"]
    views = {role: view.restride((*view.strides, 0)) for role, view in step.views.items()}
    views["x"] = source.restride((0, *source.strides[::-1]))
    views["a_index"] = order.restride((0, 0, order.strides[0]))
    width = min(8, 128 // source.dtype.bits)
    accesses, striped = row_accesses(views, 1, width, False, coarse=True)
    constants: Constants = {"Math": math_type(source.dtype), "V": width, "LANE": 0}
    constants["STRIPED"] = striped
    extents, numbers = [ceil_div(columns, width), rows], (columns, step.terms)
    return launch("add_rows", views, accesses, [1, 0, 2], extents, constants, numbers=numbers)


def for_weigh(step: Weigh) -> Launch:
    rows, columns = step.shape
    views = in_role_order(step.views)
    width = min(8, 128 // views["x"].dtype.bits)
    lanes = THREADS if columns >= _TURNS * THREADS * width else _WARP
    accesses, striped = row_accesses(views, 1, width, False, coarse=True)
    wide = math_type(views["x"].dtype, views["alpha"].dtype)
    constants: Constants = {"Math": wide, "V": width, "LANE": 0, "LANES": lanes, "STRIPED": striped}
    extents, numbers = [lanes, rows], (columns, 0)
    return launch("weigh", views, accesses, [1, 0, None], extents, constants, numbers=numbers)
