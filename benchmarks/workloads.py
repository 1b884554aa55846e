"""The products that are timed, and their operands."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blasplan as bp

from .timing import Work

Shape = tuple[int, ...]

NT, TN = ("", "T"), ("T", "")
ROTATED_BYTES = 150e6  # three times the L2 cache
BANDWIDTH = 3.0e6  # bytes a microsecond
TYPES = {
    "bf16": (torch.bfloat16, 790e6),  # and its operations a microsecond
    "f16": (torch.float16, 790e6),
    "f32": (torch.float32, 52e6),
    "f64": (torch.float64, 60e6),
    "c64": (torch.complex64, 52e6 / 4),
    "c128": (torch.complex128, 60e6 / 4),
}


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None  # with it comes GELU


class Workload(NamedTuple):
    """`a` and `b` are stored shapes. In `views`, T is transposed and H is `(B,L,H,D)` by head."""

    family: str
    a: Shape
    b: Shape
    dtype: str
    views: tuple[str, str] = ("", "")

    def __str__(self) -> str:
        a, b = (f"({','.join(map(str, s))}){v}" for s, v in zip(self[1:3], self.views, strict=True))
        return f"{a} @ {b}"

    def operands(self, device: str = "cuda") -> Operands:
        def uniform(shape: Shape, view: str = "") -> Tensor:
            x = torch.empty(shape, dtype=TYPES[self.dtype][0], device=device).uniform_(-1, 1)
            x = x.transpose(1, 2) if "H" in view else x
            return x.mT if "T" in view else x

        a, b = uniform(self.a, self.views[0]), uniform(self.b, self.views[1])
        fused = self.family == "epilogue"
        return Operands(a, b, uniform((*a.shape[:-2], 1, b.shape[-1])) if fused else None)

    def rotation(self) -> list[Operands]:
        """Enough sets of operands that none is in the cache when its turn comes again."""
        size = (math.prod(self.a) + math.prod(self.b)) * TYPES[self.dtype][0].itemsize
        return [self.operands() for _ in range(min(max(2, math.ceil(ROTATED_BYTES / size)), 64))]

    def limit(self) -> float:
        """The microseconds that an H100 needs for the bytes, or for the arithmetic."""
        a, b, _ = self.operands("meta")
        results = (a @ b).numel()
        traffic = (a.numel() + b.numel() + results) * a.itemsize
        return max(traffic / BANDWIDTH, 2 * results * a.shape[-1] / TYPES[self.dtype][1])


def arguments(x: Operands) -> dict[str, Any]:
    return {} if x.bias is None else {"bias": x.bias, "activation": "gelu"}


def with_blasplan(x: Operands) -> Work:
    return lambda: bp.matmul(x.a, x.b, **arguments(x))


def is_right(found: Tensor, x: Operands, *, roughly: bool = False, gelu: bool = True) -> bool:
    """Whether every element is what float64 gives, but for the sum's error and two roundings.

    `roughly` also allows for partial sums that were rounded to the result's type. Without
    `gelu`, a bias comes alone.
    """
    wide = torch.complex128 if found.is_complex() else torch.float64
    a, b, limits = x.a.to(wide), x.b.to(wide), torch.finfo(found.dtype)
    expected = a @ b
    term = max(2.0**-49 if x.a.dtype == torch.float64 else 2.0**-20, roughly * limits.eps)
    allowed = term * (a.abs() @ b.abs()) + limits.eps * (expected.abs() + limits.tiny)
    if x.bias is not None:
        expected = expected + x.bias
        allowed = 1.2 * allowed + limits.eps * expected.abs()
        expected = torch.nn.functional.gelu(expected, approximate="tanh") if gelu else expected
    return bool(((found - expected).abs() <= allowed).all())


def checked_plan(x: Operands, plan: bp.Plan | None = None) -> bp.Plan:
    """The default plan, or the one given, once it has computed the product into NaNs."""
    plan = plan or bp.plan_matmul(x.a, x.b, **arguments(x))
    out = plan(x.a, x.b, bias=x.bias).fill_(math.nan)
    if not is_right(plan(x.a, x.b, bias=x.bias, out=out), x):
        raise AssertionError(f"wrong result from\n{plan.explain()}")
    return plan
