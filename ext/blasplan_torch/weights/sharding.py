"""Quantized tensors across ranks: DTensor's scatter, and FSDP2's all-gather.

Shards stay packed if they are of one size and of whole blocks. Otherwise they are plain.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from .. import _private
from ..tensors.lazy import FUNCTIONS, OPERATORS
from ..tensors.quantized import QuantizedTensor, assemble
from .views import extents, stored_axis

_PLAIN_SHARDS = (
    "a quantized weight cannot be cut along this axis into equal parts of whole blocks, so its "
    "shards are dequantized"
)


def _chunk(input: Any, chunks: int, dim: int = 0) -> Any:
    """DTensor pads uneven chunks, which makes those plain. All ranks must agree, so all are."""
    if type(input) is not QuantizedTensor or not torch.distributed.is_initialized():
        return NotImplemented
    parts = input.chunk(chunks, dim)
    if input.shape[dim] % chunks == 0 and isinstance(parts[0], QuantizedTensor):
        return parts
    warnings.warn(_PLAIN_SHARDS, stacklevel=1)
    return input.view(-1).view(input.shape).chunk(chunks, dim)


def _bytes(array: Tensor) -> Tensor:
    """Which every backend can send."""
    return array.reshape(-1).view(torch.uint8)


def _scatter(outputs: list[Any], inputs: list[list[Any]], *rest: Any) -> Any:
    """Other collectives send plain numbers, as a rank that receives may hold a plain tensor."""
    if type(x := outputs[0]) is not QuantizedTensor:
        return NotImplemented
    for name, array in x.arrays.items():
        sources = [[_bytes(part.arrays[name].contiguous()) for part in parts] for parts in inputs]
        target = array.contiguous()
        _, work = torch.ops.c10d.scatter_([_bytes(target)], sources, *rest)
        _private.wait_for(work)
        array.copy_(target)
    return outputs, work


def _fsdp_shard(whole: Any, dim: int, rank: int, count: int) -> Any:
    """FSDP2 can gather a tensor subclass only along its first axis."""
    if type(whole) is not QuantizedTensor:
        return None
    if dim:
        warnings.warn(_PLAIN_SHARDS, stacklevel=1)
        return None
    parts: Any = torch.chunk(whole, count)
    if not isinstance(parts[0], QuantizedTensor):
        return None
    own = parts[rank].clone()
    own.form = own.form._replace(has_common_scales=bool({*parts[rank].form.shared} - {"columns"}))
    return own


def _before_gather(
    shard: QuantizedTensor, mesh: Any, shape: Any, strides: Any, module: Any, policy: Any
) -> tuple[list[Tensor], Any]:
    """The arrays that run along its first axis, with that axis first. Every rank has the others."""
    kept, axis = shard.arrays, stored_axis(shard, 0)
    # For a single rank, FSDP2 passes on only one array.
    names = ["values"] if shard.shape == shape else extents(shard, 0, len(shard)) or ()
    sent = {name: kept.pop(name) for name in names}
    as_bytes = [x.movedim(axis, 0).contiguous()[..., None].view(torch.uint8) for x in sent.values()]
    return as_bytes, ([*sent], kept, shape)


def _after_gather(
    shard: QuantizedTensor, outputs: Any, notes: Any, dtype: torch.dtype, *, out: Any = None
) -> Any:
    """The whole, and the arrays whose memory FSDP2 frees and gives back. Later it is `out`."""
    (names, kept, shape), axis = notes, stored_axis(shard, 0)
    gathered = {
        name: x.view(shard.arrays[name].dtype)[..., 0].movedim(0, axis)
        for name, x in zip(names, outputs, strict=True)
    }
    if out is not None:
        for name, array in _private.local_tensor(out).arrays.items():
            if (new := (gathered | kept)[name]).data_ptr() != array.data_ptr():
                array.data.copy_(new)  # unseen by autograd, which has saved the same numbers
        return None
    gathered = {name: x.contiguous() for name, x in gathered.items()}
    form = shard.form._replace(dtype=dtype)
    return assemble(gathered | kept, form, shape), [*gathered.values()]


if torch.distributed.is_available():
    FUNCTIONS[torch.chunk] = _chunk
    OPERATORS[torch.ops.c10d.scatter_.default] = _scatter
    QuantizedTensor.fsdp_pre_all_gather = _before_gather  # type: ignore[attr-defined]
    QuantizedTensor.fsdp_post_all_gather = _after_gather  # type: ignore[attr-defined]
    _private.hide_from_fsdp1(QuantizedTensor)
    _private.choose_fsdp_shards(_fsdp_shard)
