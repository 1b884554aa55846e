"""`gate`: compute both halves of a gated product, and then gate them in a pass."""

from collections.abc import Iterator

from ...core.errors import Refusal, UnsupportedError
from ...core.views import K, N, scratch_view, with_entry
from ...steps import passes
from ...steps.formula import Formula
from ...steps.steps import Step
from ..product import Product
from ..proposal import Context, Proposal, Strategy
from ..rewriting import Rewrite, rewriting

_AFTER_THE_GATE = ("out", "amax", "out_scale")


def _in_halves(p: Product) -> Rewrite:
    """The halves are not rounded on the way, so asking for `aux` changes no result."""
    formula, half = p.formula, with_entry(p.out_shape, K, 1)
    whole, aux = with_entry(half, N, p.shape[N]), p.views.get("aux")
    after: list[Step] = []
    if aux and aux.dtype is formula.math:
        z = aux
    else:
        z = scratch_view("halves", formula.math, whole, range(len(whole) - 1))
        after += [passes.copy(whole, z, aux)] if aux else []
    core = p._replace(
        views=p.without("aux", *_AFTER_THE_GATE).views | {"out": z},
        formula=Formula(formula.math, formula.factor),
    )
    views = {role: p.views[role] for role in _AFTER_THE_GATE if role in p.views}
    views |= {"x": z, "up": z.skip(N, half[N])}
    after.append(passes.sweep("gate", half, views, formula._replace(factor=None, gated=False)))
    return Rewrite([], [(core.coalesced() if core.is_plain else core).row_major()], after)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if p.formula.gated and "out" not in p.schemes:
        yield rewriting(p, _in_halves, context.solve, context.machine)._replace(
            why="both halves are written out, and a pass gates them"
        )
    elif context.pinned:
        raise UnsupportedError(Refusal.EPILOGUE, "it needs gated, and a plain result")


STRATEGY = Strategy(
    "gate",
    propose,
    quantized="operands",
    takes_plain=True,
    irregular="only",
    hands_on=True,
    is_general=True,
)
