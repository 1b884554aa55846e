"""The autograd node that serves every product in eager mode.

It goes around the operators, which would cost several times as much host time as the launch.
"""

from typing import Any

import torch

from blasplan.frontend import calls

from . import bypass, gradients, operators, products, transforms
from .activations import name_of
from .packed import Operand

_is_batched = torch._C._functorch.is_legacy_batchedtensor  # by `is_grads_batched`
_count_modes = torch._C._len_torch_dispatch_stack


def is_unwatched(grad: Any) -> bool:
    """Whether nothing needs to see the steps of a backward pass."""
    return not (
        torch.is_grad_enabled()
        or _count_modes()
        or transforms.is_active()
        or torch.compiler.is_compiling()
        or (grad is not None and _is_batched(grad))
    )


def backward(kept: Any, saved: Any, needs: Any, grads: Any) -> gradients.Gradients:
    """`gradients.backward`, by the quickest calls that will do."""
    inputs = kept, saved, needs, grads
    if is_unwatched(grads[0]):
        return bypass.bypass(gradients.backward, *inputs, products)
    return gradients.backward(*inputs, transforms if transforms.is_active() else operators)


class BlasplanMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Operand, b: Operand, *rest: Any) -> Any:
        """The other differentiable arguments follow for autograd to see, and then the call.

        Where there is an aux, it is a second output, so that a second derivative can reach it.
        """
        plan, operands, arguments, given = rest[-1]
        activation = given["activation"] = name_of(given.get("activation"))
        if products.needs_aux(activation, given.get("gated")):  # and so another plan
            aux = products.new_aux(a, b, given)
            out = bypass.matmul(*operands, aux=aux, **given)
            ctx.set_materialize_grads(False)
            gradients.save(ctx, a, b, aux, given)
            return out, aux
        out = calls.run(operands[0], operands[1], arguments, plan)
        gradients.save(ctx, a, b, out if activation else None, given)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_aux: Any = None) -> Any:
        saved = ctx.saved_tensors  # outside the bypass, as a checkpoint runs the model again here
        return (*backward(ctx.kept, saved, ctx.needs_input_grad, (grad, grad_aux)), None)


def without_python(function: type[torch.autograd.Function]) -> Any:
    """Its `apply`, less the Python that only serves torch.func, and takes as long as a launch."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


_apply = without_python(BlasplanMatmul)


def apply(a: Operand, b: Operand, call: Any) -> Any:
    given = call[-1]
    outputs = _apply(a, b, *map(given.get, gradients.DIFFERENTIABLE[2:]), call)
    return outputs[0] if type(outputs) is tuple else outputs
