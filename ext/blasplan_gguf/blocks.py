"""GGUF's quantized types as schemes, and the parting of a block into its values and its scales."""

import dataclasses
import sys
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

import blasplan as bp
from blasplan import QuantScheme

# Each type's scheme, and the byte at which a block's values start. The rest of it is its scales.
_TYPES = {
    Type.Q4_0: (bp.schemes.Q4_0, 2),
    Type.Q4_1: (QuantScheme("uint4", (1, 32), "q4_1", store="halves"), 4),
    Type.Q5_0: (QuantScheme("int5", (1, 32), "float16", store="halves"), 2),
    Type.Q5_1: (QuantScheme("uint5", (1, 32), "q4_1", store="halves"), 4),
    Type.Q8_0: (bp.schemes.Q8_0, 2),
    Type.Q2_K: (QuantScheme("uint2", (1, 256), "q2_k", store="planes"), 16),
    Type.Q3_K: (QuantScheme("int3", (1, 256), "q3_k", store="planes"), 0),
    Type.Q4_K: (QuantScheme("uint4", (1, 256), "q4_k", store="planes"), 16),
    Type.Q5_K: (QuantScheme("uint5", (1, 256), "q4_k", store="planes"), 16),
    Type.Q6_K: (QuantScheme("int6", (1, 256), "q6_k", store="planes"), 0),
    Type.IQ4_NL: (QuantScheme("iq4", (1, 32), "float16", store="halves"), 2),
    Type.IQ4_XS: (QuantScheme("iq4", (1, 256), "iq4_xs", store="runs"), 8),
    Type.MXFP4: (dataclasses.replace(bp.schemes.MXFP4, store="halves"), 1),
}
SCHEMES = {kind: scheme for kind, (scheme, _) in _TYPES.items()}


def viewed(data: Any, dtype: str) -> Any:
    """Bytes viewed as another type, in whichever library holds them."""
    return data.view(
        dtype if isinstance(data.dtype, np.dtype) else getattr(sys.modules["torch"], dtype)
    )


def parted(data: Any, kind: Type) -> tuple[Any, Any]:
    """The values and the scales, by block. They are views, but for the scales of Q2_K."""
    (scheme, start), (width, size) = _TYPES[kind], GGML_QUANT_SIZES[kind]
    blocks = data.reshape(*data.shape[:-1], data.shape[-1] // size, size)
    end = start + scheme.values_shape((width,))[0]
    values = viewed(blocks, scheme.values_dtype)[..., start:end]
    if scheme.scales_dtype == "float16":
        return values, viewed(blocks, "float16")[..., 0]
    if start == 1:
        return values, blocks[..., 0]
    if start and end < size:
        rest = blocks[..., [*range(start), *range(end, size)]]
        return values, rest.reshape(-1).reshape(rest.shape)  # which makes it C-contiguous
    return values, blocks[..., :start] if start else blocks[..., end:]
