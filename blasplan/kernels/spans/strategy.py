"""`grouped_split_k`: cut groups along the sum into spans, multiply those, and add them up.

A few groups with small results have too few tiles to fill the GPU, and the longest group keeps the
rest waiting. Spans have one length, which follows from the shape, so no offset is read on the host.
"""

import re
from collections.abc import Iterator
from functools import partial

from ...core.dtypes import I32
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import CHUNK_BYTES, MAX_EXTENT, MAX_GROUPS
from ...core.views import K, M, N, Scratch, ceil_div, round_up, scratch_view, with_entry
from ...products.product import Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, rewriting
from ..passes import math_type
from .steps import AddSpans, CutGroups

_TILE, _K_TILE = 128, 64  # the largest that the mainloops have
_LEAST_SPAN = 256  # shorter ones spend more on their partial sums than they save
_WAVES = 1, 2, 4, 8  # of tiles; more of them even out better, but have more partial sums


def _count(p: Product, length: int) -> int:
    """The most spans that there can be: the last of each group may have only one term."""
    return (p.shape[K] + p.shape[0] * (length - 1)) // length


def _in_spans(p: Product, length: int) -> Rewrite:
    (groups, m, n, k), spans = p.shape, _count(p, length)
    ends = scratch_view("ends of spans", I32, (spans, 1, 1, 1), [0])
    firsts = scratch_view("first spans", I32, (groups + 1, 1, 1, 1), [0])
    indices = {"offsets": p.views["offsets"], "ends": ends, "firsts": firsts}
    cut = CutGroups((groups, spans, k), {r: x.pick([0]) for r, x in indices.items()}, length)

    shape = with_entry(p.shape, 0, spans)
    partials = scratch_view("partial products", math_type(p.accumulator), shape, [0, M, N])
    bare = p.bare(partials)
    views = {role: p.views[role] for role in p.epilogue.roles}
    views |= {"x": partials.pick([K, M, N, 0]), "firsts": firsts}
    add = AddSpans((groups, m, n, spans), views, p.epilogue)
    return Rewrite([cut], [bare.over(shape, bare.views | {"offsets": ends})], [add])


def _lengths(p: Product, context: Context) -> list[int]:
    """Those with which the spans' tiles fill whole waves."""
    if context.variant is not None:
        named = re.fullmatch(r"spans of ([1-9]\d{0,9})", context.variant)
        return [int(named[1])] if named and int(named[1]) <= MAX_EXTENT else []
    groups, m, n, k = p.shape
    tiles, lengths = ceil_div(m, _TILE) * ceil_div(n, _TILE), []
    for waves in _WAVES:
        if (spare := waves * context.machine.multiprocessors // tiles - groups + 1) > 1:
            lengths.append(max(_LEAST_SPAN, round_up(ceil_div(k, spare), _K_TILE)))
    lengths = [length for length in dict.fromkeys(lengths) if length < k]
    return lengths or [round_up(ceil_div(k, 4), _K_TILE)] * context.pinned


def _fits(p: Product, length: int) -> bool:
    spans = _count(p, length)
    size = math_type(p.accumulator).nbytes(spans * p.shape[M] * p.shape[N])
    return spans <= MAX_GROUPS and size <= CHUNK_BYTES


def _proposal(p: Product, length: int, context: Context) -> Proposal:
    prepare = partial(_in_spans, length=length)
    return rewriting(p, prepare, context.solve, context.machine, chunks=False)._replace(
        why=f"the groups have few tiles, so each runs in spans of {length}",
        variant=f"spans of {length}",
    )


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    is_uncut = p.ragged == K and not isinstance(p.views["offsets"].slot, Scratch)
    if not is_uncut or p.batch_invariant or p.epilogue.is_gated:
        if context.pinned:
            raise UnsupportedError(
                Refusal.SHAPE, "it needs offsets along the sum, and no batch_invariant"
            )
        return
    lengths = [length for length in _lengths(p, context) if _fits(p, length)]
    if context.pinned and not lengths:
        raise UnsupportedError(Refusal.LIMIT, "the partial products would be too many or too large")
    found = {length: _proposal(p, length, context) for length in lengths}
    # An estimate takes all spans to be of the mean length, but some blocks get only whole ones.
    if context.machine.is_estimating:
        lengths.sort(key=lambda n: found[n].cost * (p.shape[K] + n * _count(p, n)))
    yield from [found[length] for length in lengths[: None if context.pinned else 1]]


STRATEGY = Strategy("grouped_split_k", propose, irregular="only", is_for_gpus=True)
