"""`blockwise`: scales that vary along K, applied by the tensor cores.

Hopper has this for FP8 with float32 scales on blocks of 128. Blackwell has it for MXFP8 and
NVFP4; that route has not run on the hardware, so it is taken only when pinned. cuBLASLt batches
neither, so there is one call for each matrix.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

from ...core.dtypes import E2M1, E4M3, E5M2, E8M0, F32
from ...core.errors import Refusal, UnsupportedError
from ...core.views import K, M, N, Shape, View, ceil_div, with_entry
from ...operands.schemes import MXFP8
from ...products.folding import folded
from ...products.product import FREE_AXIS, Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, rewriting
from ...steps.machine import Machine
from ...steps.step import Step
from .. import scale_layouts
from ..staging import defer_epilogue, stage_operands
from .general import looped

ROWS, SQUARES = "VEC128_32F", "BLK128x128_32F"
# Blackwell's modes, by the type of a scale and the width of a block.
TILED = {(E8M0, 32): "VEC32_UE8M0", (E4M3, 16): "VEC16_UE4M3"}
_WIDTHS = {ROWS: 128, SQUARES: 128} | {mode: width for (_, width), mode in TILED.items()}


def _mode(p: Product, role: str, machine: Machine, pinned: bool) -> str:
    values, scales, scheme = p.views[role], p.views[f"{role}_blocks"], p.schemes[role]
    assert scales.blocks is not None
    rows, width = scales.blocks[FREE_AXIS[role]], scales.blocks[K]
    if not scales.strides[K] and scheme.block and scheme.block[1] == p.shape[K]:
        width = p.shape[K]  # a single block has no stride to tell its width by
    if values.blocks:
        raise UnsupportedError(Refusal.QUANTIZED, "it needs values without scales between them")
    if f"{role}_zeros" in p.views:
        raise UnsupportedError(Refusal.QUANTIZED, "it cannot take zero points off")
    if values.dtype.is_fp8 and scales.dtype is F32 and (width == 128 or not scales.strides[K]):
        if not machine.has("block_scaling"):
            raise UnsupportedError(Refusal.DEVICE, "only Hopper scales blocks of 128")
        return SQUARES if rows == 128 else ROWS
    mode = TILED.get((scales.dtype, width))
    if mode and rows == 1 and values.dtype in ((E2M1,) if width == 16 else (E2M1, E4M3, E5M2)):
        if pinned and (machine.has("microscaling") or not machine.is_gpu):
            return mode
        raise UnsupportedError(
            Refusal.DEVICE, f"{scheme} needs Blackwell, and this strategy pinned"
        )
    raise UnsupportedError(
        Refusal.QUANTIZED, f"the tensor cores cannot apply the scales of {scheme}"
    )


def _grid(p: Product, role: str, rows: int, along: int, width: int) -> tuple[Shape, View]:
    """The scales of `role` over `(*batch, rows, blocks)`."""
    view = p.views[f"{role}_blocks"].pick([*range(len(p.shape) + M), rows, along])
    assert view.blocks is not None
    shape = (*p.shape[:M], p.shape[rows], ceil_div(p.shape[along], width))
    return shape, view.restride(view.strides, with_entry(view.blocks, -1, 1))


def _arranged(p: Product, modes: tuple[str, str], fuse: bool) -> Rewrite:
    before, staged = stage_operands(p, rows=4 if modes[0] in (ROWS, SQUARES) else 1)
    views = dict(staged.views)
    for (role, free), mode in zip(FREE_AXIS.items(), modes, strict=True):
        shape, scales = _grid(p, role, free, K, _WIDTHS[mode])
        if mode == SQUARES:
            steps, buffer = scale_layouts.by_square(shape, scales)
        else:
            arrange = scale_layouts.by_row if mode == ROWS else scale_layouts.tiled
            steps, buffer = arrange(shape, scales, staged.shape[free])
        before += steps
        views[f"{role}_blocks"] = buffer.restride((*buffer.strides, 0, 0, 0))
    staged = staged._replace(views=views, schemes={}, block_modes=modes)
    if not fuse:
        return defer_epilogue(p, before, staged)
    if staged.shape[M:K] != p.shape[M:K] or "amax" in views:
        raise UnsupportedError(Refusal.LAYOUT, "a padded product cannot be written in place")
    after: list[Step] = []
    if "out" in p.schemes:
        shape, scales = _grid(p, "out", M, N, 32)
        buffer = scale_layouts.tiled_buffer(shape, scales, p.shape[M])
        views["out_blocks"] = buffer.restride((*buffer.strides, 0, 0, 0))
        after += scale_layouts.untiled(shape, buffer, scales)
    return Rewrite(before, [staged], after)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    machine = context.machine
    if "a" not in p.schemes or "b" not in p.schemes or p.compute == "f64":
        raise UnsupportedError(Refusal.QUANTIZED, "it needs both operands to be quantized")
    if "out" not in p.schemes:
        p = folded(p)
    mode_a, mode_b = (_mode(p, role, machine, context.pinned) for role in "ab")
    if mode_a == mode_b == SQUARES:  # the one pair that cuBLASLt lacks
        mode_a = ROWS
    a, b = (p.views[role].dtype for role in "ab")
    if _WIDTHS[mode_a] != _WIDTHS[mode_b] or a is b is E5M2:
        raise UnsupportedError(Refusal.QUANTIZED, "the tensor cores cannot pair these two schemes")
    if _WIDTHS[mode_a] == 32:  # cuBLASLt has no MXFP4, but e4m3 holds every such value
        a, b = (E4M3 if dtype is E2M1 else dtype for dtype in (a, b))
    if "out" in p.schemes and (p.schemes["out"] != MXFP8 or _WIDTHS[mode_a] != 32):
        raise UnsupportedError(Refusal.QUANTIZED, "it writes only MXFP8, from MXFP8")
    p = p.with_scales(p.views)._replace(inputs=(a, b), compute="f32")
    solve = partial(looped, machine=machine, batched=False)
    for fuse in (True,) if "out" in p.schemes else (True, False):
        prepare = partial(_arranged, modes=(mode_a, mode_b), fuse=fuse)
        with contextlib.suppress(*(UnsupportedError,) if fuse else ()):
            yield rewriting(p, prepare, solve, machine)._replace(
                why="the tensor cores apply the block scales",
                variant="fused" if fuse else "pass",
                untried=mode_a in TILED.values(),
            )


STRATEGY = Strategy("blockwise", propose, quantized="operands", is_for_gpus=True)
