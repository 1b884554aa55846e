"""The activations and the product in torch's own operations, which it can fuse and differentiate.

The compiler traces this file.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from blasplan.frontend import arguments, constant

from ._private import is_forward_mode

NAMED = (
    (torch.relu, "relu"),
    (functional.relu, "relu"),
    (functional.gelu, "gelu_erf"),
    (functional.silu, "silu"),
)
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: function for function, name in NAMED},
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
}


@constant
def _registered_name(activation: Any) -> str:
    return arguments.activation_name(activation)


def name_of(activation: Any) -> Any:
    """The name of an activation that may be given as a function."""
    if not callable(activation):
        return activation
    for known, name in NAMED:
        if activation is known:
            return name
    return _registered_name(activation)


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
        form = {"gelu": "tanh", "gelu_erf": "none"}[activation]
        found = torch.ops.aten.gelu_backward(grad, z, approximate=form)
    elif torch.is_grad_enabled() or is_forward_mode():  # torch's has no derivative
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


def product(a: Tensor, b: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """What `bp.matmul` means, for a call that the policy leaves to torch."""
    bias = kwargs.get("bias")
    if bias is not None and "alpha" not in kwargs and b.ndim == 2 and bias.shape == b.shape[1:]:
        z, bias = functional.linear(a, b.mT, bias), None
    else:
        z = torch.matmul(a, b)
    if "alpha" in kwargs:
        z = z * kwargs["alpha"]
    if "c" in kwargs:
        z = z + (kwargs["c"] * kwargs["beta"] if "beta" in kwargs else kwargs["c"])
    if bias is not None:
        z = z + bias
    if "activation" in kwargs:
        z = activated(z, name_of(kwargs["activation"]), bool(kwargs.get("gated")))
    return z.contiguous()
