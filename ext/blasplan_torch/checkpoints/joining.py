"""Stacking, joining and splitting weights by their rows, while they stay packed."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

import blasplan as bp

from ..formats.layer import blocks
from ..formats.packing import BITS, LEAST_BLOCK, codes_of, packed
from ..tensors.dtypes import NAMES
from ..tensors.quantized import Repacked


def _rows_of(arrays: Sequence[Tensor], rows: Tensor) -> Tensor:
    """These rows of the arrays laid end to end. torch cannot index every 8-bit float."""
    dtype = arrays[0].dtype
    whole = torch.cat([x.view(torch.uint8) if dtype.itemsize == 1 else x for x in arrays])
    if not torch.equal(rows.flatten(), torch.arange(len(whole), device=rows.device)):
        whole = whole.index_select(0, rows.flatten().to(whole.device))
    return whole.view(dtype).view(*rows.shape, *whole.shape[1:])


def _numbered(counts: Sequence[int], owners: Tensor, places: Tensor) -> Tensor:
    """Places within pieces of these lengths, as places within the pieces laid end to end."""
    lengths = owners.new_tensor(counts)
    return (lengths.cumsum(0) - lengths)[owners] + places


def _slots(weights: Sequence[Repacked], owners: Tensor) -> tuple[list[int], list[list[Tensor]]]:
    """The orders of columns in each matrix of the result, and which of those each weight has."""
    slots, orders = [0] * len(weights), []
    for matrix in owners.reshape(-1, owners.shape[-1]):
        found: list[Tensor] = []
        for i in matrix.unique().tolist():
            weight, _, order = weights[i]
            if order is None:
                order = torch.arange(
                    weight.shape[1], dtype=torch.int32, device=weight.values.device
                )
            slots[i] = next((j for j, x in enumerate(found) if torch.equal(x, order)), len(found))
            found += [order] * (slots[i] == len(found))
        orders.append(found)
    return slots, orders


def _alike(
    weights: Sequence[bp.Quantized], slots: Sequence[int]
) -> tuple[list[bp.Quantized], int] | None:
    """Integer weights in one scheme that holds them all exactly, and the length of a slot.

    Each lies in its slot of the columns, and has scales of zero elsewhere.
    """
    schemes = [x.scheme for x in weights]
    if not all(x.value in BITS and x.block and x.store != "halves" for x in schemes):
        return None
    widths = [x.scheme.block_dims(x.shape)[1] for x in weights]
    width, bits = math.gcd(*widths), max(BITS[x.value] for x in schemes)
    if width % LEAST_BLOCK:
        return None
    count = blocks(max(x.shape[1] for x in weights), width)
    is_symmetric = all(x.value == f"int{bits}" for x in schemes)
    dtype = functools.reduce(torch.promote_types, [x.scales.dtype for x in weights])

    def placed(x: Tensor, slot: int, length: int) -> Tensor:
        x = x[:, :length]
        return pad(x, (slot * length, (max(slots) + 1 - slot) * length - x.shape[1]))

    def converted(x: bp.Quantized, own_width: int, slot: int) -> bp.Quantized:
        zeros = x.zero_points
        if zeros is None:
            zeros = torch.full_like(x.scales, 1 << BITS[x.scheme.value] - 1, dtype=torch.uint8)
        scales, zeros = (
            placed(grid.repeat_interleave(own_width // width, 1), slot, count)
            for grid in (x.scales.to(dtype), zeros)
        )
        codes, value = placed(codes_of(x), slot, count * width), f"uint{bits}"
        if is_symmetric:
            return packed(codes, value[1:], width, scales)
        return packed(codes, value, width, scales, zeros)

    return list(map(converted, weights, widths, slots)), count * width


def _columns(orders: list[list[Tensor]], length: int, batch: Sequence[int]) -> Tensor:
    """Those of each matrix, slot after slot, or only one row of them if all are the same."""
    count, plain = max(map(len, orders)), torch.arange(length).to(orders[0][0])
    padded = [
        [torch.cat((x, plain[len(x) :])) for x in found] + [plain] * (count - len(found))
        for found in orders
    ]
    columns = torch.stack([torch.cat(found) for found in padded])
    return columns[0].clone() if bool((columns == columns[0]).all()) else columns.view(*batch, -1)


def _with_one_global_scale(
    weights: Sequence[bp.Quantized], dtype: torch.dtype
) -> tuple[list[Tensor], Tensor | None]:
    """What a global scale lacks of the largest goes into the block scales, in the weight's type.

    That is the type to which the kernel rounds a scale.
    """
    if weights[0].global_scale is None:
        return [x.scales for x in weights], None
    overall = torch.stack([x.global_scale.reshape(()) for x in weights])
    if bool((overall == overall[0]).all()):
        return [x.scales for x in weights], overall[0].clone()
    peak, dtype = overall.abs().max(), dtype if dtype.itemsize == 2 else torch.float32
    return [(x.scales.float() * (x.global_scale / peak)).to(dtype) for x in weights], peak


def _gathered(
    weights: Sequence[bp.Quantized], owners: Tensor, places: Tensor, dtype: torch.dtype
) -> bp.Quantized:
    """Blocks of several rows stay whole if they can, and otherwise each row gets their scales."""
    scheme = weights[0].scheme
    height, width = scheme.block or (None, None)
    heights = [height or x.shape[0] for x in weights]
    counts = [blocks(x.shape[0], h) for x, h in zip(weights, heights, strict=True)]
    grid = _numbered(counts, owners, places // owners.new_tensor(heights)[owners])
    firsts = grid[..., :: height or 1]
    if height and torch.equal(grid, firsts.repeat_interleave(height, -1)[..., : grid.shape[-1]]):
        grid = firsts
    else:
        height = 1
    scales, overall = _with_one_global_scale(weights, dtype)
    if scales[0].dtype != weights[0].scales.dtype:
        scheme = dataclasses.replace(scheme, scale=NAMES[scales[0].dtype])
    zeros = [x.zero_points for x in weights]
    rows = _numbered([x.shape[0] for x in weights], owners, places)
    return bp.Quantized(
        _rows_of([x.values for x in weights], rows),
        _rows_of([torch.atleast_2d(x) for x in scales], grid),
        dataclasses.replace(scheme, block=(height, width)),
        dtype=dtype,
        global_scale=overall,
        zero_points=None if zeros[0] is None else _rows_of(zeros, grid),
    )


def joined(weights: Sequence[Repacked], rows: Tensor, dtype: torch.dtype) -> Repacked | None:
    """The weight of `(*rows.shape, K)` that has these rows of the matrices, laid end to end.

    None if no scheme holds them all. Where act-order sorts the columns of one matrix in several
    ways, as it may for a gate and an up projection, each order gets a slot of columns to itself.
    """
    lengths = rows.new_tensor([x.weight.shape[0] for x in weights])
    ends = lengths.cumsum(0)
    owners = torch.searchsorted(ends, rows.contiguous(), right=True)
    places = rows - (ends - lengths)[owners]
    # In the order in which they are used, so that most results are a plain concatenation.
    used = list(dict.fromkeys(owners.unique_consecutive().tolist()))
    ranks = torch.zeros_like(lengths)
    ranks[used] = torch.arange(len(used), device=rows.device)
    weights, owners = [weights[i] for i in used], ranks[owners]

    matrices, columns = [x.weight for x in weights], None
    length, slots, orders = matrices[0].shape[1], [0] * len(weights), None
    if any(x.columns is not None for x in weights):
        slots, orders = _slots(weights, owners)
    if any(slots) or len({(x.scheme, x.shape[1]) for x in matrices}) > 1:
        if not (alike := _alike(matrices, slots)):
            return None
        matrices, length = alike
    if orders:
        columns = _columns(orders, length, rows.shape[:-1])
    return Repacked(_gathered(matrices, owners, places, dtype), weights[0].in_features, columns)


def matrices_of(x: Repacked) -> list[Repacked]:
    weight, in_features, columns = x
    if weight.ndim == 2:
        return [x]
    is_shared = columns is None or columns.ndim == 1
    return [
        Repacked(matrix, in_features, columns if columns is None or is_shared else columns[i])
        for i, matrix in enumerate(weight)
    ]


def transposed(x: Repacked) -> Repacked | None:
    """With its bytes moved, which is only possible if each value has one to itself."""
    weight, scheme = x.weight, x.weight.scheme
    if not scheme.value.startswith("float8") or not scheme.block:
        return None
    values, scales = (array.mT.contiguous() for array in (weight.values, weight.scales))
    scheme = dataclasses.replace(scheme, block=scheme.block[::-1])
    return Repacked(bp.Quantized(values, scales, scheme, dtype=weight.dtype), values.shape[-1])
