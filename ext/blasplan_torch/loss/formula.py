"""The loss as one product with an epilogue function. The compiler traces this file."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import Oriented

from ..tensors.dtypes import compute_for
from ..tensors.operands import Operand

TILE = 256  # tokens or classes; with fewer, a product would wait for its other operand
CHUNKS = 5  # of the logits at least, where a gradient is made from one at a time

Gradients = list[Tensor | None]  # of x, the weight and the bias


class Head(NamedTuple):
    """A call's inputs, with a row for each token."""

    x: Tensor
    weight: Operand
    bias: Tensor | None
    labels: Tensor  # a column of classes, all in range
    factors: Tensor  # a column: what each token's loss is multiplied by, or 0 if it is ignored
    softcap: float | None
    is_summed: bool

    def logits(self, epilogue: Callable[..., Any], *extras: Any, out: Any = None) -> Any:
        """What `epilogue(z, softcap, *extras)` makes of them."""
        return bp.matmul(
            self.x,
            Oriented("T", self.weight),
            bias=self.bias,
            compute=compute_for(self.x),
            epilogue=epilogue,
            epilogue_args=(self.softcap, *extras),
            out=out,
        )

    def weighted(self, losses: Tensor) -> Tensor:
        losses = torch.where(self.factors == 0, 0, losses * self.factors)
        return losses.sum() if self.is_summed else losses


def capped(z: Any, softcap: Any) -> Any:
    return z if softcap is None else softcap * torch.tanh(z * (1 / softcap))


def times_slope(grad: Any, z: Any, softcap: Any) -> Any:
    """Back through the cap, which gave `z`."""
    return grad if softcap is None else grad * (1 - (z * (1 / softcap)) ** 2)


def statistics(z: Any, softcap: Any, labels: Any) -> tuple[Any, Any]:
    """A token's loss is the first less the second."""
    z = capped(z, softcap)
    return z.logsumexp(-1, keepdim=True), z.gather(-1, labels)


def loss_of(head: Head) -> Tensor:
    """Its backward pass computes the logits again, which makes four products in all."""
    totals, picked = head.logits(statistics, head.labels)
    return head.weighted(totals - picked)
