"""Copying a reader's tensor to any library and device, in the layout that a GPU reads fastest."""

import sys
from typing import Any

import numpy as np
from gguf import ReaderTensor, dequantize, quant_shape_from_byte_shape

import blasplan as bp
from blasplan.frontend import moved
from blasplan.frontend.arguments import dtype_name

from .tensors import OPERAND_TYPES, check_bytes, storage

Array = np.ndarray[Any, Any]
_FLOATS = "float16", "bfloat16", "float32", "float64"
_ARRAY_TYPES = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor", "jax": "Array"}
_WORD_SIZES = 4, 8, 16  # the records that a GPU thread loads at once
_ROWS = 1024  # decoded at a time, so that a large tensor never exists in float32


def _library(like: Any) -> str:
    for name, kind in _ARRAY_TYPES.items():
        if isinstance(like, getattr(sys.modules.get(name), kind, ())):
            return name
    raise TypeError(
        f"like is a {type(like).__name__}; it must be a NumPy, CuPy, torch or JAX array"
    )


def _placed(x: Array, like: Any) -> Any:
    """An array that nothing else holds, in the library and on the device of `like`."""
    if _library(like) == "jax":
        return sys.modules["jax"].device_put(x, like.addressable_shards[0].device)
    if _library(like) != "torch":
        return moved(x, like.device)
    torch = sys.modules["torch"]
    bits = torch.from_numpy(x.view(f"i{x.itemsize}"))  # torch knows none of ml_dtypes' types
    return bits.view(getattr(torch, x.dtype.name)).to(like.device)


def _arranged_scales(scales: Array, is_records: bool) -> Array:
    """Records of an odd size lie block by block, so that those of neighbouring rows are one run."""
    if is_records and scales.shape[-1] not in _WORD_SIZES and scales.ndim > 2:
        return np.array(scales.swapaxes(-2, -3), order="C").swapaxes(-2, -3)
    return np.array(scales, order="C")


def _decoded(tensor: ReaderTensor, dtype: str) -> Array:
    """A tensor of a type that the kernels lack."""
    check_bytes(tensor)
    data, kind = tensor.data, tensor.tensor_type
    numbers = np.empty(quant_shape_from_byte_shape(data.shape, kind), dtype)
    rows, out = data.reshape(-1, data.shape[-1]), numbers.reshape(-1, numbers.shape[-1])
    try:
        for start in range(0, len(rows), _ROWS):
            out[start : start + _ROWS] = dequantize(rows[start : start + _ROWS], kind)
    except NotImplementedError:
        raise bp.UnsupportedError(
            bp.Refusal.SCHEME,
            f"the tensor {tensor.name!r} is {kind.name}, which neither blasplan nor gguf decodes",
        ) from None
    return numbers


def load(tensor: ReaderTensor, *, like: Any) -> Any:
    """A copy of `tensor` in the library, on the device and with the dtype of the array `like`.

    A tensor of a type in `SCHEMES` gives a `Quantized` with the same numbers. Any other gives a
    plain array, which the `gguf` package decodes if it is quantized.
    """
    if not isinstance(tensor, ReaderTensor) or not isinstance(tensor.data, np.ndarray):
        raise TypeError("load takes a tensor of a gguf.GGUFReader, with its data still in NumPy")
    _library(like)
    if (dtype := dtype_name(like.dtype)) not in _FLOATS:
        raise TypeError(f"like is {dtype}, but the tensor {tensor.name!r} needs one of {_FLOATS}")
    is_operand = tensor.tensor_type in OPERAND_TYPES
    found = storage(tensor) if is_operand else bp.Plain(_decoded(tensor, dtype))
    shape = tuple(reversed(tensor.shape.tolist()))
    if (held := found.array.shape if isinstance(found, bp.Plain) else found.shape) != shape:
        raise ValueError(
            f"the tensor {tensor.name!r} has shape {shape}, but its data is truncated or "
            f"reshaped, and stands for {held}"
        )
    if isinstance(found, bp.Plain):
        own = np.array(found.array, dtype, order="C") if is_operand else found.array
        return _placed(own, like)
    values = np.array(found.values, order="C").reshape(found.scheme.values_shape(shape))
    scales = _arranged_scales(found.scales, found.scheme.format.record is not None)
    return bp.Quantized(_placed(values, like), _placed(scales, like), found.scheme, dtype=dtype)
