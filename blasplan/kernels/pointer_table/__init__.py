"""The step that writes the pointer arrays for a batch with no single stride."""

import math
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import U8
from ...core.views import extents_text
from ...steps.machine import Machine
from ..common.kernel import Kernel
from ..common.launch import Grid, Launch, launch, striped_accesses
from ..common.source import template
from ..host.memory import Memory


@dataclass
class PointerTable(Kernel):
    """Write the address of each other view at each index of `shape` to a row of "table".

    Those views are named for cuBLASLt's matrices, and come in the order of their names.
    """

    kind = "table"

    def time(self, machine: Machine) -> float:
        size = 8 * (len(self.views) - 1) * math.prod(self.shape)
        return machine.launch + size / machine.bandwidth

    def text(self) -> str:
        return f"pointer table for a batch of {extents_text(self.shape) or 1}"

    def launch(self) -> Launch:
        views, table = {}, self.views["table"]
        for role, view in self.views.items():
            size = view.dtype.nbytes(1)
            strides = tuple([stride * size for stride in view.strides])
            views[role] = view._replace(dtype=U8, strides=strides, offset=view.offset * size)
        views["table"] = table.restride((0,) * len(self.shape))
        axes = [*reversed(range(len(self.shape))), None, None]
        grid = Grid(axes, [*reversed(self.shape), 1], table.strides[0])
        call, accesses = template("pointer_table", "TABLE"), striped_accesses(views)
        return launch("pointer_table/pointer_table", call, views, accesses, grid)

    def run(self, memory: Memory) -> None:
        *views, table = self.views.values()
        shape = len(views), math.prod(self.shape)
        rows = memory.array(table.restride((*table.strides, 1)), shape)
        for row, view in zip(rows, views, strict=True):
            addresses = row.view(np.int64).reshape(self.shape)
            addresses[...] = memory.address(view)
            for i, stride in zip(np.indices(self.shape, sparse=True), view.strides, strict=True):
                addresses += i * (stride * view.dtype.nbytes(1))
