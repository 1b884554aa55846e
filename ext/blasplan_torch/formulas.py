"""Activations and their gradients in torch's own operations, which it can fuse and differentiate.

The compiler traces this file.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .activations import FUNCTIONS


def activated(z: Tensor, activation: str, gated: bool) -> Tensor:
    if not gated:
        return FUNCTIONS[activation](z)
    gate, up = z.chunk(2, -1)
    return FUNCTIONS[activation](gate) * up


def before_activation(grad: Tensor, z: Tensor, activation: str, gated: bool) -> Tensor:
    """The gradient of `z`. For a ReLU without a gate, the result may stand in for `z`."""
    if gated:
        gate, up = z.chunk(2, -1)
        through = before_activation(grad * up, gate, activation, False)
        return torch.cat([through, grad * FUNCTIONS[activation](gate)], -1)
    found: Tensor
    if activation == "relu":
        found = torch.ops.aten.threshold_backward(grad, z, 0)
    elif activation != "silu":
        form = "tanh" if activation == "gelu" else "none"
        found = torch.ops.aten.gelu_backward(grad, z, approximate=form)
    elif torch.is_grad_enabled() or forward_ad._current_level >= 0:  # torch's has no derivative
        gate = z.sigmoid()
        found = grad * gate * (1 + z * (1 - gate))
    else:
        found = torch.ops.aten.silu_backward(grad, z)
    return found


def after_activation(tangent: Tensor, z: Tensor, activation: str, gated: bool) -> Tensor:
    """The tangent of the result, given that of `z`."""
    if not gated:
        return before_activation(tangent, z, activation, False)
    (gate, up), (of_gate, of_up) = z.chunk(2, -1), tangent.chunk(2, -1)
    through = before_activation(of_gate, gate, activation, False)
    return through * up + FUNCTIONS[activation](gate) * of_up
