"""Linear layers that blasplan has taken over, and their products with an epilogue."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from blasplan.operands.wrappers import Oriented

from ..linear import QuantizedLinear
from ..subclasses import BARE
from ..takeover import attempt, is_unobserved, wants_layer
from . import sharing
from .mixing import Mixin, is_bare, is_parametrized

_TILE, _HALVES = 64, (torch.bfloat16, torch.float16)
_LEAST_WORK = 1 << 34  # multiply-adds, which take an H100 about as long as our checks take the host
_is_traced, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
_is_autocast_enabled = torch._C._is_any_autocast_enabled


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """A module's attributes are slow to read, so they are read only if they are no parameters."""
    own = layer._parameters
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return layer.weight, layer.bias


def is_commonplace(layer: Any, weight: Any) -> bool:
    """Whether torch's kernel for a linear layer is the best at any length, but for an epilogue.

    Deciding that for each call would cost a model that waits for the host more than it could gain.
    """
    is_whole = not (layer.in_features % _TILE or layer.out_features % _TILE)
    return is_whole and (weight.dtype in _HALVES or _is_autocast_enabled())


def is_left_bare(layer: Any) -> bool:
    """Whether a module is a layer of ours that torch runs, unless it has an epilogue."""
    is_ours = isinstance(layer, TakenLinear) and not is_parametrized(layer)
    return is_ours and is_commonplace(layer, weight_and_bias(layer)[0])


def activates_apart(layer: Any, activation: str) -> bool:
    """Whether our way would be torch's: a product, and a kernel for what cuBLASLt cannot fuse."""
    return activation in ("silu", "gelu_erf") and is_left_bare(layer)


def is_not_worth_fusing(layer: Any, x: Any) -> bool:
    """Whether a commonplace layer trains, or is too brief to hide what fusing costs the host."""
    weight = layer._parameters.get("weight") if isinstance(layer, TakenLinear) else None
    if weight is None or type(x) is not Tensor or not is_commonplace(layer, weight):
        return False
    is_brief = x.numel() * layer.out_features < _LEAST_WORK
    return is_brief or (weight.requires_grad and _is_grad_enabled())


class TakenLinear(Mixin):
    _siblings: sharing.Siblings | None = None

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if not (is_commonplace(self, weight) or is_parametrized(self)):
            y = sharing.result(self, input) if self._siblings and not _is_traced() else None
            if y is None and wants_layer(input, weight, True, {"bias": bias}):
                y = attempt(input, Oriented("T", weight), {"bias": bias})
            if y is not None:
                return y
        return functional.linear(input, weight, bias)


class TakenConv1D(Mixin):
    def forward(self, x: Tensor) -> Tensor:
        y = None
        if not is_parametrized(self):
            weight, bias = weight_and_bias(self)
            if wants_layer(x, weight, False, epilogue := {"bias": bias}):
                y = attempt(x, weight, epilogue)
        return super().forward(x) if y is None else y


class SharingQuantized(Mixin):
    _siblings: sharing.Siblings

    def forward(self, input: Tensor) -> Tensor:
        y = None if _is_traced() else sharing.result(self, input)
        return super().forward(input) if y is None else y


_TRANSPOSES: dict[Any, bool] = {TakenLinear.forward: True, TakenConv1D.forward: False}
_QUANTIZED = QuantizedLinear.forward, SharingQuantized.forward


def is_layer(x: Any) -> bool:
    """Whether `x` is a module that computes only a product and a bias, through blasplan."""
    forward = getattr(type(x), "forward", None)
    if forward in _TRANSPOSES:
        return True
    is_quantized = forward in _QUANTIZED
    return is_quantized and not (x.activation or x._padding) and x._buffers["columns"] is None


def is_open(x: Any) -> bool:
    """Whether `x` is a layer whose call may be left out, and whose weight is free to read."""
    return is_layer(x) and is_bare(x) and not is_parametrized(x)


def wants_quantized(x: Any) -> bool:
    return type(x) in BARE and is_unobserved()


def fused(layer: Any, x: Any, epilogue: dict[str, Any]) -> Tensor | None:
    """The result of an open layer with an epilogue, or None to leave those to separate calls."""
    trans_b = _TRANSPOSES.get(type(layer).forward)
    if trans_b is None:
        epilogue["bias"] = layer._parameters["bias"]
        return attempt(x, layer._operand(x.dtype), epilogue) if wants_quantized(x) else None
    weight, epilogue["bias"] = weight_and_bias(layer)
    if is_not_worth_fusing(layer, x) or not wants_layer(x, weight, trans_b, epilogue):
        return None
    return attempt(x, Oriented("T", weight) if trans_b else weight, epilogue)
