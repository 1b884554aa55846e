"""The skeleton of most strategies: steps before, simpler products, steps after.

When the scratch for all of that is too large, the same is done for one chunk at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core.errors import Refusal, UnsupportedError
from ..core.limits import CHUNK_BYTES
from ..core.views import K, M, Scratch, Shape, Slot, ceil_div, power_dividing, round_up, with_entry
from ..steps.machine import Machine
from ..steps.schedule import Builder, scratch_of
from ..steps.step import Step, time_of
from .product import Product
from .proposal import Context, Proposal, Solve

_MARGIN = 1.05  # the estimates' usual error
_HOST_TIME = 3  # microseconds; a brief product would lose its gain to issuing more launches


class Rewrite(NamedTuple):
    before: Sequence[Step]
    cores: Sequence[Product]
    after: Sequence[Step] = ()

    def buffers(self, builder: Builder) -> list[Scratch]:
        slots = [view.slot for core in self.cores for view in core.views.values()]
        scratch = [slot for slot in slots if isinstance(slot, Scratch)]
        return builder.unplaced(dict.fromkeys(scratch_of(self.before) + scratch))

    def size(self, builder: Builder) -> int:
        return sum([buffer.nbytes for buffer in self.buffers(builder)])


Prepare = Callable[[Product], Rewrite]


def rewriting(
    p: Product,
    prepare: Prepare,
    solve: Solve,
    machine: Machine,
    *,
    chunks: bool = True,
    squares: bool = False,
) -> Proposal:
    """Chunks are near to `squares` if the scratch is for results, which any cut makes fewer."""
    whole = prepare(p)
    solved = [solve(core) for core in whole.cores]
    cost = time_of((*whole.before, *whole.after), machine)

    def emit(builder: Builder, rewrite: Rewrite, cores: Sequence[Proposal]) -> None:
        builder.reserve(rewrite.buffers(builder))
        builder.add(*rewrite.before)
        for core in cores:
            builder.attempt(core.build)
        builder.add(*rewrite.after)

    def emit_chunk(chunk: Product, builder: Builder) -> None:
        rewrite = prepare(chunk)
        emit(builder, rewrite, [solve(core) for core in rewrite.cores])

    def within(room: int, builder: Builder) -> None:
        if not chunks or whole.size(builder) <= room:
            emit(builder, whole, solved)
        else:
            tile = _tile(p, room, lambda chunk: prepare(chunk).size(builder), squares)
            in_tiles(p, tile, builder, emit_chunk)

    def build(builder: Builder) -> None:
        room = builder.room()
        try:
            builder.attempt(lambda b: within(room, b))
        except UnsupportedError as error:
            if error.reason is not Refusal.WORKSPACE or not (chunks and builder.is_limited):
                raise
            within(room // 4, builder)  # leaves room for what the cores need

    return Proposal(cost + sum([core.cost for core in solved]), build)


def for_speed(p: Product, prepare: Prepare, context: Context) -> Proposal:
    """A rewrite that is only for speed, and so must win clearly."""
    proposal = rewriting(p, prepare, context.solve, context.machine)
    return proposal._replace(cost=_MARGIN * proposal.cost + _HOST_TIME)


def least_for_speed(least: float, machine: Machine) -> float:
    """Of such a rewrite of a product with this `least_time`, as it takes two launches or more."""
    return _MARGIN * (least + machine.launch) + _HOST_TIME


def repeated_time(p: Product, prepare: Prepare, machine: Machine) -> float:
    """What the steps before take more, where each chunk must run them again for one operand."""
    if not machine.is_estimating:
        return 0
    tile = _tile(p, CHUNK_BYTES, lambda x: sum([y.nbytes for y in scratch_of(prepare(x).before)]))
    each, once = (time_of(prepare(x).before, machine) for x in (p.over(tile, p.views), p))
    return math.prod(map(ceil_div, p.shape, tile)) * each - once


def _tile(p: Product, room: int, size_of: Callable[[Product], int], squares: bool = False) -> Shape:
    """Halve whichever axis saves most, until a chunk's scratch fits or nothing is left to halve."""
    size = size_of(p)
    while size > room:
        smaller = [
            p.take(axis, 0, half) for axis in range(len(p.shape) - 1) if (half := _half(p, axis))
        ]
        if squares:
            smaller = sorted(smaller, key=lambda x: x.batch * sum(x.shape[M:K]))[:1]
        sizes = [size_of(chunk) for chunk in smaller]
        if not smaller or (min(sizes) >= size and len(smaller) == 1):
            break
        size = min(sizes)
        p = smaller[sizes.index(size)]
    return p.shape


def _half(p: Product, axis: int) -> int | None:
    """About half of an extent, on a boundary that keeps alignment, blocks and bytes whole."""
    if not p.may_cut(axis):
        return None
    extent = p.shape[axis]
    in_matrix = axis >= len(p.shape) - 3
    unit = 1 if not in_matrix else 128 if extent > 256 else 16 if extent > 16 else 1
    taken = [x.other for x in p.epilogue.reductions if x.kind == "take"]
    for role, view in p.views.items():
        if view.blocks and role not in taken:
            unit = math.lcm(unit, view.blocks[axis])
        if view.strides[axis] * view.dtype.bits % 8:
            unit = math.lcm(unit, 8)
    half = round_up(ceil_div(extent, 2), unit)
    return half if half < extent else None


def in_tiles(
    p: Product, tile: Shape, builder: Builder, emit: Callable[[Product, Builder], None]
) -> None:
    """Emit steps for `p` a tile at a time, as loops: their number does not grow with the tiles'."""
    tile = with_entry(tile, K, p.shape[K])
    axis = next((a for a, extent in enumerate(p.shape) if extent > tile[a]), None)
    if axis is None:
        builder.attempt(lambda b: emit(p, b))
        return
    size = tile[axis]
    count, rest = divmod(p.shape[axis], size)
    first = p.take(axis, 0, size)
    if count == 1:
        in_tiles(first, tile, builder, emit)
    else:
        advances: dict[Slot, int] = {}
        views = {}
        for role, view in p.views.items():
            distance = 0 if p.stays(role, axis) else view.distance(axis, size)
            advances[view.slot] = advance = distance * view.dtype.bits // 8
            views[role] = first.views[role]._replace(align=power_dividing(view.align, advance))
        body = first.over(first.shape, views)
        builder.loop(count, advances, lambda b: in_tiles(body, tile, b, emit))
    if rest:
        in_tiles(p.take(axis, count * size, rest), tile, builder, emit)
