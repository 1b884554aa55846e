"""NVIDIA's ModelOpt: FP8, NVFP4 and MX. The types of a layer's tensors say which it has."""

import torch

from ..tensors.quantized import Repacked
from . import microscaling, settings
from .layer import FLOATS, FP8, Config, Layer, blocks, mapping, positive
from .packing import floats

PARTS = "weight_scale", "weight_scale_2"


def _own(config: Config, name: str) -> Config:
    """In mixed precision, the settings of a layer, or of the experts that it is one of."""
    layers = mapping(config.get("quantized_layers") or {}, "quantized_layers")
    while name and name not in layers:
        name = name.rpartition(".")[0]
    own = mapping(layers.get(name, {}), f"{name} in quantized_layers")
    settings.check(own, settings.MODELOPT, f"{name} in quantized_layers")
    return {**config, **own}


def read(layer: Layer, config: Config) -> Repacked:
    size = _own(config, layer.name).get("group_size")
    values = layer.take("weight", (torch.uint8, *FP8), (None, None))
    scales, is_fp8 = layer.take("weight_scale", None), values.dtype in FP8
    if scales.dtype in microscaling.E8M0:
        return microscaling.mx(layer, "weight", "weight_scale", 8 if is_fp8 else 4)
    if not is_fp8:
        size = positive(size or 16, "group_size")
        return microscaling.nvfp4(layer, "weight", "weight_scale_2", size, divides=False)

    (n, k), because = values.shape, f"a weight of {tuple(values.shape)}"
    if scales.numel() == 1:
        return floats(values, layer.grid("weight_scale", FLOATS, None, because), None)
    if scales.ndim == 1 or scales.shape in ((n, 1), (1, n)):
        shape = (n,) if scales.ndim == 1 else None
        return floats(
            values, layer.take("weight_scale", FLOATS, shape, because).reshape(n, 1), (1, k)
        )
    size = positive(size or 128, "group_size")
    rows, columns = blocks(n, size), blocks(k, size)
    grid = (rows, 1, columns, 1) if scales.ndim == 4 else (rows, columns)
    scales = layer.take("weight_scale", FLOATS, grid, f"{because} in blocks of {size}")
    return floats(values, scales.reshape(rows, columns), (size, size))
