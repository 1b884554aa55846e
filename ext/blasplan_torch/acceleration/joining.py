"""Layers whose weights lie one after another, so that one product can serve them all.

Each tensor keeps a storage of its own, which is a slice of the joint one. So nothing that saves or
ties tensors takes them for shared, and the joint memory goes with the last of them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import blasplan as bp

from .. import takeover
from ..holding import Holder
from ..subclasses import BARE

_PLAIN = "weight", "bias"
_PACKED = "weight_values", "weight_scales", "weight_zero_points", "bias"
_SOLE_USES = 2  # of a storage: by its tensor, and by the object through which we ask


def _arrays(layer: nn.Module) -> dict[str, Tensor]:
    own: dict[str, Any] = layer._parameters
    if isinstance(layer, Holder):
        own = own | layer._buffers
        return {name: own[name] for name in _PACKED if own.get(name) is not None}
    return {name: own[name] for name in _PLAIN if own.get(name) is not None}


def _marks(layers: Sequence[Any]) -> list[Any]:
    """What changes if a tensor of these layers is replaced, moved, reshaped or added."""
    marks = []
    for layer in layers:
        for x in (*layer._parameters.values(), *layer._buffers.values()):
            marks.append(type(x) in BARE and (x.data_ptr(), x.shape, x.is_contiguous()))
    return marks


class Joint:
    """The arrays of several layers as those of one, which has all their rows."""

    def __init__(self, layers: Sequence[Any], wholes: dict[str, Tensor]) -> None:
        self.wholes, self.marks = wholes, _marks(layers)
        self.widths: list[int] = [layer.out_features for layer in layers]
        self.scheme = layers[0]._scheme if isinstance(layers[0], Holder) else None
        plain = wholes.get("weight")
        # It stands for the weight in training, where only its form matters.
        self.trainable = None if plain is None else plain.detach().requires_grad_()
        self._operands: dict[Any, tuple[Any, Tensor | None]] = {}

    def operands(self, dtype: torch.dtype, count: int = 0, rank: int = 2) -> tuple[Any, Any]:
        """`b` and the bias: of all the rows, or of the last `count` layers as a batch.

        That batch comes before the axes of an input of this `rank`.
        """
        key = dtype, count, rank
        if key not in self._operands:
            with torch.inference_mode(False):
                self._operands[key] = self._make(*key)
        return self._operands[key]

    def _make(self, dtype: torch.dtype, count: int, rank: int) -> tuple[Any, Any]:
        arrays = dict(self.wholes)
        for name, x in arrays.items() if count else ():
            rows = len(x) * self.widths[-1] // sum(self.widths)
            arrays[name] = x[-count * rows :].unflatten(0, (count, *[1] * (rank - x.ndim), rows))
        weight: Any = arrays.get("weight")
        if self.scheme is not None:
            values, scales, zero_points = (arrays.get(name) for name in _PACKED[:3])
            weight = bp.Quantized(values, scales, self.scheme, dtype=dtype, zero_points=zero_points)
        return bp.batched_transpose(weight), arrays.get("bias")


def joint_of(layers: Sequence[nn.Module]) -> Joint | None:
    """The joint of these layers in this order, if their tensors still lie in it."""
    first: Tensor | None = layers[0]._parameters.get("weight")
    first = layers[0]._buffers.get("weight_values") if first is None else first
    if first is None or type(first) not in BARE or first.is_sparse:
        return None
    joint: Joint | None = getattr(first.untyped_storage(), "_blasplan_joint", None)
    return joint if joint is not None and joint.marks == _marks(layers) else None


def _stacks_by_rows(layer: Any) -> bool:
    if not isinstance(layer, Holder):
        return isinstance(layer, nn.Linear) and "weight" in layer._parameters
    scheme, values = layer._scheme, layer.weight_values
    scales: Any = layer.weight_scales
    height = scheme.block and scheme.block[0]
    is_by_rows = bool(height) and len(values) % (height or 1) == 0
    return is_by_rows and not scheme.global_scale and values.ndim == len(scales.shape) == 2


def _is_movable(x: Tensor) -> bool:
    """Whether nothing else looks into its memory, as a flat buffer's owner or a view would.

    What torch cannot resize on a GPU belongs to another library or process, unless it is our slice.
    """
    if type(x) not in BARE or x.layout is not torch.strided or not x.is_contiguous():
        return False
    storage = x.untyped_storage()
    if x.is_cuda and not (storage.resizable() or hasattr(storage, "_blasplan_joint")):
        return False
    is_alone = torch._C._storage_Use_Count(storage._cdata) <= _SOLE_USES
    return is_alone and storage.nbytes() == x.nbytes > 0 and not x.is_inference()


def obstacle(layers: Sequence[Any]) -> str | None:
    """Why these layers cannot be joined now, if they cannot."""
    if not all(_stacks_by_rows(layer) for layer in layers):
        return "their weights do not stack"
    arrays = [_arrays(layer) for layer in layers]
    forms = [{name: (x.shape[1:], x.dtype, x.device) for name, x in own.items()} for own in arrays]
    schemes = {getattr(layer, "_scheme", None) for layer in layers}
    if len(schemes) > 1 or any(form != forms[0] for form in forms):
        return "their weights differ in kind"
    if not all(
        x.is_floating_point() for own in arrays for name, x in own.items() if name in _PLAIN
    ):
        return "their weights are not real numbers"
    tensors = [x for own in arrays for x in own.values()]
    if tensors[0].is_meta or not takeover.is_served(tensors[0]):
        return "they are not on a GPU"
    if len(set(map(id, tensors))) < len(tensors) or not all(map(_is_movable, tensors)):
        return "their memory is shared"
    return None


def _share(whole: Any, start: int, end: int) -> tuple[Any, ...]:
    """What another process needs to map a part of a storage. torch can give it only for a whole."""
    device, handle, _, offset, *rest = whole._share_cuda_()
    return device, handle, end - start, offset + start, *rest


def _slice(whole: Any, start: int, end: int) -> Any:
    part = whole[start:end]
    part._share_cuda_ = functools.partial(_share, whole, start, end)
    return part


def join(layers: Sequence[Any]) -> None:
    """Move the layers' tensors together, if they can be. Each stays the same object."""
    for layer in layers:
        if isinstance(layer, Holder):
            layer._kept = None
    if joint_of(layers) or obstacle(layers):
        return
    wholes, storages = {}, []
    with torch.inference_mode(False), torch.no_grad():
        for name in _arrays(layers[0]):
            parts = [_arrays(layer)[name] for layer in layers]
            raw = torch.cat([x.view(torch.uint8) for x in parts])  # torch cannot join every type
            wholes[name] = raw.view(parts[0].dtype)
            bounds = itertools.pairwise(itertools.accumulate([x.nbytes for x in parts], initial=0))
            for x, (start, end) in zip(parts, bounds, strict=True):
                storages.append(_slice(raw.untyped_storage(), start, end))
                x.data = x.new_empty(0).set_(storages[-1], 0, x.shape, x.stride())
        joint = Joint(layers, wholes)
    for storage in storages:
        storage._blasplan_joint = joint


def trained(layers: Sequence[nn.Module], name: str) -> list[Any]:
    """The layers' parameters of this name, if any of them needs a gradient."""
    parts = [layer._parameters.get(name) for layer in layers]
    return parts if any(x is not None and x.requires_grad for x in parts) else []


class _Joined(torch.autograd.Function):
    """A joint array as a function of its parts, whose gradients are slices of its own."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)  # so that a change in place is noticed
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.split_with_sizes([len(x) for x in ctx.saved_tensors])


joined: Callable[..., Tensor] = _Joined.apply
