"""`report`."""

import re
from collections import Counter
from typing import Any

import torch
from torch import nn

from blasplan.frontend import ALIGNMENT

from .. import policy
from .._private import weight_and_bias
from ..enabling import Enabled
from ..generation import GRAPHS
from ..nn.adapters import base_and_factors
from ..nn.linear import Linear
from ..nn.models import is_conv1d
from ..nn.subclassing import recipe_of
from ..tensors.dtypes import COMPUTE, FP8, HALVES
from ..tensors.quantized import QuantizedTensor
from ..tensors.subclasses import BARE
from . import activations, experts, layers, mlp
from .quantizing import WHY_PLAIN

_OF_MODEL = "Module", "Count", "Shape", "Runs as", "Why"
_OF_CONTEXT = "Function", "Count", "Operands", "Runs in", "Why"
_UNSEEN = "No product was seen. Those in TorchScript, in C++ and on other threads never are."
_LESS = "less memory to read"
_WATCHED = "not fused, as a hook, an adapter or a patch needs the separate calls"


def _epilogues(model: nn.Module) -> dict[nn.Module, tuple[str, str]]:
    """For each layer that an MLP may fuse: as the policy names that, and in words."""
    found: dict[nn.Module, Any] = {}
    for module in model.modules():
        for own, activation, _ in mlp.sites(module) if recipe_of(type(module)) else ():
            name = activations.name_of(activation) if all(map(layers.fusable, own)) else None
            entry = (name, f"{name} fused") if len(own) == 1 else ("gate", f"gated by {name}")
            found |= dict.fromkeys(own, entry if name else ("", ""))
    return found


def _schemes(weights: Any) -> str:
    return " and ".join({str(x.scheme): None for x in weights if type(x) is QuantizedTensor})


def _suits(module: nn.Module, compute: str) -> bool:
    dtypes = HALVES if compute == FP8 else (torch.float32, torch.complex64)
    return any(x.dtype in dtypes for x in module.parameters())


def _of_experts(module: Any) -> tuple[str, str, str]:
    weights = [base_and_factors(module, name)[0] for name in experts.weight_names(module)]
    first, schemes = weights[0], _schemes(weights)
    shape = " x ".join(map(str, first.shape))
    if (used := module.config._experts_implementation) != experts.NAME:
        return shape, "torch", f"the experts implementation is {used}"
    name = experts.fused_activation(module) or (experts.fused_gate(module, first) and "its own")
    way = f"ragged products{f' in {schemes}' if schemes else ''}"
    way += f", {name} {'gate ' * module.has_gate}fused" if name else ""
    if schemes:
        return shape, way, _LESS
    if not policy.is_on_gpu(first):
        return shape, "torch", "it is not on a GPU"
    if first.dtype not in HALVES:
        return shape, "torch", "ragged products gain in 16 bits, or under autocast"
    return shape, way, "no gathered or ungated copy is written"


def _of_layer(layer: Any, epilogue: str, words: str) -> tuple[str, str]:
    fused, weight = f", {words}" if words else "", weight_and_bias(layer)[0]
    if type(weight) is QuantizedTensor:
        return f"blasplan in {weight.scheme}{fused}", _LESS
    if isinstance(layer, Linear):
        return "blasplan", "it is a blasplan_torch.Linear"
    if weight is None:
        return "torch", "it is parametrized"
    if not layers.is_taken(layer) or "forward" in vars(layer):
        return "torch", "not accelerated" if layers.kind_for(layer) else "it has its own forward"
    if type(weight) not in BARE:
        return "torch", f"its weight is a {type(weight).__name__}"
    if not policy.is_on_gpu(weight):
        return "torch", "it is not on a GPU"
    if weight.dtype in HALVES and any(side * 2 % ALIGNMENT for side in weight.shape):
        return f"blasplan{fused}", "torch is slow on unaligned rows"
    if weight.dtype in HALVES and vars(layer).get(COMPUTE) == FP8:
        return f"blasplan{fused}", "faster arithmetic, for many rows"
    if weight.dtype in HALVES and epilogue not in policy.WORTH_FUSING:
        return "torch", "its kernel is the best for these widths"
    gain = "fewer launches" if fused else "planned for its shape"
    return f"blasplan{fused}", f"{gain}, for many rows"


def _of_model(model: nn.Module) -> list[tuple[str, ...]]:
    epilogues = _epilogues(model)
    rows: Counter[tuple[str, ...]] = Counter()
    names: dict[tuple[str, ...], str] = {}
    for name, module in model.named_modules():
        if experts.is_experts(module):
            shape, way, why = _of_experts(module)
        elif isinstance(module, nn.Linear) or is_conv1d(module):
            sides = ("nx", "nf") if is_conv1d(module) else ("in_features", "out_features")
            shape = " to ".join(str(getattr(module, side, "?")) for side in sides)
            way, why = _of_layer(module, *epilogues.get(module, ("", "")))
            if epilogues.get(module) == ("", "") or name.endswith("base_layer"):
                why += f"; {_WATCHED}"
        elif schemes := _schemes(own := [*module.parameters(recurse=False)]):
            shape, way, why = " x ".join(map(str, own[0].shape)), f"blasplan in {schemes}", _LESS
        else:
            continue
        compute = vars(module).get(COMPUTE)
        if compute and way != "torch" and _suits(module, compute):
            way += f", may use {compute}"
        if plain := vars(module).get(WHY_PLAIN):
            why += f"; not quantized, as {plain}"
        row = re.sub(r"(?<![^.])\d+(?![^.])", "*", name), shape, way, why
        rows[row] += 1
        names[row] = row[0] if row in names else name or "(the model)"
    return [(names[row], str(count), *row[1:]) for row, count in rows.items()]


def report(model: nn.Module | Enabled) -> str:
    """A table of how each linear layer and each layer of experts runs now, and why.

    For the context that `enabled()` gives, the table is of the products that it has seen.
    """
    if isinstance(model, Enabled):
        return _table(_OF_CONTEXT, *rows) if (rows := model.tally.rows()) else _UNSEEN
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise TypeError(f"model is a {kind}, but must be a torch.nn.Module, or from enabled()")
    graphs = [f"generate: {vars(x)[GRAPHS]}" for x in model.modules() if GRAPHS in vars(x)]
    return "\n\n".join([_table(_OF_MODEL, *_of_model(model)), *graphs])


def _table(*lines: tuple[str, ...]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
