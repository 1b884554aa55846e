"""The step that turns plain numbers into quantized storage."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import F32, F64, I4
from ...core.views import Shape, Views, ceil_div, extents_text
from ..common.kernel import Kernel, sweep_text
from ..common.launch import HUGE, Grid, Launch, access, arrays, launch, power_of_two
from ..common.source import THREADS, struct, template
from ..host.memory import Array, Memory
from ..host.pieces import Piece, pieces
from . import scales


@dataclass
class Quantize(Kernel):
    """Turn "x" into values "out" and one "scale" for each block, which is the last two axes.

    A scale follows from the block's largest finite magnitude. "peak" holds that magnitude for
    more than a block: it gives the "global" scale if there is one, and else the scale itself.
    """

    kind = "quantize"
    halves: bool

    @property
    def _rule(self) -> scales.ScaleRule:
        return scales.scale_rule(self.views["out"].dtype, self.views["scale"].dtype)

    def text(self) -> str:
        return f"quantize: {sweep_text(self.views)}, in blocks of {extents_text(self.shape[-2:])}"

    def launch(self) -> Launch:
        *outer, rows, columns = self.shape
        views, units = self.views, ceil_div(columns, 8)
        threads, coarse = power_of_two(rows * units, THREADS), math.prod(self.shape) < HUGE
        fits = rows * units <= threads
        call = template(
            "quantize",
            struct("QuantizeConfig", threads=threads, fits=fits, in_halves=self.halves),
            struct("ScaleRule", **self._rule._asdict()),
            *arrays(views, "x", "out", "scale", "peak", "global"),
        )
        accesses = {role: access(view, -1, 8, coarse=coarse) for role, view in views.items()}
        axes = [-1, -2, *reversed(range(len(outer))), None]
        grid = Grid(axes, [units, rows, *reversed(outer)], columns)
        found = launch("quantize/quantize", call, views, accesses, grid)
        return found._replace(grid=ceil_div(math.prod(outer), THREADS // threads))

    def run(self, memory: Memory) -> None:
        for piece in pieces(self.shape, self.views["x"], 2):
            self._run_blocks(piece.shape, piece.views(self.views), memory)

    def _run_blocks(self, shape: Shape, views: Views, memory: Memory) -> None:
        """Many small blocks at once, or one large block in parts."""
        each, rule, value_type = (*shape[:-2], 1, 1), self._rule, views["out"].dtype
        real = F64 if views["x"].dtype is F64 else F32
        parts = list(pieces(shape, views["x"]))

        @functools.lru_cache(maxsize=1)
        def source(part: Piece) -> Array:
            return np.broadcast_to(memory.load(part.view(views["x"]), part.shape, real), part.shape)

        overall: Array = np.ones((), np.float32)
        if "global" in views:
            overall = scales.global_scale(memory.load(views["peak"], each, real), rule)
            memory.store(views["global"], overall.shape, overall)
        if "peak" in views and "global" not in views:
            peak = memory.load(views["peak"], each, real)
        else:
            peak = scales.signed_peak(map(source, parts))
            peak = peak if value_type is I4 else np.abs(peak)
        scale = scales.block_scales(peak, overall, views["scale"].dtype, rule)
        memory.store(views["scale"], views["scale"].extents(each), scale)

        for part in parts:
            values = scales.divided(source(part), peak, scale, overall, rule)
            np.clip(values, -abs(rule.limit), rule.top, out=values)
            if not value_type.is_fp8:  # the scale keeps a NaN that these types cannot
                values[np.isnan(values)] = 0
            if value_type.kind == "int":
                np.rint(values, out=values)
            if self.halves:
                values = values.reshape(*shape[:-1], 2, -1).swapaxes(-1, -2).reshape(shape)
            memory.store(part.view(views["out"]), part.shape, values)
