"""Copies of a quantized tensor: plain ones, and packed ones on any device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from .. import _private, conversions
from ..tensors.dtypes import FLOATS
from ..tensors.quantized import QuantizedTensor, assemble, bits, handles, packed_of
from ..tensors.subclasses import BARE

aten = torch.ops.aten


def _gathered(x: Tensor, columns: Tensor) -> Tensor:
    if columns.ndim == 1:
        return x.index_select(-1, columns)
    return x.gather(-1, columns.long()[..., None, :].expand(*x.shape[:-1], -1))


def to_stored_order(x: Tensor, padding: int, columns: Tensor | None) -> Tensor:
    """Rows as a weight's stored columns meet them."""
    x = torch.nn.functional.pad(x, (0, padding)) if padding else x
    return x if columns is None else _gathered(x, columns)


def from_stored_order(x: Tensor, padding: int, columns: Tensor | None) -> Tensor:
    """A feature may meet several columns, as in a gate and an up projection of two act-orders."""
    if columns is not None:
        index = columns.long() if columns.ndim == 1 else columns.long()[..., None, :]
        x = torch.zeros_like(x).scatter_add(-1, index.expand(x.shape), x)
    return x[..., : x.shape[-1] - padding] if padding else x


@handles(aten.dequantize.self)
def dequantized(x: QuantizedTensor) -> Tensor:
    packed = packed_of(x, x.dtype, False)
    if type(x.values) in BARE and not x.is_meta:
        stored = bp.dequantize(packed)
    else:
        stored = conversions.dequantize([*packed.arrays], packed.scheme, packed.dtype)
    upright = from_stored_order(stored, x.form.padding, x.columns)
    return (upright.mT if x.is_transposed else upright).contiguous()


def _copied(x: QuantizedTensor, copy: Callable[[Tensor], Tensor], dtype: Any = None) -> Any:
    if dtype not in (None, *FLOATS):
        return NotImplemented
    arrays = {name: copy(array.contiguous()) for name, array in x.arrays.items()}
    return assemble(arrays, x.form._replace(dtype=dtype or x.dtype, shared=()), x.shape)


@handles(aten.clone.default, _private.TO_COPY)
def _to(x: QuantizedTensor, dtype: Any = None, memory_format: Any = None, **where: Any) -> Any:
    """A cast changes only the type that the elements stand for."""
    return _copied(x, functools.partial(_private.TO_COPY, **where), dtype)


@handles(aten.empty_like.default)
def _empty_like(x: QuantizedTensor, dtype: Any = None, memory_format: Any = None, **to: Any) -> Any:
    """Zeros, in an order of columns that can be read."""
    made = _copied(x, lambda array: torch.empty_like(array, **to), dtype)
    if made is not NotImplemented:
        for array in made.arrays.values():
            bits(array).zero_()
        if made.columns is not None:
            made.columns.copy_(torch.arange(made.columns.shape[-1], device=made.device))
    return made


@handles(_private.PIN_MEMORY)
def _pinned(x: QuantizedTensor, device: Any = None) -> Any:
    return _copied(x, Tensor.pin_memory)


@handles(aten.is_pinned.default)
def _is_pinned(x: QuantizedTensor, device: Any = None) -> Any:
    return x.values.is_pinned()


@handles(aten.record_stream.default)
def _record_stream(x: QuantizedTensor, stream: Any) -> None:
    for array in x.arrays.values():
        array.record_stream(stream)


def _like(operator: Any, x: QuantizedTensor, *args: Any, **kwargs: Any) -> Any:
    """A plain tensor, for which no element is read."""
    return operator(x.values.new_empty((), dtype=x.dtype).expand(x.shape), *args, **kwargs)


for _name in "new_empty", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like":
    _operator = getattr(aten, _name).default
    handles(_operator)(functools.partial(_like, _operator))
