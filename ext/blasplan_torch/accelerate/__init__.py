"""`accelerate` and `report`: a model that was written for torch, with its products taken over."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

import blasplan as bp

from ..generation import check_graphs, set_graphs
from ..nn.linear import Linear, watch_loading
from ..nn.models import check_transformers, mark
from ..nn.subclassing import may_change, original_class, subclass
from ..tensors.dtypes import COMPUTE, FP8, check_compute
from . import choosing, experts, layers, mlp, precompiling, quantizing
from .reporting import report

__all__ = ["accelerate", "report"]

M = TypeVar("M", bound=nn.Module)


def accelerate(
    model: M,
    *,
    weights: bp.QuantScheme | None = None,
    skip: Iterable[str] = (),
    compute: str | None = None,
    graphs: bool | None = None,
    precompile: bool = True,
) -> M:
    """Make a model faster in place, and return it. `report` says what was done.

    Its linear layers and experts go through blasplan where that gains, and so do the activations
    and gates of its MLPs. Everything else is left to torch.

    Args:
        weights: A scheme in which to quantize and freeze the weights of those layers and experts.
        skip: `fnmatch` patterns of the names of modules whose weights stay plain.
        compute: A mode that layers may use where it gains, in the backward pass too: "fp8" for
            those of 16-bit numbers other than heads and routers, or one such as "f16x3" for those
            of 32-bit numbers. "f32" takes back an earlier one.
        graphs: Whether `generate` replays its decoding step as a CUDA graph. By default that stays
            as it is.
        precompile: Whether to compile now, on all cores, the kernels that its layers on a GPU can
            need for inference at any length. Otherwise each is compiled at its first call.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if skip and weights is None:
        raise ValueError("skip was given, but it needs weights")
    check_compute(compute)
    check_graphs(graphs)
    modules: list[Any] = list(model.modules())
    mixtures = [module for module in modules if experts.may_take(module)]
    if mixtures:
        check_transformers(model)
    plan = {} if weights is None else quantizing.planned(model, weights, skip)
    experts.take(mixtures)
    for module in modules:
        if kind := layers.kind_for(module):
            module.__class__ = subclass(kind, original_class(module))
    for module in modules:
        if may_change(module) and mlp.sites(module):
            module.__class__ = subclass(mlp.MLP, original_class(module))
    if compute is not None:
        taken = {*mixtures, *[x for x in modules if layers.is_taken(x) or isinstance(x, Linear)]}
        for module in taken - choosing.kept_in_16_bits(model) if compute == FP8 else taken:
            vars(module)[COMPUTE] = compute
    try:
        if weights is not None:
            quantizing.quantize(model, weights, plan)
    finally:
        for module in modules:
            watch_loading(module, weights if layers.is_taken(module) else None)
        mlp.forget_sizes(model)
        mark(model)
    if graphs is not None:
        set_graphs(model, graphs)
    if precompile:
        precompiling.precompile(modules)
    return model
