"""Random ragged, gathered, gated and batch-invariant problems, each able to check its result."""

import itertools

import numpy as np

from blasplan import schemes as s

from . import quantized_problems
from . import reference as ref
from .backends import np_dtype
from .layouts import Placed, dense_strides, place
from .problems import E4M3, TYPES, WRAPPERS, RandomProblem, _extent, _some_ones, oriented
from .quantized_problems import SCHEMES, RandomQuantized, term_error, whole

STRATEGIES = ["ordered", "dense", "gate", "gather", "dequantize", "quantize", "grouped_split_k"]
FORMS = "M", "N", "K"  # the axis along which the groups lie
FEATURES = "gathered", "gated", "invariant", "packed", "packed_out"

# What a pinned strategy has to be given.
_NEEDS = {
    "dense": {"types": ("bfloat16",) * 3 + (None,), "packed": False, "packed_out": False},
    "grouped_split_k": {"form": "K", "invariant": False},
    "gate": {"gated": True},
    "gather": {"gathered": True, "form": None, "invariant": False, "packed": False},
    "dequantize": {"packed": True},
    "quantize": {"packed_out": True},
}

run = quantized_problems.run


def random_sizes(draw):
    """The lengths of some groups: often empty or of one row, and at times more than a tile."""
    lengths = draw.choice([[0, 1], [0, 0, 1, 2, 3, 7, 16], [0, 1, 5, 17, 33, 63, 64, 65, 130]])
    return [draw.choice(lengths) for _ in range(draw.choice([1, 2, 3, 5, 8, 31, 32, 33]))]


def clamped(ends, total):
    """The ends as a GPU takes them."""
    return np.maximum.accumulate(np.clip(ends, 0, total))


def ragged_product(form, left, right, ends):
    """By a loop over the groups."""
    parts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    if form == "K":
        products = [left[:, part] @ right[part] for part in parts]
        return np.reshape(products, (len(parts), len(left), right.shape[1]))
    if form == "N":
        return ragged_product("M", right.T, left.swapaxes(1, 2), ends).T
    product = np.zeros((len(left), right.shape[2]), np.result_type(left, right))
    for matrix, part in zip(right, parts, strict=True):
        product[part] = left[part] @ matrix
    return product


class RandomRaggedProblem(RandomProblem):
    """Whatever `fixed` does not say is drawn. It may have:

    - `form`, one of FORMS or None, and each of FEATURES;
    - `types`, a row of TYPES, and `extents`, which are M, N and K ahead of any rounding;
    - `sizes` of the groups, and the length of the `tail` that is in none;
    - `bare`, for no epilogue but the gate, and `corrupt`, for ends and indices that need clamping.
    """

    def __init__(self, draw, lib, strategy=None, **fixed):
        self.draw, self.lib = draw, lib
        self.rng = np.random.default_rng(draw.randrange(2**32))
        self.arguments, self.inputs, self.outputs = {"strategy": strategy}, {}, {}
        self.fixed = fixed = _NEEDS.get(strategy, {}) | fixed
        self.tidy = draw.choice([0.2, 0.7, 1.0])
        self.form = fixed.get("form", draw.choice([*FORMS, "M", None, None]))
        self._features()
        self._operands(strategy)
        self._epilogue()
        if "bare" not in fixed and draw.random() < 0.15:
            self.arguments["max_workspace"] = draw.choice([1 << 14, 1 << 16, 1 << 18])

    def __repr__(self):
        return f"{self.form} {self.ends} {self.schemes} {self.types} {super().__repr__()}"

    def _features(self):
        draw, fixed = self.draw, self.fixed
        chances = zip(FEATURES, (0.4, 0.35, 0.25, 0.2, 0.08), strict=True)
        has = {name: fixed.get(name, draw.random() < chance) for name, chance in chances}
        if "types" in fixed:
            types = fixed["types"]
        elif has["packed"] or has["packed_out"]:
            types = (*[draw.choice(["bfloat16", "float16", "float32"])] * 3, None)
        else:
            is_real = has["gated"] or has["invariant"]
            types = draw.choice([x for x in TYPES if not is_real or "float" in x[2]])
        *self.types, self.arguments["compute"] = types
        is_float = "float" in self.types[2]
        self.is_gathered = has["gathered"] and self.form != "N"
        self.is_gated = self.arguments["gated"] = has["gated"] and is_float
        self.arguments["batch_invariant"] = has["invariant"] and "complex" not in self.types[2]
        self.schemes = dict.fromkeys(("a", "b", "out"))
        if has["packed"]:
            weights = "a" if self.form == "N" else "b"
            for name in draw.choice([weights] * 4 + ["a", "ab"]):
                self.schemes[name] = draw.choice([*SCHEMES.values(), *[s.Q4_0] * 8])
        if has["packed_out"]:
            by_rows = [s.FP8_ROW, s.INT8_ROW, s.FP8_1x128]
            shared = [] if has["invariant"] else [s.FP8_TENSOR, s.FP8_MATRIX, s.FP8_128x128]
            self.schemes["out"] = draw.choice(by_rows + shared)

    def _indices(self, name, values):
        values = np.array(values, self.draw.choice(["int32", "int64"]))
        if self.fixed.get("corrupt"):
            info, near = np.iinfo(values.dtype), int(values.max(initial=0)) + 1
            wild = [info.min, info.max, -1, near + 200, info.max // 2 + 2, info.min + 1, 0]
            for at in self.draw.sample(range(len(values)), -(-len(values) // 4)):
                values[at] = self.draw.choice(wild if 2 * at >= len(values) else [-1, info.min])
        self.inputs[name] = place(self.draw, self.lib, values, written=True, tidy=self.tidy)
        self.arguments[name] = self.inputs[name].array
        return values

    def _operands(self, strategy):
        draw, form, fixed = self.draw, self.form, self.fixed
        style = draw.choice(["aligned", "tiny", "any", "any"])
        extents = fixed.get("extents") or [_extent(draw, style) for _ in FORMS]
        size = dict(zip("MNK", extents, strict=True))
        sizes = fixed["sizes"] if "sizes" in fixed else random_sizes(draw)
        if form:
            size[form] = sum(sizes) + fixed.get("tail", draw.choice([0, 0, 1, 70]))
        size["N"] += size["N"] % 2 * self.is_gated
        size["R"] = draw.choice([1, 5, 40, 130])  # the rows that are gathered from
        self.flags = [draw.choice("NNNNTCR"), draw.choice("NNTTTTCR")]
        axes = {"a": "RK" if self.is_gathered else "MK", "b": "KN"}
        for name, flag in zip("ab", self.flags, strict=True):
            axes[name] = own = axes[name][::-1] if flag in "TC" else axes[name]
            extents = whole(self.schemes[name] or "", [size[axis] for axis in own])
            size.update(zip(own, extents, strict=True))
        batch = [draw.choice([1, 2, 3]) for _ in range(draw.choice([0, 0, 1, 2]))]
        batches = {
            "a": () if self.is_gathered else _some_ones(draw, batch),
            "b": _some_ones(draw, batch),
        }
        if form:
            batches = {"a": (len(sizes),) * (form == "N"), "b": (len(sizes),) * (form == "M")}
        numbers = [
            self._operand(name, (*batches[name], *[size[axis] for axis in axes[name]]), dtype, flag)
            for name, dtype, flag in zip("ab", self.types, self.flags, strict=False)
        ]
        left, right = self.left, self.right = numbers
        if self.is_gathered:
            index = self._indices("a_index", self.rng.integers(0, len(left), size["M"]))
            inside = (index >= 0) & (index < len(left))
            left = self.left = left[np.where(inside, index, 0)] * inside[:, None]
        self.ends, self.owned = None, True
        if not form:
            self.product, self.size = left @ right, np.abs(left) @ np.abs(right)
            return
        self.ends = clamped(self._indices("offsets", np.cumsum(sizes)), size[form])
        self.product = ragged_product(form, left, right, self.ends)
        self.size = ragged_product(form, np.abs(left), np.abs(right), self.ends)
        if form != "K":
            self.groups = np.searchsorted(self.ends, np.arange(size[form]), "right")
            self.owned = (self.groups < len(sizes)).reshape((-1, 1) if form == "M" else -1)

    def _operand(self, name, shape, dtype, flag):
        if scheme := self.schemes[name]:
            x = RandomQuantized(self.draw, self.lib, scheme, shape, dtype, tidy=self.tidy)
            self.inputs |= {f"{name}.{role}": part for role, part in x.parts.items()}
            values, array = x.numbers, x.array
        else:
            values, array = self._input(name, shape, dtype), self.arguments.pop(name)
        setattr(self, name, WRAPPERS[flag](array))
        return oriented(values, flag)

    def _bias(self, dtype):
        shape = self.product.shape
        if self.form not in ("M", "N") or self.draw.random() < 0.4:
            return self._input("bias", _some_ones(self.draw, shape, 0.5), dtype)
        length = shape[self.form == "M"]
        each = (1, length) if self.form == "M" else (length, 1)
        biases = self._input("bias", (len(self.ends), *each), dtype)
        lines = np.vstack([biases.reshape(len(biases), length), np.zeros(length)])[self.groups]
        return lines if self.form == "M" else lines.T

    def _epilogue(self):
        draw, dtype, shape = self.draw, self.types[2], self.product.shape
        kind = "i" if dtype == "int32" else "c" if "complex" in dtype else "f"
        scalars = {"i": [2, -3, 0], "f": [0.5, -1.25, 0], "c": [0.5, 1 - 0.5j]}[kind]
        other = "bfloat16" if dtype == E4M3 else dtype
        busy = 0 if self.fixed.get("bare") else draw.choice([0.0, 0.3, 0.7])
        self.alpha, self.addends = 1, []
        if draw.random() < busy:
            factors = "int8" if kind == "i" else draw.choice([other, "float32"])
            self.alpha = self._input("alpha", _some_ones(draw, shape, 0.6), factors)
        elif draw.random() < busy:
            self.alpha = self._scalar("alpha", scalars)
        if draw.random() < busy:
            c = self._input("c", _some_ones(draw, shape, 0.15), other)
            self.addends.append(c * (self._scalar("beta", scalars) if draw.random() < 0.5 else 1))
        if draw.random() < 1.3 * busy:
            self.addends.append(self._bias(other))

        self.activation = self.slope = self.out = None
        if self.is_gated:
            self.activation = self.arguments["activation"] = draw.choice([*ref.ACTIVATIONS])
            if draw.random() < busy:
                self._output("aux", shape, other)
            shape = (*shape[:-1], shape[-1] // 2)
        elif kind != "c" and draw.random() < 1.2 * busy:
            self._activation(["relu"] if kind == "i" else [*ref.ACTIVATIONS, "relu"], other)
            if self.activation == "relu" and "aux" in self.outputs:
                ones = np.full_like(self.outputs["aux"].values, 0xFF)
                self.outputs["aux"] = Placed(self.lib, ones, dense_strides(ones.shape))
                self.arguments["aux"] = self.outputs["aux"].array
        self.out_scale = 1
        if scheme := self.schemes["out"]:
            self.out = RandomQuantized(draw, self.lib, scheme, shape, dtype, written=True)
            self.arguments["out"] = self.out.array
            return
        self.arguments["out_dtype"] = dtype
        if "c" in self.inputs and self.inputs["c"].values.shape == shape and draw.random() < 0.4:
            self._reuse_c(dtype)
        if "out" not in self.outputs:
            self._output("out", shape, dtype)
        if dtype == E4M3 and draw.random() < 1.5 * busy:
            self.out_scale = self._scalar("out_scale", [0.5, 256.0])
            self._output("amax", (), "float32")

    def call_arguments(self):
        given = super().call_arguments()
        return {name: x for name, x in given.items() if name not in ("gated", "batch_invariant")}

    def _term_error(self):
        if self.schemes["a"] or self.schemes["b"]:
            return term_error(self.lib, self.plan, self.types[:2])
        return super()._term_error()

    def _before_activation(self, plan):
        """Its values, and how far each may lie from that."""
        dtype, terms = self.types[2], (self.alpha * self.product, *self.addends)
        size = np.abs(self.alpha) * self.size + sum(map(np.abs, self.addends))
        error = self._term_error() * size
        has_gemm = any(step.kind == "gemm" for step in plan.steps)
        if dtype in ("bfloat16", "float16") and has_gemm and not self.is_gated:
            is_late = ref.leeway(plan).rounds_twice  # else only the product is, ahead of a pass
            error = error + ref.rounding(dtype, sum(map(np.abs, terms[: None if is_late else 1])))
        return sum(terms) * self.owned, error * self.owned

    def check(self, result, plan):
        assert result is self.arguments["out"]
        found = {name: placed.read() for name, placed in self.outputs.items()}
        for placed in self.inputs.values():
            placed.assert_untouched()
        leeway, (y, error) = ref.leeway(plan), self._before_activation(plan)
        if "aux" in found and found["aux"].dtype == np.uint8:
            certain = (np.abs(y) > error) | ~np.broadcast_to(self.owned, y.shape)
            assert np.array_equal(ref.unpack_mask(found["aux"], y.shape)[certain], (y > 0)[certain])
        elif "aux" in found:
            ref.assert_within(found["aux"], y, error, "aux")
        if self.is_gated:
            (y, up), (error, up_error) = np.split(y, 2, -1), np.split(error, 2, -1)
        if self.activation:
            y, error = ref.ACTIVATIONS[self.activation](y), 1.2 * error + leeway.gelu * np.abs(y)
        if self.is_gated:
            y, error = y * up, error * (np.abs(up) + up_error) + np.abs(y) * up_error
        if self.slope is not None:
            slack = 1e-10 * (self.types[2] != "int32") + leeway.slope  # of the reference's slope
            y, error = y * self.slope, 1.2 * error + slack * np.abs(y)
        if self.out:
            self.out.assert_holds(y, error)
            return
        if "amax" in found:
            peak, bound = np.abs(y).max(initial=0), np.max(error, initial=0)
            ref.assert_within(found["amax"], peak, bound, "amax")
        y, error = y * self.out_scale, error * self.out_scale
        is_narrow = found["out"].dtype == np_dtype(E4M3)
        ref.assert_within(found["out"], np.clip(y, -448, 448) if is_narrow else y, error)
