"""Strided memory: a caller's array as it was found, and a step's view of it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from .dtypes import DType
from .limits import ALIGNMENT, SCRATCH_ALIGNMENT

Shape = tuple[int, ...]
M, N, K = -3, -2, -1  # the last axes of a product


class Scratch:
    """A buffer inside a plan's scratch memory."""

    __slots__ = ("label", "nbytes")

    def __init__(self, label: str, nbytes: int) -> None:
        self.label = label
        self.nbytes = round_up(max(nbytes, 1), SCRATCH_ALIGNMENT)

    def __str__(self) -> str:
        return self.label


Slot = str | Scratch  # a caller's array goes by its name in `arguments.SLOTS`


class Layout(NamedTuple):
    """All that matters about an array except its address. Axes of length 1 have stride 0."""

    dtype: DType
    shape: Shape
    strides: Shape
    align: int = ALIGNMENT
    conj: bool = False
    neg: bool = False


class View(NamedTuple):
    """Memory laid over the axes of a product or a step, which supplies the extents.

    The element at index `i` is `offset + sum(i[axis] // blocks[axis] * strides[axis])` elements
    past the slot's pointer. So a view is constant along each axis whose stride is 0.
    """

    slot: Slot
    dtype: DType
    strides: Shape
    offset: int = 0
    align: int = ALIGNMENT  # of the slot's pointer
    conj: bool = False
    neg: bool = False
    blocks: Shape | None = None  # of scales and packed values, which only steps that decode take

    def restride(self, strides: Shape, blocks: Shape | None = None) -> "View":
        slot, dtype, _, offset, align, conj, neg, _ = self
        # Planning does this more than anything else, and View(...) takes twice as long.
        return tuple.__new__(View, (slot, dtype, strides, offset, align, conj, neg, blocks))

    def pick(self, axes: "tuple[int, ...] | list[int]") -> "View":
        """The view over just these axes, in this order."""
        strides, blocks = self.strides, self.blocks
        return self.restride(
            tuple([strides[axis] for axis in axes]),
            blocks and tuple([blocks[axis] for axis in axes]),
        )

    def with_first_axis(self) -> "View":
        """The view over one more axis, along which it is constant."""
        return self.restride((0, *self.strides), self.blocks and (1, *self.blocks))

    def distance(self, axis: int, count: int) -> int:
        """The elements between two indices that are `count` apart along `axis`."""
        return (count // self.blocks[axis] if self.blocks else count) * self.strides[axis]

    def skip(self, axis: int, count: int) -> "View":
        """The view that starts `count` indices further along `axis`."""
        slot, dtype, strides, offset, align, conj, neg, blocks = self
        offset += self.distance(axis, count)
        return View(slot, dtype, strides, offset, align, conj, neg, blocks)

    def alignment(self, *distances: int) -> int:
        """The alignment in bytes of the first element, and of those at multiples of `distances`."""
        bits = self.dtype.bits
        return power_dividing(self.offset, *distances, 8 * self.align // bits or 1) * bits // 8

    def extents(self, shape: Shape) -> Shape:
        """`shape` with 1 along each axis that the view is constant on."""
        return tuple([n if stride else 1 for n, stride in zip(shape, self.strides, strict=True)])


Views = dict[str, View]


class Buffer(Protocol):
    """What every argument of a step has, be it a view or one of cuBLASLt's matrices."""

    @property
    def slot(self) -> Slot: ...
    @property
    def dtype(self) -> DType: ...


def extents_text(shape: Shape, between: str = " x ") -> str:
    return between.join(map(str, shape))


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def power_dividing(*numbers: int) -> int:
    """The largest power of two that divides them all."""
    bits = 0
    for number in numbers:
        bits |= number
    return int(bits & -bits)


def round_up(x: int, multiple: int) -> int:
    return x + -x % multiple


def with_entry(values: Shape, axis: int, value: int) -> Shape:
    """`values` with one entry replaced."""
    changed = list(values)
    changed[axis] = value
    return tuple(changed)


def contiguous_strides(shape: Shape) -> Shape:
    """C order, with stride 0 on axes of length 1."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step if extent > 1 else 0)
        step *= extent
    return tuple(reversed(strides))


def scratch_view(label: str, dtype: DType, shape: Shape, order: Iterable[int]) -> View:
    """A new dense buffer over the axes in `order`, slowest first, and constant along the rest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(list(order)):
        if shape[axis] > 1:
            strides[axis] = step
            step *= shape[axis]
    return View(Scratch(label, dtype.nbytes(step)), dtype, tuple(strides))


def memory_order(view: View) -> list[int]:
    """The axes along which a view varies, slowest first."""
    strides = view.strides
    return sorted([i for i, s in enumerate(strides) if s], key=lambda axis: -abs(strides[axis]))


def are_mirrored(shape: Shape, a: View, b: View) -> bool:
    """Whether `b` is laid out as the transpose of `a`, from its own slot. Signs do not count."""
    *batch, m, n, k = a.strides
    is_square = shape[M] == shape[N] and shape[M] > 1
    return is_square and (b.dtype, b.offset, b.strides) == (a.dtype, a.offset, (*batch, n, m, k))


def span(layout: Layout) -> tuple[int, int]:
    """The offsets, in elements, of the lowest element and of one past the highest."""
    if 0 in layout.shape:
        return 0, 0
    low, high = 0, 1
    for extent, stride in zip(layout.shape, layout.strides, strict=True):
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    return low, high


def coalesce(shape: Shape, views: Views, kept: int, lead: str) -> tuple[Shape, Views]:
    """Describe the same elements with as few axes as possible, leaving the last `kept` alone.

    The axes come out in the memory order of the view `lead`, slowest first.
    """
    free = len(shape) - kept
    order = views[lead].strides
    moving = [axis for axis in range(free) if shape[axis] != 1]
    if free == len(moving) < 2:
        return shape, views
    moving.sort(key=lambda axis: -abs(order[axis]))
    axes: list[int] = []
    extents: list[int] = []
    for axis in moving:
        extent = shape[axis]
        if axes and all(v.strides[axes[-1]] == v.strides[axis] * extent for v in views.values()):
            axes.pop()
            extent *= extents.pop()
        axes.append(axis)
        extents.append(extent)
    if axes == list(range(free)):
        return shape, views
    axes += range(free, len(shape))
    return (*extents, *shape[free:]), {role: view.pick(axes) for role, view in views.items()}


def split_axis(view: View, axis: int, size: int) -> View:
    """Replace `axis` by two: one that counts runs of `size`, and one within a run."""
    strides, blocks = list(view.strides), list(view.blocks or ())
    within = 0 if blocks and blocks[axis] > 1 else strides[axis]
    strides[axis : axis + 1] = view.distance(axis, size), within
    if blocks:
        blocks[axis : axis + 1] = 1, 1
    return view.restride(tuple(strides), tuple(blocks) if any(b > 1 for b in blocks) else None)


def split(
    shape: Shape, views: Mapping[str, View], axis: int, size: int
) -> Iterator[tuple[Shape, Views]]:
    """Split `axis` into runs of `size`: one piece for the whole runs, and one for what is left."""
    runs, rest = divmod(shape[axis], size)
    for start, extents in ((0, (runs, size)), (runs * size, (1, rest))):
        if 0 not in extents:
            yield (
                (*shape[:axis], *extents, *shape[axis + 1 :]),
                {role: split_axis(v.skip(axis, start), axis, size) for role, v in views.items()},
            )
