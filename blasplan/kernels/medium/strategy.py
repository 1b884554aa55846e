"""`medium`: a kernel of our own for large batches of middling matrices, which fill only part of
cuBLASLt's tiles and mostly have unaligned rows."""

import itertools
import math

from ...core.dtypes import BF16, C64, C128, F16, F32, F64
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import MAX_SIDE
from ...core.views import K, M
from ...products.product import Product
from ...products.proposal import Bound, Context, Offers, Proposal, Strategy, least_time, one_step
from ...steps.machine import Machine
from ...steps.reductions import span_of
from ..small.step import Small
from .step import LONGEST_STRIDE, Medium, rate_of
from .tiles import TILE_SIDE, TILE_SIDES, MediumTile, Multiply, tile_for

_TYPES = F16, BF16, F32, F64, C64, C128
_MARGIN, _LEAST_GAIN = 1.04, 3  # it has to win clearly, as it must first be compiled


def _check(p: Product, machine: Machine) -> None:
    for view in p.views["a"], p.views["b"]:
        if view.dtype not in _TYPES or p.epilogue.math not in _TYPES:
            raise UnsupportedError(Refusal.DTYPE, "it needs floats of 16 bits or more")
        if view.alignment() < view.dtype.nbytes(1):
            raise UnsupportedError(Refusal.LAYOUT, "it needs complex numbers aligned as a whole")
        if max(map(abs, view.strides[M:])) > LONGEST_STRIDE:
            raise UnsupportedError(Refusal.LAYOUT, f"it takes strides up to {LONGEST_STRIDE}")
    if any(
        min(span_of(x, p.views, p.shape), TILE_SIDE) < p.shape[x.axis]
        for x in p.epilogue.reductions
    ):
        raise UnsupportedError(Refusal.EPILOGUE, f"it reduces whole lines of up to {TILE_SIDE}")
    if not machine.has("mma"):
        raise UnsupportedError(Refusal.DEVICE, "it needs compute capability 8.0")


def _multiplies(p: Product, machine: Machine) -> list[Multiply]:
    """The best comes first."""
    wide = p.epilogue.math
    if wide is F32 and {p.views["a"].dtype, p.views["b"].dtype} in ({F16}, {BF16}):
        return ["halves"]
    if wide not in (F32, C64):
        return ["doubles"]
    return ["doubles", "singles"] if machine.has_fast_doubles else ["singles", "doubles"]


def _is_middling(p: Product, machine: Machine) -> bool:
    """The kernel has its sides compiled in, in eights, and a short one may be a growing length.

    Beside a long K, which is not compiled in, short sides are taken to be fixed.
    """
    sides, is_long = p.shape[M:K], p.shape[K] > TILE_SIDE
    enough = machine.multiprocessors * (4 if is_long else 1)
    if min(sides) == 1 or max(sides) > TILE_SIDE or p.batch < enough:
        return False
    is_fixed = is_long or min(p.shape[M:]) > MAX_SIDE
    return is_fixed or Small(p.shape, p.views, p.epilogue).repays_compiling


def _gains_by_doubles(p: Product, machine: Machine) -> bool:
    """cuBLASLt multiplies float32 without tensor cores, however large the matrices are."""
    is_exact = p.inputs == (F32, F32) and p.compute in ("f32", "f16x3")
    is_faster = machine.has("fp64_mma") and machine.has_fast_doubles
    return is_exact and is_faster and min(p.shape[M:]) >= MAX_SIDE < max(p.shape[M:K])


def propose(p: Product, context: Context) -> Offers:
    machine = context.machine
    if context.pinned or _is_middling(p, machine):
        why = "{}x{} results would fill only part of cuBLASLt's tiles".format(*p.shape[M:K])
    elif _gains_by_doubles(p, machine):
        why = "the tensor cores for float64 are faster than float32 without them"
    else:
        return
    _check(p, machine)
    multiplies = _multiplies(p, machine)[: 2 if context.pinned else 1]
    if least := least_time(p, machine):
        work = math.prod(p.shape) * (4 if p.epilogue.math.kind == "complex" else 1)
        rate = max([rate_of(x, machine) for x in multiplies]) * machine.multiprocessors
        yield Bound(_MARGIN * max(least, machine.launch + work / rate) + _LEAST_GAIN)
    found: dict[tuple[Multiply, MediumTile], str] = {}
    for multiply, sides in itertools.product(multiplies, TILE_SIDES[: 1 if p.reduces else None]):
        if context.wants(name := "{} {}x{}".format(multiply, *sides)):
            tile = tile_for(p.shape, sides, p.epilogue.math, multiply)
            found.setdefault((multiply, tile), name)
    for (multiply, tile), name in found.items():
        step = Medium(p.shape, p.views, p.epilogue, multiply, tile)
        if step.shared_bytes <= machine.shared_memory - 1024:
            cost, build, *_ = one_step(step, machine)
            yield Proposal(_MARGIN * cost + _LEAST_GAIN, build, why, name)


STRATEGY = Strategy("medium", propose, reduces="parts", is_for_gpus=True)
