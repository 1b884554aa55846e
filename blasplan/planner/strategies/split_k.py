"""`split_k`: cut a long K into parts that run side by side as a batch, then add them up.

cuBLASLt splits K for a single matrix only, so a batch with few output tiles leaves most
multiprocessors idle. The parts stay in the compute type, and are added in a fixed order.
"""

import math
import re
from functools import partial

from ...core.dtypes import F32
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import CHUNK_BYTES
from ...core.views import K, M, N, ceil_div, scratch_view, with_entry
from ...kernels import passes
from ...kernels.gemm.panels import may_mirror
from ...kernels.gemm.split import strategy as split
from ...products.copies import is_aligned
from ...products.product import Product
from ...products.proposal import Bound, Context, Offers, Strategy, least_time
from ...products.rewriting import Rewrite, for_speed, least_for_speed
from ...steps.cublaslt import rates_for, uses_tensor_cores
from ...steps.machine import Machine

_MIN_PART = 256  # shorter parts spend more on their partial sums than they save
_TILE, _PARTIAL = 128, 100  # a tile's side, and the K that takes as long as its partial sum


def _split(p: Product, parts: int) -> Rewrite:
    """`parts` equal runs of K, each aligned as K's start is, and a short one for what is left."""
    *batch, m, n, k = p.shape
    unit = 128 // p.inputs[0].bits
    length = k // parts - k // parts % unit or k // parts
    rest = k - parts * length
    terms = parts + (rest > 0)
    shape = (*batch, m, n, terms)
    partials = scratch_view("partial products", p.accumulator, shape, [*range(len(batch)), K, M, N])
    each, result = partials.strides[K], partials.restride(with_entry(partials.strides, K, 0))
    bare = p.bare(result)

    views = {}
    for role, view in bare.take(K, 0, length).views.items():
        step = each if role == "out" else p.views[role].strides[K] * length
        views[role] = view.restride((*view.strides[:M], step * (parts > 1), *view.strides[M:]))
    cores = [bare.over((*batch, parts, m, n, length), views).coalesced()]
    if rest:
        tail = bare.take(K, parts * length, rest)
        out = result._replace(offset=each * parts)
        cores.append(tail.over(tail.shape, {**tail.views, "out": out}))
    return Rewrite([], cores, [passes.finishing(p, partials, terms)])


def _ideal_parts(p: Product, machine: Machine) -> int:
    """Enough parts that the walk along K hides behind the time to read the operands."""
    *_, m, n, k = p.shape
    dtype = p.inputs[0]
    tiles = p.batch * ceil_div(m, 64) * ceil_div(n, 64)
    reading = dtype.nbytes(p.batch * (m + n) * k) / machine.bandwidth
    serial = k * rates_for(dtype, p.compute, machine)["latency"]
    if p.batch == 1 or tiles > 2 * machine.multiprocessors or serial < max(reading, 6):
        return 1
    parts = min(serial / max(0.3 * reading, 2), k / _MIN_PART, 8 * machine.multiprocessors / tiles)
    return 1 << round(math.log2(max(parts, 1)))


def _parts_for_waves(p: Product, machine: Machine) -> int:
    """With which the tiles of our own kernels for 32 bits and more fill their waves."""
    (*_, m, n, k), count = p.shape, machine.multiprocessors
    is_gram = may_mirror(p) and p.inputs[0].bits >= 32
    down, across = ceil_div(m, _TILE), ceil_div(n, _TILE) + is_gram
    tiles = p.batch * down * across * (1 + (p.inputs[0].kind == "complex")) // (1 + is_gram)
    if not (is_gram or split.may_gain(p)) or tiles > 4 * count or k < 2 * _MIN_PART:
        return 1

    def time(parts: int) -> float:
        """In indices of K. Adding the parts takes a launch, and an odd end a call of cuBLASLt."""
        rest = _MIN_PART * (1 + 2 * bool(k % (16 * parts)))
        return ceil_div(tiles * parts, count) * (k / parts + _PARTIAL) + rest * (parts > 1)

    # In chunks the tiles would be others, and no triangle. An odd end takes one part more.
    fitting = CHUNK_BYTES // p.accumulator.nbytes(p.batch * m * n) - 1
    most = max(min(k // _MIN_PART, max(8, count // tiles), fitting), 1)
    return min({*range(1, min(most, 8) + 1), most, 1 << most.bit_length() - 1}, key=time)


def _dividing(k: int, parts: int) -> int:
    """A count near `parts` that cuts K evenly, which saves a call, or else `parts` itself."""
    near = sorted(range(parts - parts // 4, parts + parts // 2 + 1), key=lambda n: abs(n - parts))
    return next((count for count in near if k % (count * 16) == 0), parts)


def _counts(p: Product, context: Context) -> list[int]:
    k = p.shape[K]
    if context.variant is not None:
        named = re.fullmatch(r"(\d+) parts", context.variant)
        return [int(named[1])] if named and 0 < int(named[1]) <= k else []
    ideal = _ideal_parts(p, context.machine) if k >= 2 * _MIN_PART else 1
    counts = [ideal] if ideal > 1 else []
    if ideal > 2 and p.inputs[0] is F32 and context.machine.has("fp64_mma"):
        counts.append(ideal // 2)  # the medium kernel walks along K faster than cuBLASLt does
    if context.pinned:
        counts = [n for n in dict.fromkeys((max(ideal, 2), ideal // 2, ideal * 2, 4)) if 1 < n <= k]
    elif not counts and k > 4 * _MIN_PART and k % 8 and uses_tensor_cores(p.inputs[0], p.compute):
        # One part only cuts off the odd end, so that aligned operands need no padding. Others get
        # kernels that are several times slower along K, which may be worth splitting after all.
        aligned = is_aligned(p.views["a"]) and is_aligned(p.views["b"])
        counts = [1] if aligned or p.batch == 1 or k < 32 * _MIN_PART else [1, 4]
    counts = [_dividing(k, count) for count in counts]
    if not context.pinned and (parts := _parts_for_waves(p, context.machine)) > 1:
        counts.append(parts)
    return list(dict.fromkeys(counts))


def propose(p: Product, context: Context) -> Offers:
    k = p.shape[K]
    if not (counts := _counts(p, context)):
        raise UnsupportedError(Refusal.SHAPE, "K is short, or there are tiles enough without it")
    if least := least_time(p, context.machine):
        yield Bound(least_for_speed(least, context.machine))
    for parts in counts:
        yield for_speed(p, partial(_split, parts=parts), context)._replace(
            why=f"K={k} is long for so few output tiles, so it runs in {parts} parts"
            if parts > 1
            else f"K={k} is aligned once its odd end is cut off",
            variant=f"{parts} parts",
        )


STRATEGY = Strategy("split_k", propose, is_for_gpus=True)
