"""How a step views quantized storage, over axes of which the values are packed along the last:

- "codes", in bytes. Its last stride leads from one segment to the next, and its last block says
  how many values a segment has. The bytes of a segment are contiguous.
- "scale" and "zero", with one entry for each block; and "global". Any of them may be absent.
"""

import math

from ..core.dtypes import U8
from ..core.views import Shape, View, Views, ceil_div, power_dividing, with_entry
from ..operands.formats import Format
from .epilogue import UP

_ROLES = {"": "codes", "_blocks": "scale", "_zeros": "zero", "_global": "global"}
PACKED_ROLES = tuple([role + half for role in _ROLES.values() for half in ("", UP)])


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


def as_packed(format: Format, views: Views, name: str, keeps_global: bool = False) -> Views:
    """With those of operand `name` in these roles. Its global scale may be left to an epilogue."""
    found = dict(views)
    for half in "", UP:
        for part, role in _ROLES.items():
            if name + part + half in found and not (keeps_global and role == "global"):
                view = found.pop(name + part + half)
                found[role + half] = view if part else _in_bytes(view, format)
    return found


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
