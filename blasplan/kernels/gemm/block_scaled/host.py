"""The block-scaled GEMM in NumPy."""

import numpy as np

from ....core.dtypes import F32, F64
from ....core.views import K, M, N, Shape, View, Views, ceil_div, scratch_view, with_entry
from ....operands.schemes import FP8_1x128
from ....products.product import FREE_AXIS
from ...host.memory import Array, Memory
from ...host.product import HostProduct
from ...quantize import quantize
from ..panels import Panelled
from .scales import SCALES, block_of


class _Scaled(HostProduct):
    def _operand(self, role: str, shape: Shape, views: Views, first: int) -> Array:
        values = super()._operand(role, shape, views, first)
        if not (scales := views.get(name := SCALES[role])):
            return values
        at = np.arange(first, first + shape[K]) // (block_of(views, role)[1] or first + shape[K])
        grid, plain = with_entry(shape, K, int(at[-1]) + 1), scales.restride(scales.strides)
        return np.asarray(values * super()._operand(name, grid, views | {name: plain}, 0)[..., at])


def _by_row(scales: View, shape: Shape, free: int, memory: Memory) -> Array:
    """A copy in which no rows share a scale."""
    blocks = scales.blocks or ()
    grid = tuple(map(ceil_div, scales.extents(shape), blocks))
    found = memory.load(scales.restride(scales.strides), grid, F32)
    return found.take(np.arange(shape[free]) // blocks[free], free)


def multiply(step: Panelled, memory: Memory) -> None:
    views, kept = dict(step.views), []
    shape = with_entry(step.shape, N, step.shape[N] >> step.epilogue.is_gated)
    memory = memory._replace(pointers=dict(memory.pointers))

    def view_of(x: Array) -> View:
        kept.append(np.ascontiguousarray(x))
        view = scratch_view("", F32, x.shape, range(x.ndim))
        memory.pointers[view.slot] = kept[-1].ctypes.data
        return view

    for (
        role,
        name,
    ) in SCALES.items():  # the host cuts a product into pieces without regard to blocks
        free, scales = FREE_AXIS[role[0]], views.get(name)
        if scales and scales.blocks and block_of(views, role)[0] > 1:
            copy = view_of(_by_row(scales, shape, free, memory))
            views[name] = copy._replace(blocks=with_entry(scales.blocks, free, 1))
    result = (*((1,) if step.ragged else shape[:M]), *shape[M:K], 1)
    if is_quantized := "out_blocks" in views:
        views["out"] = view_of(np.empty(result, np.float32))
    _Scaled(views, step.epilogue, F64, memory, step.gathered).run(step.shape, step.ragged)
    if is_quantized:
        axes = list(range(len(shape) - 1))
        packed = {role: step.views[role].pick(axes) for role in ("out", "out_blocks")}
        for each in quantize(result[:K], FP8_1x128, views["out"].pick(axes), packed):
            each.run(memory)
