"""GGUF's quantized types as schemes, and the parting of a block into its values and its scales."""

import sys
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from blasplan.frontend import GGUF_SCHEMES

# The byte at which a block's values start. The rest of it is its scales.
_STARTS = {
    Type.Q4_0: 2,
    Type.Q4_1: 4,
    Type.Q5_0: 2,
    Type.Q5_1: 4,
    Type.Q8_0: 2,
    Type.Q2_K: 16,
    Type.Q3_K: 0,
    Type.Q4_K: 16,
    Type.Q5_K: 16,
    Type.Q6_K: 0,
    Type.IQ4_NL: 2,
    Type.IQ4_XS: 8,
    Type.MXFP4: 1,
}
SCHEMES = {kind: GGUF_SCHEMES[kind.name] for kind in _STARTS}


def viewed(data: Any, dtype: str) -> Any:
    """Bytes viewed as another type, in whichever library holds them."""
    return data.view(
        dtype if isinstance(data.dtype, np.dtype) else getattr(sys.modules["torch"], dtype)
    )


def parted(data: Any, kind: Type) -> tuple[Any, Any]:
    """The values and the scales, by block. They are views, but for the scales of Q2_K."""
    scheme, start, (width, size) = SCHEMES[kind], _STARTS[kind], GGML_QUANT_SIZES[kind]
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
