"""The steps that cut groups into spans, and that add each group's spans up again."""

import itertools
from dataclasses import dataclass

import numpy as np

from ...core.views import K, M, N, ceil_div
from ...steps.machine import Machine
from ..common.kernel import Fused, Kernel, sweep_text
from ..common.launch import Grid, Launch, launch, row_accesses, striped_accesses
from ..common.source import THREADS, template
from ..host.indices import group_bounds, integers
from ..host.memory import Memory
from ..passes.step import Pass

_WARP = 32


@dataclass
class CutGroups(Kernel):
    """Over `(groups, spans, k)`, cut each group of "offsets" into spans of `length` from its start.

    "ends" receives the spans' running ends; those that are left over are empty. "firsts" receives
    the number of each group's first span, and then that of the first which is left over. Both are
    contiguous int32. Every view has one axis.
    """

    kind = "cut"
    length: int

    def time(self, machine: Machine) -> float:
        return machine.launch

    def text(self) -> str:
        groups, spans, _ = self.shape
        source = self.views["offsets"].slot
        return f"cut {source}: {groups} groups into at most {spans} spans of {self.length}"

    def launch(self) -> Launch:
        (groups, spans, k), views = self.shape, self.views
        extents, valid = [_WARP, 1, groups + 1], [_WARP, self.length, groups]
        grid = Grid([None, None, 0, None], extents, spans, k, valid)
        call = template("cut_groups", "OFFSETS", "ENDS", "FIRSTS")
        return launch("spans/spans", call, views, striped_accesses(views), grid)

    def run(self, memory: Memory) -> None:
        groups, spans, k = self.shape
        bounds = group_bounds(self.views["offsets"], groups, k, memory)
        ends, firsts = list[int](), [0]
        for start, end in itertools.pairwise(bounds):
            ends += [min(first + self.length, end) for first in range(start, end, self.length)]
            firsts.append(len(ends))
        ends += bounds[-1:] * (spans - len(ends))
        memory.store(self.views["ends"], (spans,), np.array(ends))
        memory.store(self.views["firsts"], (groups + 1,), np.array(firsts))


@dataclass
class AddSpans(Fused):
    """Over `(groups, m, n, spans)`, the epilogue of the sum of each group's spans of "x".

    Those are the ones from `firsts[g]` up to `firsts[g + 1]`, which come from `CutGroups`, and so
    are not checked. The order of the additions depends on them and on the shape alone.
    """

    kind = "addspans"

    def text(self) -> str:
        count = f"{self.shape[K]} into {self.shape[0]}{self.epilogue_text()}"
        return f"add spans: {sweep_text(self.views)}, {count}"

    def launch(self) -> Launch:
        (groups, m, n, spans), views = self.shape, self.views
        width = 128 // views["x"].dtype.bits
        accesses, striped = row_accesses(views, N, width, coarse=True)
        parts = THREADS // _WARP if spans > 8 * groups else 1
        call = template("add_spans", width, striped, parts, "X", "FIRSTS", "Epilogue")
        grid = Grid([N, M, 0, K], [ceil_div(n, width), m, groups], n, per_block=THREADS // parts)
        return launch("spans/spans", call, views, accesses, grid, epilogue=self.epilogue)

    def run(self, memory: Memory) -> None:
        groups, m, n, _ = self.shape
        firsts = integers(self.views["firsts"], 0, groups + 1, memory).tolist()
        for group, (first, end) in enumerate(itertools.pairwise(firsts)):
            views = {role: self.views[role].skip(0, group) for role in self.epilogue.roles}
            views |= {"x": self.views["x"].skip(K, first)} if end > first else {}
            Pass((1, m, n, max(1, end - first)), views, self.epilogue, "sum").run(memory)
