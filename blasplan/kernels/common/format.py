"""What the kernels that read packed values share: format.cuh's template arguments, and a step."""

import itertools
from dataclasses import dataclass
from functools import partial

from ...core.dtypes import E4M3, I8
from ...core.views import K, M, Shape, View, Views
from ...operands.formats import BIASES, LEVELS, Format, Record
from ...steps.packed import PACKED_ROLES, block_of, has_gaps, packed_traffic, segment_of
from ..host.decoding import multiply_packed
from ..host.indices import by_groups
from ..host.memory import Memory
from .kernel import Fused, array_text, traffic
from .launch import arrays
from .source import Access, Template, struct, template


def packed_operand(format: Format, views: Views, length: int, up_row: int = 0) -> Template:
    """For rows of `length` values."""
    value, record, view = format.value, format.record or Record(0, 0), views["codes"]
    floats = "E4M3" if value is E4M3 else "E5M2"
    codes = struct(
        "Codes",
        coding="INTEGERS" if value in BIASES else "LEVELS" if value in LEVELS else floats,
        bits=value.bits,
        bias=BIASES.get(value, 0),
        flip=BIASES[I8] * (value is I8),
        unit=format.store.unit,
        segment_bytes=int(value.nbytes(segment_of(view))) if has_gaps(view, format, length) else 0,
        block_rows=int(block_of(views, -2)) or 1,
        block_columns=format.span if format.record else int(block_of(views, -1)),
        up_row=up_row,
    )
    fields = {name: getattr(record, name) for name in ("d", "m", "sign", "parts", "bias", "flip")}
    levels = [f"{float(x)}f" for x in LEVELS.get(value, (0,) * 16)]
    lows = itertools.accumulate([plane.bits for plane in format.store.planes], initial=0)
    described = template(
        "Format",
        codes,
        struct("Record", bytes=record.size, **fields),
        template("Table", "float", *levels),
        *[
            template("Table", "int", *itertools.chain(*x), 0)
            for x in (record.scales, record.minima)
        ],
        *[struct("Plane", **x._asdict(), low=next(lows)) for x in format.store.planes],
    )
    return template("Packed", described, *arrays(views, "codes", "scale", "zero", "global"))


def in_pieces(view: View, size: int) -> Access:
    """Of a view that the kernel addresses by itself, and loads `size` bytes at a time."""
    return Access(view.dtype, "STRIDED", size, False, view.neg)


@dataclass
class OnPackedWeights(Fused):
    """A product over `(*batch, m, n, k)` of "a" and of packed weights, with its epilogue.

    The weights are rounded to the type of "a". That view's rows are contiguous and aligned. Under
    a gate it has twins, and groups lie along M if anywhere.
    """

    format: Format
    ragged: int | None
    gathered: int | None  # the rows of "a", if "a_index" names some
    up_row: int  # the row of its block of scales in which a gate's second half begins

    @property
    def weights(self) -> Template:
        return packed_operand(self.format, self.views, self.shape[-1], self.up_row)

    def traffic(self, shape: Shape) -> int:
        """`shape` is an even batch for the weights."""
        plain = {role: x for role, x in self.unreduced.items() if role not in PACKED_ROLES}
        rest = traffic(self.shape, plain) + self.reduced_traffic(self.shape)
        return packed_traffic(shape, self.views, self.format) + rest

    def weights_text(self) -> str:
        a, codes = array_text(self.views["a"]), self.views["codes"].slot
        return self.product_text(self.ragged, f", {a} @ {codes} ({self.format.value})")

    def run(self, memory: Memory) -> None:
        views = self.views
        source = (views["a"].pick([M, K]), self.gathered) if self.gathered else None
        multiply = partial(multiply_packed, self.format, self.epilogue, self.up_row, memory, source)
        by_groups(self.shape, views, self.ragged, self.epilogue, memory, multiply)
