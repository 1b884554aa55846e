"""A language model's head and loss in bfloat16, with the gradients of its input and its weight."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .reductions import DEVICE, assert_near, exact_product, spread

TIME, MEMORY = KINDS = "Time", "Peak MiB"


@cache
def _operands(tokens: int, width: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    source = torch.Generator(DEVICE).manual_seed(0)
    x, weight = (
        torch.empty(rows, width, dtype=torch.bfloat16, device=DEVICE).normal_(
            std=std, generator=source
        )
        for rows, std in ((tokens, 1), (classes, 2 * width**-0.5))
    )
    labels = torch.randint(classes, (tokens,), generator=source, device=DEVICE)
    return x.requires_grad_(), weight.requires_grad_(), labels


class Row(NamedTuple):
    kind: str
    tokens: int
    width: int
    classes: int

    def __str__(self) -> str:
        return f"{self.kind}; {self.tokens}, {self.width}, {self.classes}"

    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return _operands(*self[1:])

    @staticmethod
    @torch.no_grad()
    def bare(x: Tensor, weight: Tensor, labels: Tensor) -> None:
        logits = x @ weight.T
        _ = logits @ weight, logits.T @ x

    @staticmethod
    def plain(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(x, weight).float(), labels)

    @staticmethod
    def fused(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        from blasplan_torch import linear_cross_entropy  # which no peer's process is to import

        return linear_cross_entropy(x, weight, labels)

    def call(self, program: Callable[..., Tensor]) -> Callable[[], Any]:
        x, weight, labels = self.operands()

        def step() -> tuple[Tensor, ...]:
            loss = program(x, weight, labels)
            return loss.detach(), *torch.autograd.grad(loss, (x, weight))

        return step

    def calls(self, entrant: Any) -> list[Callable[[], Any]]:
        return [entrant.load()(self)]

    @torch.no_grad()
    def check(self, found: list[Tensor], is_rounded: bool) -> None:
        """The loss, and the gradients of some tokens and of their labels' classes."""
        x, weight, labels = self.operands()
        rows, every = spread(self.tokens), torch.arange(self.classes, device=DEVICE)
        totals = torch.cat([exact_product(part, weight).logsumexp(1) for part in x.split(512)])
        picked = (x.double() * weight[labels]).sum(1)
        assert_near(found[0], (totals - picked).mean(), 1e-3 if is_rounded else 1e-5)

        def gradient(tokens: Any, classes: Any) -> Tensor:
            shares = (exact_product(x[tokens], weight[classes]) - totals[tokens, None]).exp()
            return (shares - (labels[tokens, None] == every[classes]).double()) / self.tokens

        error = 5e-2 if is_rounded else 2e-2
        assert_near(found[1][rows], gradient(rows, slice(None)) @ weight.double(), error)
        assert_near(
            found[2][labels[rows]], gradient(slice(None), labels[rows]).T @ x.double(), error
        )


SHAPES = (8192, 2048, 128256), (6001, 768, 50257), (4096, 4096, 32000), (1024, 2048, 128256)
ROWS = {kind: [Row(kind, *shape) for shape in SHAPES] for kind in KINDS}
