"""FP8 values with a scale for each block or row, or one for them all.

It multiplies, although it is called an inverse. Only GPTQModel stores a true one, which divides.
"""

import torch

from . import microscaling
from .layer import FLOATS, FP8, Config, Layer, Repacked, blocks, extents, one_of
from .packing import floats

PARTS = "weight_scale_inv", "weight_scale"


def read(layer: Layer, config: Config) -> Repacked:
    values = layer.take("weight", FP8, (None, None))
    method = config.get("weight_scale_method")
    one_of(method, "weight_scale_method", (None, "tensor", "row", "block"))
    semantics = config.get("weight_scale_semantics") or (method and "inverse")
    divides = one_of(semantics, "weight_scale_semantics", (None, "inverse")) is not None
    is_older = not divides and layer.tensors.keys() & PARTS == {"weight_scale"}
    is_older |= config.get("quant_method") == "fbgemm_fp8"
    part, dtypes = "weight_scale" if is_older else PARTS[0], (*FLOATS, torch.float8_e8m0fnu)
    given = config.get("weight_block_size", None if is_older or divides else (128, 128))
    block = None if given is None else extents(given, "weight_block_size")
    scales = layer.take(part, None)
    if block == (1, 32) and scales.dtype in microscaling.E8M0 and not divides:
        return microscaling.mx(layer, "weight", part, 8)
    because = f"a weight of {tuple(values.shape)} with a weight_block_size of {block}"
    if not block and (method in (None, "row") if divides else scales.numel() > 1):
        block, shape = (1, values.shape[1]), (len(values), *[1] * (scales.ndim == 2))
        scales = layer.take(part, dtypes, shape, "a scale for each row").reshape(-1, 1)
    else:
        grid = tuple(map(blocks, values.shape, block)) if block else None
        scales = layer.grid(part, dtypes, grid, because)
    if divides:
        scales = scales.float().reciprocal()
    return floats(values, scales if scales.dtype in FLOATS else scales.float(), block)
