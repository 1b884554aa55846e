"""`general`: copies where cuBLASLt cannot read, a loop where it cannot batch, and a pass for
what it cannot fuse. It serves every plain product."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial

from ...core.dtypes import F32
from ...core.errors import UnsupportedError
from ...core.limits import ALIGNMENT
from ...core.views import K, M, N, round_up, scratch_view, with_entry
from ...kernels import passes
from ...products.product import FREE_AXIS, Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, in_tiles, rewriting
from ...steps.cublaslt import time_of_calls
from ...steps.machine import Machine
from ...steps.schedule import Builder
from ..staging import defer_epilogue, fused, is_bare, stage_operands, unfused
from .direct import one_call

# cuBLAS 13.0 may refuse int8 products with more than 65536 columns (NVIDIA's bug 5541380).
_SAFE_EXTENT = 32768


def looped(p: Product, machine: Machine, *, batched: bool = True) -> Proposal:
    """Calls in a loop: each takes the longest batch axis that it can, or else one matrix."""
    p = p.coalesced()
    rank = len(p.shape) - 3
    single = (1,) * rank + p.shape[M:]
    longest = sorted(range(rank), key=lambda axis: -p.shape[axis]) if batched else []
    for tile in [*(with_entry(single, axis, p.shape[axis]) for axis in longest), single]:
        first = p
        for axis in range(rank):
            first = first.take(axis, 0, tile[axis])
        try:
            cost = one_call(first, machine).cost
            break
        except UnsupportedError:
            if tile is single:
                raise
    calls = p.batch // first.batch
    return Proposal(
        time_of_calls(calls, cost, machine),
        lambda builder: in_tiles(p, tile, builder, lambda q, b: one_call(q, machine).build(b)),
    )


def _fused_with_scales(p: Product) -> Rewrite:
    """Also lay FP8 scales out as cuBLASLt reads them: aligned, and vectors for both or neither."""
    before, (staged,), _ = fused(p)
    scales = {role: p.views[f"{role}_scale"] for role in "ab" if f"{role}_scale" in p.views}
    vectors = any(view.strides[M] or view.strides[N] for view in scales.values())
    views, steps = dict(staged.views), list(before)
    for role, view in scales.items():
        free = FREE_AXIS[role]
        length = p.shape[free] if vectors else 1
        ready = view.dtype is F32 and not view.neg and view.strides[free] == (length > 1)
        if ready and view.alignment(*view.strides[:M]) >= ALIGNMENT:
            continue
        batch = [axis for axis, stride in enumerate(view.strides[:M]) if stride]
        pitched = with_entry(p.shape, free, round_up(length, 4))
        target = scratch_view(f"aligned {view.slot}", F32, pitched, [*batch, free])
        views[f"{role}_scale"] = target = target.restride(
            with_entry(target.strides, free, length > 1)
        )
        steps.append(passes.copy(p.shape, view, target))
    return Rewrite(steps, [staged.over(staged.shape, views)])


def _last_resort(p: Product, machine: Machine, builder: Builder) -> None:
    """Aligned copies of everything and one modest matrix a call, which cuBLASLt always takes."""

    def prepare(q: Product) -> Rewrite:
        order = list(range(len(q.shape) - 1))
        return defer_epilogue(q, *stage_operands(q, align=True, always=True), order=order)

    def emit(q: Product, inner: Builder) -> None:
        rewriting(q, prepare, partial(looped, machine=machine, batched=False), machine).build(inner)

    in_tiles(p, (*p.shape[:M], _SAFE_EXTENT, _SAFE_EXTENT, 0), builder, emit)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    machine = context.machine
    if p.shape[K] == 0:
        step = passes.finishing(p, None)
        why = "K or alpha is 0, so only the epilogue is left"
        yield Proposal(0, lambda builder: builder.add(step), why)
        return
    solve = partial(looped, machine=machine)
    if context.wants("fused") and "amax" not in p.views:  # which each call would overwrite
        with contextlib.suppress(UnsupportedError):
            yield rewriting(p, _fused_with_scales, solve, machine)._replace(
                why="cuBLASLt needs copies or several calls, but writes the result itself",
                variant="fused",
            )
    proposal = rewriting(p, unfused, solve, machine)
    what = "write this result" if is_bare(p) else "fuse this epilogue, or not as fast"
    yield proposal._replace(why=f"cuBLASLt cannot {what}, so a pass does", variant="pass")
    yield Proposal(
        math.inf,
        partial(_last_resort, p, machine),
        "cuBLASLt refused every faster form",
        "one at a time",
    )


STRATEGY = Strategy("general", propose, is_general=True)
