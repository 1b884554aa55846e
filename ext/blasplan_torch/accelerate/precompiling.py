"""The products that an accelerated model asks of blasplan in eager inference, to compile them."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from blasplan.frontend import Oriented, precompiling
from blasplan.frontend.precompiling import LONGEST, Layer

from .. import policy
from .._private import weight_and_bias
from ..nn.adapters import base_and_factors
from ..nn.linear import Linear
from ..tensors.dtypes import FP8, NAMES, compute_for
from ..tensors.quantized import QuantizedTensor, is_rearranged
from ..tensors.subclasses import BARE
from ..weights.products import operand
from . import activations, experts, layers, mlp

_CHOICES = "num_experts_per_tok", "moe_topk", "top_k_experts"  # in a configuration


def _is_ready(weight: Any) -> bool:
    is_known = type(weight) is QuantizedTensor or type(weight) in BARE
    return is_known and not weight.is_meta and policy.is_on_gpu(weight)


def _input(weight: Any, features: int) -> torch.Tensor:
    """A long one, with one element of memory."""
    return torch.empty((), dtype=weight.dtype, device=weight.device).expand(LONGEST, features)


def _of_layer(layer: Any, epilogue: str | None = None, **fused: Any) -> Layer | None:
    """None if it never runs in blasplan with this epilogue."""
    (weight, bias), is_transposed = weight_and_bias(layer), isinstance(layer, nn.Linear)
    if not _is_ready(weight) or weight.ndim != 2 or not weight.numel():
        return None
    x, dtype = _input(weight, features := weight.shape[is_transposed]), NAMES[weight.dtype]
    if isinstance(layer, Linear) and not epilogue:
        fused = {"activation": layer.activation, "gated": layer.gated or None}
    arguments = {"bias": bias, "compute": compute_for(x, layer), **fused}
    if type(weight) is QuantizedTensor:
        if weight.form.is_transposed == is_transposed or (epilogue and is_rearranged(weight)):
            return None
        return Layer(dtype, operand(weight, weight.dtype), arguments)
    plain = Layer(dtype, Oriented("T", weight) if is_transposed else weight, arguments)
    if isinstance(layer, Linear):
        return plain
    if arguments["compute"] == FP8 or policy.takes_layer(x, weight, bias, is_transposed, epilogue):
        return plain._replace(least=policy.least_input(weight) // features)
    return None


def _of_site(site: Any, activation: Any, following: Any) -> Layer | None:
    """An activation with the layer before it, or a gate with its two."""
    if not ((name := activations.name_of(activation)) and all(map(layers.fusable, site))):
        return None
    if len(site) == 1:
        return _of_layer(site[0], name, activation=name)
    gate, up = (_of_layer(layer, "gate", activation=name, gated=True) for layer in site)
    if not (gate and up):
        return None
    may_round = gate.arguments["compute"] == FP8 and layers.fusable(following)
    is_packed = may_round and type(weight_and_bias(following)[0]) is QuantizedTensor
    second = _of_layer(following) if is_packed else None
    return gate._replace(up=(up.b, up.arguments["bias"]), following=second)


def _of_experts(module: Any) -> Layer | None:
    names, config = experts.weight_names(module), module.config
    up, down = weights = [base_and_factors(module, name)[0] for name in names]
    choices = next((getattr(config, name) for name in _CHOICES if hasattr(config, name)), None)
    if not (all(map(_is_ready, weights)) and isinstance(choices, int) and choices > 0):
        return None
    x, is_packed = _input(up, 1), QuantizedTensor in map(type, weights)
    if not (is_packed or policy.takes_experts(x, weights, LONGEST, False)):
        return None
    first, second = (
        Layer(
            NAMES[up.dtype],
            experts.operand_of(weight, module.is_transposed, up.dtype),
            {"bias": bias, "compute": compute_for(x, module)},
        )
        for weight, bias in zip((up, down), experts.biases_of(module), strict=True)
    )
    name = experts.fused_activation(module)
    fused = (
        {"activation": name, "gated": module.has_gate} if name else experts.fused_gate(module, up)
    )
    return first._replace(arguments=first.arguments | fused, following=second, choices=choices)


def _layers(modules: list[Any]) -> Iterator[Layer | None]:
    fused: set[nn.Module] = set()
    for module in modules:  # each before its children
        for site, activation, following in mlp.sites(module):
            if found := _of_site(site, activation, following):
                fused.update(site)
                yield found
        if experts.may_take(module):
            yield _of_experts(module)
        elif (layers.is_taken(module) or isinstance(module, Linear)) and module not in fused:
            yield _of_layer(module)


def _with_bar(jobs: Collection[Any]) -> Iterable[Any]:
    """It appears only if there is a wait."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        return jobs
    bar: Iterable[Any] = tqdm(jobs, "Compiling blasplan's kernels", unit="kernel", delay=1)
    return bar


def precompile(modules: list[Any]) -> None:
    with torch.no_grad():
        precompiling.precompile(filter(None, _layers(modules)), _with_bar)
