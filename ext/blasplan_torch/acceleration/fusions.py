"""What stands in for a pattern in a module's `forward`.

Each is given the very objects that the pattern would call, and calls them as it did unless it can
fuse them now. So a hook, an adapter or a new layer takes effect whenever it comes.
"""

from typing import Any

import torch
from torch import Tensor, nn

import blasplan as bp

from ..activations import FUNCTIONS
from ..takeover import attempt, result_dtype, wants_layer
from .joining import joined, joint_of, trained
from .layers import activates_apart, fused, is_not_worth_fusing, is_open, wants_quantized
from .mixing import is_bare
from .probing import proven


def activated(layer: Any, activation: Any, keywords: dict[str, Any], x: Any) -> Any:
    """`activation(layer(x), **keywords)`"""
    name = proven(activation, keywords)
    if name is None or not is_open(layer):
        return activation(layer(x), **keywords)
    y = None if activates_apart(layer, name) else fused(layer, x, {"activation": name})
    return FUNCTIONS[name](layer.forward(x)) if y is None else y


def _joint_gate(layers: tuple[Any, Any], x: Any, name: str) -> Tensor | None:
    joint = joint_of(layers)
    if joint is None or joint.widths[0] != joint.widths[1]:
        return None
    epilogue = {"activation": name, "gated": True, "bias": joint.wholes.get("bias")}
    weights = biases = None
    if torch.is_grad_enabled():
        weights, biases = trained(layers, "weight"), trained(layers, "bias")
    if joint.scheme is not None:
        if not wants_quantized(x):
            return None
    elif not wants_layer(x, joint.trainable if weights else joint.wholes["weight"], True, epilogue):
        return None
    if biases:
        epilogue["bias"] = joined(epilogue["bias"], *biases)
    if weights:
        return attempt(x, bp.transpose(joined(joint.wholes["weight"], *weights)), epilogue)
    return attempt(x, joint.operands(x.dtype)[0], epilogue)


def gated(gate: Any, up: Any, activation: Any, keywords: dict[str, Any], x: Any) -> Any:
    """`activation(gate(x), **keywords) * up(x)`"""
    name = proven(activation, keywords)
    if name and is_open(gate) and is_open(up):
        y = None if is_not_worth_fusing(gate, x) else _joint_gate((gate, up), x, name)
        return FUNCTIONS[name](gate.forward(x)) * up.forward(x) if y is None else y
    return activation(gate(x), **keywords) * up(x)


def halved(layer: Any, activation: Any, keywords: dict[str, Any], x: Any) -> Any:
    """`activation(gate, **keywords) * up`, where these are the halves of `layer(x)`"""
    name = proven(activation, keywords)
    y = fused(layer, x, {"activation": name, "gated": True}) if name and is_open(layer) else None
    if y is None:
        gate, up = layer(x).chunk(2, -1)
        return activation(gate, **keywords) * up
    return y


def _is_idle(dropout: Any) -> bool:
    is_plain = type(dropout) is nn.Dropout and is_bare(dropout)
    return is_plain and not (dropout.training and dropout.p)


def added(layer: Any, dropout: Any, x: Any, residual: Any) -> Any:
    """`dropout(layer(x)) + residual`, where `dropout` may be None.

    A residual of another type than the product is added by torch, which knows their common type.
    """
    if (
        type(x) is type(residual) is Tensor
        and residual.dtype is result_dtype(x)
        and is_open(layer)
        and (dropout is None or _is_idle(dropout))
        and (y := fused(layer, x, {"c": residual})) is not None
    ):
        return y
    return (layer(x) if dropout is None else dropout(layer(x))) + residual
