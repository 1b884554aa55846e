"""Quantizing the weights of a model's layers and experts, in place."""

from collections.abc import Iterable

from torch import Tensor, nn

import blasplan as bp

from ..nn.models import owner_of
from ..nn.offloading import Home, home_of
from ..tensors.quantized import as_tensor
from .choosing import Verdict, verdicts

WHY_PLAIN = "_blasplan_why_plain"  # on a module with a weight that was left unquantized


def _offloaded(module: nn.Module, name: str) -> Home | None:
    """Of a weight that accelerate keeps in the host's memory."""
    home = home_of(module, name)
    return home if home and home.key in home.state else None


def planned(model: nn.Module, scheme: bp.QuantScheme, skip: Iterable[str]) -> dict[str, Verdict]:
    """For a model that has its weights. Every mistake is raised here, before it is touched."""
    found = verdicts(model, scheme, skip)
    for name, verdict in found.items():
        is_meta = not verdict.why_plain and model.get_parameter(name).is_meta
        if is_meta and not _offloaded(*owner_of(model, name)):
            raise ValueError(
                f"{name} is on the meta device; quantize a model once it is loaded and before it "
                "is offloaded to disk, or give weights to blasplan_torch.from_pretrained"
            )
    return found


def _quantized(x: Tensor, scheme: bp.QuantScheme, is_transposed: bool) -> Tensor:
    made = as_tensor(bp.quantize(x.detach().mT if is_transposed else x.detach(), scheme))
    return made.mT if is_transposed else made


def note_reasons(model: nn.Module, plan: dict[str, Verdict]) -> None:
    """Why each weight that the plan leaves plain is so, for `report`."""
    for key in plan:
        vars(owner_of(model, key)[0]).pop(WHY_PLAIN, None)
    for key, verdict in plan.items():
        if verdict.why_plain:
            vars(owner_of(model, key)[0])[WHY_PLAIN] = verdict.why_plain


def quantize(model: nn.Module, scheme: bp.QuantScheme, plan: dict[str, Verdict]) -> None:
    """One weight at a time, so that each plain one is freed before the next is read."""
    note_reasons(model, plan)
    for key, verdict in plan.items():
        if verdict.why_plain:
            continue
        module, name = owner_of(model, key)
        old = module.get_parameter(name)
        if old.is_meta and (home := _offloaded(module, name)):
            state, own, device = home
            new = _quantized(state[own].to(device, old.dtype), scheme, verdict.is_transposed)
            state[own], new = new.to(state[own].device), new.to("meta")
        else:
            new = _quantized(old, scheme, verdict.is_transposed)
        setattr(module, name, nn.Parameter(new, requires_grad=False))
