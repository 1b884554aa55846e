"""What a strategy is, what it is given, and what it gives back."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from ..steps.machine import Machine
from ..steps.schedule import Builder
from ..steps.step import Step, time_of
from .product import Product

_FAVOUR = 8  # microseconds


class Proposal(NamedTuple):
    """One way to do a product. Building it may still end in a refusal from the engine."""

    cost: float  # microseconds
    build: Callable[[Builder], None]
    why: str = ""
    variant: str = ""  # tells a strategy's proposals apart; stored routes name it
    decisive: bool = False  # no later strategy is worth asking unless this one fails
    untried: bool = False  # on its hardware, so that only a caller's own pin may select it


class Bound(NamedTuple):
    """The least that a strategy's further proposals cost. The search asks for them only if it finds
    nothing cheaper, so none of them may be the first that is decisive."""

    cost: float


Offers = Iterator[Proposal | Bound]


def least_time(p: Product, machine: Machine) -> float:
    """Of any way to do `p`: one launch, which moves the operands and the result once.

    It is 0 where that need not hold, and where nothing is estimated.
    """
    if not (machine.is_estimating and p.is_plain) or p.is_irregular or p.has_function or p.reduces:
        return 0
    views = [p.views[role] for role in ("a", "out", "b")[: 3 - p.shares_operands]]
    bits = sum([math.prod(view.extents(p.shape)) * view.dtype.bits for view in views])
    return machine.launch + bits / 8 / machine.bandwidth


def one_step(step: Step, machine: Machine) -> Proposal:
    return Proposal(time_of([step], machine), lambda builder: builder.add(step))


def favouring(p: Product, found: list[Proposal], usual: Iterable[str]) -> list[Proposal]:
    """Every other kernel for an epilogue function has to win clearly over the first that is usual,
    or a new length would often wait for one to be compiled."""
    if p.ragged or not p.has_function:
        return found
    names = [x.variant.removesuffix(" copied") for x in found]
    first = next((name for name in usual if name in names), None)
    return [
        x._replace(cost=max(x.cost - _FAVOUR, x.cost / 4)) if name == first else x
        for x, name in zip(found, names, strict=True)
    ]


Solve = Callable[[Product], Proposal]


class Context(NamedTuple):
    machine: Machine
    solve: Solve  # the best way to do a rewritten product, among the strategies that follow
    pinned: bool  # propose whatever is possible, even if it looks unprofitable
    variant: str | None = None  # the only one that is wanted
    leads_to_pin: bool = False  # a strategy that follows is pinned

    def wants(self, variant: str) -> bool:
        return self.variant in (None, variant)


class Strategy(NamedTuple):
    """A way to put products to the GPU, and the traits by which the search treats it.

    `propose` yields proposals, and may yield a bound ahead of those that take long to estimate. If
    it is pinned and has no proposal, it raises UnsupportedError to say why.
    """

    name: str
    propose: Callable[[Product, Context], Offers]
    # What is quantized in the products that it is for. Only these are ever shown such a product.
    quantized: Literal["", "operands", "result"] = ""
    takes_plain: bool = False  # it is shown plain products as well
    # Whether it is shown ragged, gathered, gated and batch-invariant products; and if "only", it is
    # shown no others unless it is pinned. For a batch-invariant one, the first to propose wins.
    irregular: Literal["", "also", "only"] = ""
    # Whether it is shown products with reductions: as they come, or once they are cut into parts.
    reduces: Literal["", "whole", "parts"] = ""
    hands_on: bool = False  # it leaves a plainer product to the strategies that follow
    adds_no_step: bool = False  # so it may lead to a strategy that is pinned to one call
    is_one_call: bool = False  # pinning it rules out every copy, and every pass that can be fused
    # It is shown products with sums or a mask, which are for cuBLASLt alone.
    leads_to_cublaslt: bool = False
    is_general: bool = False  # it serves every plain product of its kind, those without terms too
    is_for_gpus: bool = False  # the host takes it only when it is pinned
