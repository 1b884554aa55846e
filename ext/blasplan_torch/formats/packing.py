"""Taking codes out of a checkpoint's words, and laying them out as the kernel reads fastest."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import blasplan as bp

from ..tensors.dtypes import NAMES
from .layer import Repacked, blocks

BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}  # the integers that checkpoints have
_RUN = 32  # the values that the store "runs" orders among themselves
LEAST_BLOCK = 8  # the kernel's blocks are multiples of this


def _dense(x: Tensor) -> Tensor:
    """With C's strides even along an axis of 1, which `contiguous` would leave as it is."""
    return x.clone(memory_format=torch.contiguous_format)


def bytes_of(x: Tensor) -> Tensor:
    return _dense(x).view(-1).view(torch.uint8)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The codes along each row of a matrix as uint8, from the lowest bits of a word upwards."""
    codes = bytes_of(words)
    if bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), -1)
    return codes.view(len(words), -1)


def packed(
    codes: Tensor, value: str, width: int | None, scales: Tensor, zeros: Tensor | None = None
) -> bp.Quantized:
    """Codes of `(N, K)` with a scale for every `width` of a row. Those of 4 bits need an even K."""
    rows, length = codes.shape
    store: Any = "native"
    if value == "int8":
        values = (codes ^ 128).view(torch.int8)
    elif value == "uint8":
        values = codes
    else:
        has_runs = length % _RUN == 0 and (width or length) % _RUN == 0
        store, run = ("runs", _RUN // 2) if has_runs else ("bytes", 1)
        low, high = codes.reshape(rows, -1, 2, run).unbind(2)
        values = (low | high << 4).reshape(rows, -1)
    is_partial = length % (width or length) != 0
    return bp.Quantized(
        values.contiguous(),
        _dense(scales),
        bp.QuantScheme(value, (1, width), NAMES[scales.dtype], store=store, partial=is_partial),
        dtype=scales.dtype,
        zero_points=None if zeros is None else _dense(zeros),
    )


def codes_of(weight: bp.Quantized) -> Tensor:
    """The reverse of `packed`."""
    values: Tensor = weight.values
    if weight.scheme.store == "native":
        return values.view(torch.uint8) ^ 128 if weight.scheme.value == "int8" else values
    pairs = values.unflatten(1, (-1, _RUN // 2 if weight.scheme.store != "bytes" else 1))
    return torch.stack((pairs & 15, pairs >> 4), 2).flatten(1)


def _places(groups: Tensor, sizes: Tensor, room: Tensor) -> Tensor:
    """The columns sorted by group. Those past the last one, in order, fill each group's `room`."""
    fillers = torch.repeat_interleave(room - sizes)
    return torch.cat((groups, fillers)).argsort(stable=True)


def integers(
    codes: Tensor,
    bits: int,
    scales: Tensor,
    zeros: Tensor | None,
    size: int,
    groups: Tensor | None = None,
) -> Repacked:
    """Unsigned codes of `(N, K)`, with scales and zero points of `(N, groups)`.

    Without zero points the middle code is zero. Without `groups`, every `size` columns are one.
    """
    length, count = codes.shape[1], scales.shape[1]
    in_order = torch.arange(length, device=codes.device) // size
    groups = in_order if groups is None else groups
    if zeros is not None and bool((zeros == 1 << bits - 1).all()):
        zeros = None
    sizes, columns = groups.bincount(minlength=count), None
    is_even = torch.equal(sizes, in_order.bincount())
    if is_even and (count == 1 or size % LEAST_BLOCK == 0):
        width = None if count == 1 else size
        room = sizes.clone()
        room[-1] += length * bits % 8 // bits  # whole bytes
    else:  # each group becomes some whole blocks, which repeat its scale
        width = _RUN if size >= _RUN else LEAST_BLOCK
        repeats = (sizes + width - 1) // width
        room, owners = repeats * width, torch.repeat_interleave(repeats)
        scales, zeros = scales[:, owners], None if zeros is None else zeros[:, owners]
    places = _places(groups, sizes, room)
    codes = pad(codes, (0, len(places) - length))
    if not bool((places.diff() > 0).all()):
        codes, columns = codes.index_select(1, places), places.int()
    value = f"int{bits}" if zeros is None else f"uint{bits}"
    return Repacked(packed(codes, value, width, scales, zeros), length, columns)


def floats(values: Tensor, scales: Tensor, block: tuple[int, int] | None) -> Repacked:
    """FP8 values of `(N, K)` with a scale for each block, or one for them all."""
    value, length = NAMES[values.dtype], values.shape[1]
    if block is None:
        scheme, scales = bp.QuantScheme(value, None), scales.reshape(())
    elif block[0] == 1 and blocks(length, block[1]) == 1:
        scheme = bp.QuantScheme(value, (1, None))
    else:
        scheme = bp.QuantScheme(value, block, partial=True)
    weight = bp.Quantized(values.contiguous(), _dense(scales), scheme, dtype=scales.dtype)
    return Repacked(weight, length)
