"""What all mainloops share: the scheduler, the epilogue store, tensor maps and the launch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.dtypes import F64
from ...core.limits import ALIGNMENT
from ...core.views import K, M, N, Scratch, Shape, View, Views, ceil_div
from ...steps.epilogue import UP, Epilogue
from ..common.kernel import LONG_K, Fused
from ..common.launch import (
    Accesses,
    Address,
    Grid,
    Launch,
    TensorMap,
    access,
    arrays,
    launch,
    striped_accesses,
)
from ..common.source import Template, Value, struct, template
from ..quantize.scales import scale_rule
from ..reduce.launch import PARAMETER, with_parts
from .reducing import chunk_accesses, in_tiles, run_of
from .stream_k import PARTIALS, blocks_for

SWIZZLED = 128  # the bytes of a row that are permuted together
ROW_STEP = 32  # of a height that is not compiled in
_TMA_BATCH_AXES = 2
_SHORT = 40  # instructions for each element
_RAGGED = {None: "NO_GROUPS", M: "GROUPS_ALONG_M", K: "GROUPS_ALONG_K"}

Mapped = tuple[TensorMap, Address]


class Scheduler(NamedTuple):
    """See scheduler.cuh."""

    tile: tuple[int, int, int]
    split_k: int
    blocks: int  # the most that the GPU runs at once
    ragged: int | None
    gathered: int | None = None  # the rows of an operand that has indices
    raster_m: int = 0
    is_stacked: bool = False
    is_triangular: bool = False
    is_first_short: bool = False
    height: int | None = None  # that the tiles have at most, where a kernel serves several


def most_tiles(shape: Shape, tile_m: int) -> int:
    """Down groups of rows. Each group may begin a new tile, and so may what is in none."""
    return min(ceil_div(shape[M], tile_m) + shape[0], shape[M])


def suits_tma(view: View) -> bool:
    """Whether TMA can follow a view over `(*batch, M, N, K)`, given dense rows."""
    outer = view.strides[:K]
    return (
        len(view.strides) - 3 <= _TMA_BATCH_AXES
        and view.alignment(*outer) >= ALIGNMENT
        and all(0 <= view.dtype.nbytes(stride) < 1 << 40 for stride in outer)
    )


def tensor_map(view: View, shape: Shape, axis: int, length: int, box: Shape) -> Mapped:
    """Over rows of `length` elements, then `axis`, then the batch."""
    size, axes = view.dtype.nbytes(1), [axis, *reversed(range(len(shape) - 3))]
    words = ceil_div(size, 8)  # TMA has no wider elements
    spare = 1 + _TMA_BATCH_AXES - len(axes)
    extents = words * length, *[shape[a] if view.strides[a] else 1 for a in axes], *[1] * spare
    strides = *[size * view.strides[a] or ALIGNMENT for a in axes], *[ALIGNMENT] * spare
    whole = words * box[0], box[1], *[1] * _TMA_BATCH_AXES
    found = TensorMap(size // words, extents, strides, whole, size * box[0] == SWIZZLED)
    return found, (view.slot, size * view.offset)


def has_halves(step: Fused) -> bool:
    """Whether its mainloop loads the two halves of a gate. See `Product.twinned`."""
    return step.epilogue.is_gated and ("b" not in step.views or "b" + UP in step.views)


def _is_short(epilogue: Epilogue, views: Views) -> bool:
    """As a factor, a bias and an activation in float32 are."""
    if epilogue.builtin:
        is_slow = epilogue.math is F64 and epilogue.activation
        return {*epilogue.loads} <= {"alpha", "bias"} and not is_slow
    are_vectors = not any(all(views[role].strides[M:K]) for role in epilogue.loads)
    work = epilogue.instructions * len(epilogue.stores)
    return are_vectors and len(epilogue.loads) <= 2 and work <= _SHORT and not epilogue.reductions


def has_long_epilogue(step: Fused, bits: int = 16) -> bool:
    """Or one that stores anything but rows of elements with so many bits."""
    epilogue = step.epilogue
    views = step.unreduced
    stored = [views[x] for x in epilogue.stores if x in views and f"{x}_blocks" not in views]
    are_rows = all(x.dtype.bits == bits and x.strides[N] == 1 and not x.neg for x in stored)
    return not (are_rows and _is_short(epilogue, views))


def _symmetry(views: Views) -> str:
    a, b = views["a"], views["b"]
    return "HERMITIAN" if a.dtype.kind == "complex" and a.conj != b.conj else "SYMMETRIC"


def whole_loads(step: Fused) -> list[str]:
    """The arrays that an epilogue function reads, and that have an element for each result."""
    loads = [] if step.epilogue.builtin else step.epilogue.loads
    return [role for role in loads if all(step.views[role].strides[M:K])]


def _ending(step: Fused, lane: int) -> tuple[Value, list[str]]:
    """What stands for "Epilogue" in the source, and the headers that it needs."""
    views, epilogue, headers = step.views, step.epilogue, []
    ending: Value = "Epilogue"
    alternates = epilogue.is_gated and not has_halves(step)
    dense = [role.upper() for role in whole_loads(step) if views[role].strides[N] == 1]
    if dense and lane == N:
        ending = template("Prefetching", ending, alternates, *dense)
        headers.append("prefetching")
    if scales := views.get("out_blocks"):
        rule = struct("ScaleRule", **scale_rule(views["out"].dtype, scales.dtype)._asdict())
        return template("Quantizing", ending, "OUT_BLOCKS", rule), [*headers, "quantizing"]
    if epilogue.reductions:
        return in_tiles(ending, epilogue, views, lane), [*headers, "reducing"]
    if alternates:
        return template("Alternating", ending), [*headers, "alternating"]
    return ending, headers


def launch_gemm(
    step: Fused,
    name: str,
    scheduler: Scheduler,
    mainloop: Callable[[Template], Template],
    operands: Accesses,
    maps: Sequence[Mapped | None],
    shared_bytes: int,
    lane: int = N,
    bits: int = 16,
    long_k: int = LONG_K,
    staged_columns: int = 256,
    **source: Any,
) -> Launch:
    """`name` is the mainloop's folder, and `operands` say how it reads its own views. A thread's
    results lie along the axis `lane`, and usually have so many `bits`. A sum past `long_k` is
    promoted, unless that is 0.

    The kernel's axes count tiles, and their valid extents elements. A gathered operand adds a last
    axis, whose valid extent is its number of rows.
    """
    (*outer, m, n, k), views, epilogue = step.shape, step.views, step.epilogue
    (tile_m, tile_n, tile_k), split_k, blocks, ragged, gathered, raster_m, is_stacked, *_ = (
        scheduler
    )
    is_gated = has_halves(step)
    spare = max(0, _TMA_BATCH_AXES - len(outer))  # one kernel serves the usual ranks
    rest = [*[1] * spare, *[gathered or 0] * (gathered is not None)]
    down = ceil_div(m, scheduler.height or tile_m)
    extents = [down, ceil_div(n, tile_n), *reversed(outer), *[1] * len(rest)]
    if run := run_of(epilogue, views, step.shape, lane):
        extents[1] = ceil_div(n >> epilogue.is_gated, run)
    if ragged == M:
        extents[0], extents[2] = most_tiles(step.shape, tile_m), 1
    if is_stacked:
        extents[0], extents[2] = ceil_div(2 * m, tile_m), ceil_div(outer[-1], 2)
    axes, columns = (
        [M, N, *reversed(range(len(outer))), *[None] * len(rest), K],
        n >> epilogue.is_gated,
    )
    grid = Grid(axes, extents, columns, k, [m, n >> is_gated, *reversed(outer), *rest], 1)

    order = struct(
        "SchedulerConfig",
        ragged=_RAGGED[ragged],
        split_k=split_k,
        raster_m=raster_m,
        is_stacked=is_stacked,
        symmetry=_symmetry(views) if scheduler.is_triangular else "ASYMMETRIC",
        is_stream_k=PARTIALS in views,
        is_first_short=scheduler.is_first_short,
        row_step=ROW_STEP * bool(scheduler.height),
    )
    tile = struct("TileShape", m=tile_m, n=tile_n, k=tile_k, is_gated=is_gated)
    config = struct(
        "GemmConfig",
        store=struct(
            "StoreConfig",
            is_long=has_long_epilogue(step, bits),
            bits=bits,
            columns=staged_columns,
            is_grouped=bool(epilogue.grouped),
        ),
        long_k=long_k * (k > long_k * split_k),
        shared_bytes=shared_bytes,
    )
    args = PARAMETER if epilogue.reductions else "Args"
    tiles = template("Scheduler", tile, order, *arrays(views, "offsets"), args)
    if run:
        tiles = template("RunScheduler", tiles)
    if scheduler.is_triangular:
        tiles = template("TriangularScheduler", tiles, "A", "B")
    if PARTIALS in views:
        tiles = template("StreamKScheduler", tiles, *arrays(views, PARTIALS))
    ending, headers = _ending(step, lane)
    accesses = striped_accesses(views, lane, 8)
    for role, view in views.items():
        if role.removesuffix(UP) in epilogue.stores:
            accesses[role] = access(view, N, 8, coarse=True)
        elif scheduler.is_triangular:  # a mirror's results lie along the other axis
            accesses[role] = access(view)
        elif role in epilogue.loads and view.strides[lane] == 1:  # its offsets take no registers
            accesses[role] = accesses[role]._replace(mode="STRIPED")
    if epilogue.reductions:
        operands = operands | chunk_accesses(epilogue, views, lane)
    call = template("gemm", config, mainloop(tiles), ending)
    if epilogue.condition and not isinstance(views["out"].slot, Scratch):
        call = template("gemm_if", epilogue.condition.upper(), *call.args)
    source |= {"name": name, "epilogue": epilogue, "tensor_maps": len(maps)}
    source["more_headers"] = tuple([f"gemm/{header}" for header in headers])
    found = launch(f"gemm/{name}/mainloop", call, views, accesses | operands, grid, **source)
    if epilogue.reductions:
        found = with_parts(found, epilogue, views, run or 0)
    count = blocks_for(found.grid, blocks) if PARTIALS in views else min(found.grid, blocks)
    return found._replace(
        grid=found.grid * split_k if split_k > 1 else count,
        shared_bytes=shared_bytes,
        cluster=split_k,
        tensor_maps=maps,
    )
