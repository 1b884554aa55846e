"""Quantizing the weights of a model's layers and experts, in place."""

from collections.abc import Iterable

from torch import nn

import blasplan as bp

from ..tensors.quantized import as_tensor
from .choosing import Verdict, verdicts

WHY_PLAIN = "_blasplan_why_plain"  # on a module with a weight that was left unquantized


def chosen(model: nn.Module, scheme: bp.QuantScheme, skip: Iterable[str] = ()) -> dict[str, bool]:
    """The names of the parameters to quantize, each with whether it is stored transposed."""
    found = verdicts(model, scheme, skip)
    return {name: x.is_transposed for name, x in found.items() if not x.why_plain}


def planned(model: nn.Module, scheme: bp.QuantScheme, skip: Iterable[str]) -> dict[str, Verdict]:
    """For a model that has its weights. Every mistake is raised here, before it is touched."""
    found = verdicts(model, scheme, skip)
    for name, verdict in found.items():
        if not verdict.why_plain and model.get_parameter(name).is_meta:
            raise ValueError(
                f"{name} is on the meta device; quantize a model once it is loaded and before it "
                "is offloaded, or give weights to blasplan_torch.from_pretrained"
            )
    return found


def quantize(model: nn.Module, scheme: bp.QuantScheme, plan: dict[str, Verdict]) -> None:
    """One weight at a time, so that each plain one is freed before the next is read."""
    owners = {key: model.get_submodule(key.rpartition(".")[0]) for key in plan}
    for module in owners.values():
        vars(module).pop(WHY_PLAIN, None)
    for key, verdict in plan.items():
        module, name = owners[key], key.rpartition(".")[2]
        if verdict.why_plain:
            vars(module)[WHY_PLAIN] = verdict.why_plain
            continue
        old = module.get_parameter(name).detach()
        new = as_tensor(bp.quantize(old.mT if verdict.is_transposed else old, scheme))
        setattr(module, name, nn.Parameter(new.mT if verdict.is_transposed else new, False))
