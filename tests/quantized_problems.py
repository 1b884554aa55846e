"""Random quantized operands and products, decoded in float64 without blasplan's kernels."""

import contextlib
import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import blasplan as bp
from blasplan import schemes as s
from blasplan.engines.host import HostEngine
from blasplan.steps.machine import Machine

from . import problems
from . import reference as ref
from .backends import np_dtype
from .layouts import POISON, Placed, dense_strides, place
from .problems import E4M3, E5M2, WRAPPERS, RandomProblem, _extent, _some_ones, oriented

E8M0 = "float8_e8m0fnu"
STRATEGIES = ["block_scaled", "scaled", "blockwise", "tiled", "dequantize", "quantize"]
STRATEGIES += problems.STRATEGIES

NAMED = {name: getattr(s, name) for name in s.__all__}
SCHEMES = NAMED | {
    **{f"{name}-e5m2": replace(x, value=E5M2) for name, x in NAMED.items() if x.value == E4M3},
    **{f"{n}-words": replace(NAMED[n], store="words") for n in ("MXFP4", "Q4_0", "Q8_0", "MXFP8")},
    "INT8_ROW-words": replace(s.INT8_ROW, store="words"),
    "Q4_0-bytes": replace(s.Q4_0, store="bytes"),
    "MXFP4-halves": replace(s.MXFP4, store="halves"),
    "FP8_ROW-bfloat16": replace(s.FP8_ROW, scale="bfloat16"),
    "FP8_ROW-global": replace(s.FP8_ROW, scale="float16", global_scale="float32"),
    "FP8-columns": replace(s.FP8_ROW, block=(None, 1)),
    "INT8-16x8": replace(s.INT8_ROW, block=(16, 8), partial=True),
}

# Operands from one family can meet on the tensor cores. A dtype is a plain operand.
_FAMILIES = {
    "block_scaled": [
        [s.FP8_1x128, s.FP8_128x128, SCHEMES["FP8_1x128-e5m2"], s.FP8_ROW, s.FP8_TENSOR, E4M3],
        [s.FP8_1x128, SCHEMES["FP8_ROW-bfloat16"], SCHEMES["FP8_ROW-global"], s.FP8_MATRIX],
        ["int8", s.INT8_ROW, SCHEMES["INT8_ROW-words"], replace(s.FP8_1x128, value="int8")],
    ],
    "scaled": [
        [E4M3, *(x for x in SCHEMES.values() if x.value != "int8" and None in (x.block or [None]))],
        [s.FP8_TENSOR, s.FP8_MATRIX, s.FP8_ROW],
        ["int8", s.INT8_ROW, s.INT8_ROW, SCHEMES["INT8_ROW-words"]],
    ],
    "blockwise": [
        [s.FP8_1x128, s.FP8_128x128],
        [s.FP8_1x128, s.FP8_128x128, SCHEMES["FP8_1x128-e5m2"], s.FP8_ROW, s.FP8_TENSOR],
        [s.MXFP8, s.MXFP8, s.MXFP4, SCHEMES["MXFP8-e5m2"]],
        [s.NVFP4],
    ],
    "dequantize": [[*SCHEMES.values(), *["float16", "bfloat16", "float32", "int8", E4M3] * 2]],
}
_STAND_INS = {E8M0: "uint8", "uint32": "int32"}


def each(table):
    return [pytest.param(value, id=name) for name, value in table.items()]


def whole(scheme, shape):
    """The smallest shape that `scheme` can store and that is no smaller than `shape`."""
    if isinstance(scheme, str):
        return tuple(shape)
    rows, columns = (not scheme.partial and scheme.block) or (1, 1)
    units = [1] * len(shape) + [rows or 1, np.lcm(columns or 1, scheme.packing)]
    return tuple(int(n + -n % unit) for n, unit in zip(shape, units[-len(shape) :], strict=True))


def value_range(scheme):
    if scheme.value.startswith("int"):
        return {"int8": (-127, 127), "int4": (-8, 7)}[scheme.value]
    top = float(ml_dtypes.finfo(np_dtype(scheme.value)).max)
    return -top, top


def decode(scheme, values):
    """The numbers that an array of values holds, before they are scaled."""
    raw = np.ascontiguousarray(values).view(np.uint8)
    if scheme.value in (E4M3, E5M2, "int8"):
        return ref.wide(raw.view(np_dtype(scheme.value)))
    run = 16 if scheme.store == "halves" else 1
    runs = raw.reshape(*raw.shape[:-1], raw.shape[-1] // run, run)
    codes = np.concatenate([runs & 15, runs >> 4], -1).reshape(*raw.shape[:-1], 2 * raw.shape[-1])
    if scheme.value == "int4":
        return codes - 8.0
    return np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)


def _block_of(scheme, shape):
    """Indices that take a grid of scales to the elements of `shape`."""
    return np.ix_(*map(np.floor_divide, map(np.arange, shape), scheme.block_dims(shape)))


def spread(scheme, grid, shape):
    """Each element's entry in a grid of scales."""
    return grid[_block_of(scheme, shape)] if grid.ndim else np.broadcast_to(grid, shape)


def _peaks(scheme, x):
    """The largest magnitude in each block."""
    if scheme.block is None:
        return np.abs(x).max(initial=0)
    peaks = np.zeros(scheme.scales_shape(x.shape))
    np.maximum.at(peaks, _block_of(scheme, x.shape), np.abs(x))
    return peaks


def assert_quantized(scheme, x, error, values, scales, overall=1.0):
    """The arrays must be the quantized form of something within `error` of `x`."""
    low, high = value_range(scheme)
    error = error + 2.0**-21 * np.abs(x)  # the arithmetic is in float32
    peaks, slack = _peaks(scheme, x), _peaks(scheme, error)
    scales = scales.view(np_dtype(scheme.scale)).reshape(np.shape(peaks))
    if scheme.global_scale:
        span = -low * float(ml_dtypes.finfo(scales.dtype).max)
        peak, bound = np.max(peaks, initial=0) / span, np.max(slack, initial=0) / span
        ref.assert_within(overall, peak, bound, "global_scale")
    overall = float(overall)
    if scheme.scale == E8M0:  # the peak lands in the top binade of the values
        floor = ref.wide(scales) * 2 ** np.floor(np.log2(high))
        assert np.all((floor <= peaks + slack) | (ref.wide(scales) == 2.0**-127)), "large scales"
        assert np.all(2 * floor > peaks - slack), "small scales"
    else:
        span = -low * (overall or 1)
        found = np.abs(scales) if scheme.value == "int4" else scales
        ref.assert_within(np.asarray(found), peaks / span, slack / span, "scales")
    unit = spread(scheme, ref.wide(scales), x.shape) * overall
    inverse = np.divide(1, unit, out=np.zeros(x.shape), where=unit != 0)
    expected, error = np.clip(x * inverse, low, high), error * np.abs(inverse)
    if scheme.value.startswith("int"):
        step = 0.5
    else:
        info, size = ml_dtypes.finfo(np_dtype(scheme.value)), np.abs(expected) + error
        step = float(info.eps) / 2 * np.maximum(size, float(info.smallest_normal))
    ref.assert_within(decode(scheme, values), expected, error + step, "values")


class RandomQuantized:
    """Random values and scales as the operand `array`, which stands for the float64 `numbers`."""

    def __init__(self, draw, lib, scheme, shape, dtype="float32", *, tidy=1.0, written=False):
        self.draw, self.lib, self.scheme, self.tidy, self.written = draw, lib, scheme, tidy, written
        self.rng = np.random.default_rng(draw.randrange(2**32))
        overall = draw.uniform(0.01, 0.02) if scheme.global_scale else 1
        self.parts = {
            "values": self._place(self._values(scheme.values_shape(shape)), values=True),
            "scales": self._place(self._scales(scheme.scales_shape(shape), overall)),
        }
        if scheme.global_scale:
            self.parts["global_scale"] = self._place(np.array(overall, np.float32))
        arrays = {name: part.array for name, part in self.parts.items()}
        self.array = bp.Quantized(**arrays, scheme=scheme, dtype=dtype)
        values, scales, *overall = (part.values for part in self.parts.values())
        units = spread(scheme, ref.wide(scales.view(np_dtype(scheme.scale))), shape)
        self.numbers = decode(scheme, values) * units * np.prod(ref.wide(overall))

    def _values(self, shape):
        scheme, dtype = self.scheme, np_dtype(self.scheme.values_dtype)
        shape = (*shape[:-1], shape[-1] * dtype.itemsize)
        if scheme.value not in (E4M3, E5M2):
            return self.rng.integers(0, 256, shape, np.uint8).view(dtype)
        sizes = self.rng.uniform(1 / 256, 1, shape) * self.rng.choice(value_range(scheme), shape)
        return sizes.astype(np_dtype(scheme.value)).view(dtype)

    def _scales(self, shape, overall):
        """Each differs from its neighbours, and brings its block's values to about 1."""
        scales = 2 ** self.rng.uniform(-3, 1, shape) / value_range(self.scheme)[1] / overall
        return np.asarray(scales).astype(np_dtype(self.scheme.scale))

    def _place(self, data, values=False):
        if self.written:
            data = np.full((*data.shape, data.itemsize), POISON, np.uint8).view(data.dtype)[..., 0]
        if data.dtype.name in _STAND_INS and self.draw.random() > self.tidy:
            data = data.view(_STAND_INS[data.dtype.name])
        if self.draw.random() < self.tidy:
            return Placed(self.lib, data, dense_strides(data.shape))
        while True:
            placed = place(self.draw, self.lib, data, written=self.written, tidy=0)
            *_, down, across = 1, 1, *placed._layout[3]
            # Equal terms all along K would make the errors of the tensor cores add up.
            if not values or (down and (across == 1 or (across and self.scheme.packing == 1))):
                return placed

    def assert_holds(self, x, error):
        assert_quantized(self.scheme, x, error, *(part.read() for part in self.parts.values()))


def is_dequantized(plan):
    """In scratch, or in registers."""
    return any(strategy in ("dequantize", "tiled") for strategy, _ in plan.route)


def sums_integers(plan):
    return any(step.kind == "gemm" and step.compute == "i32" for step in plan.steps)


def term_error(lib, plan, dtypes):
    """The error of one term on the route that `plan` takes, for operands of these dtypes."""
    floats = {dtype for dtype in dtypes if np_dtype(dtype).itemsize > 1}
    if is_dequantized(plan):  # each operand is rounded to the common type
        common = floats.pop() if len(floats) == 1 else "float32"
        return 1.01 * float(ml_dtypes.finfo(np_dtype(common)).eps) + 2 * ref.TERM_ERROR["f32"]
    return ref.TERM_ERROR["fp8" if lib.on_gpu and not sums_integers(plan) else "f32"]


@contextlib.contextmanager
def planning_for(capability):
    """Have the host engine choose the steps that a GPU of this compute capability would."""
    host, HostEngine.machine = HostEngine.machine, Machine(True, capability)
    bp.cache_clear()
    try:
        yield
    finally:
        HostEngine.machine = host
        bp.cache_clear()


class Linear:
    """Random `x @ w.T`, of these shapes. Each kind is a scheme, or the dtype of a plain array."""

    def __init__(self, lib, kinds, x_shape, w_shape, dtype="bfloat16", seed=0):
        self.lib, draw, rng = lib, random.Random(seed), np.random.default_rng(seed)
        self.dtypes = [kind if isinstance(kind, str) else dtype for kind in kinds]
        made = []
        for kind, shape in zip(kinds, (x_shape, w_shape), strict=True):
            if isinstance(kind, str):
                values = ref.random(rng, shape, kind)
                made.append((lib.array(values), ref.wide(values)))
            else:
                quantized = RandomQuantized(draw, lib, kind, shape, dtype)
                made.append((quantized.array, quantized.numbers))
        (self.a, self.left), (self.b, self.right) = made
        if len(w_shape) > 1:
            self.b, self.right = bp.batched_transpose(self.b), self.right.swapaxes(-1, -2)
        self.product = self.left @ self.right

    def error(self, plan):
        return term_error(self.lib, plan, self.dtypes) * (np.abs(self.left) @ np.abs(self.right))

    def check(self, plan=None, **options):
        """Check a float32 result, from `plan` or else both planned and planless."""
        outs = [self.lib.poisoned(self.product.shape, "float32") for _ in range(1 if plan else 2)]
        if plan is None:
            plan = bp.plan_matmul(self.a, self.b, out=outs[0], **options)
            bp.matmul(self.a, self.b, out=outs[1], **options)
        plan(self.a, self.b, out=outs[0])
        for out in outs:
            ref.assert_within(self.lib.host(out), self.product, self.error(plan))
        return plan


class RandomQuantizedProblem(RandomProblem):
    """A `RandomProblem` in which a, b or both are quantized, and at times `out` too."""

    def __init__(self, draw, lib, strategy=None):
        self.draw, self.lib = draw, lib
        self.rng = np.random.default_rng(draw.randrange(2**32))
        self.arguments, self.inputs, self.outputs = {"strategy": strategy}, {}, {}
        self.tidy = draw.choice([0.2, 0.7, 1.0] if strategy != "direct" else [1.0])
        route = "scaled" if strategy == "direct" else strategy
        family = draw.choice(_FAMILIES.get(route) or draw.choice([*_FAMILIES.values()]))
        self.kinds = [E4M3] * 2
        while all(isinstance(kind, str) for kind in self.kinds):
            self.kinds = [draw.choice(family), draw.choice(family)]
        logical = draw.choice(["bfloat16", "bfloat16", "float16", "float32"])
        if strategy == "tiled":  # mostly the weights come second
            self.kinds = [logical, draw.choice([*SCHEMES.values(), "int8", E4M3, E5M2])]
            self.kinds = self.kinds[:: draw.choice([1, 1, 1, -1])]
        self.types = [kind if isinstance(kind, str) else logical for kind in self.kinds]
        self.types.append(draw.choice([logical, logical, logical, "float32", E4M3]))
        self._operands(strategy)
        self.out = None
        if min(self.left.ndim, self.right.ndim) > 1 and (
            strategy == "quantize" or draw.random() < 0.12
        ):
            self._quantized_out(logical)
        else:
            self._epilogue()
        for name, kind in zip(("a_sum", "b_sum"), self.kinds, strict=True):
            if not isinstance(kind, str) and self.outputs.pop(name, None):
                del self.arguments[name]
        if draw.random() < 0.2:
            self.arguments["fast_accum"] = True
        if draw.random() < 0.15:
            self.arguments["max_workspace"] = draw.choice([1 << 14, 1 << 16, 1 << 18])

    def __repr__(self):
        return f"{' @ '.join(map(str, self.kinds))} {self.types} {super().__repr__()}"

    def _operands(self, strategy):
        draw = self.draw
        styles = {"small": ["tiny"], "direct": ["aligned"], "block_scaled": ["aligned"]}
        style = draw.choice(styles.get(strategy, ["aligned", "tiny", "any", "any"]))
        size = {axis: _extent(draw, style) for axis in "mnk"}
        if strategy == "split_k" or (style != "tiny" and draw.random() < 0.3):
            size["k"] = draw.choice([128, 256, 300, 384, 521, 640])
        rank = draw.choice([0, 1, 1, 2] if strategy != "direct" else [0, 0, 1])
        batch = [draw.choice([1, 2, 3]) for _ in range(rank + (strategy == "fold"))]
        # Mostly the blocks run along K, as they do in a checkpoint.
        self.flags = [draw.choice("NNNNNNRT"), draw.choice("TTTTTCNN")]
        axes = [
            x[::-1] if flag in "TC" else x for x, flag in zip(("mk", "kn"), self.flags, strict=True)
        ]
        if draw.random() < 0.12:
            vector = draw.randrange(2)
            self.flags[vector], axes[vector] = "N", "k"
        for kind, own in zip(self.kinds, axes, strict=True):
            size.update(zip(own, whole(kind, [size[axis] for axis in own]), strict=True))
        numbers = []
        for name, kind, dtype, flag, own in zip(
            "ab", self.kinds, self.types, self.flags, axes, strict=False
        ):
            shape = (*_some_ones(draw, batch) * (len(own) > 1), *(size[axis] for axis in own))
            if isinstance(kind, str):
                values, array = self._input(name, shape, dtype), self.arguments.pop(name)
            else:
                x = RandomQuantized(draw, self.lib, kind, shape, dtype, tidy=self.tidy)
                self.inputs |= {f"{name}.{role}": part for role, part in x.parts.items()}
                values, array = x.numbers, x.array
            numbers.append(oriented(values, flag))
            setattr(self, name, WRAPPERS[flag](array))
        self.left, self.right = numbers
        self.product = self.left @ self.right

    def _quantized_out(self, dtype):
        draw, shape = self.draw, self.product.shape
        fitting = [scheme for scheme in SCHEMES.values() if whole(scheme, shape) == shape]
        native = self.arguments["strategy"] == "blockwise" and s.MXFP8 in fitting
        scheme = s.MXFP8 if native else draw.choice(fitting)
        self.out = RandomQuantized(
            draw, self.lib, scheme, shape, dtype, tidy=self.tidy, written=True
        )
        self.arguments["out"] = self.out.array
        self.outputs |= {f"out.{role}": part for role, part in self.out.parts.items()}
        self.alpha = self._scalar("alpha", [0.5, -1.25]) if draw.random() < 0.3 else 1
        self.bias = self._input("bias", shape[-1:], dtype) if draw.random() < 0.3 else 0
        self.activation = self.arguments["activation"] = draw.choice([None, None, "relu", "silu"])

    def call_arguments(self):
        return {name: x for name, x in super().call_arguments().items() if name != "fast_accum"}

    def _term_error(self):
        return term_error(self.lib, self.plan, self.types[:2])

    def check(self, result, plan):
        if self.out is None:
            return super().check(result, plan)
        assert result is self.out.array
        for placed in self.inputs.values():
            placed.assert_untouched()
        y = self.alpha * self.product + self.bias
        size = abs(self.alpha) * (np.abs(self.left) @ np.abs(self.right)) + np.abs(self.bias)
        y = ref.ACTIVATIONS[self.activation](y) if self.activation else y
        return self.out.assert_holds(y, 1.2 * self._term_error() * size)


def run(problem, plan=None):
    """Do a problem, and check it. Returns the strategy, or None if a limit ruled it out."""
    with contextlib.suppress(bp.UnsupportedError):  # which `problems.run` meets again, and judges
        problem.plan = plan or bp.plan_matmul(problem.a, problem.b, **problem.arguments)
    return problems.run(problem, plan)
