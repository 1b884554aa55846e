"""Rounding to the schemes that `bp.quantize` does not write: those of checkpoints and of GGUF.

Each row keeps its scales, which may have been calibrated, unless new ones fit it more closely.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import blasplan as bp
from blasplan.frontend import BIASES, LEVELS

from ..tensors.dtypes import FLOATS
from ..tensors.quantized import bits

Arrays = dict[str, Tensor]  # by a `Quantized`'s names for them

_CHUNK = 1 << 24  # elements that are rounded at once


def _levels(scheme: bp.QuantScheme) -> list[float]:
    """The value of each code."""
    value = scheme.value_type
    if value in LEVELS:
        return [*LEVELS[value]]
    flip = BIASES[value] if value.bits == 8 else 0
    return [(code ^ flip) - BIASES[value] for code in range(1 << value.bits)]


def _deposit(target: Tensor, numbers: Tensor, fields: Any) -> Tensor:
    """Adds the low bits of each number to bytes, at a position and with a width. Gives the rest."""
    places, widths = torch.tensor(fields, dtype=torch.int32, device=target.device).T
    target.index_add_(-1, places // 8, (numbers & (1 << widths) - 1) << places % 8)
    return torch.bitwise_right_shift(numbers, widths)


def _packed(codes: Tensor, scheme: bp.QuantScheme, dtype: torch.dtype) -> Tensor:
    unit, planes = scheme.format.store
    codes = codes.unflatten(-1, (-1, unit))
    target = codes.new_zeros(*codes.shape[:-1], scheme.value_type.nbytes(unit))
    for plane in planes:
        codes = _deposit(target, codes, [(plane.place(i), plane.bits) for i in range(unit)])
    return target.flatten(-2).byte().view(dtype)


def _record(scales: Tensor, minima: Tensor, record: Any) -> Tensor:
    """From the scale and the minimum of each part of a block."""
    target = scales.new_zeros(*scales.shape[:-1], record.size, dtype=torch.int32)
    kinds = [(scales, record.d, record.scales), (minima * record.sign, record.m, record.minima)]
    for numbers, at, fields in kinds[: 1 + abs(record.sign)]:
        top = (1 << fields[0][1] + fields[0][3]) - 1 - record.bias if fields else 1
        unit = (numbers.amax(-1, keepdim=True) / top).half()
        target[..., at : at + 2] = unit.view(torch.uint8)
        if fields:
            integers = (numbers / unit).nan_to_num().round().clamp(0, top).int()
            rest = _deposit(target, (integers + record.bias) ^ record.flip, [x[:2] for x in fields])
            _deposit(target, rest, [x[2:] for x in fields])
    return target.byte()


def _fitted(numbers: Tensor, scheme: Any, old: Arrays) -> Arrays:
    """Scales under which the levels span each block."""
    record, levels = scheme.format.record, _levels(scheme)
    low, high, width = min(levels), max(levels), scheme.block[1] or numbers.shape[1]
    blocks = pad(numbers, (0, -numbers.shape[1] % width)).unflatten(1, (-1, width))
    blocks = blocks.unflatten(2, (record.parts, -1)) if record else blocks
    least, most = blocks.amin(-1).clamp(max=0), blocks.amax(-1).clamp(min=0)
    if "zero_points" in old or (record and record.sign):
        scales = (most - least) / (high - low)
    else:
        scales = torch.maximum(most / high, least / (low or -high))
    if record:
        return old | {"scales": _record(scales, least, record)}
    fitted = {"scales": scales, "zero_points": (low - least / scales).nan_to_num().round()}
    return old | {name: x.to(old[name].dtype) for name, x in fitted.items() if name in old}


def _rounded(numbers: Tensor, scheme: bp.QuantScheme, arrays: Arrays) -> tuple[Arrays, Tensor]:
    """The arrays with the nearest values under their scales, and each row's error."""

    def decoded(codes: Tensor) -> tuple[Arrays, Tensor]:
        found = arrays | {"values": _packed(codes.int(), scheme, arrays["values"].dtype)}
        return found, bp.dequantize(bp.Quantized(scheme=scheme, dtype="float32", **found))

    levels, codes = numbers.new_tensor(_levels(scheme)).sort()
    first, last = (decoded(codes[i].expand(numbers.shape))[1] for i in (0, -1))
    wanted = torch.lerp(levels[0], levels[-1], ((numbers - first) / (last - first)).nan_to_num())
    found, result = decoded(codes[torch.bucketize(wanted, (levels[1:] + levels[:-1]) / 2)])
    return found, (result - numbers).square().sum(1)


def either(mask: Tensor, first: Arrays, second: Arrays) -> Arrays:
    """The rows of `first` where the mask is true, and elsewhere those of `second`."""
    return {
        name: bits(x)
        .where(mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)), bits(second[name]))
        .view(x.dtype)
        for name, x in first.items()
    }


def is_by_rows(scheme: bp.QuantScheme) -> bool:
    """Whether no two rows share a scale."""
    return scheme.block is not None and scheme.block[0] == 1 and not scheme.global_scale


def encoded(numbers: Tensor, scheme: bp.QuantScheme, old: Arrays) -> Arrays:
    """Arrays like the `old` ones, for other numbers."""
    has_levels = scheme.value_type in BIASES or scheme.value_type in LEVELS
    has_scales = scheme.format.record or old["scales"].dtype in FLOATS
    if not (is_by_rows(scheme) and has_levels and has_scales):
        zeros = " with zero points" * ("zero_points" in old)
        raise bp.UnsupportedError(
            bp.Refusal.SCHEME,
            f"blasplan cannot write to a weight in {scheme}{zeros}; dequantize it first",
        )
    rows, step = numbers.flatten(0, -2), max(1, _CHUNK // numbers.shape[-1])
    flat, parts = {name: x.flatten(0, numbers.ndim - 2) for name, x in old.items()}, []
    for at in range(0, len(rows), step):
        chunk, own = rows[at : at + step].float(), {k: x[at : at + step] for k, x in flat.items()}
        kept, error = _rounded(chunk, scheme, own)
        fitted, new_error = _rounded(chunk, scheme, _fitted(chunk, scheme, own))
        parts.append(either(error <= new_error, kept, fitted))
    return {name: torch.cat([bits(x[name]) for x in parts]).view(old[name].shape) for name in old}
