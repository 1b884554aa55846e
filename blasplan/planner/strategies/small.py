"""`small`: a kernel of our own for huge batches of tiny matrices, where cuBLASLt spends a whole
tile on each. A tall matrix counts as a batch of its rows."""

from collections.abc import Iterator

from ...core.dtypes import BIT
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import MAX_LONG_ROW, MAX_LONG_ROW_COLUMNS, MAX_SIDE
from ...core.views import K, M, N
from ...steps.cost import unit_for
from ...steps.steps import Small, time_of
from ..product import Product
from ..proposal import Context, Proposal, Strategy
from ..staging import is_aligned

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


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    *_, m, n, k = p.shape
    aux = p.views.get("aux")
    masked = aux is not None and aux.dtype is BIT  # a mask's bits must stay along N
    if (k > MAX_SIDE and not _streams(p)) or (n > MAX_SIDE and (m > MAX_SIDE or masked)):
        raise UnsupportedError(Refusal.SHAPE, "it needs K, and M or N, to be at most 32")
    why = f"{m}x{k} by {k}x{n} matrices would leave cuBLASLt's tiles nearly empty"
    tiles = p.batch * max(1, max(m, n) // MAX_SIDE)
    if not context.pinned and tiles * unit_for(p.inputs[0], p.compute).least < _WORTH_COMPILING:
        return
    # A vector is best as a column: each thread then reads one row of the matrix.
    if n > MAX_SIDE or (m == 1 and p.views["b"].strides[K] == 1 and not masked):
        p = p.transposed()
    if p.shape[M] > MAX_SIDE:
        p = _rows_as_batch(p)
    step = Small(p.shape, p.views, p.formula)
    cost = time_of([step], context.machine)
    yield Proposal(cost, lambda builder: builder.add(step), why)


STRATEGY = Strategy("small", propose, is_for_gpus=True)
