"""`pointer_array`: a batch with no single stride, as one call over a table of addresses."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial

from ...core.dtypes import POINTER
from ...core.errors import UnsupportedError
from ...core.views import M, Scratch, View, round_up
from ...kernels.pointer_table import PointerTable
from ...products.product import Product
from ...products.proposal import Context, Proposal, Strategy
from ...products.rewriting import Rewrite, rewriting
from ...steps.cublaslt import Gemm
from ...steps.machine import Machine
from ..staging import fused, unfused
from ..translate import translate
from .direct import one_call

_ROLES = {"A": "b", "B": "a", "C": "c", "D": "out"}


def _tabled(p: Product) -> Rewrite:
    """The table is written by a kernel, so that it can be captured and needs no transfer."""
    p = p.coalesced()
    *staging, gemm = translate(p, tabled=True)
    assert isinstance(gemm, Gemm)
    names = [name for name in _ROLES if name in gemm.matrices]
    pitch = round_up(p.batch, 2)  # keeps each table 16-byte aligned
    table = View(Scratch("pointer table", 8 * pitch * len(names)), POINTER, (pitch,))
    batch = list(range(len(p.shape) - 3))
    targets = {name: p.views[_ROLES[name]].pick(batch) for name in names}
    matrices = gemm.matrices | {
        name: gemm.matrices[name]._replace(
            slot=table.slot, offset=8 * pitch * row, distinct=math.prod(view.extents(p.shape[:M]))
        )
        for row, (name, view) in enumerate(targets.items())
    }
    step = PointerTable(p.shape[:M], targets | {"table": table})
    return Rewrite([*staging, step, gemm._replace(matrices=matrices)], [])


def _one_launch(p: Product, machine: Machine) -> Proposal:
    return rewriting(p, _tabled, partial(one_call, machine=machine), machine)


def propose(p: Product, context: Context) -> Iterator[Proposal]:
    backwards = any(stride < 0 for view in p.views.values() for stride in view.strides[:M])
    if len(p.shape) <= 4 and not backwards and not context.pinned:
        return  # the batch has one stride, so it needs no table
    machine = context.machine
    solve = partial(_one_launch, machine=machine)
    why = f"one call reaches all {p.batch} matrices through a table"
    with contextlib.suppress(UnsupportedError):
        yield rewriting(p, fused, solve, machine)._replace(why=why, variant="fused")
        if not context.pinned:
            return
    yield rewriting(p, unfused, solve, machine)._replace(why=why, variant="pass")


STRATEGY = Strategy("pointer_array", propose, is_for_gpus=True)
