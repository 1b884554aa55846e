"""What the strategies of the mainloops for 32 bits and more share."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import TypeVar

from ...core.dtypes import DType
from ...core.errors import Refusal, UnsupportedError
from ...core.views import N
from ...products.copies import closest_axis, copy_of
from ...products.folding import folded
from ...products.product import Product
from ...products.proposal import Context, Proposal
from ...products.rewriting import Rewrite, rewriting
from ...steps.step import Step
from .. import passes

Variant = TypeVar("Variant")

_OFFERS = 4  # for tuning
# Where cuBLASLt can serve too, a kernel has to win clearly, as it must first be compiled.
_MARGIN, _LEAST_GAIN = 1.05, 6


def _stray(p: Product) -> list[str]:
    """The operands that have another type, or whose complex numbers are not aligned as a whole."""
    dtype = p.inputs[0]
    return [x for x in "ab" if p.views[x].dtype is not dtype or p.views[x].alignment() < dtype.nbytes(1)]


def _cast(p: Product) -> Rewrite:
    steps: list[Step] = []
    views = dict(p.views)
    for role in _stray(p):
        views[role] = copy_of(p, role, p.shape, closest_axis(p, role))
        steps.append(passes.copy(p.shape, p.views[role], views[role]))
    return Rewrite(steps, [p.over(p.shape, views)])


def prepared(p: Product, types: Collection[DType], context: Context) -> Product:
    """With any groups along M or K, and as few matrices as can be. Or else a refusal."""
    if p.inputs[0] not in types:
        raise UnsupportedError(Refusal.DTYPE, f"it needs {' or '.join(map(str, types))} operands")
    if not context.machine.has("mma"):
        raise UnsupportedError(Refusal.DEVICE, "it needs compute capability 8.0")
    if p.batch_invariant:
        raise UnsupportedError(Refusal.SHAPE, "it does not take batch_invariant")
    if p.ragged == N and p.epilogue.is_gated:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs the gate taken off groups of columns")
    if _stray(p) and (p.ragged or p.gathered or p.has_halves_apart):
        raise UnsupportedError(Refusal.DTYPE, "it needs two aligned operands of one type here")
    return folded(p.transposed() if p.ragged == N else p)


def cheapest(
    p: Product,
    variants: Mapping[str, Variant],
    solve: Callable[[Product, Variant], Proposal],
    context: Context,
    why: str,
) -> Iterator[Proposal]:
    """Of those that suit `p`, by name."""
    found = []
    for name, variant in variants.items():
        if context.variant in (None, name):
            own = partial(solve, variant=variant)  # type: ignore[call-arg]
            proposal = rewriting(p, _cast, own, context.machine) if _stray(p) else own(p)
            found.append(proposal._replace(why=why, variant=name))
    for each in sorted(found, key=lambda x: x.cost)[: _OFFERS if context.pinned else 1]:
        yield each if p.ragged else each._replace(cost=_MARGIN * each.cost + _LEAST_GAIN)
