"""Random weights in every packed format, decoded without blasplan, and products with them."""

import contextlib
import random
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import blasplan as bp
from blasplan.kernels.gemm.mixed_input.tiles import TILES
from blasplan.operands.formats import LEVELS
from blasplan.plan.cache import problem_of
from blasplan.plan.compiled import compile_problem
from blasplan.planner.planning import Choice
from blasplan.runtime import _call
from blasplan.steps.machine import Machine

from . import reference as ref
from .layouts import Maker, Placed, dense_strides
from .problems import E4M3, E5M2
from .quantized_problems import NAMED, RandomQuantized, spread
from .ragged_problems import ragged_product

# Each type's values in a block, and the bytes at which it has a float16.
GGUF = {
    "Q4_1": (32, [0, 2]),
    "Q5_0": (32, [0]),
    "Q5_1": (32, [0, 2]),
    "Q2_K": (256, [80, 82]),
    "Q3_K": (256, [108]),
    "Q4_K": (256, [0, 2]),
    "Q5_K": (256, [0, 2]),
    "Q6_K": (256, [208]),
    "IQ4_NL": (32, [0]),
    "IQ4_XS": (256, [0]),
}
# As checkpoints are loaded: the scheme, and the type of the zero points.
GROUPED = {
    "uint4": (bp.QuantScheme("uint4", (1, 128), "float16", store="runs", partial=True), "uint8"),
    "uint4-8": (bp.QuantScheme("uint4", (1, 8), "float32", store="bytes"), "float32"),
    "int4": (bp.QuantScheme("int4", (1, 96), "bfloat16", store="runs", partial=True), None),
    "uint8": (bp.QuantScheme("uint8", (1, 64), "bfloat16", partial=True), "uint8"),
    "int8": (bp.QuantScheme("int8", (1, None), "float32"), "int8"),
    "nf4": (bp.QuantScheme("nf4", (1, 32), "float32", store="runs"), None),
}
BARE = [E4M3, E5M2, "int8-bare"]
FORMATS = [*NAMED, *GGUF, *GROUPED, *BARE]


def least_k(name, k):
    """The first K from `k` on that the format can store."""
    is_free = name in BARE or name[:3] in ("FP8", "INT") or name in ("uint8", "int8")
    unit = GGUF[name][0] if name in GGUF else 1 if is_free else 32
    return k + -k % unit


class Weights:
    """The operand `array`, which stands for the float64 `numbers`. Guard bytes surround its parts.

    `shift` moves the values off their alignment, and "gaps" leaves them in a file's own blocks.
    """

    def __init__(self, lib, name, shape, dtype, shift=0, seed=0):
        self.lib, self.shift, self.rng = lib, shift, np.random.default_rng(seed)
        self.name, self.has_offsets = name, False
        if name in BARE:
            values = ref.random(self.rng, shape, name.removesuffix("-bare"))
            self.array, self.numbers = self._placed(values), ref.wide(values)
            return
        make = self._gguf if name in GGUF else self._grouped if name in GROUPED else self._named
        values, scales, scheme, extra = make(name, shape)
        extra = {role: lib.array(x) for role, x in extra.items()}
        scales = Placed(lib, scales, dense_strides(scales.shape)).array
        self.array = bp.Quantized(self._placed(values), scales, scheme, dtype=dtype, **extra)

    def _placed(self, values):
        if self.shift == "gaps":
            pads = [0] * (values.ndim - 1) + [2]
            return Placed(self.lib, values, dense_strides(values.shape, pads=pads), 2).array
        return Placed(self.lib, values, dense_strides(values.shape), self.shift).array

    def _named(self, name, shape):
        x = RandomQuantized(random.Random(self.rng.random()), self.lib, NAMED[name], shape)
        self.numbers = x.numbers
        parts = {role: part.values for role, part in x.parts.items()}
        return parts.pop("values"), parts.pop("scales"), x.scheme, parts

    def _gguf(self, name, shape):
        gguf = pytest.importorskip("gguf")
        from blasplan_gguf.blocks import SCHEMES, parted

        kind, (width, halves) = gguf.GGMLQuantizationType[name], GGUF[name]
        grid = (*shape[:-1], shape[-1] // width)
        blocks = self.rng.integers(0, 256, (*grid, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        for byte in halves:
            sizes = self.rng.uniform(0.25, 1, grid) * self.rng.choice([-1, 1], grid)
            blocks.view(np.float16)[..., byte // 2] = sizes / width
        raw = blocks.reshape(*shape[:-1], -1)
        self.numbers, self.has_offsets = ref.wide(gguf.dequantize(raw, kind)), len(halves) > 1
        return *parted(raw, kind), SCHEMES[kind], {}

    def _grouped(self, name, shape):
        scheme, zero_type = GROUPED[name]
        bits, grid = scheme.value_type.bits, scheme.scales_shape(shape)
        low = -(1 << bits - 1) * scheme.value.startswith("int")
        codes = self.rng.integers(0, 1 << bits, shape)
        values = np.array(LEVELS[scheme.value_type])[codes] if name == "nf4" else codes + low
        if bits == 4:
            run = 16 if scheme.store == "runs" else 1
            halves = codes.reshape(*shape[:-1], -1, 2, run)
            stored = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(*shape[:-1], -1)
        else:
            stored = values
        scales = (self.rng.uniform(0.25, 1, grid) / np.abs(values).max()).astype(scheme.scale)
        extra = {}
        if zero_type:
            zeros = self.rng.uniform(low, low + (1 << bits) - 1, grid).astype(zero_type)
            values, extra = values - spread(scheme, ref.wide(zeros), shape), {"zero_points": zeros}
        self.numbers = values * spread(scheme, ref.wide(scales), shape)
        self.has_offsets = zero_type == "float32"
        return stored.astype(scheme.values_dtype), scales, scheme, extra

    def term_error(self, dtype):
        """The scale and the weight are each rounded. So are NF4's levels, and remainders."""
        roundings = 0 if dtype == "float32" else 4 if self.has_offsets else 2 + (self.name == "nf4")
        return 1.01 * roundings * float(ml_dtypes.finfo(dtype).eps) / 2 + 2 * ref.TERM_ERROR["f32"]


def plan_of(a, b, variant=None, strategy="tiled", **arguments):
    """The plan of one of our tensor-core kernels, with this very tile if one is named."""
    call = _call.read(a, b, arguments | {"strategy": strategy})
    compiled = compile_problem(problem_of(call), Choice(strategy, variant))
    return bp.Plan(compiled, call.has_out, call.scalars, call.traced)


def check(lib, w, x, variant=None):
    """`x @ w.T`, into poisoned float32. Returns the plan."""
    a = Placed(lib, x, dense_strides(x.shape))
    right = w.numbers.swapaxes(-1, -2)
    expected = ref.wide(x) @ right
    out = Maker(lib).poisoned(expected.shape, "float32")
    plan = plan_of(a.array, bp.batched_transpose(w.array), variant, out=out.array)
    plan(a.array, bp.batched_transpose(w.array), out=out.array)
    error = w.term_error(x.dtype.name) * (np.abs(ref.wide(x)) @ np.abs(right))
    ref.assert_within(out.read(), expected, error)
    return plan


def check_gate(lib, w, x, variant=None, ends=None):
    """`x @ w.T` plus a bias, gated by ReLU and kept in `aux`. Returns the plan."""
    new, right = Maker(lib), w.numbers.swapaxes(-1, -2)
    (m, _), n = x.shape, right.shape[-1]
    multiply = np.matmul if ends is None else lambda a, b: ragged_product("M", a, b, ends)
    bias, a = new.random((n,), "float32"), Placed(lib, x, dense_strides(x.shape))
    owned = np.arange(m)[:, None] < (ends or [m])[-1]
    z = multiply(ref.wide(x), right) + bias.values * owned
    error = w.term_error(x.dtype.name) * (multiply(abs(ref.wide(x)), abs(right)) + abs(bias.values))
    out, aux = new.poisoned((m, n // 2), "float32"), new.poisoned((m, n), "float32")
    given = {"bias": bias.array, "out": out.array, "aux": aux.array}
    given |= {"offsets": lib.array(ends, "int32")} if ends else {}
    b = bp.batched_transpose(w.array)
    plan = plan_of(a.array, b, variant, activation="relu", gated=True, **given)
    plan(a.array, b, **given)
    ref.assert_within(aux.read(), z, error)
    gate, up = np.split(ref.wide(aux.read()), 2, -1)
    ref.assert_within(out.read(), np.maximum(gate, 0) * up, 0)
    return plan


def as_before_hopper():
    """Have the planner do without TMA, clusters and wgmma."""
    has, lacking = Machine.has, ("tma", "clusters", "wgmma")
    return mock.patch.object(Machine, "has", lambda self, x: x not in lacking and has(self, x))


# Each tile alone on K and in a cluster; and loaded by threads, as other GPUs do.
EDGES = [
    (tile, parts, is_hopper)
    for number, tile in enumerate(TILES)
    for parts, is_hopper in ((1, True), ((2, 4, 8)[number % 3], True), (1, False))
    if is_hopper or tile.instruction != "wgmma"
]


def check_edges(lib, number, gated=False):
    """No extent is a whole number of tiles. The formats and the layouts take turns."""
    (tile, parts, is_hopper), name = EDGES[number], FORMATS[number % len(FORMATS)]
    dtype = "float32" if tile.instruction == "fma" else ("bfloat16", "float16")[number % 2]
    m, n, k = 2 * tile.m - 3, 2 * tile.n + 5, least_k(name, 2900 if number % 2 else 2688)
    m -= tile.m // 64 * 16  # so that the first of two tall tiles is short as well
    n += gated * (1 + 2 * (number % 4))  # halves at every alignment
    w = Weights(lib, name, (n, k), dtype, shift=(0, 0, 4, 0, 1)[number % 5], seed=number)
    variant = f"{tile.instruction} {tile.m}x{tile.n}/{parts}"
    with contextlib.nullcontext() if is_hopper else as_before_hopper():
        plan = (check_gate if gated else check)(lib, w, ref.random(w.rng, (m, k), dtype), variant)
    assert plan.route == [("tiled", variant)]


# A tile of each kind, with a format.
KINDS = [
    ("mma 8x128", "Q4_0"),
    ("mma 32x64", "Q6_K"),
    ("wgmma 32x128", "FP8_128x128"),
    ("wgmma 48x128", "Q4_0"),
    ("wgmma 64x128", "uint4"),
    ("wgmma 96x128", "Q4_K"),
    ("wgmma 128x128", "MXFP4"),
    ("wgmma 192x128", "FP8_ROW"),
    ("wgmma 256x128", "Q4_0"),
    ("fma 8x64", "Q8_0"),
]
TALL = "wgmma 192x128", "wgmma 256x128"  # which gather no rows


def check_gathered(lib, tile, name, ends=None, gated=False, dtype="bfloat16"):
    """Rows that lie apart and repeat. On a GPU, some indices name no row. Returns the plan."""
    new, dtype = Maker(lib), "float32" if "fma" in tile else dtype
    k, rows = least_k(name, 648), (ends or [300])[-1] + 9
    w = Weights(lib, name, (*[len(ends or ())] * bool(ends), 304, k), dtype)
    x, index = new.random((50, k), dtype, (k + 8, 1)), new.rng.integers(50, size=rows)
    if lib.on_gpu:
        index[::7] = np.resize([-1, 50, 2**31 - 1, -(2**31), 2**32 + 1], index[::7].shape)
    index = index.astype("int64" if gated else "int32")
    left = ref.wide(x.values)[index % 50] * ((index >= 0) & (index < 50))[:, None]
    multiply = np.matmul if ends is None else lambda a, b: ragged_product("M", a, b, ends)
    right, b = w.numbers.swapaxes(-1, -2), bp.batched_transpose(w.array)
    z, error = multiply(left, right), w.term_error(dtype) * multiply(abs(left), abs(right))
    out, aux = new.poisoned((rows, 304 >> gated), dtype), new.poisoned(z.shape, "float32")
    given = {"a_index": new.of(index).array, "out": out.array}
    given |= {"offsets": lib.array(ends, "int32")} if ends else {}
    options = {"activation": "relu", "gated": True} if gated else {}
    given |= {"aux": aux.array} if gated else {}
    plan = plan_of(x.array, b, tile, **given, **options)
    plan(x.array, b, **given)
    if gated:
        ref.assert_within(aux.read(), z, error)
        gate, up = np.split(ref.wide(aux.read()), 2, -1)
        z, error = np.maximum(gate, 0) * up, 0
    ref.assert_within(out.read(), z, error)
    assert plan.route == [("tiled", tile)]
    return plan
