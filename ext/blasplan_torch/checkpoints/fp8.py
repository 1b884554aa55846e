"""FP8 values with a scale for each block, which multiplies although it is called an inverse.

Only GPTQModel stores a true inverse, which divides.
"""

import torch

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
    part, dtypes = "weight_scale" if is_older else PARTS[0], (*FLOATS, torch.float8_e8m0fnu)
    given = config.get("weight_block_size", None if is_older or divides else (128, 128))
    block = None if given is None else extents(given, "weight_block_size")
    because = f"a weight of {tuple(values.shape)} with a weight_block_size of {block}"
    if divides and not block and method in (None, "row"):
        block = 1, values.shape[1]
        scales = layer.take(part, dtypes, values.shape[:1], "a scale for each row")[:, None]
    else:
        grid = tuple(map(blocks, values.shape, block)) if block else None
        scales = layer.grid(part, dtypes, grid, because)
    if divides:
        scales = scales.float().reciprocal()
    return floats(values, scales if scales.dtype in FLOATS else scales.float(), block)
