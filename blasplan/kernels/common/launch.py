"""How a kernel is launched: its source, its grid, and the parameter that access.cuh declares."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ...core.dtypes import POSITION
from ...core.limits import ALIGNMENT
from ...core.views import Shape, Slot, View, Views, ceil_div, with_entry
from ...steps.epilogue import UP
from .source import THREADS, Access, Source, Template, numbers_of

HUGE = 1 << 24  # elements; only a sweep over so many gets a kernel for its very alignment and width
_NARROW_INDEX = 2**30  # below this many threads, indices take 32 bits and divide by multiplying

Accesses = dict[str, Access]
Address = tuple[Slot, int]  # with an offset in bytes


class TensorMap(NamedTuple):
    """How TMA is to see an array of bytes or halfwords. Axes come fastest first."""

    size: int  # of an element
    extents: Shape
    strides: Shape  # in bytes, of all axes but the first
    box: Shape  # what one load moves
    is_swizzled: bool


class Launch(NamedTuple):
    source: Source
    grid: int
    addresses: list[Address]
    words: list[int]  # the rest of the parameter, as signed 64-bit integers
    shared_bytes: int = 0  # of dynamic shared memory; the same for every launch of one source
    cluster: int = 1
    tensor_maps: Sequence[tuple[TensorMap, Address] | None] = ()
    specialized: "Specialization | None" = None
    table: tuple[Slot, int] | None = None  # so many bytes of host memory end the parameter
    numbers: Sequence[tuple[int, int, str]] = ()  # of a function: each one's word, index and form


class Specialization(NamedTuple):
    """A faster launch with the same bits, from a kernel of its own. It is not worth compiling if
    an earlier one had any of its keys, as then a length is probably growing."""

    launch: Launch
    keys: Callable[[], Iterable[Hashable]] = tuple


class Grid(NamedTuple):
    """What the threads count through, fastest first. Or the blocks do, if `per_block` is 1."""

    axes: Sequence[int | None]  # of the views: for each extent, and then for K
    extents: Sequence[int]
    columns: int = 0
    k: int = 0
    valid: Sequence[int] = ()  # the elements along each axis, where those are not its extent
    per_block: int = THREADS


def arrays(views: Views, *roles: str) -> list[str]:
    """Their names in a kernel's source."""
    return [role.upper() if role in views else "Absent" for role in roles]


def power_of_two(least: int, most: int) -> int:
    """The smallest that reaches `least`, but no more than `most`."""
    power = 1
    while power < most and power < least:
        power *= 2
    return power


def _alignment(view: View, distances: Sequence[int], width: int, coarse: bool) -> int:
    """Of `width` elements at multiples of `distances`, in bytes. It is 0 within a byte.

    A `coarse` one is either all that so many can use, or that of one element.
    """
    bits = view.dtype.bits
    best = min(ALIGNMENT, view.dtype.nbytes(width))
    for align in (16, 8, 4, 2, 1):
        if coarse and view.dtype.nbytes(1) < align != best:
            continue
        starts = (width, view.offset, *distances)
        if view.align % align == 0 and all(n * bits % (8 * align) == 0 for n in starts):
            return align
    return 0


def access(
    view: View, axis: int = 0, width: int = 1, *, striped: bool = False, coarse: bool = False
) -> Access:
    """The best way to reach `width` elements along `axis`: neighbours, unless they are striped."""
    strides = view.strides
    mode, align = "STRIDED" if width == 1 or strides[axis] else "BROADCAST", 0
    if not striped and width > 1 and strides[axis] == 1 and view.dtype is not POSITION:
        align = _alignment(view, with_entry(strides, axis, 0), width, coarse)
        mode = "VECTOR" if align else mode
    return Access(view.dtype, mode, align, view.conj, view.neg)


def striped_accesses(views: Views, axis: int = 0, width: int = 1) -> Accesses:
    return {role: access(view, axis, width, striped=True) for role, view in views.items()}


def row_accesses(views: Views, axis: int, width: int, *, coarse: bool) -> tuple[Accesses, bool]:
    """A thread's elements are neighbours if that lets it store them at once. Otherwise they are
    striped across the row, so that the narrow accesses of neighbouring threads still coalesce."""
    found = {role: access(view, axis, width, coarse=coarse) for role, view in views.items()}
    lead = found.get("out") or found["x"]
    if width == 1 or lead.align >= min(ALIGNMENT, lead.dtype.nbytes(width)):
        return found, False
    return striped_accesses(views, axis, width), True


def launch(
    header: str, call: Template, views: Views, accesses: Accesses, grid: Grid, **more: Any
) -> Launch:
    """`more` are further fields of its source, which by default has the name of its `call`."""
    # The order in which a strategy named the views makes no other kernel, and twins are neighbours.
    roles = sorted(views, key=lambda role: (role.removesuffix(UP), role))
    words = [0 if i is None else views[role].strides[i] for role in roles for i in grid.axes]
    count = math.prod(grid.extents)
    is_wide = count >= _NARROW_INDEX or max(grid.columns, grid.k) >= _NARROW_INDEX
    for extent, inside in zip(grid.extents, grid.valid or grid.extents, strict=True):
        shift = (extent - 1).bit_length()
        magic = 0 if is_wide else ((1 << shift) - extent << 32) // extent + 1
        words += extent, inside, magic + (shift << 32)
    ordered = tuple([(role, accesses[role]) for role in roles])
    name = more.pop("name", call.name)
    words += count, grid.columns, grid.k
    wanted = enumerate([x.args for x in numbers_of(more.get("epilogue"))], len(words))
    numbers = [(word, index, f"{part}{dtype}") for word, (index, dtype, part) in wanted]
    return Launch(
        Source(name, header, call, ordered, len(grid.extents), is_wide, **more),
        ceil_div(count, grid.per_block),
        [(views[role].slot, views[role].offset * views[role].dtype.bits // 8) for role in roles],
        words + [0] * len(numbers),
        numbers=numbers,
    )
