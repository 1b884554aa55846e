"""Quantizing the weights of a model's layers and experts, in place."""

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import blasplan as bp

from .._private import parameters_of
from ..checkpoints.models import is_conv1d
from ..nn.holding import PARTS, Holder, hold
from ..nn.linear import Linear, QuantizedLinear
from ..nn.subclassing import may_change, original_class, subclass
from ..tensors.dtypes import FLOATS
from ..tensors.subclasses import BARE
from . import experts, layers
from .choosing import verdicts

WHY_PLAIN = "_blasplan_why_plain"  # on a module that was left unquantized


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """The layers that PEFT trains, beside the one that it has wrapped."""
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapter := getattr(module, name, None), nn.Module):
                yield from adapter.modules()


@functools.lru_cache(maxsize=1024)
def _weights_read(cls: type) -> frozenset[str]:
    """The names of the layers whose weight a class computes with, in place of calling them."""
    found = set()
    for name, method in [item for base in cls.__mro__ for item in vars(base).items()]:
        is_setup = any(word in name for word in ("init", "reset", "resize", "tie", "embeddings"))
        if is_setup or not inspect.isfunction(method):
            continue
        code = getattr(inspect.unwrap(method), "__code__", method.__code__)
        steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        read = [x.argval if x.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for x in steps]
        for layer, attribute, then in zip(read, read[1:], read[2:], strict=False):
            if layer and attribute == "weight" and then not in ("dtype", "device", "shape"):
                found.add(layer)
    return frozenset(found)


def _read_directly(model: nn.Module) -> Iterator[nn.Module]:
    for owner in model.modules():
        cls = original_class(owner)
        is_adapted = hasattr(cls, "adapter_layer_names")  # which reads only to merge
        if not is_adapted and (names := _weights_read(cls)):
            yield from (x for path, x in owner.named_modules() if path.split(".")[-1] in names)


def _weights(module: Any) -> dict[str, Any]:
    names = experts.weight_names(module) if experts.is_experts(module) else ["weight"]
    return {name: parameters_of(module).get(name) for name in names}


def _upright(module: Any, weight: Tensor) -> Tensor:
    """As `(..., out_features, in_features)`."""
    is_transposed = module.is_transposed if experts.is_experts(module) else is_conv1d(module)
    return weight.detach().mT if is_transposed else weight.detach()


def _why_plain(module: Any, scheme: bp.QuantScheme, uses: Counter[int]) -> str | None:
    cls = original_class(module)
    if is_conv1d(module) and cls.__module__ != "transformers.pytorch_utils":
        return "its class needs a transposed weight"
    if any(hasattr(module, name) for name in PARTS) or (
        not experts.is_experts(module) and cls.get_extra_state is not nn.Module.get_extra_state
    ):
        return "it has state under the names that a quantized layer needs"
    for weight in _weights(module).values():
        if type(weight) not in BARE or weight.dtype not in FLOATS:
            return "its weight is not a plain parameter"
        if uses[id(weight)] > 1:
            return "its weight is tied"
        try:
            scheme.values_shape(tuple(_upright(module, weight).shape))
        except ValueError:
            return f"{scheme} does not divide its weight"
    return None


def _quantize(module: Any, scheme: bp.QuantScheme) -> None:
    """Whatever may fail comes before the module is touched."""
    weights = {k: bp.quantize(_upright(module, x), scheme) for k, x in _weights(module).items()}
    if "weight" not in weights:
        for name, holder in {name: hold(Holder(), x) for name, x in weights.items()}.items():
            delattr(module, name)
            module.add_module(name, holder.train(module.training))
        return
    weight = weights["weight"]
    if type(module) is Linear:
        module.register_buffer("columns", None)
        module.__class__ = QuantizedLinear
    else:
        base = nn.Linear if is_conv1d(module) else original_class(module)
        module.__class__ = subclass(layers.QUANTIZED, base)
        module.out_features, module.in_features = weight.shape
    del parameters_of(module)["weight"]
    hold(module, weight)


def chosen(model: nn.Module, scheme: bp.QuantScheme, skip: Iterable[str] = ()) -> dict[str, bool]:
    """The names of the parameters to quantize, each with whether it is stored transposed."""
    found = verdicts(model, scheme, skip)
    return {name: x.is_transposed for name, x in found.items() if not x.why_plain}


def quantize(model: nn.Module, mixtures: list[Any], scheme: bp.QuantScheme) -> None:
    """One module at a time, so that each plain weight is freed before the next is read."""
    if not isinstance(scheme, bp.QuantScheme):
        raise TypeError(f"weights is {scheme!r}; give a scheme, such as blasplan.schemes.Q4_0")
    bp.quantize(torch.empty((0, 0), device="cpu"), scheme)  # which refuses some schemes
    modules = [
        x for x in model.modules() if layers.kind_for(x) or (type(x) is Linear and may_change(x))
    ]
    modules += [x for x in mixtures if not isinstance(x.down_proj, Holder)]
    if any(isinstance(x, Tensor) and x.is_meta for m in modules for x in _weights(m).values()):
        raise ValueError("the model has weights on the meta device; load them before quantizing")
    uses = Counter(id(x) for module in model.modules() for x in parameters_of(module).values())
    reasons = dict.fromkeys(_read_directly(model), "its owner reads its weight")
    reasons |= dict.fromkeys(_adapters(model), "it is an adapter")
    for module in modules:
        if why := _why_plain(module, scheme, uses) or reasons.get(module):
            vars(module)[WHY_PLAIN] = why
        else:
            _quantize(module, scheme)
            vars(module).pop(WHY_PLAIN, None)
