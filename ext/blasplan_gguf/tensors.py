"""A reader's tensor as blasplan's storage, once it is certain that its bytes can be read."""

import mmap
import sys
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, ReaderTensor

import blasplan as bp

from .blocks import SCHEMES, parted, viewed

_PLAIN = {
    GGMLQuantizationType.F16: "float16",
    GGMLQuantizationType.BF16: "bfloat16",
    GGMLQuantizationType.F32: "float32",
    GGMLQuantizationType.F64: "float64",
}
OPERAND_TYPES = *_PLAIN, *SCHEMES


def _check_type(tensor: ReaderTensor) -> None:
    if tensor.tensor_type not in OPERAND_TYPES:
        known = ", ".join(kind.name for kind in OPERAND_TYPES)
        raise bp.UnsupportedError(
            bp.Refusal.SCHEME,
            f"the tensor {tensor.name!r} is {tensor.tensor_type.name}, and blasplan reads {known}; "
            "blasplan_gguf.load decodes it into a plain array",
        )


def _check_byte_order(tensor: ReaderTensor) -> None:
    """The reader swaps nothing, but marks the dtype of each array with the file's byte order.

    Bytes carry no such mark, and other libraries have none, so it is read off the tensor's header.
    """
    if tensor.tensor_type == GGMLQuantizationType.MXFP4:  # which has only single bytes
        return
    arrays = tensor.data, tensor.shape, *getattr(tensor.field, "parts", ())
    if any(isinstance(x, np.ndarray) and not x.dtype.isnative for x in arrays):
        raise bp.UnsupportedError(
            bp.Refusal.DTYPE,
            f"the tensor {tensor.name!r} does not have this machine's byte order, {sys.byteorder}-"
            "endian; convert its file with `gguf-convert-endian FILE native`",
        )


def _check_length(tensor: ReaderTensor) -> None:
    """A file may shrink while it is mapped, and to read past its end would kill the process."""
    data = owner = tensor.data
    while isinstance(owner, np.ndarray):
        owner = owner.base  # type: ignore[assignment]
    end = tensor.data_offset + tensor.n_bytes
    if isinstance(data, np.memmap) and isinstance(owner, mmap.mmap) and owner.size() < end:
        raise ValueError(
            f"the tensor {tensor.name!r} ends at byte {end}, but its file is truncated to "
            f"{owner.size()} bytes; fetch it again"
        )
    row, block = data.shape[-1] * data.itemsize, GGML_QUANT_SIZES[tensor.tensor_type][1]
    if row % block:
        raise ValueError(
            f"the tensor {tensor.name!r} is truncated: its rows of {row} bytes end inside a block "
            f"of {tensor.tensor_type.name}, which has {block}"
        )


def check_bytes(tensor: ReaderTensor) -> None:
    _check_byte_order(tensor)
    _check_length(tensor)


@bp.stored.register
def storage(tensor: ReaderTensor) -> bp.Plain | bp.Packed:
    _check_type(tensor)
    check_bytes(tensor)
    data: Any = tensor.data
    if tensor.tensor_type in _PLAIN:
        return bp.Plain(viewed(data, _PLAIN[tensor.tensor_type]))
    return bp.Packed(*parted(data, tensor.tensor_type), SCHEMES[tensor.tensor_type], "float32")
