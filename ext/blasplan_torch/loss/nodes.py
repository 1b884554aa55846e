"""Gradients that need only a factor from the backward pass, as an autograd node and as an operator.

The compiler traces `gains` and `with_gradients`.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

import blasplan as bp
from blasplan.frontend import constant

from .. import _private, conversions
from ..autograd import transforms
from ..tensors.operands import PackedOperand, arrays_in, needs_gradient
from ..tensors.subclasses import BARE
from . import chunks, few_tokens
from .formula import Head, loss_of

_LEAST_WORK = 2**37  # multiply-adds times an element's bytes, for a product to outlast the launches


@constant
def _is_exporting() -> bool:
    """Traced, torch 2.11's function says so of any compilation."""
    return torch.compiler.is_exporting()


def _needs(head: Head) -> list[bool]:
    return [needs_gradient(x) for x in (head.x, head.weight, head.bias)]


def gains(head: Head, classes: int) -> bool:
    """Whether the gradients can be computed before that of the loss is known, and that is faster.

    float16 lacks the range, and a sum over tokens cannot be weighted afterwards.
    """
    x, needs = head.x, _needs(head)
    if not any(needs) or x.dtype == torch.float16 or (any(needs[1:]) and not head.is_summed):
        return False
    if torch.compiler.is_compiling():
        is_followed = transforms.is_active() or _is_exporting()
    else:
        is_followed = _private.is_followed() or _private.has_saved_tensor_hooks()
    packed = arrays_in(head.weight)
    tensors = [x, head.labels, *(packed or [head.weight]), *[head.bias] * (head.bias is not None)]
    return (
        not (is_followed or needs_gradient(*packed) or x.is_meta)
        and all(type(tensor) in BARE for tensor in tensors)
        and (not packed or x.shape[0] >= 2 * x.shape[1])  # its copy is at most half the logits
        and x.numel() * classes * x.dtype.itemsize > _LEAST_WORK
    )


def with_gradients(head: Head) -> Any:
    if isinstance(packed := head.weight, PackedOperand):  # else each product would decode it
        weight = conversions.dequantize([*packed.arrays], packed.scheme, packed.dtype)
        head = head._replace(weight=weight)
    return _operator(*head, _needs(head))[0] if torch.compiler.is_compiling() else _apply(*head)


def _forward(head: Head, needs: Any) -> tuple[Tensor, Any]:
    forward = chunks.forward if len(head.x) >= chunks.LEAST_TOKENS else few_tokens.forward
    return forward(head, needs)


class BlasplanCrossEntropy(torch.autograd.Function):
    """Its first backward pass gives the gradients away. Any other goes by the formula."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        loss, ctx.finish = _forward(Head(*inputs), ctx.needs_input_grad[:3])
        ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in inputs])
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        inputs = [constant if x is None else x for x, constant in pairs]
        finish, ctx.finish = ctx.finish, None
        is_followed = _private.is_followed() or _private.is_batched_gradient(grad)
        if finish is None or is_followed or torch.is_grad_enabled():
            del finish
            return _by_formula(inputs, ctx.needs_input_grad, grad)
        x_grad, weight_grad, bias_grad = finish(grad)
        del finish  # and with it the chunk
        x_grad, bias_grad = (x if x is None else x.mul_(grad) for x in (x_grad, bias_grad))
        return x_grad, weight_grad, bias_grad, *[None] * (len(inputs) - 3)


_apply = _private.direct_apply(BlasplanCrossEntropy)


def _by_formula(inputs: list[Any], needs: tuple[bool, ...], grad: Tensor) -> Any:
    """The views end the pass here, although `x` may come of the weight, as with tied embeddings."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad(), _private.without_autocast():
        views = {i: x.view_as(x) for i, x in enumerate(inputs) if needs[i]}
        loss = loss_of(Head(*[views.get(i, x) for i, x in enumerate(inputs)]))
    found = iter(torch.autograd.grad(loss, [*views.values()], grad, create_graph=is_recorded))
    return tuple([next(found) if need else None for need in needs])


_SCHEMA = (
    "(Tensor x, Tensor weight, Tensor? bias, Tensor labels, Tensor factors, float? softcap, "
    "bool is_summed, bool[] needs) -> (Tensor, Tensor, Tensor, Tensor)"
)


@torch.library.custom_op("blasplan::cross_entropy", mutates_args=(), schema=_SCHEMA)
def _operator(*inputs: Any) -> Any:
    """The loss and its three gradients, of which those not needed are empty."""
    with torch.no_grad():
        loss, finish = _forward(Head(*inputs[:-1]), inputs[-1])
        return loss, *[inputs[0].new_empty(0) if x is None else x for x in finish(None)]


@_operator.register_fake
def _(x: Tensor, weight: Tensor, bias: Any, _: Tensor, factors: Tensor, *rest: Any) -> Any:
    is_summed, needs = rest[1:]
    likes = (x, factors), (weight, x), (bias, factors)
    return factors.new_empty(() if is_summed else factors.shape), *[
        typed.new_empty(shaped.shape) if need else x.new_empty(0)
        for (shaped, typed), need in zip(likes, needs, strict=True)
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, grad: Tensor, *others: Tensor | None) -> Any:
    if any(x is not None for x in others):
        raise bp.UnsupportedError(bp.Refusal.GRADIENT, "this loss has no second derivative")
    pairs = itertools.zip_longest(ctx.saved_tensors, ctx.needs_input_grad)
    return tuple([x.to(grad.dtype) * grad if need else None for x, need in pairs])


_operator.register_autograd(_backward, setup_context=_save)
