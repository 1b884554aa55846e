"""Views of a quantized tensor that stay packed: its transpose, and slices of whole blocks."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .. import _private
from ..tensors.lazy import FUNCTIONS
from ..tensors.quantized import QuantizedTensor, assemble, bits, handles, is_rearranged

aten = torch.ops.aten


@handles(aten.detach.default, aten.alias.default)
def _alias(x: QuantizedTensor) -> Any:
    return assemble(x.arrays, x.form, x.shape)


@handles(aten.view.default, aten.expand.default, _private.UNSAFE_VIEW)
def _as_shape(x: QuantizedTensor, shape: Any, implicit: bool = False) -> Any:
    return _alias(x) if tuple(shape) == x.shape else NotImplemented


@handles(aten.as_strided.default)
def _as_strided(x: QuantizedTensor, shape: Any, strides: Any, offset: Any = None) -> Any:
    return _as_shape(x, shape) if tuple(strides) == x.stride() and not offset else NotImplemented


@handles(aten.permute.default)
def _permuted(x: QuantizedTensor, dims: Any) -> Any:
    *batch, first, second = [dim % x.ndim for dim in dims]
    if batch != [*range(x.ndim - 2)] or first == second:
        return NotImplemented
    form = x.form._replace(is_transposed=x.is_transposed != (first > second))
    return assemble(x.arrays, form, [x.shape[dim] for dim in dims])


@handles(aten.transpose.int, aten.t.default)
def _transposed(x: QuantizedTensor, first: int = 0, second: int = 1) -> Any:
    dims = [*range(x.ndim)]
    dims[first], dims[second] = dims[second], dims[first]
    return _permuted(x, dims)


def _kept_transpose(x: Any) -> Any:
    """For a layer that computes `input @ weight.T`, as Falcon's do."""
    if torch.compiler.is_compiling() or _private.is_followed() or type(x) is not QuantizedTensor:
        return NotImplemented
    if x.ndim != 2 or x.requires_grad:
        return NotImplemented
    if "T" not in x.operands:
        x.operands["T"] = _transposed(x)
    return x.operands["T"]


FUNCTIONS[Tensor.T.__get__] = _kept_transpose  # type: ignore[attr-defined]


def stored_axis(x: QuantizedTensor, dim: int) -> int:
    """The axis of its arrays that runs along one of its own."""
    dim = range(x.ndim)[dim]
    return 2 * x.ndim - 3 - dim if x.is_transposed and dim >= x.ndim - 2 else dim


def extents(x: QuantizedTensor, dim: int, length: int) -> dict[str, int] | None:
    """How much of each array the first `length` indices of an axis take, or None if they end
    inside a block. An array that does not run along the axis is left out."""
    scheme, axis = x.scheme, stored_axis(x, dim)
    size = (*[1] * (x.ndim - 2), *scheme.block)[axis] if scheme.block else None
    found = {"values": x.values}
    if size:
        found |= {name: x.arrays[name] for name in ("scales", "zero_points") if name in x.arrays}
    if x.columns is not None and axis < x.columns.ndim - 1:
        found["columns"] = x.columns
    if length == x.shape[dim]:
        return {name: array.shape[axis] for name, array in found.items()}
    if length % (size or 1) or (axis == x.ndim - 1 and is_rearranged(x)):
        return None
    try:
        packed = scheme.values_shape((0, length))[1] if axis == x.ndim - 1 else length
    except ValueError:
        return None
    return dict.fromkeys(found, length // (size or 1)) | {"values": packed}


def with_length(x: QuantizedTensor, dim: int, length: int) -> list[int]:
    shape = [*x.shape]
    shape[dim] = length
    return shape


@handles(aten.slice.Tensor)
def _sliced(
    x: QuantizedTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    if end - start == x.shape[dim] and step == 1:
        return _alias(x)
    first, last = extents(x, dim, start), extents(x, dim, end)
    if first is None or last is None or step != 1 or end < start:
        return NotImplemented
    axis, arrays = stored_axis(x, dim), x.arrays
    shared = tuple([name for name in arrays if name in x.form.shared or name not in first])
    arrays |= {name: arrays[name].narrow(axis, at, last[name] - at) for name, at in first.items()}
    return assemble(arrays, x.form._replace(shared=shared), with_length(x, dim, end - start))


@handles(aten.select.int)
def _selected(x: QuantizedTensor, dim: int, index: int) -> Any:
    dim, index = range(x.ndim)[dim], range(x.shape[dim])[index]
    if dim >= x.ndim - 2:
        return NotImplemented
    part, cut = _sliced(x, dim, index, index + 1), extents(x, dim, 1) or {}
    arrays = {name: y.squeeze(dim) if name in cut else y for name, y in part.arrays.items()}
    return assemble(arrays, part.form, (*x.shape[:dim], *x.shape[dim + 1 :]))


@handles(aten.squeeze.default, aten.squeeze.dim)
def _squeezed(x: QuantizedTensor, dim: int | None = None) -> Any:
    dims = [i for i in (range(x.ndim) if dim is None else [dim]) if x.shape[i] == 1]
    return _selected(x, dims[0], 0) if len(dims) == 1 else NotImplemented


@handles(aten.unbind.int)
def _unbound(x: QuantizedTensor, dim: int = 0) -> Any:
    is_batch = range(x.ndim)[dim] < x.ndim - 2
    return [_selected(x, dim, i) for i in range(x.shape[dim])] if is_batch else NotImplemented


@handles(aten.split_with_sizes.default)
def _split(x: QuantizedTensor, sizes: Any, dim: int = 0) -> Any:
    """All parts stay packed, or none does."""
    edges = [0, *itertools.accumulate(sizes)]
    parts = [_sliced(x, dim, *pair) for pair in itertools.pairwise(edges)]
    is_packed = edges[-1] == x.shape[dim] and all(part is not NotImplemented for part in parts)
    return parts if is_packed else NotImplemented


@handles(aten.split.Tensor)
def _split_evenly(x: QuantizedTensor, size: int, dim: int = 0) -> Any:
    length = x.shape[dim]
    return _split(x, [min(size, length - at) for at in range(0, length or 1, size or 1)], dim)


def _rows(x: QuantizedTensor, index: Tensor) -> Any:
    """A packed copy of some indices of the first axis, if each has blocks of its own."""
    cut = extents(x, 0, 1)
    if cut is None or stored_axis(x, 0) or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    arrays = {
        name: bits(y)[index].view(y.dtype) if name in cut else y.clone()
        for name, y in x.arrays.items()
    }
    return assemble(arrays, x.form._replace(shared=()), (*index.shape, *x.shape[1:]))


@handles(aten.index.Tensor)
def _indexed(x: QuantizedTensor, indices: Any) -> Any:
    return _rows(x, indices[0]) if len(indices) == 1 and x.ndim > 2 else NotImplemented


@handles(aten.embedding.default)
def _embedding(x: QuantizedTensor, index: Tensor, *options: Any, **more: Any) -> Any:
    """Only the rows that are looked up are dequantized."""
    rows = _rows(x, index.flatten())
    return rows if rows is NotImplemented else rows.dequantize().view(*index.shape, x.shape[1])
