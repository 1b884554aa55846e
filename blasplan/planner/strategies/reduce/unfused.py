"""The rewrites that leave a product with fewer reductions, or none."""

import math
from collections.abc import Collection, Mapping

from ....core.dtypes import C128, F64
from ....core.views import K, M, N, Views, scratch_view, with_entry
from ....kernels.passes import math_type
from ....kernels.reduce.parts import along_rows, lanes_for, span_for
from ....kernels.reduce.step import Reduce
from ....products.product import Product
from ....products.rewriting import Rewrite
from ....steps.epilogue import UP, Epilogue, storing
from ....steps.expressions import ACCUMULATOR, store
from ....steps.reductions import Reduction

_NARROW = 16  # columns of a further matrix, up to which a lane keeps all their sums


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


def _one_axis_each(epilogue: Epilogue) -> list[Epilogue]:
    """Whole results come last, as one may overwrite `c`."""
    if len(epilogue.reduced_axes) == 1:
        return [epilogue]
    down = [x.role for x in epilogue.reductions if x.axis == M]
    return [epilogue.keeping(down), epilogue.keeping({*epilogue.stores} - {*down})]


def wide_products(p: Product) -> list[Reduction]:
    return [x for x in p.epilogue.reductions if x.kind == "matmul" and x.width > _NARROW]


def times_wide_matrices(p: Product) -> Rewrite:
    """Integers are multiplied as float64."""
    wide, first = p.epilogue.math, _in_scratch(p, wide_products(p))
    wide, cores = wide if wide.kind in ("float", "complex") else F64, [first]
    for x in wide_products(p):
        axes = [*range(len(p.shape) - 3), M + N - x.axis, K, x.axis]
        shape = tuple([with_entry(p.out_shape, K, x.width)[axis] for axis in axes])
        views = {"a": first.views[x.role], "b": p.views[x.other], "out": p.views[x.role]}
        views = {role: view.pick(axes) for role, view in views.items()}
        compute = "f64" if wide in (F64, C128) else "f32"
        core = Product(shape, views, storing(wide), compute, (wide, wide))
        cores.append(core.coalesced().row_major())
    return Rewrite([], cores)


def by_axis(p: Product) -> Rewrite:
    cores = []
    for epilogue in _one_axis_each(p.epilogue):
        core, last = _with(p, epilogue, {}), epilogue.stores[-1]
        if "out" not in epilogue.stores:
            views = {"out" if role == last else role: x for role, x in core.views.items()}
            core = core._replace(views=views, epilogue=epilogue.ending_in(last))
        cores.append(core)
    return Rewrite([], cores)


def sweeps_for(p: Product) -> tuple[dict[int, int], dict[int, int]]:
    """By axis, the lanes that share a line, and the length of its parts."""
    lanes, spans, shape = {}, {}, with_entry(p.out_shape, K, 1)
    for axis in p.epilogue.reduced_axes:
        lines = math.prod(with_entry(shape, axis, 1))
        lanes[axis] = lanes_for(p.epilogue, lines, shape[axis], axis == N)
        spans[axis] = span_for(lanes[axis], lines, shape[axis])
    return lanes, spans


def through_scratch(p: Product, lanes: Mapping[int, int]) -> Rewrite:
    """A sweep runs the epilogue, unless it takes the product's kernel to know halves or groups."""

    def sweep(epilogue: Epilogue, source: Views) -> Reduce:
        (axis,), views = epilogue.reduced_axes, {role: p.views[role] for role in epilogue.roles}
        shape, views = along_rows(with_entry(p.out_shape, K, 1), views | source, axis)
        return Reduce(shape, views, epilogue if axis == N else epilogue.transposed(), lanes[axis])

    whole = p.epilogue
    if whole.is_gated or p.ragged in (M, N):
        core, steps = _in_scratch(p, whole.reductions), []
        for x in whole.reductions:
            alone = Epilogue(whole.math, (store(x.role, ACCUMULATOR),), (x,))
            steps.append(sweep(alone, {"x": core.views[x.role]}))
    elif p.shape[K]:
        sums = scratch_view("product", math_type(p.accumulator), p.shape, range(len(p.shape) - 1))
        core = _with(p, storing(sums.dtype), {"out": sums})
        steps = [sweep(epilogue, {"x": sums}) for epilogue in _one_axis_each(whole)]
    else:
        return Rewrite([], [], [sweep(epilogue, {}) for epilogue in _one_axis_each(whole)])
    return Rewrite([], [core.coalesced() if core.is_plain else core], steps)
