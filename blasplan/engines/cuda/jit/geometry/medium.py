"""The geometry of medium.cu."""

from typing import get_args

from .....core.limits import ALIGNMENT
from .....core.views import K, M, N, ceil_div
from .....steps.medium import REGISTERS, Medium, Multiply
from ..source import Constants, Launch, access, in_role_order, launch
from .epilogue import constants_of

_STRIPES = 4  # the rows that a thread finishes at a time, where they are not aligned
_BATCH_AXES = 2  # one kernel serves up to so many


def for_medium(step: Medium) -> Launch:
    *batch, m, n, k = step.shape
    views, tile = in_role_order(step.views), step.tile
    in_rows, piece = step.has_aligned_rows, ALIGNMENT // views["out"].dtype.nbytes(1)
    axis, width = (N, min(8, piece)) if in_rows else (M, _STRIPES)
    accesses = [
        access(role, view, K, 1)
        if role in ("a", "b")
        else access(role, view, axis, width, blocked=in_rows, coarse=True)
        for role, view in views.items()
    ]
    rows, columns = tile.held(step.formula.math)
    constants: Constants = constants_of(step.formula)
    constants.update(V=width, LANE=in_rows, MULTIPLY=get_args(Multiply).index(step.multiply))
    constants.update(STEP_M=tile.m, STEP_N=tile.n, TILE_M=rows, TILE_N=columns)
    constants.update(WARPS_M=tile.warps_m, WARPS_N=tile.warps_n, TEAMS=tile.teams)
    constants.update(DEPTH=tile.depth, STAGES=tile.stages, FLAT=step.is_flat)
    threads = 32 * tile.warps * tile.teams
    constants.update(
        BLOCK=threads, RESIDENTS=max(1, min(16, REGISTERS // (threads * step.registers)))
    )
    constants.update(SUMS_PITCH=step.sums_pitch, SHARED_BYTES=step.shared_bytes)
    for role, panel in zip("AB", step.panels, strict=True):
        constants |= {f"{role}_{name.upper()}": x for name, x in panel._asdict().items()}
    spare = max(0, _BATCH_AXES - len(batch))
    outer = [*reversed(batch), *[1] * spare]
    started = launch(
        "medium",
        views,
        accesses,
        [M, N, *reversed(range(len(batch))), *[None] * spare, K],
        [ceil_div(m, tile.m), ceil_div(n, tile.n), *outer],
        constants,
        valid=[m, n, *outer],
        numbers=(n, k),
        per_block=tile.teams,
    )
    return started._replace(block=(threads,), shared_bytes=step.shared_bytes)
