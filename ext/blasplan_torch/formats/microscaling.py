"""NVFP4 and the MX formats, which all makers lay out alike: neighbours share a byte, low first."""

import dataclasses

import torch
from torch import Tensor

import blasplan as bp

from ..tensors.dtypes import NAMES
from ..tensors.quantized import Repacked
from .layer import FLOATS, FP8, Config, Layer, blocks

E8M0 = torch.uint8, torch.float8_e8m0fnu
GPT_OSS_PARTS = "weight_blocks", "weight_scales"


def _weight(
    values: Tensor, scales: Tensor, scheme: bp.QuantScheme, size: int, overall: Tensor | None = None
) -> Repacked:
    k = values.shape[1] * scheme.packing
    scheme = dataclasses.replace(scheme, block=(1, size), partial=k % size != 0)
    arrays = values.contiguous(), scales.contiguous()
    return Repacked(bp.Quantized(*arrays, scheme, dtype=torch.bfloat16, global_scale=overall), k)


def mx(layer: Layer, part: str, scales_part: str, bits: int) -> Repacked:
    """MXFP4 or MXFP8. A scale is a power of two, stored as its biased exponent."""
    values = layer.take(part, (torch.uint8,) if bits == 4 else FP8, (None, None))
    n, k = len(values), values.shape[1] * 8 // bits
    scales = layer.take(scales_part, E8M0, (n, blocks(k, 32)), f"a weight of {(n, k)}")
    mxfp8 = dataclasses.replace(bp.schemes.MXFP8, value=NAMES[values.dtype]) if bits == 8 else None
    return _weight(values, scales.view(E8M0[1]), mxfp8 or bp.schemes.MXFP4, 32)


def nvfp4(layer: Layer, part: str, global_part: str, size: int, *, divides: bool) -> Repacked:
    values = layer.take(part, (torch.uint8,), (None, None))
    n, k = len(values), values.shape[1] * 2
    because = f"a weight of {(n, k)} in groups of {size}"
    scales = layer.take("weight_scale", FP8[:1], (n, blocks(k, size)), because)
    overall = layer.grid(global_part, (*FLOATS, torch.float64), None, "a global scale").double()
    overall = (1 / overall if divides else overall).float().reshape(())
    if not overall.isfinite():  # among experts it would spoil the others too
        raise ValueError(f"{layer.label(global_part)} gives a scale of {overall.item()}")
    return _weight(values, scales, bp.schemes.NVFP4, size, overall)


def read_gpt_oss(layer: Layer, config: Config) -> Repacked:
    """Its values have an axis for the 16 bytes of a block."""
    values = layer.take("weight_blocks", (torch.uint8,), (None, None, 16))
    because = f"blocks of {tuple(values.shape)}"
    scales = layer.take("weight_scales", E8M0, values.shape[:2], because)
    return _weight(values.flatten(1), scales.view(E8M0[1]), bp.schemes.MXFP4, 32)
