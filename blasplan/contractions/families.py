"""Families of brief products, which share a route.

Such a product takes the GPU no longer than its call takes the host, and a hundredth of the time
that its search would. So these families are far coarser than `matmul`'s. As there, only a fixed
member is searched, and the route is a function of the product alone. cuBLASLt's algorithms are
still chosen for the very extents.
"""

import contextlib
import functools
from typing import Any

from ..core.errors import UnsupportedError
from ..core.views import Layout, Shape, View, round_up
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


def _middle(extent: int, heeds_alignment: bool) -> int:
    """Of its family. One spans two octaves, and none reaches across 32 or 128, where kernels
    change. A power of two is seldom a passing length, and stays as it is."""
    if extent.bit_count() <= 1:
        return extent
    middle = 5 << extent.bit_length() // 2 * 2 - 2
    if not heeds_alignment:
        return middle
    return middle | 1 if extent % 8 else round_up(middle, 8)


@functools.lru_cache(maxsize=1024)
def _route(
    shape: Shape, views: tuple[tuple[str, View], ...], rest: tuple[Any, ...], machine: Machine
) -> Route:
    epilogue, compute, inputs, may_unfuse = rest
    member = Product(shape, dict(views), epilogue, compute, inputs, may_unfuse=may_unfuse)
    builder = Builder(lambda *_: VettedAlgorithm(None, 0), None)
    with contextlib.suppress(UnsupportedError):  # no product can follow an empty route
        builder.attempt(lambda x: searched(member, machine).build(x))
    return builder.finish().route


def by_family(p: Product, time: float, machine: Machine) -> Proposal:
    """A product that its family's route does not suit is searched after all."""
    lengths = {n: _middle(n, p.inputs[0].bits <= 16) for n in p.shape}

    def member(role: str, x: View) -> View:
        strides = lengthened(Layout(x.dtype, p.shape, x.strides), lengths.__getitem__).strides
        return View(role, x.dtype, strides, *x[3:])

    views = tuple([(role, member(role, x)) for role, x in p.views.items()])
    rest = p.epilogue, p.compute, p.inputs, p.may_unfuse
    route = _route(tuple([lengths[n] for n in p.shape]), views, rest, machine)

    def build(builder: Builder) -> None:
        taken = [leg for leg, _ in builder.reasons]  # by the stages before
        try:
            builder.attempt(Follower(machine, (*taken, *route)).solve(p).build)
        except UnsupportedError:
            searched(p, machine).build(builder)

    return Proposal(time, build)
