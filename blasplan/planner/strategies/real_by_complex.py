"""`real_by_complex`: a real operand multiplies the real and imaginary parts of a complex one.

That is half the arithmetic of promoting it. Here the complex operand is always `b`.
"""

from collections.abc import Callable, Iterator

from ...core.dtypes import REAL
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import MAX_EXTENT
from ...core.views import K, M, N, View, scratch_view, with_entry
from ...kernels import passes
from ...products.copies import copy_of
from ...products.product import Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, rewriting
from ...steps.step import Step

_COMPLEX = "b", "out", "c", "bias"  # in an epilogue that treats both parts alike


def _part(view: View, is_imaginary: bool = False) -> View:
    strides, offset = tuple([2 * stride for stride in view.strides]), 2 * view.offset + is_imaginary
    neg = view.neg != (view.conj and is_imaginary)
    return View(view.slot, REAL[view.dtype], strides, offset, view.align, neg=neg)


def _both_parts(view: View) -> View:
    """With twice the columns. It is the memory as it lies, so a conjugation is left undone."""
    real = _part(view)
    return real.restride(with_entry(real.strides, N, 1))


def _is_linear(p: Product) -> bool:
    """Whether the epilogue only scales by real factors, and adds complex terms."""
    arguments = p.epilogue.builtin
    if arguments is None or arguments.activation:
        return False
    has_scalars = any(x.name == "scalar" for x in p.epilogue.nodes)
    return (p.has_real_scalars or not has_scalars) and all(
        (p.views[role].dtype in REAL) == (role in _COMPLEX) for role in p.epilogue.roles
    )


def _in_reals(p: Product, columns: int, view_as_real: Callable[[View], View]) -> Product:
    """Its epilogue must be linear."""
    arguments, real = p.epilogue.builtin, REAL[p.inputs[1]]
    assert arguments is not None
    return p._replace(
        shape=with_entry(p.shape, N, columns),
        views={role: view_as_real(x) if role in _COMPLEX else x for role, x in p.views.items()},
        epilogue=arguments._replace(math=REAL[arguments.math]).epilogue(),
        inputs=(real, real),
    ).row_major()


def _has_dense_rows(p: Product, role: str) -> bool:
    return p.shape[N] == 1 or p.views[role].strides[N] == 1


def _is_in_place(p: Product) -> bool:
    """Whether a real product with twice the columns does all of it, once `b` suits that."""
    conj = p.views["out"].conj
    return _is_linear(p) and all(
        _has_dense_rows(p, role) and p.views[role].conj == conj
        if role in _COMPLEX
        else not p.views[role].strides[N]
        for role in p.epilogue.roles
    )


def _interleaved(p: Product) -> Rewrite:
    b, out, is_in_place = p.views["b"], p.views["out"], _is_in_place(p)
    before: list[Step] = []
    # A pass can conjugate `b`, or the result. The result's cannot tell which rows are in no group.
    is_cheaper = p.ragged == M or p.shape[K] <= p.shape[M]
    if not _has_dense_rows(p, "b") or (is_in_place and b.conj != out.conj and is_cheaper):
        b = copy_of(p, "b", p.shape, N)._replace(conj=out.conj)
        before.append(passes.copy(p.shape, p.views["b"], b))
        p = p.over(p.shape, p.views | {"b": b})
    if is_in_place and b.conj == out.conj:
        return Rewrite(before, [_in_reals(p, 2 * p.shape[N], _both_parts)])

    # `c` may be `out` itself.
    if out.dtype is p.accumulator and _has_dense_rows(p, "out") and "c" not in p.views:
        bare = out._replace(neg=False)
    else:
        bare = scratch_view("intermediate", p.accumulator, p.shape, range(len(p.shape) - 1))
    core = _in_reals(p.bare(bare), 2 * p.shape[N], _both_parts)
    return Rewrite(before, [core], [passes.finishing(p, bare._replace(conj=b.conj))])


def _apart(p: Product) -> Rewrite:
    real = _in_reals(p, p.shape[N], _part)
    return Rewrite([], [real, _in_reals(p, p.shape[N], lambda view: _part(view, True))])


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if (p.views["a"].dtype in REAL) == (p.views["b"].dtype in REAL):
        if context.pinned:
            raise UnsupportedError(Refusal.DTYPE, "it needs one real and one complex operand")
        return
    p = p.transposed() if p.views["a"].dtype in REAL else p
    may_widen = p.ragged != N and p.gathered_role != "b" and 2 * p.shape[N] <= MAX_EXTENT
    if may_widen and (p.ragged != M or _is_in_place(p)):
        yield rewriting(p, _interleaved, context.solve, context.machine)._replace(
            why="the complex operand's real and imaginary parts make one real product",
            variant="interleaved",
        )
    elif _is_linear(p):
        yield rewriting(p, _apart, context.solve, context.machine)._replace(
            why="one real product gives the real parts, and another the imaginary ones",
            variant="apart",
        )
    elif context.pinned:
        raise UnsupportedError(
            Refusal.EPILOGUE, "with offsets or a_index it needs real factors, and complex terms"
        )


STRATEGY = Strategy("real_by_complex", propose, irregular="also")
