"""The step that takes a gradient back through a factor for each row."""

from dataclasses import dataclass

import numpy as np

from ...core.dtypes import I64, DType
from ..common.kernel import Kernel, sweep_text
from ..common.launch import Grid, Launch, arrays, launch, row_accesses
from ..common.source import THREADS, template
from ..host.memory import Memory
from ..host.pieces import cut
from ..passes import math_type

_TURNS = 2  # that every thread of a block must have in a row, for the block to share it


@dataclass
class Weigh(Kernel):
    """Multiply each row of "x" by its "alpha" into "out", and of "a" into "aux" if there is one.

    "dots" receives the sum of x * a over each row. "offsets" is one number, the last end of a
    ragged product: from that row on, nothing is read and all is zero.
    """

    kind = "weigh"

    @property
    def _math(self) -> DType:
        return math_type(self.views["x"].dtype, self.views["alpha"].dtype)

    def text(self) -> str:
        return f"weigh: {sweep_text(self.views)}, {self.shape[0]} rows"

    def launch(self) -> Launch:
        (rows, columns), views = self.shape, self.views
        width = min(8, 128 // views["x"].dtype.bits)
        sharers = THREADS if columns >= _TURNS * THREADS * width else 32
        accesses, striped = row_accesses(views, 1, width, coarse=True)
        names = arrays(views, "x", "a", "alpha", "offsets", "out", "aux", "dots")
        call = template("weigh", sharers, width, striped, self._math, *names)
        grid = Grid([1, 0, None], [sharers, rows], columns)
        return launch("rows/weigh", call, views, accesses, grid)

    def run(self, memory: Memory) -> None:
        last = self.views.get("offsets")
        end = memory.load(last, (1, 1), I64).item() if last else self.shape[0]
        for piece in cut(self.shape, [0]):
            shape, views = piece.shape, piece.views(self.views)
            is_owned = np.arange(shape[0])[:, None] + piece.start[0] < end
            x, a, weights = (
                np.where(is_owned, memory.load(views[role], shape, self._math), 0)
                for role in ("x", "a", "alpha")
            )
            dots = np.broadcast_to(x * a, shape).sum(1, keepdims=True)
            memory.store(views["dots"], (shape[0], 1), dots)
            memory.store(views["out"], shape, x * weights)
            if "aux" in views:
                memory.store(views["aux"], shape, a * weights)
