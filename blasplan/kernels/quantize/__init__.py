"""Quantizing an array: a pass for its peak if need be, and a step for each shape of block."""

from ...core.dtypes import F32, F64
from ...core.views import Shape, View, Views, coalesce, scratch_view, split, with_entry
from ...operands.schemes import QuantScheme
from ...steps.epilogue import Epilogue
from ...steps.expressions import ACCUMULATOR, Expr
from .. import passes
from ..common.kernel import Kernel
from .step import Quantize


def quantize(shape: Shape, scheme: QuantScheme, source: View, packed: Views) -> list[Kernel]:
    """Write `source` to the views of a quantized "out". Blocks lie along the last two axes."""
    views = {"x": source, "out": packed["out"], "scale": packed["out_blocks"]}
    if len(shape) == 1:
        shape, views = (1, *shape), {role: view.with_first_axis() for role, view in views.items()}
    rank = len(shape)
    rows, columns = scheme.block_dims(shape)[-2:]
    steps: list[Kernel] = []
    whole_matrices = scheme.block is None or scheme.block == (None, None)
    if whole_matrices or scheme.global_scale:
        # Too large for one group of threads, so the peak is found first.
        each = range(0 if scheme.block is None or scheme.global_scale else rank - 2)
        wide = F64 if source.dtype is F64 else F32
        views["peak"] = peak = scratch_view("largest magnitude", wide, shape, each)
        steps.append(passes.clear(shape, peak))
        measure = Epilogue(wide, (Expr("amax", ACCUMULATOR, True),))
        steps.append(passes.sweep("measure", shape, {"x": views["x"], "amax": peak}, measure))
    if whole_matrices:
        rows = 1
    if scheme.global_scale:
        views["global"] = packed["out_global"].restride((0,) * rank)

    for band, banded in split(shape, views, rank - 2, rows):
        for piece, parts in split(band, banded, rank, columns):
            parts["out"] = parts["out"].restride(
                with_entry(
                    parts["out"].strides, -1, 1 if views["out"].blocks else views["out"].strides[-1]
                )
            )
            axes = [*range(rank - 1), rank, rank - 1, rank + 1]
            parts = {role: view.pick(axes) for role, view in parts.items()}
            piece, parts = coalesce(tuple(piece[axis] for axis in axes), parts, 2, "x")
            steps.append(Quantize(piece, parts, scheme.store == "halves"))
    return steps
