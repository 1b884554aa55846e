"""Random operands, whose numbers are the same for every library."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

BF16, FP8, INT4 = "bfloat16", "FP8", "4 bits"
BLOCK = 128  # of K, under one scale


class Matrices(NamedTuple):
    """`(..., N, K)`, with scales that are exact in bfloat16 and in float16.

    4 bits are symmetric GPTQ: a code is its value plus 8, and a byte has two, the first one low.
    """

    kind: str
    values: Tensor
    scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *rest, k = self.values.shape
        return (*rest, 2 * k if self.kind == INT4 else k)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Matrices":
        return Matrices(self.kind, *(function(x) for x in self[1:] if x is not None))

    def codes(self) -> Tensor:
        return torch.stack([self.values & 15, self.values >> 4], -1).flatten(-2)

    def row_scales(self) -> Tensor:
        """`(..., N, K / BLOCK)`, also where rows share them."""
        return self.scales.repeat_interleave(self.shape[-2] // self.scales.shape[-2], -2)

    def exact(self) -> Tensor:
        if self.kind == BF16:
            return self.values.double()
        values = self.codes().double() - 8 if self.kind == INT4 else self.values.double()
        return (values.unflatten(-1, (-1, BLOCK)) * self.row_scales()[..., None]).flatten(-2)


class Routing(NamedTuple):
    """`weights` is the softmax of the `logits` that `ids` picks."""

    logits: Tensor
    ids: Tensor
    weights: Tensor


Product = Callable[[Matrices], Callable[[], Tensor]]  # lays the activations out, untimed
Layer = Callable[[Tensor, Routing], Tensor]


def _normal(shape: tuple[int, ...], deviation: float) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, deviation)


def _scales(shape: tuple[int, ...], mean: float) -> Tensor:
    return ((torch.rand(shape, device="cuda") + 0.5) * mean).bfloat16().float()


def _fp8(shape: tuple[int, ...], rows: int, deviation: float) -> Matrices:
    *batch, n, k = shape
    values = _normal(shape, 64).clamp_(-448, 448).to(torch.float8_e4m3fn)
    return Matrices(FP8, values, _scales((*batch, n // rows, k // BLOCK), deviation / 64))


def activations(kind: str, m: int, k: int) -> Matrices:
    return Matrices(BF16, _normal((m, k), 1)) if kind == BF16 else _fp8((m, k), 1, 1)


def weights(kind: str, *shape: int) -> Matrices:
    """Their products are about as large as the activations."""
    *rest, k = shape
    if kind == BF16:
        return Matrices(BF16, _normal(shape, k**-0.5))
    if kind == FP8:
        return _fp8(shape, BLOCK, k**-0.5)
    values = torch.randint(256, (*rest, k // 2), dtype=torch.uint8, device="cuda")
    return Matrices(INT4, values, _scales((*rest, k // BLOCK), k**-0.5 / 4.6))


def routings(tokens: int, experts: int, top: int, count: int) -> list[Routing]:
    """The first token takes the experts in turn, so a single token finds none in the L2 cache."""
    logits = torch.randn(tokens, experts, device="cuda")
    logits[0] = logits[0].sort(descending=True).values
    turns = [logits.roll(turn * top, -1) for turn in range(count)]
    picks = [x.topk(top) for x in turns]
    return [
        Routing(x, pick.indices.int(), pick.values.softmax(-1))
        for x, pick in zip(turns, picks, strict=True)
    ]


def check(found: Tensor, expected: Tensor, *, rounds_to_fp8: bool) -> None:
    """Errors are independent, so they go with a row's root mean square.

    Two roundings of the activations to FP8 leave a deviation of 5% of that.
    """
    spread = expected.square().mean(-1, keepdim=True).sqrt()
    allowed = 2.0**-7 * expected.abs() + (2.0**-1 if rounds_to_fp8 else 2.0**-4) * spread
    if found.shape != expected.shape or not ((found - expected).abs() <= allowed).all():
        raise ArithmeticError("its result is wrong")
