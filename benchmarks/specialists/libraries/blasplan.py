"""blasplan, which may round the activations to FP8 where the weights are quantized."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import blasplan as bp

from ..operands import BF16, BLOCK, FP8, Layer, Matrices, Product

_GPTQ = bp.QuantScheme("int4", (1, BLOCK), "float16", store="runs")


def _operand(x: Matrices, fp8: bp.QuantScheme = bp.schemes.FP8_128x128) -> Tensor | bp.Quantized:
    if x.kind == BF16:
        return x.values
    if x.kind == FP8:
        return bp.Quantized(x.values, x.scales, fp8, dtype="bfloat16")
    low, high = x.codes().unflatten(-1, (-1, 2, 16)).unbind(-2)
    values = (low | high << 4).flatten(-2)
    return bp.Quantized(values, x.scales.to(torch.float16), _GPTQ, dtype="bfloat16")


def product(w: Matrices) -> Product:
    """The scales of FP8 activations are contiguous along M, as DeepGEMM is given them."""
    multiply = product_as_stored(w)
    return lambda x: multiply(x._replace(scales=x.scales.T.contiguous().T) if x.kind == FP8 else x)


def product_as_stored(w: Matrices) -> Product:
    b = bp.transpose(_operand(w))
    return lambda x: partial(
        bp.matmul, _operand(x, bp.schemes.FP8_1x128), b, compute="fp8" if x.kind == BF16 else None
    )


def experts(w_in: Matrices, w_out: Matrices) -> Layer:
    pair, compute = (_operand(w_in), _operand(w_out)), None if w_in.kind == BF16 else "fp8"
    return lambda x, routing: bp.experts(
        x, *pair, routing.ids, routing.weights, activation="silu", compute=compute
    )


def fused(row: Any) -> Callable[[], Any]:
    return row.call(row.fused)
