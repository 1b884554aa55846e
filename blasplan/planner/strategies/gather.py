"""`gather`: copy the rows that `a_index` names to scratch, and multiply those."""

from collections.abc import Iterator

from ...core.dtypes import U8
from ...core.errors import Refusal, UnsupportedError
from ...core.views import K, scratch_view
from ...kernels.rows.indexed import Gather
from ...products.product import FREE_AXIS, Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, rewriting


def _copied(p: Product) -> Rewrite:
    role = p.gathered_role
    assert role and p.gathered
    source, axes = p.views[role], [FREE_AXIS[role], K]
    copy = scratch_view(f"rows of {source.slot}", source.dtype, p.shape, axes)
    views = {"x": source, "out": copy}
    if source.dtype.bits == 8 and not source.neg:  # every bit pattern must survive
        views = {name: view._replace(dtype=U8) for name, view in views.items()}
    views["a_index"] = p.views[f"{role}_index"]
    shape = tuple([p.shape[axis] for axis in axes])
    step = Gather(shape, {name: view.pick(axes) for name, view in views.items()}, p.gathered)
    core = p._replace(views=p.without(f"{role}_index").views | {role: copy}, gathered=None)
    return Rewrite([step], [core])


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    # Ragged and gated products have kernels that gather. But the one for packed weights takes only
    # aligned rows, and where many tiles read each row, a copy is cheap and lets TMA load it.
    is_wanted = not (((p.ragged or p.epilogue.is_gated) and p.is_plain) or p.batch_invariant)
    if p.gathered and is_wanted and p.schemes.keys().isdisjoint((p.gathered_role, "out")):
        yield rewriting(p, _copied, context.solve, context.machine)._replace(
            why="the rows that a_index names are copied to scratch"
        )
    elif context.pinned:
        raise UnsupportedError(
            Refusal.SHAPE,
            "it needs a_index for a plain a, no batch_invariant, and offsets only if b is packed",
        )


STRATEGY = Strategy(
    "gather",
    propose,
    quantized="operands",
    takes_plain=True,
    irregular="only",
    reduces="parts",
    hands_on=True,
)
