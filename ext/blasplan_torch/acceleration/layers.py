"""Linear layers that blasplan has taken over, and their products with an epilogue."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from blasplan.frontend import ALIGNMENT, Oriented

from ..linear import QuantizedLinear
from ..subclasses import BARE
from ..takeover import attempt, is_unobserved, wants_layer
from . import brevity, sharing
from .mixing import Mixin, is_bare, is_parametrized

_HALVES = torch.bfloat16, torch.float16
_ALIGNED = ALIGNMENT // 2  # elements of those types
_SLOWER = 16  # wider types, than 16 bits on tensor cores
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
    inputs, outputs = layer._widths()
    if inputs % _ALIGNED or outputs % _ALIGNED:
        return False
    return weight.dtype in _HALVES or _is_autocast_enabled()


def _plain_weight(layer: Any) -> Any:
    return layer._parameters.get("weight") if isinstance(layer, Taken) else None


def is_left_bare(layer: Any) -> bool:
    """Whether a module is a layer of ours that torch runs, unless it has an epilogue."""
    return (weight := _plain_weight(layer)) is not None and is_commonplace(layer, weight)


def activates_apart(layer: Any, activation: str) -> bool:
    """Whether our way would be torch's: a product, and a kernel for what cuBLASLt cannot fuse."""
    return activation in ("silu", "gelu_erf") and is_left_bare(layer)


def _least_halves(layer: Any) -> int:
    least: int = brevity.LEAST_WORK // (layer._widths()[1] or 1)
    return least


def least_input(layer: Any) -> int:
    """The elements under which a layer is too brief to hide what taking it costs the host.

    Unaligned rows of 16 bits slow torch so much that such a layer is always taken, unless compiled.
    """
    if (weight := _plain_weight(layer)) is None:
        return 0
    least = _least_halves(layer)
    if is_commonplace(layer, weight):
        return least
    return 0 if weight.dtype in _HALVES else least // _SLOWER


def is_not_worth_fusing(layer: Any, x: Any) -> bool:
    """Whether a layer is that brief, or is commonplace and trains."""
    if type(x) is not Tensor or not (least := least_input(layer)):
        return False
    is_trained = _is_grad_enabled() and layer._parameters["weight"].requires_grad
    return x.numel() < least or (is_trained and is_left_bare(layer))


class Taken(Mixin):
    """A layer with a plain weight. Most calls go back to torch, and must find that out quickly."""

    _is_left, _least_input = False, 0

    def _widths(self) -> tuple[Any, Any]:
        return self.in_features, self.out_features

    def _prepare(self) -> None:
        self._is_left, self._least_input = is_left_bare(self), least_input(self)

    def _declines(self, x: Any) -> bool:
        if type(x) is Tensor and (
            brevity.is_brief_when_compiled(x.numel(), self._least_input or _least_halves(self))
            if _is_traced()
            else x.numel() < self._least_input
        ):
            return True
        return is_parametrized(self) or is_left_bare(self)


class TakenLinear(Taken):
    weight: Tensor
    bias: Tensor | None
    _siblings: sharing.Siblings | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self._is_left or self._declines(input):
            own: dict[str, Any] = self._parameters
            if "weight" in own and "bias" in own:  # by a shorter way than torch's own
                return functional.linear(input, own["weight"], own["bias"])
            return functional.linear(input, self.weight, self.bias)
        weight, bias = weight_and_bias(self)
        y = sharing.result(self, input) if self._siblings and not _is_traced() else None
        if y is None and wants_layer(input, weight, True, {"bias": bias}):
            y = attempt(input, Oriented("T", weight), {"bias": bias})
        return functional.linear(input, weight, bias) if y is None else y


class TakenConv1D(Taken):
    weight: Tensor
    bias: Tensor

    def _widths(self) -> tuple[Any, Any]:
        return self.nx, self.nf

    def forward(self, x: Tensor) -> Tensor:
        y = None
        if not (self._is_left or self._declines(x)):
            weight, bias = weight_and_bias(self)
            if wants_layer(x, weight, False, epilogue := {"bias": bias}):
                y = attempt(x, weight, epilogue)
        if y is None and _is_traced():  # where `super` would add guards to every call
            return functional.linear(x, self.weight.T, self.bias)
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
