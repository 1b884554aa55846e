"""Gram products, and real by complex ones, beside `torch.matmul` in device time."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import blasplan as bp

from .accuracy import check
from .report import Outcome, summary, table
from .timing import compile_ahead, graph_clock, medians, progress, side_stream
from .workloads import TYPES, Shape

# Every `x` is at least as large as the L2 cache, so nothing is rotated.
GRAM = (
    ("x @ x.H", (8, 2048, 8192), "bf16"),
    ("x.H @ x", (16384, 4096), "bf16"),
    ("x @ x.H", (4096, 8192), "f32"),
    ("x.H @ x", (20001, 3001), "f32"),
    ("x @ x.H", (4096, 4096), "c64"),
    ("x @ x.H", (4096, 16384), "f64"),
    ("x.H @ x", (16384, 2048), "f64"),
    ("x @ x.H", (4096, 16384), "c128"),
)
MIXED = ("f64", "c128"), ("c128", "f64"), ("f32", "c64"), ("c64", "f32")
_SIDE = 4096


class _Case(NamedTuple):
    kind: str
    name: str
    a: Tensor
    b: Tensor


def _random(shape: Shape, dtype: str) -> Tensor:
    return torch.randn(shape, dtype=TYPES[dtype][0], device="cuda")


def _cases() -> Iterator[_Case]:
    for form, shape, dtype in GRAM:
        x = _random(shape, dtype)
        a, b = (x, x.mH) if form == "x @ x.H" else (x.mH, x)
        yield _Case("Gram", f"`{form}`, {shape} {dtype}", a, b)
    for dtypes in MIXED:
        a, b = (_random((_SIDE, _SIDE), dtype) for dtype in dtypes)
        yield _Case("Real by complex", f"{' by '.join(dtypes)}, {_SIDE}³", a, b)


def _promoted(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.result_type(a, b)
    return a.to(dtype) @ b.to(dtype)


def _measure(a: Tensor, b: Tensor) -> dict[str, float]:
    check(bp.matmul(a, b, out=bp.matmul(a, b).fill_(torch.nan)), a, b)
    ways = {"torch": _promoted, "blasplan": bp.matmul}
    return medians({name: graph_clock([partial(way, a, b)]) for name, way in ways.items()}, 5)


def run(options: Namespace) -> str:
    cases = list(_cases())
    compile_ahead(partial(bp.matmul, x.a, x.b) for x in cases)
    lines = []
    groups: dict[str, list[Outcome]] = {"All": []}
    for kind, name, a, b in progress("structure", cases):
        with side_stream():
            t = _measure(a, b)
        outcome = Outcome(name, t["torch"] / t["blasplan"], None)
        for group in ("All", kind):
            groups.setdefault(group, []).append(outcome)
        route = ", ".join(strategy for strategy, _ in bp.plan_matmul(a, b).route)
        lines.append((name, route, t["torch"], t["blasplan"], outcome.speedup))
    header = "Product", "Route", "torch", "blasplan", "Speed-up"
    return f"{table(header, lines)}\n\n{summary('Speed-up over `torch.matmul`', groups)}"
