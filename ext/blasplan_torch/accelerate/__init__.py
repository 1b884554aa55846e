"""`accelerate` and `report`: a model that was written for torch, with its products taken over."""

from typing import Any, TypeVar

from torch import nn

import blasplan as bp

from ..checkpoints.models import check_transformers
from ..nn.subclassing import may_change, original_class, subclass
from . import experts, layers, mlp, quantizing
from .reporting import report

__all__ = ["accelerate", "report"]

M = TypeVar("M", bound=nn.Module)


def accelerate(model: M, *, weights: bp.QuantScheme | None = None) -> M:
    """Make a model faster in place, and return it. `report` says what was done.

    Its linear layers and experts go through blasplan where that gains, and so do the activations
    and gates of its MLPs. Everything else is left to torch.

    Args:
        weights: A scheme in which to quantize and freeze the weights of those layers and experts.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    modules: list[Any] = list(model.modules())
    mixtures = [module for module in modules if experts.may_take(module)]
    if mixtures:
        check_transformers(model)
    if weights is not None:
        quantizing.quantize(model, mixtures, weights)
    experts.take(mixtures)
    for module in modules:
        if kind := layers.kind_for(module):
            module.__class__ = subclass(kind, original_class(module))
    for module in modules:
        if may_change(module) and mlp.sites(module):
            module.__class__ = subclass(mlp.MLP, original_class(module))
    return model
