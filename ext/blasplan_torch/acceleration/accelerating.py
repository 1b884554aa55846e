"""`accelerate`."""

from typing import Any, TypeVar

from torch import nn

import blasplan as bp

from ..checkpoints.models import is_conv1d
from ..holding import Holder
from ..linear import Linear
from . import blocks, experts, quantizing
from .layers import TakenConv1D, TakenLinear
from .mixing import Mixin, may_mix, mix, original_class

M = TypeVar("M", bound=nn.Module)

_REPLACED = None, "auto", "eager", "grouped_mm", "batched_mm"  # any other was chosen on purpose


def mixin_for(module: nn.Module) -> type[Mixin] | None:
    """What takes over a layer, if its `forward` is still that of torch or of transformers."""
    cls = original_class(module)
    if not may_mix(module):
        return None
    if cls.forward is nn.Linear.forward and not isinstance(module, nn.LazyLinear):
        return TakenLinear
    is_own = is_conv1d(module) and cls.forward.__module__ == "transformers.pytorch_utils"
    return TakenConv1D if is_own else None


def _take_experts(modules: list[Any]) -> None:
    """They share their configuration, so all are read before it is changed."""
    for module in modules:
        if (former := module.config._experts_implementation) != experts.NAME:
            vars(module)[experts.FORMER] = former or "eager"
        experts.examine(module)
    for module in modules:
        module.config._experts_implementation_internal = experts.NAME


def _is_quantizable(module: Any) -> bool:
    if experts.is_experts(module):
        return not isinstance(module.down_proj, Holder)
    return type(module) is Linear or mixin_for(module) is not None


def accelerate(model: M, *, weights: bp.QuantScheme | None = None) -> M:
    """Make a model faster in place, and return it. `report` says what was done.

    Its linear layers and experts go through blasplan where that gains, with the activations, gates
    and residuals that can be proved to follow them. Everything else is left to torch.

    Args:
        weights: A scheme in which to quantize and freeze the weights of those layers and experts.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    modules: list[Any] = list(model.modules())
    mixtures = [
        x
        for x in modules
        if experts.is_experts(x) and x.config._experts_implementation in (*_REPLACED, experts.NAME)
    ]
    if weights is not None:
        others = [x for x in modules if not experts.is_experts(x)]
        candidates = [x for x in (*others, *mixtures) if _is_quantizable(x)]
        quantizing.check(weights, candidates)
        quantizing.quantize(model, candidates, weights)
    _take_experts(mixtures)
    for module in modules:
        if mixin := mixin_for(module):
            mix(module, mixin)
    for module in modules:
        blocks.fuse_within(module)
    return model
