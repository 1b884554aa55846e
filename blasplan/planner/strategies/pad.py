"""`pad`: copy to aligned scratch what keeps cuBLASLt off its fast kernels.

Those kernels need every pointer, leading dimension and contiguous extent to be a multiple of
16 bytes. Padding the leading dimension alone gains nothing.
"""

from ...core.views import K, M, N
from ...products.copies import is_aligned, is_slowed
from ...products.product import Product
from ...products.proposal import Bound, Context, Offers, Strategy, least_time
from ...products.rewriting import Rewrite, for_speed, least_for_speed
from ..staging import defer_epilogue, stage_operands

_LONG = 1024  # an operand with this many columns is cheaper to cut than to copy


def _padded(p: Product) -> Rewrite:
    before, staged = stage_operands(p, align=True)
    if staged.shape[M:K] == p.shape[M:K] and is_aligned(p.views["out"]):
        return Rewrite(before, [staged])
    return defer_epilogue(p, before, staged, order=list(range(len(p.shape) - 1)))


def _trimmed(p: Product) -> Rewrite:
    """Leave the last few columns to a product of their own, so that `b` needs no copy."""
    n = p.shape[N]
    if n % 8 == 0 or n < 8:
        return _padded(p)
    before, cores, after = _padded(p.take(N, 0, n - n % 8))
    return Rewrite(before, [*cores, p.take(N, n - n % 8, n % 8)], after)


def propose(p: Product, context: Context) -> Offers:
    *_, m, n, _ = p.shape
    if not context.pinned and not is_slowed(p):
        return
    if least := least_time(p, context.machine):
        yield Bound(least_for_speed(least, context.machine))
    if (
        context.wants("trim")
        and n % 8
        and n > (8 if context.pinned else _LONG)
        and is_aligned(p.views["b"])
        and "amax" not in p.views
    ):
        yield for_speed(p, _trimmed, context)._replace(
            why=f"all but the last {n % 8} of {n} columns can use the aligned kernels",
            variant="trim",
        )
        if not context.pinned and p.shape[K] % 8 == 0 and n > 4 * m:
            return
    yield for_speed(p, _padded, context)._replace(
        why="aligned copies cost less than the slow kernels would", variant="copy"
    )


STRATEGY = Strategy("pad", propose, is_for_gpus=True)
