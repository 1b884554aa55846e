"""`gate`: compute both halves of a gated product, and then gate them in a pass."""

from collections.abc import Iterator

from ...core.errors import Refusal, UnsupportedError
from ...core.views import K, N, scratch_view, with_entry
from ...kernels import passes
from ...products.product import Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, rewriting
from ...steps.epilogue import UP


def _in_halves(p: Product) -> Rewrite:
    """The halves are not rounded on the way, so asking for `aux` changes no result."""
    (before, after), half = p.epilogue.around_gate(), with_entry(p.out_shape, K, 1)
    whole, aux = with_entry(half, N, p.shape[N]), p.views.get("aux")
    if aux and aux.dtype is before.math:
        z = aux
    else:
        z = scratch_view("halves", before.math, whole, range(len(whole) - 1))
    halves = {"x": z, "up": z.skip(N, half[N])}
    steps = [passes.copy(whole, z, aux)] if aux and z is not aux else []
    views = {role: p.views[role] for role in after.roles if role != "up"}
    steps.append(passes.sweep("gate", half, views | halves, after))

    rest = p.without("aux", *views.keys() - before.loads)._replace(epilogue=before)
    first = {role: x for role, x in rest.views.items() if not role.endswith(UP)}
    cores = [rest.over(p.shape, first | {"out": z})]
    if p.has_halves_apart:
        second = {role: rest.views.get(role + UP, x) for role, x in first.items()}
        each = zip((first, second), halves.values(), strict=True)
        cores = [rest.over(with_entry(p.shape, N, half[N]), x | {"out": out}) for x, out in each]
    return Rewrite([], [(x.coalesced() if x.is_plain else x).row_major() for x in cores], steps)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if p.epilogue.is_gated and "out" not in p.schemes:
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
