"""The quantization schemes that blasplan provides.

For e5m2 values, or any other variant, use `dataclasses.replace(FP8_ROW, value="float8_e5m2")`.
"""

from .operands.schemes import (
    FP8_MATRIX,
    FP8_ROW,
    FP8_TENSOR,
    INT8_ROW,
    MXFP4,
    MXFP8,
    NVFP4,
    Q4_0,
    Q8_0,
    Q8_1,
    FP8_1x128,
    FP8_128x128,
)

__all__ = [
    "FP8_MATRIX",
    "FP8_ROW",
    "FP8_TENSOR",
    "INT8_ROW",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "Q4_0",
    "Q8_0",
    "Q8_1",
    "FP8_1x128",
    "FP8_128x128",
]
