"""One product for sibling layers, such as attention's, that are called in turn on one input.

The first to be called computes for the others, which then find their results waiting. Each result
is contiguous, as its owner may count on: so layers of different widths share only for a single row.
"""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import takeover
from ..takeover import attempt, is_unobserved
from .joining import joint_of
from .mixing import is_bare


class Siblings(NamedTuple):
    """A layer's group, by the names that their parent has for them."""

    names: tuple[str, ...]
    batch: int  # how many at its end are a batch with this layer, for several rows


class _Thread(threading.local):
    # While a parent runs: its children, and the results that wait for them
    call: tuple[dict[str, Any], dict[Any, tuple[Tensor, int, Tensor]]] | None = None


current = _Thread()
_is_autocast_enabled = torch._C._is_any_autocast_enabled


def result(layer: Any, x: Any) -> Tensor | None:
    """The layer's result in inference, if it has been, or can be, computed with its siblings'."""
    if (call := current.call) is None or type(x) is not Tensor:
        return None
    names, batch = layer._siblings
    is_single = x.numel() == layer.in_features
    if not (batch or is_single) or torch.is_grad_enabled() or _is_autocast_enabled():
        return None
    children, waiting = call
    if found := waiting.pop(layer, None):
        return found[2] if found[0] is x and (x.is_inference() or found[1] == x._version) else None
    if x.is_nested or x.ndim < 2:
        return None
    group: list[Any] = [children.get(name) for name in names]
    members = group if is_single else group[-batch:]
    forward = type(layer).forward
    for member in group:
        if getattr(type(member), "forward", None) is not forward or not is_bare(member):
            return None
    if layer not in members or (joint := joint_of(group)) is None:
        return None
    b, bias = joint.operands(x.dtype, 0 if is_single else batch, x.ndim)
    if not (
        takeover.is_served(x) and is_unobserved() and (joint.scheme or b.parent.dtype is x.dtype)
    ):
        return None
    if (y := attempt(x, b, {"bias": bias})) is None:
        return None
    results = y.split_with_sizes(joint.widths, -1) if is_single else y.unbind()
    version = 0 if x.is_inference() else x._version
    for member, own in zip(members, results, strict=True):
        waiting[member] = x, version, own
    return waiting.pop(layer)[2]
