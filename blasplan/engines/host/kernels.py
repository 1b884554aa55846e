"""Our own kernels, in NumPy."""

import functools
import math

import numpy as np

from ...core.dtypes import F32, F64, I4
from ...core.views import Shape, View, Views
from ...steps.formula import Formula
from ...steps.medium import Medium
from ...steps.quantization import scale_rule
from ...steps.steps import Pass, Quantize, Small, Table
from . import scales
from .epilogue import finish, ungate
from .memory import Array, Memory
from .pieces import Piece, pieces


def _sum(source: View, shape: Shape, formula: Formula, memory: Memory) -> Array:
    """Over the last axis, straight from memory: the terms may be many."""
    terms = np.broadcast_to(memory.array(source, source.extents(shape)), shape)
    total = np.asarray(terms.sum(-1, formula.math.numpy, keepdims=True))
    total = total.conj() if source.conj else total
    return -total if source.neg else total


def _is_plain_copy(step: Pass) -> bool:
    """Then NumPy needs no temporary."""
    views = step.views
    return (
        views.keys() == {"x", "out"}
        and step.shape[-1] == 1
        and step.formula == Formula(views["x"].dtype)
        and not (step.valid or any(v.conj or v.neg or v.dtype.bits < 8 for v in views.values()))
    )


def run_pass(step: Pass, memory: Memory) -> None:
    wide, terms = step.formula.math, step.shape[-1]
    results = (*step.shape[:-1], 1)
    kept = len(results) if _is_plain_copy(step) else 1
    for piece in pieces(results, step.views.get("out") or step.views["x"], kept):
        shape, views = piece.shape, piece.views(step.views)
        source = views.get("x")
        if source is None:
            x = np.array(step.fill.value, wide.numpy)
        elif terms > 1:
            x = _sum(source, (*shape[:-1], terms), step.formula, memory)
        elif step.valid:
            x = np.zeros(shape, wide.numpy)
            inside = x[
                tuple([slice(max(0, n - i)) for n, i in zip(step.valid, piece.start, strict=True)])
            ]
            if inside.size:
                inside[...] = memory.load(source, inside.shape, wide)
        else:
            x = memory.load(source, shape, wide)
        (ungate if "up_out" in views else finish)(x, shape, views, step.formula, memory)


def run_small(step: Small | Medium, memory: Memory) -> None:
    for piece in pieces(step.shape, step.views["out"], 1):
        views = piece.views(step.views)
        a, b = (memory.load(views[role], piece.shape, step.formula.math) for role in "ab")
        if "weight" in views:
            a = a * memory.load(views["weight"], piece.shape, step.formula.math)
        product = np.broadcast_to(a * b, piece.shape).sum(-1, a.dtype, keepdims=True)
        finish(product, product.shape, views, step.formula, memory)


def run_table(step: Table, memory: Memory) -> None:
    rows = memory.array(
        step.table._replace(strides=(*step.table.strides, 1)),
        (len(step.views), math.prod(step.shape)),
    )
    for row, view in zip(rows, step.views.values(), strict=True):
        addresses = row.view(np.int64).reshape(step.shape)
        addresses[...] = memory.address(view)
        for index, stride in zip(np.indices(step.shape, sparse=True), view.strides, strict=True):
            addresses += index * (stride * view.dtype.nbytes(1))


def run_quantize(step: Quantize, memory: Memory) -> None:
    for piece in pieces(step.shape, step.views["x"], 2):
        _quantize_blocks(step, piece.shape, piece.views(step.views), memory)


def _quantize_blocks(step: Quantize, shape: Shape, views: Views, memory: Memory) -> None:
    """Many small blocks at once, or one large block in parts."""
    each, limit = (*shape[:-2], 1, 1), step.limit.value.real
    real = F64 if views["x"].dtype is F64 else F32
    scale_type, value_type = views["scale"].dtype, views["out"].dtype
    rule = scale_rule(value_type, scale_type)
    parts = list(pieces(shape, views["x"]))

    @functools.lru_cache(maxsize=1)
    def source(part: Piece) -> Array:
        return np.broadcast_to(memory.load(part.view(views["x"]), part.shape, real), part.shape)

    overall: Array = np.ones((), np.float32)
    if "global" in views:
        overall = scales.global_scale(memory.load(views["peak"], each, real), rule)
        memory.store(views["global"], overall.shape, overall)
    if "peak" in views and "global" not in views:
        peak = memory.load(views["peak"], each, real)
    else:
        peak = scales.signed_peak(map(source, parts))
        peak = peak if value_type is I4 else np.abs(peak)
    scale = scales.block_scales(peak, overall, limit, scale_type, rule)
    memory.store(views["scale"], views["scale"].extents(each), scale)

    for part in parts:
        values = scales.divided(source(part), peak, scale, overall, rule)
        np.clip(values, -abs(limit), rule.top, out=values)
        if not value_type.is_fp8:  # the scale keeps a NaN that these types cannot
            values[np.isnan(values)] = 0
        if value_type.kind == "int":
            np.rint(values, out=values)
        if step.halves:
            values = values.reshape(*shape[:-1], 2, -1).swapaxes(-1, -2).reshape(shape)
        memory.store(part.view(views["out"]), part.shape, values)
