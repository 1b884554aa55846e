"""The stable counting sort, which routes tokens to experts and inverts an `a_index`."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...core.dtypes import I32, I64
from ...core.views import Shape, Views, ceil_div, scratch_view
from ...steps.machine import Machine
from ..common.kernel import Kernel
from ..common.launch import Grid, Launch, arrays, launch, power_of_two, striped_accesses
from ..common.source import template
from ..host.memory import Memory

MOST_INVERTED = 1 << 17, 1 << 15  # ids and keys of an `a_index`; with more, a radix sort is faster
_BINS = 256  # of a block, one of which is for no key
_FEW = 512  # ids, for which a block has a thread for each bin and no more
_STRETCH = 4096  # ids that a block sorts sooner than it could share them with others
_CLUSTER, _MOST_STRETCHES = 8, 64


def _ranges(keys: int) -> int:
    """The ids that are no key have a bin too."""
    return ceil_div(keys + 1, _BINS - 1)


@dataclass
class Sort(Kernel):
    """Sort the ids in "x", of `(tokens, choices)` or of one axis. Those that are no key come last.

    The results are contiguous int32, whatever their views' strides, and the last two are optional:
    - "ends" has the running end of each key, after a 0 if `has_zero`;
    - "order" has the position of each sorted id, in C order, or -1 if that id is no key;
    - "tokens" has the first index of each;
    - "places" has the place of each id among the sorted ones, or -1 if it is no key.
    """

    kind = "sort"
    keys: int
    has_zero: bool
    stretches: int
    phase: Literal["COUNT", "PLACE", "BOTH"]

    def text(self) -> str:
        verb = "count" if self.phase == "COUNT" else "sort"
        return f"{verb} {self.views['x'].slot}: {math.prod(self.shape)} ids of {self.keys} keys"

    def launch(self) -> Launch:
        views, count = self.views, math.prod(self.shape)
        ids, counts, *results = arrays(views, "x", "counts", "ends", "order", "tokens", "places")
        warps = _BINS // 32 if count <= _FEW else 32
        if count <= 32:  # then the blocks have a thread for each end
            call = template("sort_few", self.has_zero, ids, *results)
        else:
            call = template("sort", warps, self.phase, self.has_zero, ids, counts, *results)
        axes = range(len(self.shape))[::-1]
        grid = Grid([*axes, None], self.shape[::-1], self.keys, self.stretches)
        made = launch("rows/sort", call, views, striped_accesses(views), grid, threads=32 * warps)
        cluster = self.stretches if self.phase == "BOTH" else 1
        return made._replace(grid=_ranges(self.keys) * self.stretches, cluster=cluster)

    def run(self, memory: Memory) -> None:
        if self.phase == "COUNT":  # NumPy has no use for the table
            return
        ids = np.broadcast_to(memory.load(self.views["x"], self.shape, I64), self.shape).ravel()
        is_key = (ids >= 0) & (ids < self.keys)
        keys = np.where(is_key, ids, self.keys)
        order = np.argsort(keys, kind="stable")
        results = {
            "ends": np.searchsorted(keys[order], np.arange(1 - self.has_zero, self.keys + 1)),
            "order": np.where(is_key[order], order, -1),
            "tokens": order // math.prod(self.shape[1:]),
            "places": np.where(is_key, np.argsort(order), -1),
        }
        for role, values in results.items():
            if role in self.views and values.size:
                memory.store(self.views[role].restride((1,)), values.shape, values)


def sort(
    shape: Shape, views: Views, keys: int, machine: Machine, *, has_zero: bool = False
) -> list[Sort]:
    """For some ids. It is one launch if a block or a cluster can take them all, and else two."""
    count, ranges = math.prod(shape), _ranges(keys)
    most = _CLUSTER if count <= 2 * _CLUSTER * _STRETCH else _MOST_STRETCHES
    stretches = (
        1 if count <= _STRETCH else power_of_two(machine.multiprocessors // ranges // 2, most)
    )
    if stretches > 1:
        views = views | {"counts": scratch_view("counts", I32, (ranges * stretches * _BINS,), [0])}
    flat = (0,) * len(shape)
    views = {role: x if role == "x" else x.restride(flat) for role, x in views.items()}
    if stretches == 1 or (stretches <= _CLUSTER and machine.has("clusters")):
        return [Sort(shape, views, keys, has_zero, stretches, "BOTH")]
    return [Sort(shape, views, keys, has_zero, stretches, phase) for phase in ("COUNT", "PLACE")]
