"""Families of brief products, which share a route.

Such a product takes the GPU no longer than its call takes the host, and a hundredth of the time
that its search would. So these families are far coarser than `matmul`'s. As there, only a fixed
member is searched, and the route is a function of the product alone. cuBLASLt's algorithms are
still chosen for the very extents.
"""

import functools
from typing import Any

from ..core.errors import UnsupportedError
from ..core.views import Layout, Shape, View
from ..planner.families import lengthened
from ..planner.search import Follower, Search
from ..planner.strategies import STRATEGIES
from ..products.product import Product
from ..products.proposal import Proposal
from ..steps.cublaslt import VettedAlgorithm
from ..steps.machine import Machine
from ..steps.schedule import Builder, Route


def searched(p: Product, machine: Machine) -> Proposal:
    """Only the small kernel takes a weight. All that `fold` could do is a way of its own."""
    pin = STRATEGIES["small"] if "weight" in p.views else None
    return Search(machine, pin).solve(p, without=STRATEGIES["fold"])


def _middle(extent: int) -> int:
    """A family spans two octaves, so that none reaches across 32 or 128, where kernels change. A
    power of two is seldom a passing length, and stays as it is."""
    if extent & extent - 1 == 0:
        return extent
    return 5 << (extent.bit_length() // 2 * 2 - 1) >> 1


def _unaligned_middle(extent: int) -> int:
    return _middle(extent) - (extent > 8 and extent % 8 > 0)


@functools.lru_cache(maxsize=1024)
def _route(
    shape: Shape, views: tuple[tuple[str, View], ...], rest: tuple[Any, ...], machine: Machine
) -> Route:
    epilogue, compute, inputs, may_unfuse = rest
    member = Product(shape, dict(views), epilogue, compute, inputs, may_unfuse=may_unfuse)
    builder = Builder(lambda *_: VettedAlgorithm(None, 0), None)
    searched(member, machine).build(builder)
    return builder.finish().route


def by_family(p: Product, time: float, machine: Machine) -> Proposal:
    """A product that its family's route does not suit is searched after all."""
    lengthen = _unaligned_middle if p.inputs[0].bits <= 16 else _middle

    def member(role: str, x: View) -> View:
        strides = lengthened(Layout(x.dtype, p.shape, x.strides), lengthen).strides
        return View(role, x.dtype, strides, *x[3:])

    views = tuple([(role, member(role, x)) for role, x in p.views.items()])
    rest = p.epilogue, p.compute, p.inputs, p.may_unfuse
    route = _route(tuple(map(lengthen, p.shape)), views, rest, machine)

    def build(builder: Builder) -> None:
        try:
            builder.attempt(Follower(machine, (*builder.finish().route, *route)).solve(p).build)
        except UnsupportedError:
            searched(p, machine).build(builder)

    return Proposal(time, build)
