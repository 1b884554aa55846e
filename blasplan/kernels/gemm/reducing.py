"""Which reductions a mainloop can take, and what they add to its source. See reducing.cuh."""

from ...core.dtypes import POSITION
from ...core.errors import Refusal, UnsupportedError
from ...core.views import M, N, Shape, Views, with_entry
from ...products.product import Product
from ...steps.epilogue import UP, Epilogue
from ...steps.machine import Machine
from ...steps.reductions import span_of
from ..common.kernel import Fused
from ..common.launch import Accesses, access
from ..common.source import Template, Value, template
from ..reduce.launch import reduced_accesses, reducing

RUN = 128  # columns; a run of tiles has a multiple of them
WARP_ROWS = 16
_LONG = 56  # instructions for each element, past which they are in the code only once
_WIDEST_ACROSS = 2


def check_reductions(p: Product, is_transposed: bool = False) -> None:
    """A lane follows its rows for a run of tiles, and a warp reduces its columns at once."""
    for x in p.epilogue.reductions:
        span = span_of(x, p.views, p.shape)
        if x.axis == (N if is_transposed else M):
            is_gated = is_transposed and p.epilogue.is_gated
            fits = span == WARP_ROWS and not (x.is_topk or x.width > _WIDEST_ACROSS or is_gated)
        else:
            fits = span % RUN == 0 and not is_transposed
        if not fits or x.axis == p.ragged or "amax" in p.views:
            raise UnsupportedError(Refusal.EPILOGUE, "it cannot fuse these reductions")


def run_of(epilogue: Epilogue, views: Views, shape: Shape, lane: int = N) -> int | None:
    """The columns that a block takes one after the other, if it does."""
    spans = [span_of(x, views, shape) for x in epilogue.reductions if x.axis == N]
    return spans[0] if spans and lane == N else None


def _is_long(epilogue: Epilogue) -> bool:
    """Compiling it for each chunk would take too long. Each reduction computes its own values."""
    sizes = [
        epilogue.instructions + (20 if x.is_topk else 10 + 3 * x.width) for x in epilogue.reductions
    ]
    sizes += [_LONG for x in epilogue.reductions if x.axis == M]
    return sum(sizes) * epilogue.math.bits // 32 > _LONG


def _read(epilogue: Epilogue, views: Views) -> Views:
    weights = [x.other for x in epilogue.reductions if x.kind == "matmul"]
    return {r: x for r, x in views.items() if r.removesuffix(UP) in (*epilogue.loads, *weights)}


def in_tiles(base: Value, epilogue: Epilogue, views: Views, lane: int) -> Template:
    """What stands for `base` in the source. The accumulator's columns lie along `lane`."""
    shared = [r.upper() for r, x in _read(epilogue, views).items() if not x.strides[M + N - lane]]
    by_column = template("ArrayList", *sorted(shared))
    return template("InTiles", reducing(epilogue, views, base), by_column, _is_long(epilogue))


def chunk_accesses(epilogue: Epilogue, views: Views, lane: int) -> Accesses:
    """Neighbours along `lane` are read in pairs, if those are aligned."""
    found = reduced_accesses(epilogue, views)
    for role, view in _read(epilogue, views).items():
        if view.strides[lane] == 1 and view.dtype is not POSITION:
            pair = view.dtype.nbytes(2)
            is_paired = view.alignment(*with_entry(view.strides, lane, 0)) >= pair
            found[role] = access(view)._replace(mode="STRIPED", align=pair * is_paired)
    return found


def function_time(step: Fused, elements: int, lane: int, machine: Machine) -> float:
    """What an epilogue function costs one SM, for so many of its results."""
    if step.epilogue.builtin:
        return 0
    rates, across = machine.rates["reduce"], [x.axis != lane for x in step.epilogue.reductions]
    each = step.instructions() + rates["across"] * sum(across)
    return elements * each / (rates["tile" if lane == N else "transposed_tile"] * machine.sm_speed)
