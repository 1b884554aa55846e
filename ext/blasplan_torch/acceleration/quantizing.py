"""Quantizing the weights of a model's layers and experts, in place."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import blasplan as bp

from ..checkpoints.layer import Repacked
from ..checkpoints.models import is_conv1d
from ..holding import Holder
from ..linear import Linear, QuantizedLinear
from ..subclasses import BARE
from ..takeover import FLOATS
from . import experts
from .bytecode import weights_read
from .mixing import original_class

WHY_PLAIN = "_blasplan_why_plain"  # on a module that was left unquantized


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """The layers that PEFT trains, beside the one that it has wrapped."""
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapter := getattr(module, name, None), nn.Module):
                yield from adapter.modules()


def _read_directly(model: nn.Module) -> Iterator[nn.Module]:
    for owner in model.modules():
        cls: Any = original_class(owner)
        is_adapted = hasattr(cls, "adapter_layer_names")  # which reads only to merge
        if not is_adapted and (names := weights_read(cls)):
            yield from (x for path, x in owner.named_modules() if path.split(".")[-1] in names)


def _weights(module: Any) -> dict[str, Any]:
    """Each as `(..., out_features, in_features)`."""
    if experts.is_experts(module):
        names, is_transposed = experts.weight_names(module), module.is_transposed
    else:
        names, is_transposed = ("weight",), is_conv1d(module)  # type: ignore[assignment]
    found = {name: module._parameters.get(name) for name in names}
    return {name: x.mT if is_transposed and x is not None else x for name, x in found.items()}


def _misfit(weight: Any, scheme: bp.QuantScheme) -> str | None:
    if type(weight) not in BARE or weight.dtype not in FLOATS:
        return "its weight is not a plain parameter"
    try:
        scheme.values_shape(tuple(weight.shape))
    except ValueError:
        return f"{scheme} does not divide its weight"
    return None


def _quantize(module: Any, scheme: bp.QuantScheme) -> None:
    weights = {name: bp.quantize(x.detach(), scheme) for name, x in _weights(module).items()}
    for name in weights:
        del module._parameters[name]
    if "weight" not in weights:
        for name, weight in weights.items():
            module.add_module(name, Holder()._hold(weight))
        return
    weight = weights["weight"]
    fusion = (module.activation, module.gated) if isinstance(module, Linear) else (None, False)
    module.__class__ = QuantizedLinear
    module._fill(Repacked(weight, weight.shape[1]), module.bias, *fusion)


def check(scheme: Any, modules: list[nn.Module]) -> None:
    """Raise before anything has changed."""
    if not isinstance(scheme, bp.QuantScheme):
        raise TypeError(f"weights is {scheme!r}; give a scheme, such as blasplan.schemes.Q4_0")
    bp.quantize(torch.empty((0, 0), device="cpu"), scheme)  # which refuses some schemes
    if any(isinstance(x, Tensor) and x.is_meta for m in modules for x in _weights(m).values()):
        raise ValueError("the model has weights on the meta device; load them before quantizing")


def quantize(model: nn.Module, modules: list[nn.Module], scheme: bp.QuantScheme) -> None:
    """One module at a time, so that each plain weight is freed before the next is read."""
    uses = Counter(id(x) for module in model.modules() for x in module._parameters.values())
    reasons = dict.fromkeys(_read_directly(model), "its owner reads its weight")
    reasons |= dict.fromkeys(_adapters(model), "it is an adapter")
    for module in modules:
        is_tied = any(
            x is not None and uses[id(x)] > 1 for x in map(module._parameters.get, _weights(module))
        )
        misfits = [_misfit(x, scheme) for x in _weights(module).values()]
        why = (
            "its weight is tied"
            if is_tied
            else reasons.get(module) or next(filter(None, misfits), None)
        )
        if why:
            vars(module)[WHY_PLAIN] = why
        else:
            _quantize(module, scheme)
