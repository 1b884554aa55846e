"""Products that exist only to be reduced. torch runs the very functions that blasplan traces."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blasplan as bp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HUGE = "Nearest centre, huge"  # eager torch would take 32 GiB of the GPU that all share
_CHECKED = 128  # rows, spread from the first to the last


def nearest(z: Any, norms: Any) -> Any:
    return (norms - 2 * z).argmin(-1)


def logsumexp(z: Any) -> Any:
    return z.float().logsumexp(-1)


def exp_times(z: Any, v: Any) -> Any:
    return z.float().exp() @ v


def top_10(z: Any) -> Any:
    return z.topk(10)


# The function, the operands' type, and M, N and K.
FAMILIES: dict[str, tuple[Callable[..., Any], torch.dtype, list[tuple[int, int, int]]]] = {
    "Nearest centre": (
        nearest,
        torch.bfloat16,
        [(262144, 4096, 128), (100003, 1001, 67), (16, 2000003, 128)],
    ),
    HUGE: (nearest, torch.bfloat16, [(1048576, 4096, 128)]),
    "Log-sum-exp": (
        logsumexp,
        torch.bfloat16,
        [(32768, 32768, 512), (8191, 50257, 768), (8, 4000000, 64)],
    ),
    "`exp(z) @ v`": (
        exp_times,
        torch.bfloat16,
        [(32768, 32768, 64), (20011, 30011, 24), (64, 2000000, 32)],
    ),
    "`exp(z) @ v`, float32": (exp_times, torch.float32, [(32768, 32768, 32), (20011, 20011, 3)]),
    "Top 10": (
        top_10,
        torch.bfloat16,
        [(4096, 262144, 384), (1000, 100003, 100), (32, 2000000, 128)],
    ),
}


def spread(length: int) -> Tensor:
    count = min(length, _CHECKED)
    return torch.arange(count, device=DEVICE) * (length - 1) // max(count - 1, 1)


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` in float64, without such a copy of all of `b`."""
    return torch.cat([a.double() @ part.double().T for part in b.split(2**15)], 1)


def assert_near(found: Tensor, expected: Tensor, error: float) -> None:
    worst = ((found - expected).abs().max() / expected.abs().max()).item()
    if found.shape != expected.shape or not worst <= error:
        raise ArithmeticError(f"its result is wrong, by {worst:.2g} of the largest number")


class Row(NamedTuple):
    kind: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.kind}; {self.m}, {self.n}, {self.k}"

    @property
    def function(self) -> Callable[..., Any]:
        return FAMILIES[self.kind][0]

    @cache  # noqa: B019
    def operands(self) -> tuple[Tensor, ...]:
        """The elements of their product are about 1."""
        source, dtype = torch.Generator(DEVICE).manual_seed(0), FAMILIES[self.kind][1]
        a, b = (
            torch.empty(n, self.k, dtype=dtype, device=DEVICE).normal_(
                std=self.k**-0.25, generator=source
            )
            for n in (self.m, self.n)
        )
        if self.function is nearest:
            return a, b, torch.linalg.vector_norm(b, dim=1, dtype=torch.float32).square()
        if self.function is exp_times:
            return a, b, torch.randn(self.n, generator=source, device=DEVICE)
        return a, b

    def bare(self, a: Tensor, b: Tensor, *extras: Tensor) -> None:
        a @ b.T

    @property
    def plain(self) -> Callable[..., Any]:
        function = self.function
        return lambda a, b, *extras: function(a @ b.T, *extras)

    def fused(self, a: Tensor, b: Tensor, *extras: Tensor) -> Any:
        return bp.matmul(a, b.T, epilogue=self.function, epilogue_args=extras)

    def call(self, program: Callable[..., Any]) -> Callable[[], Any]:
        return partial(program, *self.operands())

    def calls(self, entrant: Any) -> list[Callable[[], Any]]:
        return [entrant.load()(self)]

    def check(self, found: list[Tensor], is_rounded: bool) -> None:
        """An index is right if its score is. `is_rounded` allows for a z in 16 bits."""
        (a, b, *extras), rows = self.operands(), spread(self.m)
        z, results = exact_product(a[rows], b), [x[rows] for x in found]
        if self.function is nearest:
            scores = extras[0] - 2 * z
            results, expected = [scores.gather(1, results[0].long()[:, None])[:, 0]], scores.amin(1)
        elif self.function is top_10:
            results, expected = [results[0], z.gather(1, results[1].long())], top_10(z).values
        else:
            expected = z.exp() @ extras[0].double() if extras else z.logsumexp(1)
        for result in results:
            assert_near(result, expected, 2e-2 if is_rounded and a.itemsize == 2 else 2e-5)


ROWS = [Row(kind, *shape) for kind, (*_, shapes) in FAMILIES.items() for shape in shapes]
