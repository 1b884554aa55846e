"""Linear layers that blasplan has taken over. The compiler traces their `forward`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import blasplan as bp
from blasplan import frontend
from blasplan.frontend import Oriented

from .. import policy
from .._private import PARAMETERS, is_any_autocast_enabled, is_bare, weight_and_bias
from ..formulas import FUNCTIONS
from ..nn.linear import Linear
from ..nn.subclassing import (
    Kind,
    forward_of,
    has_plain_attributes,
    may_change,
    origin,
    original_class,
    recipe_of,
)
from ..policy import ALIGNED
from ..tensors.dtypes import BY_NAME, COMPUTE, FP8, HALVES, compute_for
from ..tensors.quantized import QuantizedTensor, is_rearranged
from ..tensors.subclasses import BARE
from ..weights import products

_OF_LINEAR = "torch.nn.modules.linear", "Linear.forward"
_OF_CONV1D = "transformers.pytorch_utils", "Conv1D.forward"
_OUR_FORWARD = Linear.forward
_is_traced = torch.compiler.is_dynamo_compiling


def _attempt(layer: Any, x: Tensor, b: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The product, or None if blasplan refuses it."""
    if compute := compute_for(x, layer):
        kwargs["compute"] = compute
    try:
        result: Tensor = bp.matmul(x, b, **kwargs)
    except policy.REFUSALS:
        return None
    return result


def _forward_for(base: Any, original: Any) -> Any:
    if origin(original) not in (_OF_LINEAR, _OF_CONV1D):
        return None
    is_transposed = origin(original) == _OF_LINEAR
    inputs, outputs = ("in_features", "out_features") if is_transposed else ("nx", "nf")

    def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if base.forward is not original or len(args) != 1 or kwargs:
            return base.forward(layer, *args, **kwargs)
        x, state = args[0], layer.__dict__
        own = state[PARAMETERS]
        # The policy's commonest answer. Even to ask would slow a model that waits for the host.
        if (
            type(weight := own.get("weight")) is nn.Parameter
            and weight.dtype in HALVES
            and not (state.get(inputs, 1) | state.get(outputs, 1)) % ALIGNED
            and "bias" in own
            and state.get(COMPUTE) != FP8
            and not ("weight" in state or "bias" in state)
        ):
            if _is_traced():
                policy.request_fusion(weight.device, True)
            if is_transposed or not torch.is_grad_enabled():  # autograd would record the transpose
                return functional.linear(x, weight if is_transposed else weight.T, own["bias"])
            return original(layer, x)
        weight, bias = weight_and_bias(layer)
        if type(weight) is QuantizedTensor and weight.form.is_transposed != is_transposed:
            return products.linear(x, weight, bias, layer)
        if policy.takes_layer(x, weight, bias, is_transposed, None, layer):
            b = Oriented("T", weight) if is_transposed else weight
            if (y := _attempt(layer, x, b, {"bias": bias})) is not None:
                return y
        if is_transposed and weight is not None:  # torch's own way to the parameters is slower
            return functional.linear(x, weight, bias)
        return original(layer, x)

    return forward


LINEAR, CONV1D = Kind("linear", _forward_for), Kind("conv1d", _forward_for)
_KINDS = LINEAR, CONV1D


def kind_for(module: nn.Module) -> Kind | None:
    """For a layer whose `forward` is torch's or transformers', and finds its parameters."""
    cls = original_class(module)
    kind = {_OF_LINEAR: LINEAR, _OF_CONV1D: CONV1D}.get(origin(forward_of(cls)) or ("", ""))
    if kind is None or isinstance(module, nn.LazyLinear) or not may_change(module):
        return None
    return kind if has_plain_attributes(cls, ("weight", "bias")) else None


def _is_our_quantized(x: Any) -> bool:
    return type(x) is Linear and type(weight_and_bias(x)[0]) is QuantizedTensor


def is_taken(x: Any) -> bool:
    """Whether it is a layer that blasplan may run."""
    recipe = recipe_of(type(x))
    return _is_our_quantized(x) or (recipe is not None and recipe.kind in _KINDS)


def fusable(x: Any) -> Kind | None:
    """The kind of a layer that computes only a product and a bias, and whose call nobody sees."""
    cls = type(x)
    if (recipe := recipe_of(cls)) is not None:
        kind, base, original, forward = recipe
        is_unpatched = cls.forward is forward and base.forward is original
        return kind if is_unpatched and kind in _KINDS and is_bare(x) else None
    if _is_our_quantized(x) and cls.forward is _OUR_FORWARD and is_bare(x):
        return None if x.activation else LINEAR
    return None


def _taken(layer: Any, kind: Kind, x: Any, epilogue: str) -> tuple[Any, Any] | None:
    """`b` and the bias, if blasplan should run this layer with this epilogue."""
    weight, bias = weight_and_bias(layer)
    if type(weight) is QuantizedTensor:
        is_as_stored = weight.form.is_transposed == (kind is CONV1D) and not is_rearranged(weight)
        return (
            (products.operand(weight, x.dtype), bias) if is_as_stored and type(x) in BARE else None
        )
    if not policy.takes_layer(x, weight, bias, kind is LINEAR, epilogue, layer):
        return None
    return Oriented("T", weight) if kind is LINEAR else weight, bias


def activated(layer: Any, kind: Kind, activation: Any, name: str, x: Any) -> Any:
    """`activation(layer(x))`. Apart, the activation is still one kernel, however it is written."""
    if taken := _taken(layer, kind, x, name):
        y = _attempt(layer, x, taken[0], {"bias": taken[1], "activation": name})
        if y is not None:
            return y
    y = layer.forward(x)
    return FUNCTIONS[name](y) if type(y) is Tensor and y.is_floating_point() else activation(y)


def _following(layer: Any, x: Tensor) -> Any:
    """The `b` of a quantized layer that may round its input to FP8, or else None."""
    if not (kind := fusable(layer)) or type(weight_and_bias(layer)[0]) is not QuantizedTensor:
        return None
    taken = compute_for(x, layer) == FP8 and _taken(layer, kind, x, "")
    return taken[0] if taken else None


def on_rounded(layer: Any, h: bp.Quantized) -> Any:
    """The layer that `gated` was told of, for an input that it has rounded."""
    weight, bias = weight_and_bias(layer)
    return bp.matmul(h, products.operand(weight, BY_NAME[h.dtype]), bias=bias, compute=FP8)


def gated(gate: Any, up: Any, kinds: Any, activation: Any, name: str, x: Any, rest: Any) -> Any:
    """`activation(gate(x)) * up(x)`, which in inference is one product. That may be a `Quantized`
    for the first of the modules that follow."""
    is_inference = type(x) is Tensor and not (x.requires_grad and torch.is_grad_enabled())
    if is_inference and not is_any_autocast_enabled():
        first = _taken(gate, kinds[0], x, "gate")
        second = first and _taken(up, kinds[1], x, "gate")
        if first and second and (compute := compute_for(x, gate)) == compute_for(x, up):
            options: Any = {"biases": (first[1], second[1]), "compute": compute}
            if compute == FP8 and rest:
                options["following"] = _following(rest[0], x)
            try:
                return frontend.gated_matmul(x, first[0], second[0], activation=name, **options)
            except policy.REFUSALS:
                pass
    return activated(gate, kinds[0], activation, name, x) * up.forward(x)
