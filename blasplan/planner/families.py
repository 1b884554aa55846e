"""Families of problems, which differ only in their lengths and so share one route.

The route is chosen for a fixed member, the family's longest. So it is a function of the problem
alone, and the bits of a result never depend on which length came first.
"""

import math
from collections.abc import Callable, Iterator

from ..core.limits import ALIGNMENT, MAX_SIDE
from ..core.views import Layout, power_dividing, round_up
from ..problem.function import graph_of
from ..problem.problem import Operand, Problem
from ..problem.roles import OPERANDS
from ..runtime._signature import longest_like

_GAP = 256  # elements; a multiple of every alignment that counts
_FEW_ROWS = 16


def _tied_extents(problem: Problem) -> list[int]:
    """Those that fix other extents: what is packed or scaled in blocks, and the columns of a mask
    or a gate. The number of groups is no length either, nor is what a function slices."""
    arrays = dict(problem.arrays)
    tied: list[int] = []
    for name in OPERANDS:
        operand = getattr(problem, name)
        if operand.scheme:
            has_free_rows = (operand.scheme.block or (1,))[0] in (1, None)
            first = max(0, len(operand.shape) - (1 if has_free_rows else 2))
            for shape in operand.shape, arrays[name].shape, arrays[f"{name}_scales"].shape:
                tied += shape[first:]
    if "aux" in arrays and arrays["aux"].dtype.kind == "raw":
        tied += arrays["aux"].shape[-1:] + problem.out.shape[-1:]
    if problem.options.gated:
        tied += problem.out.shape[-1], problem.b.oriented_shape[-1]
    if "offsets" in arrays:
        tied += arrays["offsets"].shape
    if problem.options.epilogue:
        tied += graph_of(problem).tied
    return tied


def _aligned_run(problem: Problem) -> int:
    """The fewest elements of either operand that keep the fastest kernels' alignment."""
    return 8 * ALIGNMENT // min(x.dtype.bits for name, x in problem.arrays if name in ("a", "b"))


def has_coarse_families(problem: Problem) -> bool:
    """Whether a length that leaves rows unaligned has a coarse family.

    Each alignment has families of its own, so such lengths meet four times as many. But a batch of
    16-bit matrices with a few rows for each, as in a decoder's attention, only waits for memory,
    so the number of tiles or of waves hardly decides between kernels.
    """
    b, options = problem.b, problem.options
    if len(b.shape) < 3 or b.dtype.bits != 16 or not b.is_plain or options.epilogue:
        return False
    matrices, rows = math.prod(b.shape[:-2]), math.prod(problem.out.shape[:-1])
    return matrices > 1 and rows <= _FEW_ROWS * matrices and "offsets" not in dict(problem.arrays)


def _lengthening(problem: Problem) -> Callable[[int], int]:
    """Gives each extent its length in the fixed member. Equal extents stay equal."""
    tied = _tied_extents(problem)
    arrays = dict(problem.arrays)
    layouts = [x for name, x in arrays.items() if name not in ("a_index", "alpha")]
    runs = [n for x in layouts for n, step in zip(x.shape, x.strides, strict=True) if step == 1]
    unit, is_coarse = _aligned_run(problem), has_coarse_families(problem)
    # A short side decides between kernels, but tensor cores take the rows of `a` in eights.
    *rest, k = problem.a.oriented_shape
    rest += arrays["a_index"].shape if "a_index" in arrays else ()
    rows = rest[-1:] if problem.a.dtype.bits <= 16 and k > MAX_SIDE else []
    if "offsets" in arrays:  # below eight, each row may bring another group's weights
        rows = [n for n in rows if n >= 8]

    def lengthen(extent: int) -> int:
        if extent <= 1 or extent in tied or (extent <= MAX_SIDE and extent not in rows):
            return int(extent)
        if extent not in runs or (aligned := power_dividing(extent, unit)) == unit:
            return int(longest_like(extent))
        longest = int(longest_like(extent, is_coarse))
        return longest if longest % (2 * aligned) else longest - aligned  # as badly aligned

    return lengthen


def lengthened(layout: Layout, lengthen: Callable[[int], int]) -> Layout:
    """Dense where `layout` is dense. Elsewhere only the alignment of a stride is kept."""
    shape = tuple(map(lengthen, layout.shape))
    strides = [0] * len(shape)
    dense = longer = 1
    for stride, axis in sorted([(abs(x), axis) for axis, x in enumerate(layout.strides) if x]):
        if stride != dense:
            longer = round_up(longer, _GAP) + power_dividing(stride, ALIGNMENT)
        strides[axis] = longer if layout.strides[axis] > 0 else -longer
        dense, longer = stride * layout.shape[axis], longer * shape[axis]
    return Layout(layout.dtype, shape, tuple(strides), *layout[3:])


def _member(problem: Problem, lengthen: Callable[[int], int]) -> Problem:
    a, b, out = [Operand(tuple(map(lengthen, x.shape)), *x[1:]) for x in problem[1:4]]
    arrays = tuple([(name, lengthened(layout, lengthen)) for name, layout in problem.arrays])
    return Problem(problem.device, a, b, out, arrays, *problem[5:])


def lengths(problem: Problem) -> list[int]:
    """The extents that are shorter than in the fixed member."""
    lengthen = _lengthening(problem)
    return [n for n in {n for _, x in problem.arrays for n in x.shape} if lengthen(n) != n]


def fixed_members(problem: Problem) -> Iterator[Problem]:
    """The longest member; and in case its route needs K to divide evenly, one a little shorter."""
    lengthen = _lengthening(problem)
    yield _member(problem, lengthen)
    k, unit = problem.a.oriented_shape[-1], _aligned_run(problem)
    if (uneven := lengthen(k) - unit) >= k and uneven % unit == 0:
        yield _member(problem, lambda extent: uneven if extent == k else lengthen(extent))
