"""Moving operands to where cuBLASLt can read them, and its result to where it belongs."""

from ..core.dtypes import BF16, F16
from ..core.errors import Refusal, UnsupportedError
from ..core.views import K, M, N, round_up, scratch_view, with_entry
from ..kernels import passes
from ..products.copies import closest_axis, copy_of, is_aligned
from ..products.product import FREE_AXIS, Product
from ..products.rewriting import Rewrite
from ..steps.epilogue import storing
from ..steps.step import Step
from .translate import contiguous_axis, result_matrix, result_types


def _padded(extent: int, unit: int) -> int:
    """Once a copy is needed anyway, rows of whole cache lines are faster still."""
    return extent if extent % unit == 0 else round_up(extent, max(unit, 64 * (extent >= 256)))


def stage_operands(
    p: Product, *, align: bool = False, always: bool = False, rows: int = 1
) -> tuple[list[Step], Product]:
    """Copy the operands that need it, and return the product that reads the copies.

    With `align`, which narrow types cannot do without, every contiguous extent is padded with
    zeros to a multiple of 16 bytes. M is padded to a multiple of `rows`.
    """
    bits = p.inputs[0].bits
    align = align or bits <= 8
    in_place = {role: contiguous_axis(p, role) for role in "ab"}
    axes = {role: in_place[role] or closest_axis(p, role) for role in "ab"}
    shape = p.shape
    if align:
        units = {M: rows, N: min(8, 128 // bits)} | dict.fromkeys(axes.values(), 128 // bits)
        for axis, unit in units.items():
            shape = with_entry(shape, axis, _padded(shape[axis], unit))

    steps: list[Step] = []
    views = dict(p.views)
    for role, free in FREE_AXIS.items():
        view = views[role]
        grown = shape[K] != p.shape[K] or shape[free] != p.shape[free]
        if always or grown or in_place[role] is None or (align and not is_aligned(view)):
            if bits < 8:
                raise UnsupportedError(
                    Refusal.LAYOUT, "4-bit operands need N and K in multiples of 8 and 32"
                )
            views[role] = copy_of(p, role, shape, axes[role])
            steps.append(passes.copy(shape, view, views[role], p.shape))
    return steps, p.over(shape, views)


def is_bare(p: Product) -> bool:
    """Whether all that is asked for is `alpha * a @ b`."""
    plain = p.epilogue.with_factors(())
    return len(p.views) == 3 and plain == storing(plain.math)


def defer_epilogue(
    p: Product, before: list[Step], staged: Product, *, order: list[int] | None = None
) -> Rewrite:
    """Compute the bare product of `staged`, then finish `p` from it in one pass.

    The product goes straight into `out` where it can. `order` forces scratch with that layout.
    """
    out = p.views["out"]
    # The intermediate may round once more, but it must not overflow where the result would not.
    narrow = (out.dtype is BF16 and not p.has_function) or (out.dtype is F16 and is_bare(p))
    dtype = out.dtype if narrow and out.dtype in result_types(p) else result_types(p)[-1]
    if (
        order is None
        and dtype is out.dtype
        and staged.shape[M:K] == p.shape[M:K]
        and "c" not in p.views  # which may be `out` itself
        and result_matrix(p, out)
        and (p.inputs[0].bits > 8 or is_aligned(out))
    ):
        result = out
    else:
        result = scratch_view("intermediate", dtype, staged.shape, order or range(len(p.shape) - 1))
    core = staged.bare(result)
    if dtype is F16 and is_bare(p):  # alpha may be what brings the product into range
        core = core._replace(epilogue=core.epilogue.with_factors(p.epilogue.factors))
        p = p._replace(epilogue=p.epilogue.with_factors(()))
    return Rewrite(before, [core], [passes.finishing(p, result)])


def fused(p: Product) -> Rewrite:
    """Stage the operands, and leave the epilogue to the call."""
    before, staged = stage_operands(p)
    if staged.shape[M:K] != p.shape[M:K]:
        raise UnsupportedError(Refusal.LAYOUT, "a padded product cannot be written in place")
    return Rewrite(before, [staged])


def unfused(p: Product) -> Rewrite:
    """Stage the operands, and leave the epilogue to a pass."""
    return defer_epilogue(p, *stage_operands(p))
