"""The step that turns quantized storage into plain numbers."""

import math
from dataclasses import dataclass

from ...core.dtypes import E4M3, E5M2, F16, F32, F64, DType
from ...core.views import Shape, View, Views, ceil_div, coalesce
from ...operands.formats import Format
from ...operands.schemes import QuantScheme
from ...steps.machine import Machine
from ...steps.packed import as_packed, codes_alignment, packed_traffic, parts_of, segment_of
from ..common.format import in_pieces, packed_operand
from ..common.kernel import Kernel, array_text, memory_time
from ..common.launch import HUGE, Accesses, Grid, Launch, access, launch
from ..common.source import template
from ..host.decoding import decoded, whole_segments
from ..host.memory import Memory


def packed_accesses(views: Views, format: Format, length: int) -> Accesses:
    """For `Decoding` in dequantize.cuh, along rows of `length` values."""
    size = min(8, codes_alignment(views["codes"], format, length))
    return {role: in_pieces(view, size if role == "codes" else 0) for role, view in views.items()}


def decoding_type(views: Views) -> DType:
    """A wide scale may take a value out of float32's range, and the global one bring it back."""
    return F64 if "global" in views and views["scale"].dtype not in (F16, E4M3) else F32


@dataclass
class Dequantize(Kernel):
    """Write packed values over `(*batch, rows, columns)` to "out". They saturate, but for e5m2."""

    kind = "decode"
    format: Format

    def time(self, machine: Machine) -> float:
        written = self.views["out"].dtype.nbytes(math.prod(self.shape))
        return memory_time(packed_traffic(self.shape, self.views, self.format) + written, machine)

    def text(self) -> str:
        source, target = self.views["codes"].slot, array_text(self.views["out"])
        return (
            f"dequantize: {source} ({self.format.value}) -> {target}, "
            f"{math.prod(self.shape)} elements"
        )

    def launch(self) -> Launch:
        *outer, rows, columns = self.shape
        views, codes, out = self.views, self.views["codes"], self.views["out"]
        accesses = packed_accesses(views, self.format, columns)
        accesses["out"] = access(out, -1, 8, coarse=math.prod(self.shape) < HUGE)
        axes: list[int | None] = [-1, -2, *(reversed(range(len(outer))) if outer else [None]), None]
        extents = [ceil_div(columns, 8), rows, *(reversed(outer) if outer else [1])]
        # To transpose, neighbouring threads follow the source.
        if lane := codes.strides[-2] == 1 and columns > 1:
            axes[:2], extents[:2] = axes[1::-1], extents[1::-1]
        saturates = out.dtype is not F64 and self.format.value is not E5M2
        call = template(
            "dequantize",
            int(lane),
            out.dtype.largest * saturates,
            F64 if out.dtype is F64 else decoding_type(views),
            packed_operand(self.format, views, columns),
            "OUT",
        )
        grid = Grid(axes, extents, columns)
        return launch("dequantize/dequantize", call, views, accesses, grid)

    def run(self, memory: Memory) -> None:
        out = self.views["out"]
        for piece in whole_segments(self.shape, segment_of(self.views["codes"])):
            y = decoded(piece, self.views, self.format, out.dtype, memory)
            memory.store(piece.view(out), piece.shape, y)


def dequantize(
    shape: Shape, scheme: QuantScheme, views: Views, name: str, target: View
) -> Dequantize:
    """Write operand `name`, whose views are among `views`, to `target` as plain numbers."""
    own = {role: views[role] for role in parts_of(name) if role in views}
    views = as_packed(scheme.format, own, name) | {"out": target}
    if len(shape) == 1:
        shape, views = (1, *shape), {role: view.with_first_axis() for role, view in views.items()}
    return Dequantize(*coalesce(shape, views, 2, "out"), scheme.format)
