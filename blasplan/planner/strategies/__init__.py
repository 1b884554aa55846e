"""The ways to put a product to the GPU, in the order in which they are asked.

A strategy may rewrite a product and hand it on to those that follow it.
"""

from ..proposal import Strategy
from . import (
    blockwise,
    dense,
    dequantize,
    direct,
    fold,
    gate,
    gather,
    general,
    medium,
    ordered,
    pad,
    pointer_array,
    quantize,
    scaled,
    small,
    split_k,
    tiled,
)

_QUANTIZED = scaled, blockwise, quantize, tiled, dequantize
_IRREGULAR = dense, gate, gather, ordered
_PLAIN = fold, small, split_k, medium, pad, direct, pointer_array, general
STRATEGIES: dict[str, Strategy] = {
    m.STRATEGY.name: m.STRATEGY for m in (*_QUANTIZED, *_IRREGULAR, *_PLAIN)
}
GENERAL = general.STRATEGY
