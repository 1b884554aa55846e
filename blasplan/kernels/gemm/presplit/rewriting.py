"""`compute="f16x3"`: passes split both operands, and a product of the pieces follows.

Splitting inside the mainloop, as for bfloat16 pieces, would take longer than three products do.
"""

from collections.abc import Iterator
from functools import partial

from ....core.dtypes import F16, F32
from ....core.views import K, M, ceil_div, round_up, scratch_view, with_entry
from ....products.product import FREE_AXIS, Product
from ....products.proposal import Context, Proposal, one_step
from ....products.rewriting import Rewrite, rewriting
from ....steps.epilogue import UP
from ....steps.machine import Machine
from ..copies import unreadable
from ..panels import loadings_of
from ..wide import Instruction, instructions
from .splitting import BLOCK, Splitting
from .step import OTHER_BYTES, SIDE, STAGE_BYTES, Presplit


def _in_pieces(p: Product) -> Rewrite:
    is_complex, steps, views = p.inputs[0].kind == "complex", [], dict(p.views)
    blocks = ceil_div(p.shape[K] << is_complex, BLOCK)
    shape = with_entry(p.shape, K, 2 * BLOCK * blocks)
    for role, free in FREE_AXIS.items():
        x = p.views[role]
        batch = [axis for axis, stride in enumerate(x.strides[:M]) if stride]
        padded = with_entry(with_entry(shape, K, blocks), free, round_up(shape[free], SIDE))
        own = {
            suffix: scratch_view(f"pieces of {x.slot}", F16, shape, [*batch, free, K])
            for suffix in ("", UP)[: 1 + (is_complex and role == "b")]
        }
        scales = scratch_view(f"scales of {x.slot}", F32, padded, [*batch, K, free])
        views |= {role + suffix: y for suffix, y in own.items()} | {f"{role}_blocks": scales}
        named = {"out" + suffix: y for suffix, y in own.items()} | {"x": x, "scales": scales}
        axes, extents = (
            [*range(len(shape) - 3), free, K],
            (*x.extents(p.shape)[:M], p.shape[free], p.shape[K]),
        )
        steps.append(Splitting(extents, {name: y.pick(axes) for name, y in named.items()}))
    return Rewrite(steps, [p.over(shape, views)])


def _stages(machine: Machine) -> int:
    return (machine.shared_memory - 1024 - OTHER_BYTES) // STAGE_BYTES


def _multiplied(p: Product, instruction: Instruction, machine: Machine) -> Proposal:
    step = Presplit(
        *(p.shape, p.views, p.epilogue, None, None, loadings_of(p, machine), False),
        *(machine.multiprocessors, instruction, _stages(machine)),
    )
    return one_step(step, machine)


def presplit(p: Product, context: Context) -> Iterator[Proposal]:
    for instruction in () if unreadable(p) else instructions(context):
        name = f"{instruction} {SIDE}x{SIDE} 3 float16"
        if context.wants(name):
            solve = partial(_multiplied, instruction=instruction, machine=context.machine)
            yield rewriting(p, _in_pieces, solve, context.machine)._replace(variant=name)
