"""Ragged products of 32- and 64-bit types, as graph networks have them, in device time.

The peer is a loop of `torch.mm` in a CUDA graph, which knows the groups' ends on the host.
"""

import contextlib
import itertools
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blasplan as bp

from .accuracy import check
from .ragged import uneven_ends
from .report import Outcome, summary, table
from .timing import compile_ahead, graph_clock, medians, progress, side_stream
from .workloads import BANDWIDTH, TYPES

# G, N, K and T. The rows are larger than the L2 cache, so nothing is rotated.
SHAPES = (16, 128, 128, 1_000_000), (100, 64, 64, 400_000), (4, 256, 384, 100_000)
KINDS = {"f32": ("f32", None), "TF32": ("f32", "tf32"), "f64": ("f64", None), "c64": ("c64", None)}
_COSTS = {"f32": 6, "TF32": 2, "c64": 24}  # of a multiply-add on the tensor cores, in bfloat16's
_TF32_ROUNDING = 2.0**-9  # of a term, if both factors are truncated


class _Case(NamedTuple):
    kind: str
    form: str
    name: str
    a: Tensor
    b: Tensor
    ends: Tensor
    index: Tensor | None = None

    def ours(self, out: Tensor | None = None) -> Any:
        compute = KINDS[self.kind][1]
        return bp.matmul(
            self.a, self.b, offsets=self.ends, a_index=self.index, compute=compute, out=out
        )

    def groups(self, ends: list[int], out: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each group's result and operands."""
        a, b = self.a if self.index is None else self.a.index_select(0, self.index), self.b
        for i, part in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
            yield (out[part], a[part], b[i]) if b.ndim == 3 else (out[i], a[:, part], b[part])

    def limit(self, out: Tensor) -> float:
        cost = _COSTS.get(self.kind)
        rate = TYPES["bf16"][1] / cost if cost else TYPES[self.kind][1]
        size = self.a.nbytes + self.b.nbytes + out.nbytes
        return max(size / BANDWIDTH, 2 * self.a.numel() * self.b.shape[-1] / rate)


def _cases(seed: int) -> Iterator[_Case]:
    for (kind, (dtype, _)), (g, n, k, t) in itertools.product(KINDS.items(), SHAPES):
        random = partial(torch.randn, dtype=TYPES[dtype][0], device="cuda")
        x, w, dy, ends = random(t, k), random(g, k, n), random(t, n), uneven_ends(g, t, seed)
        name = f"{g}, {n}, {k}; {t}"
        yield _Case(kind, "along rows", name, x, w, ends)
        yield _Case(kind, "along the sum", name, x.T, dy, ends)
        yield _Case(kind, "gathered", name, x, w, ends, torch.randint(t, (t,), device="cuda"))


@contextlib.contextmanager
def _tf32(is_allowed: bool) -> Iterator[None]:
    torch.set_float32_matmul_precision("high" if is_allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def _measure(case: _Case) -> tuple[float, float, float]:
    ends, out = case.ends.tolist(), case.ours(case.ours().fill_(torch.nan))
    for group in case.groups(ends, out):
        check(*group, _TF32_ROUNDING * (case.kind == "TF32"))

    def loop() -> None:
        for result, a, b in case.groups(ends, out):
            torch.mm(a, b, out=result)

    with _tf32(case.kind == "TF32"):
        clocks = {"loop": graph_clock([loop] * 2)}
    t = medians(clocks | {"ours": graph_clock([partial(case.ours, out)] * 2)}, 5)
    return case.limit(out), t["loop"], t["ours"]


def run(options: Namespace) -> str:
    cases = list(_cases(options.seed))
    compile_ahead(case.ours for case in cases)
    lines = []
    groups: dict[str, list[Outcome]] = {}
    for case in progress("segments", cases):
        with side_stream():
            limit, loop, ours = _measure(case)
        lines.append((*case[:3], limit, loop, ours, loop / ours))
        for group in ("All", case.kind, case.form):
            outcome = Outcome(", ".join(case[:3]), loop / ours, ours / limit)
            groups.setdefault(group, []).append(outcome)
    header = "Type", "Groups", "G, N, K; T", "Limit", "Loop", "blasplan", "Speed-up"
    groups = dict(sorted(groups.items(), key=lambda x: (x[0] != "All", x[0] not in KINDS)))
    return f"{table(header, lines)}\n\n{summary('Speed-up over a loop of `torch.mm`', groups)}"
