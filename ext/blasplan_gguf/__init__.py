"""Tensors that `gguf.GGUFReader` has read, as blasplan operands.

A tensor stands for its NumPy-order shape, `(..., N, K)`. On the host it is an operand as it is,
and stands for float32. `load` makes a copy for any library and device, in the fastest layout.
"""

import sys
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, ReaderTensor

import blasplan as bp

from .blocks import SCHEMES, parted, viewed

__all__ = ["SCHEMES"]

_PLAIN = {
    GGMLQuantizationType.F16: "float16",
    GGMLQuantizationType.BF16: "bfloat16",
    GGMLQuantizationType.F32: "float32",
    GGMLQuantizationType.F64: "float64",
}


def _check_byte_order(tensor: ReaderTensor) -> None:
    """The reader swaps nothing, but marks the dtype of each array with the file's byte order.

    Bytes carry no such mark, and other libraries have none, so it is read off the tensor's header.
    """
    arrays = tensor.data, tensor.shape, *getattr(tensor.field, "parts", ())
    if any(isinstance(x, np.ndarray) and not x.dtype.isnative for x in arrays):
        raise bp.UnsupportedError(
            bp.Refusal.DTYPE,
            f"the tensor {tensor.name!r} does not have this machine's byte order, {sys.byteorder}-"
            "endian; convert its file with `gguf-convert-endian FILE native`",
        )


@bp.stored.register
def _stored(tensor: ReaderTensor) -> bp.Plain | bp.Packed:
    data: Any = tensor.data
    if tensor.tensor_type != GGMLQuantizationType.MXFP4:  # which has only single bytes
        _check_byte_order(tensor)
    if tensor.tensor_type in _PLAIN:
        return bp.Plain(viewed(data, _PLAIN[tensor.tensor_type]))
    scheme = SCHEMES.get(tensor.tensor_type)
    if scheme is None:
        known = ", ".join(kind.name for kind in (*_PLAIN, *SCHEMES))
        raise bp.UnsupportedError(
            bp.Refusal.SCHEME,
            f"the tensor {tensor.name!r} is {tensor.tensor_type.name}, and blasplan reads {known}; "
            "pass gguf.dequantize(tensor.data, tensor.tensor_type) instead",
        )
    return bp.Packed(*parted(data, tensor.tensor_type), scheme, "float32")
