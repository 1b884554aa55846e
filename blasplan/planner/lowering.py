"""From a `Problem` to a `Product`, with the steps that must surround any way of doing it."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from ..core.dtypes import BIT, F32
from ..core.views import (
    K,
    Layout,
    M,
    N,
    Shape,
    Slot,
    View,
    Views,
    memory_order,
    scratch_view,
    with_entry,
)
from ..engines.host.check import Check
from ..kernels import passes
from ..kernels.passes.step import Pass
from ..problem.function import site_in
from ..problem.irregular import ragged_axis
from ..problem.problem import ZERO_ALPHA, Operand, Problem
from ..problem.roles import FUNCTION_SLOTS, ROLES, SUMS
from ..problem.storage import packed_views
from ..products.product import Product, accumulator, input_types
from ..steps.epilogue import SCALES, UP, Builtin, Epilogue
from ..steps.machine import Machine
from ..steps.step import Step


class Lowered(NamedTuple):
    before: list[Step]  # whatever the strategy
    product: Product | None  # None when the result is empty
    sums: list[Pass]  # that do the product's sums afterwards, if no call fuses them
    after: list[Pass]  # whatever the strategy
    slots: Views = {}  # noqa: RUF012  # the arrays of an epilogue function, over their own axes


def view_of(slot: Slot, layout: Layout) -> View:
    return View(slot, layout.dtype, layout.strides, 0, layout.align, layout.conj, layout.neg)


@functools.cache
def _placement(own: int, last: tuple[int, ...], rank: int) -> Callable[[Shape], Shape]:
    """Picks each axis's entry from a view's `own`, or from one more after them if it has none."""
    cut = max(0, own - len(last))
    sources = [own] * (rank - 3 - cut) + [*range(cut), own, own, own]
    for axis, source in zip(reversed(last), reversed(range(own)), strict=False):
        sources[axis] = source
    return operator.itemgetter(*sources)


def _spread(view: View, last: tuple[int, ...], rank: int) -> View:
    """Lay a view over `(*batch, M, N, K)`. Its last axes go to `last`, and the rest are batch."""
    pick, blocks = _placement(len(view.strides), last, rank), view.blocks
    return view.restride(pick((*view.strides, 0)), blocks and pick((*blocks, 1)))


def _snapshots(problem: Problem) -> tuple[list[Pass], dict[str, tuple[Slot, Layout]]]:
    """Copy the inputs that an output would overwrite."""
    steps = []
    arrays: dict[str, tuple[Slot, Layout]] = {n: (n, layout) for n, layout in problem.arrays}
    for name in problem.overlapped:
        layout = arrays[name][1]
        source = view_of(name, layout)
        copy = scratch_view(f"snapshot of {name}", layout.dtype, layout.shape, memory_order(source))
        steps.append(passes.copy(layout.shape, source, copy))
        arrays[name] = copy.slot, Layout(layout.dtype, layout.shape, copy.strides)
    return steps, arrays


def _operand_views(
    name: str,
    operand: Operand,
    last: tuple[int, ...],
    rank: int,
    arrays: dict[str, tuple[Slot, Layout]],
) -> Views:
    views = (
        {name: view_of(*arrays[name])} if operand.is_plain else packed_views(name, operand, arrays)
    )
    if operand.trans in "RC" and operand.dtype.kind == "complex":
        views[name] = views[name]._replace(conj=not views[name].conj)
    if operand.trans in "TC":
        last = last[::-1]
    return {role: _spread(view, last, rank) for role, view in views.items()}


def _epilogue(problem: Problem, views: Views) -> Epilogue:
    """The operands' scales are no part of it, until a strategy leaves them to it."""
    options, out = problem.options, problem.out.dtype
    assert options.compute is not None
    wide = accumulator(options.compute, passes.math_type(problem.a.dtype, problem.b.dtype))
    return Builtin(
        passes.math_type(wide, out),
        frozenset(views).difference(SCALES),
        frozenset(problem.host_scalars),
        options.activation or options.activation_grad,
        options.activation_grad is not None,
        options.gated,
        out.saturation,
    ).epilogue()


def _extents(problem: Problem) -> tuple[Shape, int | None, int | None]:
    """The `shape`, `ragged` and `gathered` of its product."""
    left, right, out = problem.a.oriented_shape, problem.b.oriented_shape, problem.out.shape
    arrays, rows, columns = dict(problem.arrays), len(left) > 1, len(right) > 1
    batch, ragged, gathered = out[: len(out) - rows - columns], None, None
    if offsets := arrays.get("offsets"):
        batch, ragged = offsets.shape, M + "MNK".index(ragged_axis(left, right))
    if index := arrays.get("a_index"):
        gathered, left = left[0], (*index.shape, left[1])
    n = right[-1] << ("up" in arrays) if columns else 1
    return (*batch, left[-2] if rows else 1, n, left[-1]), ragged, gathered


def _checks(problem: Problem) -> list[Step]:
    shape, ragged, gathered = _extents(problem)
    views, steps = {name: {"x": view_of(name, x)} for name, x in problem.arrays}, list[Step]()
    if ragged:
        steps.append(Check(views["offsets"], shape[0], shape[ragged], True))
    if gathered is not None:
        steps.append(Check(views["a_index"], shape[M], gathered, False))
    return steps


def lower(problem: Problem, machine: Machine, one_call: bool) -> Lowered:
    """`one_call` says that the caller prefers that to the last digits of an epilogue.

    Under an epilogue function, the product is one that would store z, with all its axes.
    """
    snapshots, arrays = _snapshots(problem)
    slots = {}
    if problem.options.epilogue:
        slots = {name: view_of(*x) for name, x in arrays.items() if name in FUNCTION_SLOTS}
        z = problem.out._replace(dtype=site_in(problem).dtype)
        problem, arrays["out"] = (
            problem._replace(out=z),
            ("out", Layout(z.dtype, z.shape, (0,) * len(z.shape))),
        )
    a, b, out, options = problem.a, problem.b, problem.out, problem.options
    before = [*([] if machine.is_gpu else _checks(problem)), *snapshots]
    rows, columns = len(a.shape) > 1, len(b.shape) > 1
    present = {"M": (M,) * rows, "N": (N,) * columns, "K": (K,)}

    def axes_of(name: str) -> tuple[int, ...]:
        letters = ROLES[name.removesuffix(UP)].axes
        return tuple([axis for letter in letters for axis in present[letter]])

    shape, ragged, gathered = _extents(problem)
    rank = len(shape)

    views = _operand_views("a", a, axes_of("a"), rank, arrays)
    views |= _operand_views("b", b, axes_of("b"), rank, arrays)
    views |= _operand_views("out", out, axes_of("out"), rank, arrays)
    if "up" in arrays:
        second = _operand_views("up", b, axes_of("b"), rank, arrays)
        views |= {role.replace("up", "b") + UP: view for role, view in second.items()}
    for name, (slot, layout) in arrays.items():
        role = ROLES.get(name.removesuffix(UP))
        if role and role.form != "operand" and not (name in SUMS and 0 in layout.shape):
            view = view_of(slot, layout)
            if name == "aux" and layout.dtype.kind == "raw":
                bits = (*(8 * s for s in layout.strides[:-1]), int(out.shape[-1:] > (1,)))
                view = view._replace(dtype=BIT, strides=bits[: len(out.shape)])
            elif not any(view.strides):
                view = view.restride(())
            views[name] = _spread(view, axes_of(name), rank)

    if amax := views.get("amax"):
        before.append(passes.clear(shape, amax._replace(dtype=F32)))
    empty, is_unread = 0 in out.shape, ZERO_ALPHA in problem.host_scalars
    sums: list[Pass] = []
    after: list[Pass] = []
    for name in SUMS:
        if name in views:
            steps, fusable = _sum(name, problem, shape, views)
            if fusable and not (empty or is_unread):
                sums += steps
            else:
                after += steps
                del views[name]
    if empty:
        if out.scheme and out.scheme.block is None:  # these scales exist without any values
            after.append(passes.clear(shape, views["out_blocks"]))
        if "out_global" in views:
            after.append(passes.clear(shape, views["out_global"]))
        return Lowered(before, None, sums, after, slots)

    assert options.compute is not None
    schemes = {n: x.scheme for n, x in (("a", a), ("b", b), ("out", out)) if x.scheme}
    if is_unread or 0 in (gathered, *shape[:M]):  # no rows to gather, or no groups
        shape = with_entry(shape, K, 0)
    if shape[K] == 0:
        schemes = {name: scheme for name, scheme in schemes.items() if name == "out"}
        views = {
            r: v for r, v in views.items() if r[:2] not in ("a_", "b_") or r in (*SUMS, "b_up")
        }
        gathered = None
        if ragged == K:
            ragged = None
            del views["offsets"]
    compute = "f32" if options.compute == "fp8" else options.compute
    inputs = input_types(a.dtype, b.dtype, compute, machine.has("fp8"))
    p = Product(
        *(shape, views, _epilogue(problem, views), compute, inputs, options.fast_accum),
        schemes=schemes,
        ragged=ragged,
        gathered=gathered,
        batch_invariant=options.batch_invariant,
        may_unfuse=machine.is_gpu and not one_call,
        shares_operands=problem.shares_operands and shape[K] > 0,
        has_real_scalars=problem.has_real_scalars,
        may_use_fp8=options.compute == "fp8",
    )
    if options.epilogue:
        return Lowered(before, p, sums, after, slots)
    return Lowered(before, (p if "out" in schemes else p.coalesced()).row_major(), sums, after)


def _sum(name: str, problem: Problem, shape: Shape, views: Views) -> tuple[list[Pass], bool]:
    """The passes for one sum, and whether it is each product's own, as a fused one must be."""
    role = str(ROLES[name].summed)
    unused = next(
        axis
        for letter, axis in zip("MNK", (M, N, K), strict=True)
        if letter not in ROLES[role].axes
    )
    target, extents = views[name], with_entry(shape, unused, 1)
    if role != "out":  # an operand that is broadcast to the batch still counts only once
        own = (1,) * len(shape) + getattr(problem, role).shape[:-2]
        for axis, extent in enumerate(own[len(own) - len(shape) + 3 :]):
            if not target.strides[axis]:
                extents = with_entry(extents, axis, extent)
    return passes.sums(extents, views[role], target), extents[:M] == shape[:M]
