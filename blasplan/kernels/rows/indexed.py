"""The steps that follow "a_index": gathering rows, and adding up the rows that have one index."""

from dataclasses import dataclass

import numpy as np

from ...core.views import Shape, Views, ceil_div
from ...steps.machine import Machine
from ..common.kernel import Kernel, memory_time, sweep_text
from ..common.launch import Grid, Launch, arrays, launch, row_accesses
from ..common.source import template
from ..host.indices import gathered_rows, integers
from ..host.memory import Memory
from ..host.pieces import cut
from ..passes import math_type


def _along_rows(name: str, shape: Shape, views: Views, count: int, *roles: str) -> Launch:
    """The `count` rows of "x" are the kernel's K, along which each thread finds its own way."""
    (rows, columns), source = shape, views["x"]
    views = {role: view.restride((*view.strides, 0)[:3]) for role, view in views.items()}
    views["x"] = source.restride((0, *source.strides[::-1]))
    width = min(8, 128 // source.dtype.bits)
    accesses, striped = row_accesses(views, 1, width, coarse=True)
    call = template(name, width, striped, math_type(source.dtype), *arrays(views, "x", *roles))
    grid = Grid([1, 0, 2], [ceil_div(columns, width), rows], columns, count)
    return launch("rows/indexed", call, views, accesses, grid)


@dataclass
class Gather(Kernel):
    """Copy to "out" the rows of "x" that "a_index" names. Any other index gives zeros."""

    kind = "gather"
    gathered: int  # the rows of "x"

    def time(self, machine: Machine) -> float:
        size = self.views["out"].dtype.nbytes(self.shape[0] * self.shape[1])
        return memory_time(2 * size, machine, "gather_traffic")

    def text(self) -> str:
        return f"gather: {sweep_text(self.views)}, {self.shape[0]} rows of {self.gathered}"

    def launch(self) -> Launch:
        return _along_rows("gather", self.shape, self.views, self.gathered, "a_index", "out")

    def run(self, memory: Memory) -> None:
        source, wide = self.views["x"], math_type(self.views["x"].dtype)
        for piece in cut(self.shape, [0]):
            index = integers(piece.view(self.views["a_index"]), 0, piece.shape[0], memory)
            rows = gathered_rows(source, (self.gathered, self.shape[1]), index, wide, memory)
            memory.store(piece.view(self.views["out"]), piece.shape, rows)


@dataclass
class AddRows(Kernel):
    """Row r of "out" is the sum of some of the `terms` rows of "x", added in the order given.

    They are those that "a_index" names from position `offsets[r]` up to `offsets[r + 1]`. Both
    arrays come from a sort, never from a caller, so they are not checked.
    """

    kind = "addrows"
    terms: int

    def time(self, machine: Machine) -> float:
        count = (self.shape[0] + self.terms) * self.shape[1]
        return memory_time(self.views["out"].dtype.nbytes(count), machine)

    def text(self) -> str:
        return f"add rows: {sweep_text(self.views)}, {self.terms} into {self.shape[0]}"

    def launch(self) -> Launch:
        order = self.views["a_index"]
        views = self.views | {"a_index": order.restride((0, 0, order.strides[0]))}
        return _along_rows("add_rows", self.shape, views, self.terms, "a_index", "offsets", "out")

    def run(self, memory: Memory) -> None:
        views, (rows, columns) = self.views, self.shape
        wide = math_type(views["x"].dtype)
        order = integers(views["a_index"], 0, self.terms, memory)
        bounds = integers(views["offsets"], 0, rows + 1, memory)
        for piece in cut(self.shape, [0]):
            own = bounds[piece.start[0] :][: piece.shape[0] + 1]
            targets = np.repeat(np.arange(piece.shape[0]), np.diff(own))
            index = order[own[0] : own[-1]]
            total = np.zeros(piece.shape, wide.numpy)
            terms = gathered_rows(views["x"], (self.terms, columns), index, wide, memory)
            np.add.at(total, targets, terms)
            memory.store(piece.view(views["out"]), piece.shape, total)
