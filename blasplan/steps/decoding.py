"""The step that turns quantized storage into plain numbers, and how any step views that storage.

A step that decodes has these views, over axes of which the values are packed along the last:

- "codes", in bytes. Its last stride leads from one segment to the next, and its last block says
  how many values a segment has. The bytes of a segment are contiguous.
- "scale" and "zero", with one entry for each block; and "global". Any of them may be absent.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..core.dtypes import U8
from ..core.views import Buffer, Shape, View, Views, ceil_div, coalesce, power_dividing, with_entry
from ..operands.formats import Format
from ..operands.schemes import QuantScheme
from .cost import LAUNCH, Machine
from .formula import array_text

_ROLES = {"": "codes", "_blocks": "scale", "_zeros": "zero", "_global": "global"}
PACKED_ROLES = tuple(_ROLES.values())


def parts_of(name: str) -> list[str]:
    """The views that a product may have of a quantized operand."""
    return [name + suffix for suffix in _ROLES]


def _in_bytes(values: View, format: Format) -> View:
    bits, unit = values.dtype.bits, format.store.unit
    strides, blocks = tuple([stride * bits // 8 for stride in values.strides]), values.blocks
    if not blocks or blocks[-1] == 1:
        blocks = with_entry((1,) * len(strides), -1, unit)
        strides = with_entry(strides, -1, 1 if unit > 1 else strides[-1])
    offset = values.offset * bits // 8
    return View(values.slot, U8, strides, offset, values.align, False, values.neg, blocks)


def packed(format: Format, views: Views, name: str) -> Views:
    """The views of operand `name`, as a step that decodes takes them."""
    found = {role: views[name + part] for part, role in _ROLES.items() if name + part in views}
    return found | {"codes": _in_bytes(found["codes"], format)}


def segment_of(codes: View) -> int:
    """The values whose bytes are contiguous whatever the strides."""
    return codes.blocks[-1] if codes.blocks else 1


def has_gaps(codes: View, format: Format, length: int) -> bool:
    """Whether anything lies between the bytes of a row of `length` values."""
    segment = segment_of(codes)
    return codes.strides[-1] != format.value.nbytes(segment) and length > segment


def codes_alignment(codes: View, format: Format, length: int) -> int:
    """Of every row, and of every segment if there are gaps between them."""
    gaps = has_gaps(codes, format, length)
    segments = (codes.strides[-1], format.value.nbytes(segment_of(codes))) if gaps else ()
    return power_dividing(codes.alignment(*codes.strides[:-1]), *segments)


def block_of(views: Views, axis: int) -> int:
    """The extent of a block along an axis, or 0 if no scale or zero point varies along it."""
    grids = [views[role] for role in ("scale", "zero") if role in views]
    return max([x.blocks[axis] if x.blocks else 1 for x in grids if x.strides[axis]], default=0)


def packed_traffic(shape: Shape, views: Views, format: Format) -> int:
    size = format.value.nbytes(math.prod(views["codes"].extents(shape)[:-1]) * shape[-1])
    for role in ("scale", "zero"):
        if view := views.get(role):
            count = math.prod(map(ceil_div, view.extents(shape), view.blocks or (1,) * len(shape)))
            size += count * (format.record.size if format.record else view.dtype.nbytes(1))
    return size


class Decode(NamedTuple):
    """Write packed values over `(*batch, rows, columns)` to "out". They saturate, but for e5m2."""

    shape: Shape
    views: Views
    format: Format

    @property
    def arrays(self) -> Mapping[str, Buffer]:
        return self.views

    def time(self, machine: Machine) -> float:
        written = self.views["out"].dtype.nbytes(math.prod(self.shape))
        size = packed_traffic(self.shape, self.views, self.format) + written
        return LAUNCH + 1.25 * size / machine.bandwidth

    def text(self) -> str:
        source, target = self.views["codes"].slot, array_text(self.views["out"])
        return (
            f"dequantize: {source} ({self.format.value}) -> {target}, "
            f"{math.prod(self.shape)} elements"
        )


def dequantize(shape: Shape, scheme: QuantScheme, views: Views, name: str, target: View) -> Decode:
    """Write operand `name`, whose views are among `views`, to `target` as plain numbers."""
    views = packed(scheme.format, views, name) | {"out": target}
    if len(shape) == 1:
        shape, views = (1, *shape), {role: view.with_first_axis() for role, view in views.items()}
    return Decode(*coalesce(shape, views, 2, "out"), scheme.format)
