"""`dense`: our GEMM for 16-bit operands, where cuBLASLt has none as good.

It finds groups on the device, gathers rows, gates, and reads and writes unaligned rows in place.
Whether it serves a product depends on the types alone, as batch invariance needs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ....core.dtypes import BF16, F16, F32
from ....core.errors import Refusal, UnsupportedError
from ....core.limits import MAX_SIDE
from ....core.views import K, M, N, ceil_div
from ....products.copies import is_slowed
from ....products.folding import folded, own_axes
from ....products.product import Product, remembering
from ....products.proposal import (
    Bound,
    Context,
    Offers,
    Proposal,
    Strategy,
    favouring,
    least_time,
    one_step,
)
from ....products.rewriting import for_speed, least_for_speed
from ....steps.machine import Machine
from ..copies import copied, may_copy
from ..launch import most_tiles
from ..panels import PANEL, Loadings, loadings_of, may_mirror
from ..reducing import check_reductions
from .step import Dense
from .tiles import DENSE_TILES, REDUCING_TILES, TALL_TILE, DenseTile

_OFFERS = 4  # for tuning
# Where cuBLASLt can serve too, the kernel has to win clearly, as it must first be compiled.
# With copies its rival is `pad`, which compiles too, so then the margin is enough.
_MARGIN, _LEAST_GAIN = 1.02, 6
_LEAST_PART = 256  # of K


class Variant(NamedTuple):
    tile: DenseTile
    parts: int = 1
    is_stacked: bool = False
    copies: bool = False  # unaligned operands, which each tile would otherwise realign
    is_triangular: bool = False

    @property
    def name(self) -> str:
        parts = f" in {self.parts} parts" * (self.parts > 1)
        traits = (
            " stacked" * self.is_stacked,
            " copied" * self.copies,
            " triangular" * self.is_triangular,
        )
        return f"{self.tile.name}{parts}{''.join(traits)}"


VARIANTS = {
    variant.name: variant
    for tile in (*DENSE_TILES, TALL_TILE)
    for parts, is_stacked in ((1, False), (2, False), (4, False), (8, False), (1, True))
    for copies in (False, True)
    if (parts == 1 or tile.may_split) and (not is_stacked or tile.m == 2 * PANEL)
    for is_triangular in (False, True)[
        : 1 + (parts == 1 and not (is_stacked or copies) and tile.may_halve)
    ]
    for variant in [Variant(tile, parts, is_stacked, copies, is_triangular)]
}


def _check(p: Product, machine: Machine) -> None:
    types = {p.views["a"].dtype, p.views["b"].dtype, *p.inputs}
    if types not in ({F16}, {BF16}) or p.epilogue.math is not F32:
        raise UnsupportedError(Refusal.DTYPE, "it needs two float16 or two bfloat16 operands")
    if not machine.has("mma"):
        raise UnsupportedError(Refusal.DEVICE, "it needs compute capability 8.0")
    if p.ragged == N and p.epilogue.is_gated:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs the gate taken off groups of columns")


def _stacking_axis(p: Product) -> int | None:
    """A batch axis along which `b` stays the same."""
    axes = [] if p.ragged or p.gathered else own_axes(p, "a")
    return axes[-1] if axes else None


def _with_last(p: Product, axis: int) -> Product:
    axes = [*(x for x in range(len(p.shape) - 3) if x != axis), axis, M, N, K]
    return p.over(tuple([p.shape[x] for x in axes]), {r: v.pick(axes) for r, v in p.views.items()})


def _in_one_launch(
    p: Product, variant: Variant, loading: Callable[[Product], Loadings], machine: Machine
) -> Proposal:
    axis = _stacking_axis(p) if variant.is_stacked else None
    p = p if axis is None or axis == len(p.shape) - 4 else _with_last(p, axis)
    tile, loadings = variant.tile, loading(p)
    step = Dense(
        *(p.shape, p.twinned, p.epilogue, p.ragged, p.gathered, loadings),
        variant.is_triangular and may_mirror(p),
        tile.blocks_per_sm * machine.multiprocessors,
        p.batch_invariant,
        tile,
        variant.parts,
        axis is not None,
        tile.stages(loadings, machine),
    )
    return one_step(step, machine)


def _suits_epilogue(p: Product, variant: Variant, loadings: Loadings) -> bool:
    """A function needs registers, and its reductions need a whole tile in one block."""
    tile, epilogue = variant.tile, p.epilogue
    if epilogue.reductions and (variant.parts > 1 or variant.is_stacked):
        return False
    if tile is TALL_TILE:
        is_by_tma = all(x.method == "TMA" or (x.is_slow and variant.copies) for x in loadings)
        is_plain = p.ragged != K and not (variant.is_triangular or p.batch_invariant)
        return is_by_tma and is_plain and not epilogue.is_crowded
    if epilogue.reductions:
        is_light = epilogue.reduced_axes == [N] and not epilogue.stores_whole
        needs_most = epilogue.is_crowded and (
            M in epilogue.reduced_axes or tile.instruction == "mma"
        )
        is_roomy = (is_light or tile.blocks_per_sm == 1) and (tile.m == PANEL or not needs_most)
        return is_roomy and tile in REDUCING_TILES
    return not epilogue.is_crowded or (tile.n <= 2 * PANEL and tile.blocks_per_sm == 1)


def _possible(p: Product, loadings: Loadings, context: Context) -> Iterator[Variant]:
    """Unless one is named, they have the GPU's best instruction, and look promising."""
    machine, name = context.machine, context.variant
    instructions = ["wgmma" if machine.has("wgmma") else "mma"]
    instructions += ["mma"] * (name is not None and not p.batch_invariant)
    *_, m, n, k = p.shape
    may_split = machine.has("clusters") and not p.batch_invariant
    would_copy = may_copy(p) and any(x.is_slow for x in loadings)
    may_stack = _stacking_axis(p) is not None and (name or 0 < m % (2 * PANEL) <= PANEL)
    may_cut_panels = not p.epilogue.is_gated or (loadings[1] == ("TMA", False) and p.ragged != K)
    for variant in [VARIANTS[name]] if name in VARIANTS else VARIANTS.values():
        tile, parts, is_stacked, copies, is_triangular = variant
        if (parts > 1 and not may_split) or (is_stacked and not may_stack) or copies > would_copy:
            continue
        if tile.instruction not in instructions or not (tile.may_halve or may_cut_panels):
            continue
        if (is_triangular and not may_mirror(p)) or not _suits_epilogue(p, variant, loadings):
            continue
        if tile is TALL_TILE and not (name or p.has_function):
            continue
        if p.ragged and tile.n.bit_count() > 1 and not name:  # waves of groups are never whole
            continue
        if parts > 1 and not name:
            if p.ragged == M and parts * tile.blocks_per_sm > 2:  # which suit too few lengths
                continue
            down = most_tiles(p.shape, tile.m) if p.ragged == M else p.batch * ceil_div(m, tile.m)
            blocks = parts * down * ceil_div(n, tile.n)
            most = (4 if p.ragged == K else 1) * tile.blocks_per_sm * machine.multiprocessors
            if blocks > most or k < parts * _LEAST_PART:
                continue
        if tile.stages(loadings, machine) >= 2:
            yield variant


def _proposals(p: Product, context: Context) -> Iterator[Proposal]:
    machine = context.machine
    loading = remembering(partial(loadings_of, machine=machine))
    prepare = remembering(partial(copied, machine=machine))
    for variant in _possible(p, loading(p), context):
        solve = partial(_in_one_launch, variant=variant, loading=loading, machine=machine)
        if variant.copies:
            cost, build, *_ = for_speed(p, prepare, Context(machine, solve, False))
            why = "it reads aligned copies, and writes the result in place"
        else:
            (cost, build, *_), why = solve(p), "one launch does all of it, in place"
        yield Proposal(cost, build, why, variant.name)


def _may_gain(p: Product) -> bool:
    """Over cuBLASLt: where that is slowed, computes the same numbers twice, waits for memory in
    a batch of thin results, or leaves the epilogue to a pass."""
    if p.inputs[0].bits != 16 or max(p.shape[M:K]) <= MAX_SIDE:  # which would fill no panel
        return False
    is_thin = p.batch > 1 and 1 < min(p.shape[M:K]) <= PANEL
    return is_slowed(p) or may_mirror(p) or is_thin or p.has_function


def propose(p: Product, context: Context) -> Offers:
    machine, is_needed = context.machine, p.is_irregular or p.reduces
    if not (is_needed or context.pinned or _may_gain(p)):
        return
    _check(p, machine)
    if least := least_time(p, machine):
        yield Bound(min(_MARGIN * least + _LEAST_GAIN, least_for_speed(least, machine)))
    p = folded(p.transposed() if p.ragged == N else p)
    check_reductions(p)
    found = favouring(p, list(_proposals(p, context)), [tile.name for tile in REDUCING_TILES])
    for each in sorted(found, key=lambda x: x.cost)[: _OFFERS if context.pinned else 1]:
        gain = 0 if VARIANTS[each.variant].copies or p.has_function else _LEAST_GAIN
        if p.epilogue.condition:  # it usually ends at once, which cuBLASLt cannot
            each = each._replace(cost=machine.launch)
        yield each if is_needed else each._replace(cost=_MARGIN * each.cost + gain)


STRATEGY = Strategy("dense", propose, irregular="also", reduces="parts", is_for_gpus=True)
