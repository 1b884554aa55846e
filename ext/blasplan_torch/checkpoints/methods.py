"""The formats, by the `quant_method` of a model's `quantization_config`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import awq, bitsandbytes, compressed_tensors, fp8, gptq
from .layer import FLOATS, Config, Layer, Repacked, mapping, one_of


class Method(NamedTuple):
    parts: tuple[str, ...]  # the tensors that only a quantized layer has
    read: Callable[[Layer, Config], Repacked]


_METHODS = {
    "gptq": Method(gptq.PARTS, gptq.read),
    "awq": Method(awq.PARTS, awq.read),
    "compressed-tensors": Method(compressed_tensors.PARTS, compressed_tensors.read),
    "fp8": Method(fp8.PARTS, fp8.read),
    "bitsandbytes": Method(bitsandbytes.PARTS, bitsandbytes.read),
}


def method_of(config: Config) -> Method:
    name = mapping(config, "quantization_config").get("quant_method")
    if name is None and config.get("load_in_4bit"):  # from before there was another method
        name = "bitsandbytes"
    return _METHODS[one_of(name, "quant_method", tuple(_METHODS))]


def read_layer(layer: Layer, config: Config) -> tuple[Repacked, Tensor | None]:
    """The weight and the bias."""
    repacked = method_of(config).read(layer, config)
    if layer.tensors.get("bias") is None:
        return repacked, None
    return repacked, layer.take("bias", (*FLOATS, torch.float64), repacked.weight.shape[:1])
