"""The step that sums the rows which a token's experts gave."""

from dataclasses import dataclass

import numpy as np

from ...core.dtypes import I64, DType
from ...core.limits import ALIGNMENT
from ...core.views import round_up
from ..common.kernel import Kernel, sweep_text
from ..common.launch import Grid, Launch, access, arrays, launch, power_of_two, row_accesses
from ..common.source import template
from ..host.indices import gathered_rows
from ..host.memory import Memory
from ..host.pieces import cut
from ..passes import math_type

_MOST_AHEAD = 8  # terms that a thread asks for at once
_SMALL = 1 << 15  # elements of a result, up to which each has a thread of its own
_BLOCKS_PER_SM = 4  # without a bound, the assembler puts loads off to save registers


@dataclass
class SumRows(Kernel):
    """Row r of "out" is the sum of `alpha[r, j] * x[a_index[r, j]]`, in the order of j.

    "a_index" is int32, and it and the optional "alpha" have `terms` columns. "x" has `count` rows,
    at least one. An index that names none of them adds nothing, whatever its factor.
    """

    kind = "sumrows"
    terms: int
    count: int

    @property
    def _math(self) -> DType:
        return math_type(*[self.views[role].dtype for role in ("x", "alpha") if role in self.views])

    def text(self) -> str:
        return f"sum rows: {sweep_text(self.views)}, {self.terms} into each of {self.shape[0]}"

    def launch(self) -> Launch:
        (rows, columns), source, out = self.shape, self.views["x"], self.views["out"]
        # The terms, and the rows of "x", are the kernel's K.
        views = {
            role: x.restride((x.strides[0], 0, x.strides[1])) for role, x in self.views.items()
        }
        views["x"] = source.restride((0, *source.strides[::-1]))
        views["out"] = out.restride((*out.strides, 0))
        width = 8 * ALIGNMENT // source.dtype.bits
        is_small = rows * columns <= _SMALL
        if is_small or columns % width or access(source, 1, width).align < ALIGNMENT:
            width = 1
        accesses, _ = row_accesses(views, 1, width, coarse=True)
        ahead = power_of_two(self.terms, _MOST_AHEAD)
        names = arrays(views, "x", "a_index", "alpha", "out")
        call = template("sum_rows", width, ahead, self._math, *names)
        extents = [round_up(columns // width, ahead), rows]
        grid = Grid([1, 0, 2], extents, columns, self.terms, [extents[0], self.count])
        return launch("rows/sum", call, views, accesses, grid, blocks_per_sm=_BLOCKS_PER_SM)

    def run(self, memory: Memory) -> None:
        source, wide = self.views["x"], self._math
        for piece in cut(self.shape, [0]):
            views, shape = piece.views(self.views), (piece.shape[0], self.terms)
            index = np.broadcast_to(memory.load(views["a_index"], shape, I64), shape)
            alpha = memory.load(views["alpha"], shape, wide) if "alpha" in views else 1
            alpha = np.where((index >= 0) & (index < self.count), alpha, 0).astype(wide.numpy)
            total = np.zeros(piece.shape, wide.numpy)
            for rows, factors in zip(index.T, alpha.T, strict=True):
                terms = gathered_rows(source, (self.count, self.shape[1]), rows, wide, memory)
                total += factors[:, None] * terms
            memory.store(views["out"], piece.shape, total)
