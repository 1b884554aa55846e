"""`dequantize`: write quantized operands out as plain numbers, a chunk at a time, and multiply."""

from collections.abc import Iterator

from ...core.errors import Refusal, UnsupportedError
from ...core.views import K, M, scratch_view, with_entry
from ...kernels.dequantize import dequantize
from ...products.product import FREE_AXIS, Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, rewriting
from ...steps.packed import parts_of
from ...steps.step import Step


def _expanded(p: Product) -> Rewrite:
    steps: list[Step] = []
    views = dict(p.views)
    for role, scheme in p.schemes.items():
        parts = [views.pop(name) for name in parts_of(role) if name in views]
        batch = [a for a in range(len(p.shape) + M) if any(x.strides[a] for x in parts)]
        free = FREE_AXIS[role]
        order = [*batch, *((free, K) if p.is_packed_along_k(role) else (K, free))]
        whole = p.shape
        if p.gathered and role == p.gathered_role:
            whole = with_entry(whole, free, p.gathered)
        views[role] = scratch_view(f"plain {parts[0].slot}", p.inputs[0], whole, order)
        own = {name: view.pick(order) for name, view in p.views.items()}
        shape, target = tuple([whole[axis] for axis in order]), views[role].pick(order)
        steps.append(dequantize(shape, scheme, own, role, target))
    return Rewrite(steps, [p._replace(views=views, schemes={}).coalesced()])


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    if "out" in p.schemes:
        raise UnsupportedError(Refusal.QUANTIZED, "it needs a plain result")
    if p.epilogue.is_gated:  # which would rule out chunks of columns
        raise UnsupportedError(Refusal.EPILOGUE, "it needs the gate taken off first")
    names = " and ".join(sorted(f"{p.views[role].slot} ({s})" for role, s in p.schemes.items()))
    yield rewriting(p, _expanded, context.solve, context.machine)._replace(
        why=f"{names} dequantized to {p.inputs[0]} in scratch, for want of a faster route"
    )


STRATEGY = Strategy(
    "dequantize", propose, quantized="operands", irregular="also", reduces="parts", hands_on=True
)
