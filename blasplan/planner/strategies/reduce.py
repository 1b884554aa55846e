"""`reduce`: the ways to an epilogue's reductions. Only this strategy is shown them whole.

It cuts the lines into parts for a kernel that reduces as it multiplies, or else it has the product
computed a chunk at a time, and reduces that.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from functools import partial

from ...core.dtypes import C128, F64
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import CHUNK_BYTES, MAX_SIDE
from ...core.views import K, M, N, Views, ceil_div, scratch_view, with_entry
from ...kernels.gemm.reducing import RUN, WARP_ROWS
from ...kernels.medium.tiles import TILE_SIDE
from ...kernels.passes import math_type
from ...kernels.reduce.parts import along_rows, in_parts, lanes_for, span_for
from ...kernels.reduce.step import Reduce
from ...products.folding import folded
from ...products.product import Product
from ...products.proposal import Context, Proposal, Solve, Strategy
from ...products.rewriting import Rewrite, rewriting
from ...steps.epilogue import UP, Epilogue, storing
from ...steps.expressions import ACCUMULATOR, store
from ...steps.machine import Machine
from ...steps.reductions import Reduction
from ...steps.schedule import scratch_of

NARROW = 16  # columns of a further matrix, up to which a lane keeps all their sums
_LONGEST_SUM = 1 << 14  # columns that four lanes add up
_CACHED = 18 << 20  # bytes of `a`, that the blocks which run together read again and again
_WAVES = 16  # of runs, beyond which they are even enough


def _axes(p: Product) -> list[int]:
    return sorted({x.axis for x in p.epilogue.reductions})


def _with(p: Product, epilogue: Epilogue, views: Views) -> Product:
    """With another epilogue, and the views of that."""
    unused = set(p.epilogue.roles) - set(epilogue.roles)
    kept = {role: x for role, x in p.views.items() if role.removesuffix(UP) not in unused}
    return p._replace(views=kept | views, epilogue=epilogue)


def _in_scratch(p: Product, reductions: Collection[Reduction]) -> Product:
    """It stores what these would reduce."""
    axes, wide = range(len(p.shape) - 1), p.epilogue.math
    views = {x.role: scratch_view("values to reduce", wide, p.out_shape, axes) for x in reductions}
    rest = [x for x in p.epilogue.reductions if x not in reductions]
    return _with(p, p.epilogue.with_reductions(rest), views)


def _times_wide_matrices(p: Product) -> Rewrite:
    wide = [x for x in p.epilogue.reductions if x.width > NARROW and x.kind == "matmul"]
    first = _in_scratch(p, wide)
    dtype, cores = math_type(p.epilogue.math, F64), [first]
    if p.epilogue.math.kind in ("float", "complex"):
        dtype = p.epilogue.math
    for x in wide:
        axes = [*range(len(p.shape) - 3), M + N - x.axis, K, x.axis]
        shape = tuple([with_entry(p.out_shape, K, x.width)[axis] for axis in axes])
        views = {"a": first.views[x.role], "b": p.views[x.other], "out": p.views[x.role]}
        views = {role: view.pick(axes) for role, view in views.items()}
        compute = "f64" if dtype in (F64, C128) else "f32"
        core = Product(shape, views, storing(dtype), compute, (dtype, dtype))
        cores.append(core.coalesced().row_major())
    return Rewrite([], cores)


def _by_axis(p: Product) -> Rewrite:
    """Whole results come last, as one may overwrite `c`."""
    down = [x.role for x in p.epilogue.reductions if x.axis == M]
    cores = []
    for roles in down, [role for role in p.epilogue.stores if role not in down]:
        core = _with(p, p.epilogue.keeping(roles), {})
        if "out" not in roles:
            views = {"out" if role == roles[-1] else role: x for role, x in core.views.items()}
            core = core._replace(views=views, epilogue=core.epilogue.ending_in(roles[-1]))
        cores.append(core)
    return Rewrite([], cores)


def _sweep(p: Product, views: Views, epilogue: Epilogue, lanes: Mapping[int, int]) -> Reduce:
    """For an epilogue whose reductions are along one axis."""
    axis, views = (
        epilogue.reductions[0].axis,
        {r: views[r] for r in ("x", *epilogue.roles) if r in views},
    )
    shape, views = along_rows(with_entry(p.out_shape, K, 1), views, axis)
    epilogue = epilogue if axis == N else epilogue.transposed()
    return Reduce(shape, views, epilogue, lanes[axis])


def _through_scratch(p: Product, lanes: Mapping[int, int]) -> Rewrite:
    """A sweep runs the epilogue, unless it takes the product's kernel to know halves or groups."""
    epilogue, steps = p.epilogue, []
    if epilogue.is_gated or p.ragged in (M, N):
        core = _in_scratch(p, epilogue.reductions)
        for x in epilogue.reductions:
            alone = Epilogue(epilogue.math, (store(x.role, ACCUMULATOR),), (x,))
            steps.append(_sweep(p, p.views | {"x": core.views[x.role]}, alone, lanes))
    else:
        sums = scratch_view("product", math_type(p.accumulator), p.shape, range(len(p.shape) - 1))
        core, source = (
            _with(p, storing(sums.dtype), {"out": sums}),
            {"x": sums} if p.shape[K] else {},
        )
        down = [x.role for x in epilogue.reductions if x.axis == M and len(lanes) > 1]
        for roles in filter(None, (down, [role for role in epilogue.stores if role not in down])):
            steps.append(_sweep(p, p.views | source, epilogue.keeping(roles), lanes))
        if not source:
            return Rewrite([], [], steps)
    return Rewrite([], [core.coalesced() if core.is_plain else core], steps)


def _in_parts(p: Product, spans: Mapping[int, int], solve: Solve, machine: Machine) -> Proposal:
    def prepare(q: Product) -> Rewrite:
        views, epilogue, after = in_parts(q.out_shape, q.views, q.epilogue, spans)
        return Rewrite([], [q._replace(views=views, epilogue=epilogue)], after)

    if len(spans) > 1 and sum([x.nbytes for x in scratch_of(prepare(p).after)]) > CHUNK_BYTES:
        raise UnsupportedError(Refusal.LIMIT, "the partial results would be too many")
    return rewriting(p, prepare, solve, machine)


def _in_chunks(p: Product, context: Context) -> Proposal:
    lanes, spans, shape = {}, {}, with_entry(p.out_shape, K, 1)
    for axis in _axes(p):
        lines = math.prod(with_entry(shape, axis, 1))
        lanes[axis] = lanes_for(p.epilogue, lines, shape[axis], axis == N)
        spans[axis] = span_for(lanes[axis], lines, shape[axis])
    prepare, machine = partial(_through_scratch, lanes=lanes), context.machine
    solve = partial(rewriting, prepare=prepare, solve=context.solve, machine=machine, squares=True)
    return _in_parts(p, spans, solve, machine)


def _counts(p: Product, machine: Machine) -> list[int]:
    """Of parts along N: for each height of a tile, the one with which its runs end soonest."""
    *_, m, n, k = p.out_shape
    reductions, count, across = p.epilogue.reductions, machine.multiprocessors, ceil_div(n, RUN)
    bits = p.inputs[0].bits
    least = max(ceil_div(n * k * bits // 8, CHUNK_BYTES // 4), 1)  # in case `b` is to be copied
    if p.batch * m * k * bits // 8 > _CACHED:
        least = max(least, min(ceil_div(count * 256 * k * bits // 8, _CACHED), 16))
    if any(x.kind in ("sum", "matmul", "logsumexp") for x in reductions):
        is_wide = any(x.kind == "matmul" and x.width > 2 for x in reductions)  # see `add_products`
        least = max(least, ceil_div(n, _LONGEST_SUM >> 2 * is_wide))
    start = 1 + sum([x.width for x in reductions if x.is_topk]) * 1024 / max(k, 128)  # in tiles

    def best(rows: int, blocks: int) -> int:
        down = p.batch * ceil_div(m, rows)
        waves = range(ceil_div(least * down, blocks), ceil_div(least * down, blocks) + _WAVES)
        return min(
            [min(parts, across) for parts in (least, *[x * blocks // down for x in waves])],
            key=lambda x: ceil_div(down * x, blocks) * (ceil_div(across, x) + start) + (x > 1),
        )

    tiles = [(256, count), (128, count)] if m > 64 else [(64, 2 * count)]
    return list(dict.fromkeys([best(*x) for x in tiles + [(4, 32 * count)] * (k <= MAX_SIDE)]))


def _variants(p: Product, context: Context) -> list[str]:
    if any(x.kind == "matmul" and x.width > NARROW for x in p.epilogue.reductions):
        return ["stored"]
    names = ["in chunks", *["by axis"] * (len(_axes(p)) > 1)]
    if not p.shape[K]:
        return names
    if context.variant is not None:
        return [context.variant]
    names += ["fused whole"] * (M in _axes(p) and max(p.shape[M:K]) <= TILE_SIDE)
    is_packed = [x in p.schemes or p.views[x].dtype.bits <= 8 for x in "ab"]
    names += ["fused by warps"] * (is_packed[0] != is_packed[1])
    return names + [f"fused in {count} parts" for count in _counts(p, context.machine)]


def _proposal(p: Product, name: str, context: Context) -> Proposal:
    solve, machine, why = context.solve, context.machine, "the kernel reduces as it multiplies"
    if name == "in chunks":
        why = "the product goes to scratch a chunk at a time, and is reduced from there"
        return _in_chunks(p, context)._replace(why=why)
    if name == "stored":
        why = "what a wide matrix multiplies goes to scratch, a chunk at a time"
        return rewriting(p, _times_wide_matrices, solve, machine)._replace(why=why)
    if name == "by axis" and len(_axes(p)) > 1:
        why = "the product is computed twice, and reduced along one axis each time"
        return rewriting(p, _by_axis, solve, machine, chunks=False)._replace(why=why)
    if counted := re.fullmatch(r"fused in ([1-9]\d{0,8}) parts", name):
        spans = {M: WARP_ROWS, N: RUN * ceil_div(p.out_shape[N], RUN * int(counted[1]))}
    else:
        spans = dict.fromkeys((M, N), TILE_SIDE if name == "fused whole" else WARP_ROWS)
    return _in_parts(p, {axis: spans[axis] for axis in _axes(p)}, solve, machine)._replace(why=why)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if not p.epilogue.reductions:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs an epilogue function that reduces")
    if _axes(p) == [M] and not p.epilogue.is_gated:
        p = p.transposed()
    p, found, refusals = folded(p), [], []
    for name in _variants(p, context):
        try:
            found.append(_proposal(p, name, context)._replace(variant=name))
        except UnsupportedError as error:
            refusals.append(error)
    if not found:
        raise refusals[0]
    insists = context.leads_to_pin and found[-1].variant.startswith("fused")
    for each in found:  # a kernel that is pinned fuses whatever it can
        yield each._replace(cost=math.inf) if insists and "fused" not in each.variant else each


STRATEGY = Strategy("reduce", propose, reduces="whole")
