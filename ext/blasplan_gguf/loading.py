"""Copying a reader's tensor to any library and device, in the layout that a GPU reads fastest."""

import sys
from typing import Any

import numpy as np
from gguf import ReaderTensor

import blasplan as bp
from blasplan.frontend import moved
from blasplan.frontend.arguments import dtype_name

from .tensors import storage

Array = np.ndarray[Any, Any]
_FLOATS = "float16", "bfloat16", "float32", "float64"
_ARRAY_TYPES = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor", "jax": "Array"}
_WORD_SIZES = 4, 8, 16  # the records that a GPU thread loads at once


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


def load(tensor: ReaderTensor, *, like: Any) -> Any:
    """A copy of `tensor` in the library, on the device and with the dtype of the array `like`.

    A quantized tensor gives a `Quantized` with the same numbers, and any other a plain array.
    """
    if not isinstance(tensor, ReaderTensor) or not isinstance(tensor.data, np.ndarray):
        raise TypeError("load takes a tensor of a gguf.GGUFReader, with its data still in NumPy")
    _library(like)
    if (dtype := dtype_name(like.dtype)) not in _FLOATS:
        raise TypeError(f"like is {dtype}, but the tensor {tensor.name!r} needs one of {_FLOATS}")
    found = storage(tensor)
    shape = tuple(reversed(tensor.shape.tolist()))
    if (held := found.array.shape if isinstance(found, bp.Plain) else found.shape) != shape:
        raise ValueError(
            f"the tensor {tensor.name!r} has shape {shape}, but its data is truncated or "
            f"reshaped, and stands for {held}"
        )
    if isinstance(found, bp.Plain):
        return _placed(np.array(found.array, dtype, order="C"), like)
    values = np.array(found.values, order="C").reshape(found.scheme.values_shape(shape))
    scales = _arranged_scales(found.scales, found.scheme.format.record is not None)
    return bp.Quantized(_placed(values, like), _placed(scales, like), found.scheme, dtype=dtype)
