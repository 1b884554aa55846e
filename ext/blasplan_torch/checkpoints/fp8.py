"""FP8 values with a scale for each block, which multiplies although it is called an inverse."""

import torch

from .layer import FLOATS, FP8, Config, Layer, Repacked, blocks, extents
from .packing import floats

PARTS = "weight_scale_inv", "weight_scale"


def read(layer: Layer, config: Config) -> Repacked:
    values = layer.take("weight", FP8, (None, None))
    is_older = "weight_scale" in layer.tensors and "weight_scale_inv" not in layer.tensors
    given = config.get("weight_block_size", None if is_older else (128, 128))
    block = None if given is None else extents(given, "weight_block_size")
    grid = tuple(map(blocks, values.shape, block)) if block else None
    scales = layer.grid(
        "weight_scale" if is_older else "weight_scale_inv",
        (*FLOATS, torch.float8_e8m0fnu),
        grid,
        f"a weight of {tuple(values.shape)} with a weight_block_size of {block}",
    )
    return floats(values, scales if scales.dtype in FLOATS else scales.float(), block)
