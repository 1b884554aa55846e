"""The loss with its gradients in four products, for tokens too few to be cut into chunks.

The backward pass computes the logits again, a fifth of the classes at a time. It is what the
formula's own backward pass does, in so few calls that the GPU does not wait for the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from ..tensors.dtypes import compute_for
from .formula import CHUNKS, TILE, Gradients, Head, capped, statistics, times_slope


def _gradient(z: Any, softcap: Any, totals: Any, labels: Any, classes: Any, factors: Any) -> Any:
    z = capped(z, softcap)
    shares = torch.exp(z - totals)
    return times_slope(factors * torch.where(classes == labels, shares - 1, shares), z, softcap)


def forward(head: Head, needs: Sequence[bool]) -> tuple[Tensor, Callable[[Any], Gradients]]:
    """As `chunks.forward`."""
    x, weight, bias, wide = head.x, head.weight, head.bias, head.factors.dtype
    assert isinstance(weight, Tensor)
    totals, picked = head.logits(statistics, head.labels)

    def finish(factor: Any) -> Gradients:
        length, compute = -(-len(weight) // (CHUNKS * TILE)) * TILE, compute_for(x)
        buffer, classes = x.new_empty(len(x), length), torch.arange(len(weight), device=x.device)
        x_grad = x.new_empty(x.shape, dtype=wide) if needs[0] else None
        weight_grad = x.new_empty(weight.shape) if needs[1] else None
        bias_grad = x.new_empty(len(weight), dtype=wide) if needs[2] else None
        for start in range(0, len(weight), length):
            own = slice(start, start + length)
            part = head._replace(weight=weight[own], bias=None if bias is None else bias[own])
            chunk = buffer[:, : len(weight) - start]
            part.logits(_gradient, totals, head.labels, classes[own], head.factors, out=chunk)
            if x_grad is not None:
                c = x_grad if start else None
                bp.matmul(chunk, part.weight, c=c, out=x_grad, compute=compute)
            if weight_grad is not None:
                bp.matmul(chunk.T, x, alpha=factor, out=weight_grad[own], compute=compute)
            if bias_grad is not None:
                bp.matmul(x.new_ones(len(x)), chunk, out=bias_grad[own])
        return [x_grad, weight_grad, bias_grad]

    return head.weighted(totals - picked), finish
