"""One product for sibling layers, such as attention's, that are called in turn on one input.

The first to be called computes for the others, which then find their results waiting. Each result
is contiguous, as its owner may count on: so layers of different widths share only for a single row.
"""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from .. import takeover
from ..takeover import attempt, is_unobserved, result_dtype
from .joining import joint_of
from .mixing import is_bare


class _Call(threading.local):
    """That of a parent of siblings. No result outlives it."""

    groups: list[list[nn.Module]] | None = None
    waiting: dict[nn.Module, tuple[Tensor, int, Tensor]]


current = _Call()


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def result(layer: nn.Module, x: Any) -> Tensor | None:
    """The layer's result if it has been, or can be, computed with its siblings'."""
    if (groups := current.groups) is None:
        return None
    if found := current.waiting.pop(layer, None):
        is_same = found[0] is x and found[1] == _version(x) and not torch.is_grad_enabled()
        return found[2] if is_same and found[2].dtype is result_dtype(x) else None
    for group in groups:
        if layer in group:
            return _lead(layer, group, x)
    return None


def _lead(layer: nn.Module, group: list[nn.Module], x: Any) -> Tensor | None:
    if type(x) is not Tensor or torch.is_grad_enabled() or x.is_nested or x.ndim < 2:
        return None
    is_single = x.numel() == x.shape[-1]
    width = group[-1].out_features
    members = group if is_single else [each for each in group if each.out_features == width]
    if len(members) < 2 or layer not in members or not all(map(is_bare, members)):
        return None
    joint = joint_of(group)
    if (
        joint is None
        or not (takeover.is_served(x) and is_unobserved())
        or result_dtype(x) is not x.dtype
    ):
        return None
    b, bias = joint.operands(x.dtype, 0 if is_single else len(members), x.ndim)
    if joint.scheme is None and b.parent.dtype is not x.dtype:
        return None
    if (y := attempt(x, b, {"bias": bias})) is None:
        return None
    results = y.split_with_sizes(joint.widths, -1) if is_single else y.unbind()
    version, waiting = _version(x), current.waiting
    for member, own in zip(members, results, strict=True):
        waiting[member] = x, version, own
    return waiting.pop(layer)[2]
