"""Lists of matrices beside a loop of `torch.mm` and cuBLAS's grouped GEMM."""

import math
import sys
from argparse import Namespace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from nvmath.bindings import cublas
from torch import Tensor

import blasplan as bp

from .report import table
from .timing import Work, graph_clock, medians, progress, queue_clock, side_stream, wall_clock
from .workloads import BANDWIDTH, ROTATED_BYTES, TYPES

_TYPES = TYPES | {"c128": (torch.complex128, TYPES["f64"][1] / 4)}
_CUDA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_MOST_COPIES = 3


class Case(NamedTuple):
    dtype: str
    entries: int
    least: int
    most: int
    is_skewed: bool = False  # its sides are uniform in their logarithm, so most are short

    def shapes(self, seed: int) -> list[list[int]]:
        rng, bounds = np.random.default_rng(seed), (self.least, self.most + 1)
        if self.is_skewed:
            return np.exp(rng.uniform(*np.log(bounds), (self.entries, 3))).astype(int).tolist()
        return rng.integers(*bounds, (self.entries, 3)).tolist()

    def __str__(self) -> str:
        skewed = ", skewed" * self.is_skewed
        return f"{self.entries} {self.dtype}, {self.least} to {self.most}{skewed}"


CASES = [
    *[Case(dtype, 400, 8, 256) for dtype in ("f64", "f32", "bf16", "c128")],
    Case("f64", 2000, 4, 32),
    Case("f64", 300, 2, 2048, True),
    Case("f64", 20, 256, 1024),
]


class Lists(NamedTuple):
    a: list[Tensor]
    b: list[Tensor]
    out: list[Tensor]

    def loop(self) -> None:
        for x, y, out in zip(*self, strict=True):
            torch.mm(x, y, out=out)

    def ours(self) -> None:
        bp.grouped_matmul(self.a, self.b, out=self.out)


def _lists(shapes: list[list[int]], dtype: torch.dtype) -> Lists:
    new = partial(torch.randn, dtype=dtype, device="cuda")
    a, b = [new(m, k) for m, _, k in shapes], [new(k, n) for _, n, k in shapes]
    return Lists(a, b, [new(m, n) for m, n, _ in shapes])


class Cublas:
    """It is column-major, so it computes each transpose. It has no complex types."""

    def __init__(self, handle: int, lists: Lists) -> None:
        self._handle, self._dtype = handle, lists.a[0].dtype
        sides = [(len(x), *y.shape[::-1]) for x, y in zip(lists.a, lists.b, strict=True)]
        ones = np.ones(len(sides), np.int32)
        self._integers = np.array([*zip(*sides, strict=True), ones, 0 * ones], np.int32)
        self._scalars = np.array([ones, 0 * ones], "f8" if self._dtype is torch.float64 else "f4")
        self._pointers = torch.tensor([[x.data_ptr() for x in xs] for xs in lists], device="cuda")
        self._addresses = [x.ctypes.data for x in (*self._integers, *self._scalars)]
        self._addresses += [x.data_ptr() for x in self._pointers]

    def __call__(self) -> None:
        m, n, k, sizes, plain, alpha, beta, a, b, out = self._addresses
        head, groups = (self._handle, plain, plain, n, m, k, alpha), self._integers.shape[1]
        if self._dtype is torch.float64:
            cublas.dgemm_grouped_batched(*head, b, n, a, k, beta, out, n, groups, sizes)
        else:
            t, sums = _CUDA_TYPES[self._dtype], cublas.ComputeType.COMPUTE_32F
            cublas.gemm_grouped_batched_ex(
                *head, b, t, n, a, t, k, beta, out, t, n, groups, sizes, sums
            )


def _joined(arrays: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in arrays])


class Reference:
    """The products in more than float64: those of the operands' leading bits are exact."""

    def __init__(self, lists: Lists) -> None:
        self._lists, parts = lists, []
        for pair in zip(lists.a, lists.b, strict=True):
            x, y = (z.to(torch.promote_types(z.dtype, torch.float64)) for z in pair)
            large = 2.0**36 * (1 + 1j if x.is_complex() else 1)
            top_x, top_y = x + large - large, y + large - large
            parts.append((top_x @ top_y, top_x @ (y - top_y) + (x - top_x) @ y, x.abs() @ y.abs()))
        self._top, self._rest, self._size = map(_joined, zip(*parts, strict=True))

    def error(self, work: Work) -> float:
        """The root mean square over `|a| @ |b|`, in units of the type's largest rounding."""
        torch._foreach_add_(self._lists.out, math.nan)
        work()
        found = _joined(self._lists.out)
        errors = (found - self._top - self._rest).abs() / self._size
        errors /= torch.finfo(found.dtype).eps / 2
        if not errors.max() < 32:
            raise AssertionError(f"wrong result: an error of {errors.max()} roundings")
        return float(errors.square().mean().sqrt())


def _measure(case: Case, seed: int, handle: int) -> tuple[list[object], list[object]]:
    (dtype, rate), shapes = _TYPES[case.dtype], case.shapes(seed)
    size = dtype.itemsize * sum(m * n + m * k + k * n for m, n, k in shapes)
    limit = max(size / BANDWIDTH, 2 * sum(map(math.prod, shapes)) / rate)
    copies = min(_MOST_COPIES, math.ceil(ROTATED_BYTES / size))
    rotation = [_lists(shapes, dtype) for _ in range(copies)]
    first, reference = rotation[0], Reference(rotation[0])
    errors = {"ours": reference.error(first.ours), "loop": reference.error(first.loop)}
    device = {
        "ours": graph_clock([x.ours for x in rotation] * 4),
        "loop": graph_clock([x.loop for x in rotation]),
    }
    pairs = list(zip(first.a, first.b, strict=True))
    wall = {
        "ours": lambda: bp.grouped_matmul(first.a, first.b),
        "loop": lambda: [torch.mm(x, y) for x, y in pairs],
        "ours out": first.ours,
        "loop out": first.loop,
    }
    try:
        if not dtype.is_complex:
            calls = [Cublas(handle, x) for x in rotation]
            errors["cublas"] = reference.error(calls[0])
            device["cublas"], wall["cublas"] = queue_clock(calls * 4), calls[0]
    except (cublas.cuBLASError, AssertionError) as error:
        print(f"cuBLAS sits out {case}: {error}", file=sys.stderr)

    def again(work: Work) -> None:
        for _ in range(3):
            work()

    on_device = medians(device, 7)
    on_wall = medians({k: wall_clock(partial(again, x), 3) for k, x in wall.items()}, 3)
    cells = [x.get(k, "") for k in ("loop", "cublas", "ours") for x in (on_device, errors)]
    ours = on_device["ours"]
    over = [on_device[k] / ours if k in on_device else "" for k in ("loop", "cublas")]
    new, into = ([on_wall["loop" + x], on_wall["ours" + x]] for x in ("", " out"))
    return (
        [case, limit, *cells, *over],
        [case, *new, new[0] / new[1], *into, into[0] / into[1], on_wall.get("cublas", "")],
    )


def run(options: Namespace) -> str:
    rows, handle = [], cublas.create()
    for case in progress("lists", CASES):
        with side_stream():
            cublas.set_stream(handle, torch.cuda.current_stream().cuda_stream)
            rows.append(_measure(case, options.seed, handle))
    cublas.destroy(handle)
    device, wall = zip(*rows, strict=True)
    peers = [x for name in ("The loop in a graph", "cuBLAS", "blasplan") for x in (name, "Error")]
    loops = "The loop", "blasplan", "Speed-up", "The loop into `out`", "blasplan", "Speed-up"
    return "\n\n".join(
        [
            table(("Device time", "Limit", *peers, "Over the loop", "Over cuBLAS"), device),
            table(("Wall time", *loops, "cuBLAS, with its tables ready"), wall),
        ]
    )
