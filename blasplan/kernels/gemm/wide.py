"""What the strategies of the mainloops for 32 bits and more share."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Literal, Protocol

from ...core.dtypes import DType
from ...core.errors import Refusal, UnsupportedError
from ...core.views import N
from ...products.folding import folded
from ...products.product import Product, remembering
from ...products.proposal import Bound, Context, Offers, Proposal, favouring, least_time
from ...products.rewriting import for_speed
from ...steps.machine import Machine
from .copies import copied, may_copy, unreadable, worth_copying
from .panels import Loadings, loadings_of, may_mirror
from .reducing import check_reductions

Instruction = Literal["wgmma", "mma"]

_OFFERS = 4  # for tuning
# Where cuBLASLt can serve too, a kernel has to win clearly, as it must first be compiled.
_MARGIN, _LEAST_GAIN = 1.05, 4


class Variant(Protocol):
    @property
    def name(self) -> str: ...
    def proposal(self, p: Product, loadings: Loadings, machine: Machine) -> Proposal: ...


def instructions(context: Context) -> list[Instruction]:
    """The GPU's best, and the older one too if a variant is named."""
    if not context.machine.has("wgmma"):
        return ["mma"]
    return ["wgmma"] if context.variant is None else ["wgmma", "mma"]


def mirrorings(p: Product, context: Context) -> list[bool]:
    """Whether a variant is triangular. One that can be is, unless another is named."""
    return [True, False][: 1 + (context.variant is not None)] if may_mirror(p) else [False]


def _prepared(p: Product, types: Collection[DType], machine: Machine) -> Product:
    """With any groups along M or K, and as few matrices as can be. Or else a refusal."""
    if p.inputs[0] not in types:
        raise UnsupportedError(Refusal.DTYPE, f"it needs operands of one of {tuple(types)}")
    if not machine.has("mma"):
        raise UnsupportedError(Refusal.DEVICE, "it needs compute capability 8.0")
    if p.batch_invariant:
        raise UnsupportedError(Refusal.SHAPE, "it does not take batch_invariant")
    if p.ragged == N and p.epilogue.is_gated:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs the gate taken off groups of columns")
    if unreadable(p) and not may_copy(p):
        raise UnsupportedError(Refusal.DTYPE, "it needs two aligned operands of one type here")
    p = folded(p.transposed() if p.ragged == N else p)
    check_reductions(p)
    return p


def cheapest(
    p: Product,
    types: Sequence[DType],
    variants: Callable[[Product, Context], Iterable[Variant]],
    context: Context,
    why: str,
    others: Callable[[Product, Context], Iterable[Proposal]] | None = None,
) -> Offers:
    """Of the variants that suit `p`, those that suit copies of its operands, and any others."""
    machine = context.machine
    p, prepare = _prepared(p, types, machine), remembering(partial(copied, machine=machine))
    loading = remembering(partial(loadings_of, machine=machine))

    def solve(variant: Variant, q: Product) -> Proposal:
        return variant.proposal(q, loading(q), machine)

    is_better = p.ragged or may_mirror(p) or p.has_function  # at the same speed
    if not is_better and (least := least_time(p, machine)):
        yield Bound(_MARGIN * least + _LEAST_GAIN)
    found = list(others(p, context)) if others else []
    for variant in () if unreadable(p) else variants(p, context):
        if context.wants(variant.name):
            found.append(solve(variant, p)._replace(variant=variant.name))
    # Copies could not be mirrored, and a Gram product is to be exactly symmetric.
    if unreadable(p) or (may_copy(p) and worth_copying(p, machine) and not may_mirror(p)):
        for variant in variants(prepare(p).cores[0], context):
            if context.wants(name := f"{variant.name} copied"):
                inner = Context(machine, partial(solve, variant), False)
                found.append(for_speed(p, prepare, inner)._replace(variant=name))
    if p.inputs[0] in types[:2]:  # which are its own
        found = favouring(p, found, [x.variant for x in found])
    for each in sorted(found, key=lambda x: x.cost)[: _OFFERS if context.pinned else 1]:
        yield each._replace(
            cost=each.cost if is_better else _MARGIN * each.cost + _LEAST_GAIN, why=why
        )
