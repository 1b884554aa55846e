"""The loss with its gradients in three products, a chunk of tokens at a time.

The first product writes `exp(z - shift)` beside its row statistics, for a shift that is guessed
beforehand. That is the softmax times a number for each row, which the other two divide by. So no
pass reads the chunk. If a guess was so far off that the range of the type might not do, the first
product runs again. The GPU decides that for itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend.proxies import record

from ..tensors.dtypes import compute_for
from .formula import CHUNKS, TILE, Gradients, Head, capped, statistics, times_slope

LEAST_TOKENS = CHUNKS * TILE
_ALIGNED = 64  # elements, to which the rows of a chunk are padded
_MANY_ROWS = 4096  # with which a chunk's products are as fast as with more
_SAMPLE = 256  # classes, from whose logits the shifts are guessed
_FAR = 60  # exp(88) overflows bfloat16 and float32


def _exponentials(z: Any, softcap: Any, shifts: Any) -> Any:
    z = capped(z, softcap)
    return times_slope(torch.exp(z - shifts), z, softcap)


def _first_try(z: Any, softcap: Any, guesses: Any, labels: Any, factors: Any) -> Any:
    """With all that follows for each token, as torch's operations would keep the GPU waiting."""
    totals, picked = statistics(z, softcap, labels)
    is_near = abs(totals - guesses) < _FAR
    shifts = torch.where(is_near, guesses, totals)
    sums, logs = (totals - shifts).exp(), picked - totals
    at_labels = times_slope(sums * logs.expm1(), picked, softcap)
    found = -logs, factors / sums, shifts, at_labels
    return _exponentials(z, softcap, guesses), *found, (~is_near).float().amax()


def _second_try(z: Any, softcap: Any, shifts: Any, is_due: Any) -> Any:
    return record("only_if", _exponentials(z, softcap, shifts), is_due)


def _largest(z: Any, softcap: Any) -> Any:
    return capped(z, softcap).amax(-1, keepdim=True)


def _guess(head: Head) -> Tensor:
    assert isinstance(head.weight, Tensor)
    bias = None if head.bias is None else head.bias[:_SAMPLE]
    found: Tensor = head._replace(weight=head.weight[:_SAMPLE], bias=bias).logits(_largest)
    return found


def _write_gradient(head: Head, guesses: Tensor, out: Tensor, *columns: Tensor) -> None:
    """The columns get the tokens' losses, and the scales by which `out` is the gradient of the
    logits."""
    shifts, at_labels = torch.empty_like(guesses), out.new_empty(guesses.shape)
    is_due = guesses.new_empty(())
    results = out, *columns, shifts, at_labels, is_due
    head.logits(_first_try, guesses, head.labels, head.factors, out=results)
    if out.is_cuda or is_due:
        head.logits(_second_try, shifts, is_due, out=out)
    out.scatter_(1, head.labels, at_labels)


def _chunking(head: Head, needs_weight: bool) -> tuple[int, torch.dtype]:
    """The rows of a chunk, at most a fifth of all, and the type of the weight's sums.

    In 16 bits each chunk rounds those once more, so the chunks are few. float32 sums take as much
    memory as `2 * width` rows.
    """
    tokens, width = head.x.shape
    most, dtype = tokens // LEAST_TOKENS, head.x.dtype
    if not needs_weight or dtype.itemsize > 2 or most * TILE > _MANY_ROWS + 2 * width:
        most, dtype = min(most, _MANY_ROWS // TILE), head.factors.dtype
    tiles = -(-tokens // TILE)
    count = -(-tiles // most)
    return -(-tiles // count) * TILE, dtype


def forward(head: Head, needs: Sequence[bool]) -> tuple[Tensor, Callable[[Any], Gradients]]:
    """The loss, and a function to be called once, that finishes the gradients which are needed.

    It takes a factor for that of the weight, which its last product applies at no cost. The other
    two gradients are in the type of the loss.
    """
    x, weight, wide = head.x, head.weight, head.factors.dtype
    (rows, dtype), classes, compute = _chunking(head, needs[1]), weight.shape[0], compute_for(x)
    buffer = x.new_empty(rows, classes + -classes % _ALIGNED)[:, :classes]
    guesses, losses, all_scales = _guess(head), *x.new_empty(2, len(x), 1, dtype=wide)
    x_grad = x.new_empty(x.shape, dtype=wide) if needs[0] else None
    weight_sums = x.new_empty(weight.shape, dtype=dtype) if needs[1] else None
    bias_grad = x.new_zeros(classes, dtype=wide) if needs[2] else None

    def add_to_weight(out: Any, **terms: Any) -> Any:
        """The latest chunk's part."""
        scaled = torch.mul(part.x, scales, out=torch.empty_like(part.x))
        return bp.matmul(chunk.T, scaled, out=out, compute=compute, **terms)

    for start in range(0, len(x), rows):
        own = slice(start, start + rows)
        part = head._replace(x=x[own], labels=head.labels[own], factors=head.factors[own])
        chunk, scales = buffer[: len(part.x)], all_scales[own]
        _write_gradient(part, guesses[own], chunk, losses[own], scales)
        if x_grad is not None:
            bp.matmul(chunk, weight, out=x_grad[own], compute=compute)
        if bias_grad is not None:
            bp.matmul(scales[:, 0].to(x), chunk, c=bias_grad, out=bias_grad)
        if weight_sums is not None and own.stop < len(x):
            add_to_weight(weight_sums, c=weight_sums if start else None)
    if x_grad is not None:
        x_grad *= all_scales

    def finish(factor: Any) -> Gradients:
        out = weight_sums
        if out is not None:
            out = out if dtype == x.dtype else torch.empty_like(out, dtype=x.dtype)
            add_to_weight(out, c=weight_sums, alpha=factor, beta=factor)
        return [x_grad, out, bias_grad]

    return head.weighted(losses), finish
