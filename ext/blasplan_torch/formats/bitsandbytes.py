"""bitsandbytes' NF4: the first of two codes in the high nibble, in blocks over the flat tensor."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from blasplan.frontend import NF4_LEVELS

from . import settings
from .layer import FLOATS, Config, Layer, Repacked, blocks, extents, parsed, positive, refuse
from .packing import bytes_of, packed

_STATE, _FP4_STATE = (f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
_NESTED = "weight.nested_absmax", "weight.nested_quant_map"
PARTS = "weight.absmax", "weight.quant_map", *_NESTED, _STATE, _FP4_STATE, "SCB"


def _spread(x: Tensor, repeats: int, count: int) -> Tensor:
    """The first `count` of the entries, with each repeated."""
    return x[torch.arange(count, device=x.device) // repeats]


def _scales(layer: Layer, state: Config, count: int, because: str) -> Tensor:
    """One for each block, in float32. With double quantization they are codes themselves."""
    if "nested_blocksize" not in state:
        return layer.take("weight.absmax", FLOATS, (count,), because).float()
    label, offset = layer.label(_STATE), state.get("nested_offset")
    size = positive(state["nested_blocksize"], f"nested_blocksize in {label}")
    if not isinstance(offset, int | float):
        raise ValueError(f"nested_offset in {label} is {offset!r}, but must be a number")
    codes = layer.take("weight.absmax", (torch.uint8,), (count,), because)
    outer = layer.take(_NESTED[0], FLOATS, (blocks(count, size),), because).float()
    levels = layer.take(_NESTED[1], FLOATS, (256,)).float()
    return levels[codes.long()] * _spread(outer, size, count) + offset


def read(layer: Layer, config: Config) -> Repacked:
    if _FP4_STATE in layer.tensors:
        refuse("bitsandbytes' fp4", "its nf4")
    if "SCB" in layer.tensors:
        refuse("bitsandbytes' 8-bit weights (load_in_8bit)", "its nf4")
    label = layer.label(_STATE)
    state = parsed(bytes(layer.take(_STATE, (torch.uint8,), (None,)).tolist()), label)
    settings.check(state, settings.QUANT_STATE, label)
    n, k = extents(state.get("shape"), f"shape in {label}")
    size = positive(state.get("blocksize"), f"blocksize in {label}")
    levels = layer.take("weight.quant_map", FLOATS, (16,))
    if not torch.allclose(levels, levels.new_tensor(NF4_LEVELS), rtol=0, atol=1e-6):
        raise ValueError(f"{layer.label('weight.quant_map')} does not hold the levels of NF4")

    stored = layer.take("weight", None)  # bytes, under any type that `quant_storage` names
    if stored.nbytes != blocks(n * k, 2):
        raise ValueError(
            f"{layer.label('weight')} has {stored.nbytes} bytes in its shape "
            f"{tuple(stored.shape)}, but needs {blocks(n * k, 2)} for a weight of {(n, k)}"
        )
    pairs = bytes_of(stored)
    codes = torch.stack((pairs >> 4, pairs & 15), -1).view(-1)[: n * k].view(n, k)
    scales = _scales(layer, state, blocks(n * k, size), f"a weight of {(n, k)} in blocks of {size}")
    width = math.gcd(k, size)  # no piece this wide crosses the end of a row or of a block
    scales = _spread(scales, size // width, n * k // width).view(n, -1)
    if k % 2:
        codes, scales = pad(codes, (0, 1)), pad(scales, (0, 1))
    return Repacked(packed(codes, "nf4", width, scales), k)
