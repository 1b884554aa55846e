"""Linear layers that blasplan has taken over, and their products with an epilogue."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import blasplan as bp

from .. import takeover
from ..linear import QuantizedLinear
from ..subclasses import BARE
from ..takeover import attempt, wants_layer
from . import sharing
from .mixing import Mixin, is_bare

_is_compiling = torch.compiler.is_compiling


def _product(x: Any, weight: Any, bias: Any, trans_b: bool, epilogue: dict[str, Any]) -> Any:
    if bias is not None:
        epilogue["bias"] = bias
    if not wants_layer(x, weight, trans_b, epilogue):
        return None
    return attempt(x, bp.transpose(weight) if trans_b else weight, epilogue)


class TakenLinear(Mixin):
    _has_siblings = False

    def forward(self, input: Tensor) -> Tensor:
        y = sharing.result(self, input) if self._has_siblings and not _is_compiling() else None
        if y is None:
            weight: Any = self.weight
            bias: Any = self.bias
            y = _product(input, weight, bias, True, {})
            return functional.linear(input, weight, bias) if y is None else y
        return y


class TakenConv1D(Mixin):
    def forward(self, x: Tensor) -> Tensor:
        y = _product(x, self.weight, self.bias, False, {})
        return super().forward(x) if y is None else y  # type: ignore[no-any-return]


class SharingQuantized(Mixin):
    """A quantized layer that has siblings."""

    def forward(self, input: Tensor) -> Tensor:
        y = None if _is_compiling() else sharing.result(self, input)
        return super().forward(input) if y is None else y


_TRANSPOSES: dict[Any, bool] = {TakenLinear.forward: True, TakenConv1D.forward: False}
_QUANTIZED = QuantizedLinear.forward, SharingQuantized.forward


def is_layer(x: Any) -> bool:
    """Whether `x` is a module that computes only a product and a bias, through blasplan."""
    forward = getattr(type(x), "forward", None)
    if forward in _QUANTIZED:
        return x.activation is None and not x._padding and x._buffers["columns"] is None
    return forward in _TRANSPOSES


def is_open(x: Any) -> bool:
    """Whether `x` is a layer whose call may be left out."""
    return is_layer(x) and is_bare(x)


def wants_quantized(x: Any) -> bool:
    return type(x) in BARE and takeover.is_unobserved()


def fused(layer: nn.Module, x: Any, **epilogue: Any) -> Any:
    """The result of an open layer with an epilogue, or None to leave those to separate calls."""
    trans_b = _TRANSPOSES.get(type(layer).forward)
    if trans_b is not None:
        return _product(x, layer.weight, layer.bias, trans_b, epilogue)
    if not wants_quantized(x):
        return None
    assert isinstance(layer, QuantizedLinear)
    return attempt(x, layer._operand(x.dtype), {"bias": layer.bias, **epilogue})
