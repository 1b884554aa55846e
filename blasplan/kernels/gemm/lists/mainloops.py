"""Which mainloop serves a list, and which of its entries are better off as ordinary products."""

from typing import NamedTuple

from ....core.dtypes import BF16, C64, C128, F16, F32, F64, DType
from ....core.views import K
from ....products.product import FREE_AXIS, Product
from ....steps.cublaslt import uses_tensor_cores
from ....steps.machine import Machine
from ..dense.step import Dense
from ..dense.tiles import DenseTile
from ..double.step import Double, DoubleTile
from ..launch import SWIZZLED
from ..panels import PANEL, Loading, Loadings, Panelled, loadings_of
from ..split.step import Split
from ..split.tiles import SplitTile
from .step import Listed, capacity_for

Tile = DenseTile | DoubleTile | SplitTile


class Tiling(NamedTuple):
    """What the hot path needs in order to sort a list."""

    m: int
    n: int
    k: int
    blocks: int  # the most that the GPU runs at once
    capacity: int  # of a table
    most_work: float  # an entry's tiles times its K, past which it goes alone
    launch_k: float  # the K that a tile gets through in the time that such a product adds


def tile_for(dtype: DType, compute: str, machine: Machine) -> Tile | None:
    """That of a mainloop which serves these operands, if one does."""
    if not machine.has("mma"):
        return None
    if dtype in (F16, BF16) and compute != "f64":
        return DenseTile("wgmma" if machine.has("wgmma") else "mma", PANEL, PANEL, 2)
    if dtype not in (F32, C64, F64, C128):
        return None
    may_widen = machine.has_fast_doubles and (machine.has("fp64_mma") or dtype is C64)
    if (compute == "f64" or may_widen) and dtype.kind == "complex":  # registers allow one block
        return DoubleTile(PANEL << (dtype is C128 and machine.has("wgmma")), PANEL)
    if compute == "f64" or may_widen:
        return DoubleTile(PANEL, PANEL, 2)
    return SplitTile("mma", PANEL, PANEL) if dtype is F32 else None


def _blocks(tile: Tile, machine: Machine) -> int:
    return machine.multiprocessors * (1 if isinstance(tile, SplitTile) else tile.blocks_per_sm)


def tiling_of(tile: Tile, dtype: DType, compute: str, has_c: bool, machine: Machine) -> Tiling:
    rates, k = machine.rates["list"], SWIZZLED // dtype.nbytes(1)
    is_rounded = dtype in (F32, C64) and uses_tensor_cores(dtype, compute)
    work = rates["rounded_alone" if is_rounded else "alone"] / (4 if dtype.kind == "complex" else 1)
    work *= machine.double_speed if compute == "f64" else machine.speed
    launch_k = k * rates["launch"] / rates["k_tile"]
    blocks, capacity = _blocks(tile, machine), capacity_for(has_c)
    m, n = tile.m, tile.n(dtype) if isinstance(tile, SplitTile) else tile.n
    return Tiling(m, n, k, blocks, capacity, work / (m * n), launch_k)


def _loadings(p: Product, machine: Machine) -> Loadings:
    """TMA would need a tensor map for each entry. Strided loads follow the shorter stride."""
    a, b = (
        Loading(
            "CP_ASYNC" if x.method == "TMA" else x.method,
            p.views[role].strides[FREE_AXIS[role]] < p.views[role].strides[K],
        )
        for role, x in zip("ab", loadings_of(p, machine), strict=True)
    )
    return a, b


def step_for(p: Product, tile: Tile, machine: Machine) -> Listed:
    """For a table of products that are no less regular than `p`, and have no longer K."""
    loadings = _loadings(p, machine)
    if isinstance(tile, DoubleTile) and p.inputs[1] is F32 and not loadings[1].is_mn_major:
        tile = tile._replace(blocks_per_sm=1)  # widening such a `b` takes more registers
    model: Panelled
    common = p.shape, p.views, p.epilogue, None, None, loadings, False, _blocks(tile, machine)
    if isinstance(tile, DenseTile):
        model = Dense(*common, False, tile, 1, False, tile.stages(loadings, machine))
    elif isinstance(tile, DoubleTile):
        model = Double(*common, tile, tile.stages(loadings, machine))
    else:
        stages = tile.stages(p.inputs[0], 3, machine)
        assert stages is not None
        model = Split(*common, tile, 3, stages)
    return Listed(p.shape, p.views, p.epilogue, model)
