"""The ways to put a product to the GPU, in the order in which they are asked.

A strategy may rewrite a product and hand it on to those that follow it.
"""

from ...kernels.gemm.block_scaled import strategy as block_scaled
from ...kernels.gemm.dense import strategy as dense
from ...kernels.gemm.double import strategy as double
from ...kernels.gemm.mixed_input import strategy as tiled
from ...kernels.gemm.split import strategy as split
from ...kernels.medium import strategy as medium
from ...kernels.simt import strategy as ordered
from ...kernels.small import strategy as small
from ...kernels.spans import strategy as grouped_split_k
from ...products.proposal import Strategy
from . import (
    blockwise,
    dequantize,
    direct,
    fold,
    fp8,
    gate,
    gather,
    general,
    pad,
    pointer_array,
    quantize,
    real_by_complex,
    reduce,
    scaled,
    split_k,
)

_QUANTIZED = block_scaled, scaled, blockwise, quantize, tiled, dequantize
_IRREGULAR = real_by_complex, grouped_split_k, dense, gate, gather
_OURS = fold, small, split_k, medium, split, double
_PLAIN = *_OURS, pad, direct, pointer_array, general, ordered
STRATEGIES: dict[str, Strategy] = {
    m.STRATEGY.name: m.STRATEGY for m in (fp8, *_QUANTIZED, *_IRREGULAR, *_PLAIN, reduce)
}
GENERAL, ORDERED, REDUCE = general.STRATEGY, ordered.STRATEGY, reduce.STRATEGY
