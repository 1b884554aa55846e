"""What a kernel is specialised on, and the parameter that it is launched with."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from ....core.constants import Constant
from ....core.dtypes import DType
from ....core.limits import ALIGNMENT
from ....core.views import Shape, Slot, View, Views, ceil_div, with_entry

THREADS = 256
_NARROW_INDEX = 2**30  # below this many threads, indices take 32 bits and divide by multiplying
HUGE = 1 << 24  # elements; only a sweep over so many gets a kernel for its very alignment and width

Value = int | DType | Constant | tuple[float, ...]
Constants = dict[str, Value]

_ROLES = (
    "x", "a", "b", "out", "c", "bias", "aux", "alpha", "beta", "out_scale", "amax",
    "a_scale", "a_global", "b_scale", "b_global", "scale", "peak", "global", "codes", "zero",
    "up", "up_out", "dots", "offsets", "a_index", "b_index", "weight",
)  # fmt: skip


class Access(NamedTuple):
    """How a thread reaches its several elements of one view. See `Operand` in types.cuh."""

    role: str
    dtype: DType
    mode: str  # SAME, STRIDED or RUN
    align: int
    conj: bool
    neg: bool


class Source(NamedTuple):
    """Only names from blasplan's own tables, and numbers, ever reach a kernel's text."""

    kernel: str
    accesses: tuple[Access, ...]
    constants: tuple[tuple[str, Value], ...]
    arch_specific: bool = False  # it uses what only one architecture has, as wgmma needs sm_90a
    may_contract: bool = True  # a product and a sum into one rounding, where the compiler likes

    def definitions(self) -> str:
        lines = []
        for name, value in self.constants:
            if isinstance(value, DType):
                lines.append(f"using {name} = {value.name};")
            elif isinstance(value, tuple):
                kind = "float" if any(isinstance(x, float) for x in value) else "int"
                numbers = ", ".join(repr(float(x) if kind == "float" else int(x)) for x in value)
                lines.append(f"constexpr {kind} {name}[] = {{{numbers or 0}}};")
            elif isinstance(value, Constant):
                lines.append(f"constexpr double {name} = {float(value.value.real)!r};")
            else:
                lines.append(f"constexpr int {name} = {int(value)};")
        types = dict.fromkeys(_ROLES, "Absent")
        for slot, (role, dtype, mode, align, conj, neg) in enumerate(self.accesses):
            types[role] = f"Operand<{dtype.name}, {slot}, {mode}, {align}, {conj:d}, {neg:d}>"
        lines += [f"using {role.upper()} = {name};" for role, name in types.items()]
        return "\n".join([*lines, f"constexpr int OPERANDS = {len(self.accesses)};"])


class TensorMap(NamedTuple):
    """How the copy engine is to see an array of bytes or halfwords. Axes come fastest first."""

    size: int  # of an element
    extents: Shape
    strides: Shape  # in bytes, of all axes but the first
    box: Shape  # what one copy moves
    swizzled: bool


# One more parameter, by value. A tensor map comes with the address that it is to describe.
Struct = tuple[bytes | TensorMap, tuple[Slot, int] | None]


class Launch(NamedTuple):
    source: Source
    grid: Shape  # up to three extents, as `block` and `cluster` have
    addresses: list[tuple[Slot, int]]
    words: list[int]  # the rest of the parameter, as signed 64-bit integers
    block: Shape = (THREADS,)
    shared_bytes: int = 0  # of dynamic shared memory; the same for every launch of one source
    cluster: Shape = ()
    structs: Sequence[Struct] = ()
    quicker: "Quicker | None" = None


class Quicker(NamedTuple):
    """A launch with the same bits, from a kernel of its own. It is worth compiling only for the
    first of its kin, since where there are more a length is probably growing."""

    launch: Launch
    kin: Callable[[], Iterator[Hashable]]  # to share any of these is to be related


def in_role_order(views: Views) -> Views:
    """So that the order in which a strategy happened to name them makes no other kernel."""
    return {role: views[role] for role in sorted(views)}


def power_of_two(least: int, most: int) -> int:
    """The smallest that reaches `least`, but no more than `most`."""
    power = 1
    while power < most and power < least:
        power *= 2
    return power


def _alignment(view: View, distances: Sequence[int], run: int, coarse: bool) -> int:
    """Of runs of `run` elements at multiples of `distances`, in bytes. It is 0 within a byte.

    A `coarse` one is either all that such a run can use, or that of one element.
    """
    bits = view.dtype.bits
    best = min(ALIGNMENT, view.dtype.nbytes(run))
    for align in (16, 8, 4, 2, 1):
        if coarse and view.dtype.nbytes(1) < align != best:
            continue
        starts = (run, view.offset, *distances)
        if view.align % align == 0 and all(n * bits % (8 * align) == 0 for n in starts):
            return align
    return 0


def access(
    role: str, view: View, axis: int, width: int, *, blocked: bool = True, coarse: bool = False
) -> Access:
    """The best way to reach `width` elements along `axis`, which are neighbours if `blocked`."""
    dtype, strides = view.dtype, view.strides
    mode, align = "STRIDED" if width == 1 or strides[axis] else "SAME", 0
    blocked = blocked and width > 1
    if blocked and strides[axis] == 1:
        align = _alignment(view, with_entry(strides, axis, 0), width, coarse)
        mode = "RUN" if align else mode
    return Access(role, dtype, mode, align, view.conj, view.neg)


def launch(
    kernel: str,
    views: Views,
    accesses: Sequence[Access],
    axes: Sequence[int | None],
    extents: Sequence[int],
    constants: Constants,
    *,
    valid: Sequence[int] = (),
    numbers: tuple[int, int] = (0, 0),
    per_block: int = THREADS,
) -> Launch:
    """Lay out `Args` of access.cuh, for threads that count through `extents`, fastest first.

    `axes` are the views' axes for those, then for one more that each thread walks by itself.
    """
    words: list[int] = []
    for view in views.values():
        strides = view.strides
        words += [0 if axis is None else strides[axis] for axis in axes]
    count = math.prod(extents)
    wide = count >= _NARROW_INDEX or max(numbers) >= _NARROW_INDEX
    for extent, inside in zip(extents, valid or extents, strict=True):
        shift = (extent - 1).bit_length()
        magic = 0 if wide else ((1 << shift) - extent << 32) // extent + 1
        words += extent, inside, magic + (shift << 32)
    constants.update(RANK=len(extents), WIDE=wide, THREADS=THREADS)
    return Launch(
        Source(kernel, tuple(accesses), tuple(constants.items())),
        (ceil_div(count, per_block),),
        [(view.slot, view.offset * view.dtype.bits // 8) for view in views.values()],
        [*words, count, *numbers],
    )
