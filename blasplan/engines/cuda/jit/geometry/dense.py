"""The geometry of dense.cu."""

from .....core.limits import ALIGNMENT
from .....core.views import K, M, N, Views
from .....steps.dense import OPERAND_ROLES, PANEL, Dense, Loading
from ..source import Access, Constants, Launch, Struct, access, in_role_order
from . import epilogue, tensor

_METHODS = "mapped", "copied", "shifted", "singly"
_STRIP = 2048  # the rows whose tiles run together


def _tensor_map(step: Dense, role: str, free: int, loading: Loading) -> Struct | None:
    if loading.method != "mapped":
        return None
    inner, outer = (free, K) if loading.across else (K, free)
    return tensor.mapped(step.views[role], step.shape, outer, step.shape[inner], (PANEL, PANEL))


def _accesses(step: Dense, views: Views) -> tuple[list[Access], bool]:
    """And whether a thread's results lie along a row."""
    out, is_light = views["out"], step.is_light
    is_aligned = tensor.along_rows(step, "out").align >= min(
        ALIGNMENT, out.dtype.nbytes(tensor.WIDTH)
    )
    is_bound = is_light or out.strides[N] != 1 or epilogue.writes_mask(views, step.formula)
    in_rows = is_aligned or is_bound

    def of(role: str) -> Access:
        if role in OPERAND_ROLES:
            return access(role, views[role], K, 1)
        if in_rows and (role in ("out", "aux") or not is_light):
            return tensor.along_rows(step, role)
        return access(role, views[role], N if in_rows else M, tensor.WIDTH, blocked=False)

    return [of(role) for role in views], in_rows


def for_dense(step: Dense) -> Launch:
    views, tile, (a, b) = in_role_order(step.views), step.tile, step.loadings
    accesses, lane = _accesses(step, views)
    crew = 1 if a.method == b.method == "mapped" and step.ragged != K else 4
    # Registers are handed between fours of warps.
    loaders = max(crew, 4 * (tile.m * tile.n > 128 * 128))
    threads, size = 2 * tile.m + 32 * loaders, tile.shared_bytes(step.stages, step.loadings)
    constants: Constants = epilogue.constants_of(step.formula)
    constants.update(V=tensor.WIDTH, LANE=lane, DEPTH=PANEL, STRIP=_STRIP // tile.m)
    constants.update(STAGES=step.stages, SHARED_BYTES=size, RESIDENTS=tile.residents)
    constants.update(BLOCK=threads, CREW=crew)
    constants.update(IS_LIGHT=step.is_light, BAND_BYTES=tile.band_bytes)
    constants.update(A_METHOD=_METHODS.index(a.method), A_ACROSS=a.across)
    constants.update(B_METHOD=_METHODS.index(b.method), B_ACROSS=b.across)
    maps = _tensor_map(step, "a", M, a), _tensor_map(step, "b", N, b)
    started = tensor.launch_in_tiles(
        "dense", step, views, accesses, constants, maps, step.gathered, step.is_stacked
    )
    return started._replace(
        # Else the kernels for two layouts might round an epilogue differently.
        source=started.source._replace(may_contract=not step.batch_invariant),
        block=(threads,),
        shared_bytes=size,
    )
