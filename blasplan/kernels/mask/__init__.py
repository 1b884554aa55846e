"""ReLU's mask has a bit for each element. Only cuBLASLt and this step know that: any other kernel
reads or writes a byte instead."""

import math
from dataclasses import dataclass

import numpy as np

from ...core.dtypes import U8
from ...core.views import K, View, ceil_div, memory_order, scratch_view, with_entry
from ...products.product import Product
from ...products.rewriting import Rewrite
from ..common.kernel import Kernel, array_text
from ..common.launch import Grid, Launch, access, launch
from ..common.source import template
from ..host.memory import Memory
from ..host.pieces import pieces
from ..passes import math_type


@dataclass
class Mask(Kernel):
    """Between "aux", whose bits lie along the last axis, and "x", which has a byte for each.

    If "x" has numbers instead, it packs their signs, and applies ReLU to them in place.
    """

    kind = "mask"
    packs: bool

    def text(self) -> str:
        ends = [array_text(self.views[role]) for role in ("aux", "x")][:: 1 - 2 * self.packs]
        relu = ", with relu" * (self.views["x"].dtype is not U8)
        return f"mask: {' -> '.join(ends)}, {math.prod(self.shape)} elements{relu}"

    def launch(self) -> Launch:
        (*outer, columns), bits, x = self.shape, self.views["aux"], self.views["x"]
        strides = tuple([stride // 8 for stride in bits.strides])
        views = {"aux": bits._replace(dtype=U8, strides=strides, offset=bits.offset // 8), "x": x}
        accesses = {"aux": access(views["aux"]), "x": access(x, -1, 8, coarse=True)}
        axes = [*reversed(range(len(self.shape))), None]
        grid = Grid(axes, [ceil_div(columns, 8), *reversed(outer)], columns)
        call = template("mask", self.packs, math_type(x.dtype), "AUX", "X")
        return launch("mask/mask", call, views, accesses, grid)

    def run(self, memory: Memory) -> None:
        dtype = self.views["x"].dtype
        for piece in pieces(self.shape, self.views["x"], 1):
            views = piece.views(self.views)
            x = memory.load(views["x" if self.packs else "aux"], piece.shape, math_type(dtype))
            if self.packs:
                memory.store(views["aux"], piece.shape, x >= (dtype is U8))
            if not self.packs or dtype is not U8:
                memory.store(views["x"], piece.shape, np.maximum(x, 0))


def between(p: Product, x: View) -> Mask:
    """The step between the product's mask and `x`."""
    bits, rank = p.views["aux"], len(p.shape) - 1
    along = bits.strides.index(1) if 1 in bits.strides else rank
    axes = [*(axis for axis in range(rank) if axis != along), along]
    shape = tuple([with_entry(p.out_shape, K, 1)[axis] for axis in axes])
    return Mask(shape, {"x": x.pick(axes), "aux": bits.pick(axes)}, "aux" in p.epilogue.stores)


def in_bytes(p: Product) -> Rewrite:
    """The same product with a byte for each bit of its mask, laid out as the result is."""
    order = memory_order(p.views["out"])
    order = [axis for axis in range(len(p.shape) - 1) if axis not in order] + order
    flags = scratch_view("mask in bytes", U8, p.out_shape, order)
    core, step = p.over(p.shape, p.views | {"aux": flags}), between(p, flags)
    return Rewrite([], [core], [step]) if step.packs else Rewrite([step], [core])
