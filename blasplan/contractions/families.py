"""Families of stages, which differ only in their extents and share a way and a route.

As with `matmul`, only a fixed member is searched, so the choice is a function of the stage alone.
But a stage has more extents, so its families are far coarser, and only a stage that has little to
lose by that belongs to one. cuBLASLt's algorithms are still chosen for the very extents.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core.dtypes import DType
from ..core.errors import UnsupportedError
from ..core.limits import ALIGNMENT, MAX_SIDE
from ..core.views import Layout, Shape, View, round_up
from ..planner.families import lengthened
from ..steps.machine import Machine
from ..steps.schedule import Schedule
from .estimates import roofline_of
from .following import Guide, Kind, unvetted
from .lowering import BOXES
from .pricing import proposals
from .sweeps import WORTH_COMPILING, size_of
from .target import Target

# Microseconds at the roofline. A brief stage takes the GPU no longer than its call takes the host,
# and a long one takes it a good part of the time that its own search does.
_BRIEF, _LONG = 8, 100


def _of_two_octaves(extent: int, unit: int) -> int:
    """No family reaches across 32 or 128, where kernels change."""
    if extent < 4:
        return extent
    middle = 5 << extent.bit_length() // 2 * 2 - 2
    if unit < 8:  # wide elements lose little by being unaligned
        return middle
    return middle | 1 if extent % 8 else round_up(middle, 8)


def _of_one_octave(extent: int, unit: int) -> int:
    """A short side decides between kernels, and stays exact."""
    if extent <= MAX_SIDE:
        return extent
    middle = 3 << extent.bit_length() - 2
    return middle + (extent & -extent) if extent % unit else middle


class _Width(NamedTuple):
    """Of families. One is disbanded if its member takes too long, or has no clear winner."""

    middle: Callable[[int, int], int]  # of an extent's family, if so many elements are aligned
    longest: float  # microseconds
    margin: float  # by which every other way must lose


_COARSE, _FINE = _Width(_of_two_octaves, 16, 1), _Width(_of_one_octave, math.inf, 1.05)

_guide = functools.lru_cache(maxsize=512)(Guide)


@functools.lru_cache(maxsize=4096)
def _searched(kind: Kind, member: Shape, width: _Width, is_large: bool) -> Guide | None:
    """No family takes the split kernel, which would be less exact in a member's shorter sum."""
    found = [x for x in kind.candidates(kind.blanks, member, True) if is_large or x.name != BOXES]
    if not (ranked := proposals(found, kind.machine)):
        return None
    (best, _, way), *others = ranked
    if best.cost > width.longest or any(x.proposal.cost < width.margin * best.cost for x in others):
        return None
    best.build(builder := unvetted())
    route = builder.finish().route
    return None if "split" in dict(route) else _guide(kind, way, route)


def _widths(work: int, size: int, dtype: DType, compute: str, machine: Machine) -> list[_Width]:
    """Below float64 our tiled kernels vie with cuBLASLt, and their waves need the very extents."""
    time = roofline_of(dtype, compute, machine).least(work, size)
    is_brief = time < _BRIEF and size < WORTH_COMPILING
    return [_COARSE] * is_brief + [_FINE] * (compute == "f64" and time < _LONG)


def _member(shape: Shape, views: list[View], width: _Width) -> Shape:
    """Its words. A power of two is seldom a passing length, and stays as it is."""
    unit = 8 * ALIGNMENT // views[0].dtype.bits
    lengths = {n: width.middle(n, unit) if n & n - 1 else n for n in shape}
    words = [lengths[n] for n in shape]
    for x in views:
        words += lengthened(Layout(x.dtype, shape, x.strides), lengths.__getitem__).strides
    return tuple(words)


def by_family(
    shape: Shape, inputs: Sequence[View], target: Target, compute: str, machine: Machine
) -> Schedule | None:
    """The steps along its family's way and route, if it has a family and those suit it."""
    views = [*inputs, *target.loads.values(), target.out]
    arrays = tuple([(x.dtype, x.align, x.conj, x.neg) for x in views])
    kind = Kind(len(shape), arrays, tuple(target.loads), target.has_alpha, compute, machine)
    size = sum([size_of(shape, x) for x in views])
    with contextlib.suppress(UnsupportedError):
        for width in _widths(math.prod(shape), size, inputs[0].dtype, compute, machine):
            member = _member(shape, views, width)
            if guide := _searched(kind, member, width, size >= WORTH_COMPILING):
                words = sum([x.strides for x in views], shape)
                return guide.schedule([x.slot for x in views], words)
    return None
