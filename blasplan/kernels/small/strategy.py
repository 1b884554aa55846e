"""`small`: a kernel of our own for huge batches of tiny matrices, where cuBLASLt spends a whole
tile on each. A tall matrix counts as a batch of its rows."""

from collections.abc import Iterator

from ...core.errors import Refusal, UnsupportedError
from ...core.limits import MAX_LONG_ROW, MAX_LONG_ROW_COLUMNS, MAX_SIDE
from ...core.views import K, M, N
from ...products.copies import is_aligned
from ...products.product import Product
from ...products.proposal import Context, Proposal, Strategy, one_step
from ...steps.cublaslt import rates_for
from .reducing import SmallReducing
from .step import Small

_WORTH_COMPILING = 4.0  # microseconds that cuBLASLt must spend just on starting tiles


def _rows_as_batch(p: Product) -> Product:
    views = {
        role: view.restride((*view.strides[:N], 0, *view.strides[N:]))
        for role, view in p.views.items()
    }
    return p.over((*p.shape[:N], 1, *p.shape[N:]), views).coalesced()


def _streams(p: Product) -> bool:
    """Whether one thread can read each long row in whole 16-byte pieces."""
    *_, m, n, k = p.shape
    tall = p.views["a" if m > n else "b"]
    thin = 1 < min(m, n) <= MAX_LONG_ROW_COLUMNS and max(m, n) > MAX_SIDE and k <= MAX_LONG_ROW
    return thin and k % 8 == 0 and tall.strides[K] == 1 and is_aligned(tall)


def _reducing(p: Product, context: Context) -> Proposal:
    if p.shape[K] > MAX_SIDE or any(x.axis != N for x in p.epilogue.reductions):
        raise UnsupportedError(Refusal.SHAPE, "it needs K to be at most 32, and reduces one axis")
    step = SmallReducing(p.shape, p.views, p.epilogue)
    return one_step(step, context.machine)._replace(why="K is too short for tensor cores to gain")


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if p.reduces:
        yield _reducing(p, context)
        return
    *_, m, n, k = p.shape
    if (k > MAX_SIDE and not _streams(p)) or min(m, n) > MAX_SIDE:
        raise UnsupportedError(Refusal.SHAPE, "it needs K, and M or N, to be at most 32")
    why = f"{m}x{k} by {k}x{n} matrices would leave cuBLASLt's tiles nearly empty"
    tiles = p.batch * max(1, max(m, n) // MAX_SIDE)
    least = rates_for(p.inputs[0], p.compute, context.machine)["least"]
    if not context.pinned and tiles * least < _WORTH_COMPILING:
        return
    # A vector is best as a column: each thread then reads one row of the matrix.
    if n > MAX_SIDE or (m == 1 and p.views["b"].strides[K] == 1):
        p = p.transposed()
    if p.shape[M] > MAX_SIDE:
        p = _rows_as_batch(p)
    yield one_step(Small(p.shape, p.views, p.epilogue), context.machine)._replace(why=why)


STRATEGY = Strategy("small", propose, reduces="parts", is_for_gpus=True)
