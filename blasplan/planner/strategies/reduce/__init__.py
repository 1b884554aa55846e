"""`reduce`: the ways to an epilogue's reductions. Only this strategy is shown them whole.

It cuts the lines into parts for a kernel that reduces as it multiplies, or else it has the product
computed a chunk at a time, and reduces that.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial

from ....core.errors import Refusal, UnsupportedError
from ....core.limits import CHUNK_BYTES
from ....core.views import K, M, N, ceil_div
from ....kernels.gemm.reducing import RUN, WARP_ROWS
from ....kernels.medium.tiles import TILE_SIDE
from ....kernels.reduce.parts import in_parts
from ....products.folding import folded
from ....products.product import Product
from ....products.proposal import Context, Proposal, Solve, Strategy
from ....products.rewriting import Rewrite, rewriting
from ....steps.machine import Machine
from ....steps.schedule import scratch_of
from .counts import counts_of_parts
from .unfused import by_axis, sweeps_for, through_scratch, times_wide_matrices, wide_products


def _in_parts(p: Product, spans: Mapping[int, int], solve: Solve, machine: Machine) -> Proposal:
    def prepare(q: Product) -> Rewrite:
        views, epilogue, after = in_parts(q.out_shape, q.views, q.epilogue, spans)
        return Rewrite([], [q._replace(views=views, epilogue=epilogue)], after)

    is_uncut = len(p.epilogue.reduced_axes) > 1
    if is_uncut and sum([x.nbytes for x in scratch_of(prepare(p).after)]) > CHUNK_BYTES:
        raise UnsupportedError(Refusal.LIMIT, "the partial results would be too many")
    return rewriting(p, prepare, solve, machine)


def _in_chunks(p: Product, context: Context) -> Proposal:
    (lanes, spans), machine = sweeps_for(p), context.machine
    prepare = partial(through_scratch, lanes=lanes)
    solve = partial(rewriting, prepare=prepare, solve=context.solve, machine=machine, squares=True)
    return _in_parts(p, spans, solve, machine)


def _fused(p: Product, machine: Machine) -> list[str]:
    is_packed = [x in p.schemes or p.views[x].dtype.bits <= 8 for x in "ab"]
    names = [f"fused in {count} parts" for count in counts_of_parts(p, machine)]
    names += ["fused whole"] * (M in p.epilogue.reduced_axes and max(p.shape[M:K]) <= TILE_SIDE)
    return names + ["fused by warps"] * (is_packed[0] != is_packed[1])


def _variants(p: Product, context: Context) -> list[str]:
    if wide_products(p):
        return ["stored"]
    unfused = ["in chunks", *["by axis"] * (len(p.epilogue.reduced_axes) > 1)]
    if not p.shape[K]:
        return unfused
    return [context.variant] if context.variant else _fused(p, context.machine) + unfused


def _proposal(p: Product, name: str, context: Context) -> Proposal:
    solve, machine, why = context.solve, context.machine, "the kernel reduces as it multiplies"
    if name == "in chunks":
        why = "the product goes to scratch a chunk at a time, and is reduced from there"
        return _in_chunks(p, context)._replace(why=why)
    if name == "stored":
        why = "what a wide matrix multiplies goes to scratch, a chunk at a time"
        return rewriting(p, times_wide_matrices, solve, machine)._replace(why=why)
    if name == "by axis" and len(p.epilogue.reduced_axes) > 1:
        why = "the product is computed twice, and reduced along one axis each time"
        return rewriting(p, by_axis, solve, machine, chunks=False)._replace(why=why)
    if counted := re.fullmatch(r"fused in ([1-9]\d{0,8}) parts", name):
        spans = {M: WARP_ROWS, N: RUN * ceil_div(p.out_shape[N], RUN * int(counted[1]))}
    else:
        spans = dict.fromkeys((M, N), TILE_SIDE if name == "fused whole" else WARP_ROWS)
    return _in_parts(p, spans, solve, machine)._replace(why=why)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if not p.epilogue.reductions:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs an epilogue function that reduces")
    if p.epilogue.reduced_axes == [M] and not p.epilogue.is_gated:
        p = p.transposed()
    p, found = folded(p), list[Proposal]()
    for name in (names := _variants(p, context)):
        if name == "in chunks" and found and context.leads_to_pin:
            break  # a kernel that is pinned fuses whatever it can
        try:
            found.append(_proposal(p, name, context)._replace(variant=name))
        except UnsupportedError:
            if name == names[-1] and not found:
                raise
    yield from found


STRATEGY = Strategy("reduce", propose, reduces="whole")
