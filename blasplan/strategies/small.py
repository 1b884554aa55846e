"""`small`: a kernel of our own for huge batches of tiny matrices, where cuBLASLt spends a whole
tile on each."""

from collections.abc import Iterator

from ..cost import time_of
from ..dtypes import BIT
from ..errors import Refusal, UnsupportedError
from ..product import K, M, N, Product
from ..steps import Small
from .proposal import Context, Proposal

MAX_SIDE = 32
# Each shape costs a compilation, which a product of fewer matrices would never win back.
_MIN_BATCH = 2048


def _rows_as_batch(p: Product) -> Product:
    """A tall matrix as a batch of its rows."""
    views = {
        role: view.restride((*view.strides[:N], 0, *view.strides[N:]))
        for role, view in p.views.items()
    }
    return p.over((*p.shape[:N], 1, *p.shape[N:]), views).coalesced()


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    *_, m, n, k = p.shape
    aux = p.views.get("aux")
    masked = aux is not None and aux.dtype is BIT  # a mask's bits must stay along N
    if k > MAX_SIDE or (n > MAX_SIDE and (m > MAX_SIDE or masked)):
        raise UnsupportedError(Refusal.SHAPE, "it needs K, and M or N, to be at most 32")
    if not context.pinned and p.batch * max(1, max(m, n) // MAX_SIDE) < _MIN_BATCH:
        raise UnsupportedError(Refusal.SHAPE, "the batch is too small to be worth a compilation")
    # A vector is best as a column: each thread then reads one row of the matrix.
    if n > MAX_SIDE or (m == 1 and p.views["b"].strides[K] == 1 and not masked):
        p = p.transposed()
    if p.shape[M] > MAX_SIDE:
        p = _rows_as_batch(p)
    step = Small(p.shape, p.views, p.formula)
    yield Proposal(
        time_of(step, context.machine),
        lambda builder: builder.add(step),
        f"{m}x{k} by {k}x{n} matrices would leave cuBLASLt's tiles nearly empty",
    )
