"""One table of special values, against every route: a strategy may change rounding and no more.

- The result is IEEE arithmetic on the formula as written, and subnormals are not flushed.
- A Python `alpha` of zero means that a and b are not read; an array is a factor like any other.
- A `beta` of zero, of either kind, means that c is not read.
- Activations keep NaN. The smooth ones are NaN at -inf, and their slopes at both infinities.
- The ReLU mask selects, so a clear bit gives zero whatever the product is. NaN leaves it clear.
  cuBLASLt's bfloat16 kernels set it for a negative subnormal, as they do for zero.
- The sign of a zero is not promised, nor which parts of a complex number are not finite.

Each special value has a row or a column to itself, so that one product tries them all.
"""

import functools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import blasplan as bp

from .. import reference as ref
from ..backends import np_dtype
from ..problems import E4M3, STRATEGIES
from ..quantized_problems import each

SPECIALS = {"nan": np.nan, "+inf": np.inf, "-inf": -np.inf, "-0": -0.0, "subnormal": None}
# The batch, M, N and K.
SHAPES = {
    "tiny": (2048, 4, 4, 4),
    "vector": (1, 1, 300, 208),
    "long-k": (2, 24, 24, 4096),
    "unaligned": (2, 67, 45, 51),
    "aligned": (2, 256, 256, 128),
}
# Of the operands, and of the result.
TYPES = {
    **{t: (t, t) for t in ("float16", "bfloat16", "float32", "float64", "complex64")},
    "fp8": (E4M3, "bfloat16"),
}


class Case(NamedTuple):
    """The arrays in `special` get special values. A scalar in a list is passed as a 0-d array."""

    special: str
    alpha: object = 1
    beta: object = None
    bias: bool = False
    aux: bool = False


FORWARD = {
    "a, b": Case("a b"),
    "bias": Case("bias", bias=True),
    "c": Case("c", beta=1),
    "beta=0": Case("c", beta=0),
    "alpha=0": Case("a b", alpha=0, beta=1),
    "array alpha=0": Case("a b", alpha=[0], beta=[1]),
    "array beta=0": Case("c", alpha=[1], beta=[0]),
    "array scalars": Case("a b c", alpha=[-1], beta=[0.5]),
}
ACTIVATED = [Case("a b", bias=True), Case("bias", bias=True)]
# Each group has options of its own, and so plans of its own.
GROUPS = {
    "linear": ({}, FORWARD),
    **{
        name: (
            {"activation": name},
            {
                f"{x.special}{', aux' * aux}": x._replace(aux=aux)
                for x in ACTIVATED
                for aux in (False, True)[name not in ("relu", "gelu") :]
            },
        )
        for name in ref.ACTIVATIONS
    },
    **{
        f"{name}'": ({"activation_grad": name}, {x: Case(x, aux=True) for x in ("a b", "aux")})
        for name in ref.ACTIVATIONS
    },
}


def everything():
    """Only cuBLASLt's own epilogues vary with its kernels; the rest are passes, tried on few."""
    for group, (options, _) in GROUPS.items():
        fused = set(options.values()) <= {"relu", "gelu"}
        for shape in SHAPES if fused else ("tiny",):
            for types in TYPES if fused else ("bfloat16", "float64"):
                if types != "complex64" or not options:
                    yield pytest.param(group, shape, types, id=f"{group}-{shape}-{types}")


def subnormal(dtype):
    return float(ml_dtypes.finfo(np_dtype(dtype)).smallest_normal) / 4


def specials(dtype):
    values = [subnormal(dtype) if x is None else x for x in SPECIALS.values()]
    return [x for x in values if dtype != E4M3 or not math.isinf(x)]


@functools.lru_cache(maxsize=2)
def operands(shape, dtype, special):
    """Sparse, so that every sum is exact in every type, and a subnormal is a sum's only term."""
    batch, m, n, k = shape
    rng = np.random.default_rng(0)
    a, b = np.zeros((batch, m, k)), rng.choice([-1.0, -0.5, 0, 0.5, 1], (batch, k, n))
    np.put_along_axis(a, rng.integers(0, k, (batch, m, 3)), rng.choice([-1, 1], (batch, m, 3)), -1)
    rows, columns = a.reshape(-1, k), b.mT.reshape(-1, k)
    for i, value in enumerate(specials(dtype) * 2 if special else ()):
        # A single row would spoil everything, so it leaves the special values to the columns.
        line = rows[i * 2] if i % 2 and len(rows) > 20 else columns[-1 - i * 2]
        line[:], line[(k - 1) * (i % 3) // 2] = 0, value
    b = columns.reshape(batch, n, k).mT
    if special and dtype != E4M3:  # their product would underflow
        tiny = np.abs(b) == subnormal(dtype)
        b = np.where(tiny & (np.abs(a) == subnormal(dtype)).any(1)[..., None], 0, b)
    with np.errstate(invalid="ignore"):
        return a, b, a @ b


def addend(shape, dtype, special):
    values = np.random.default_rng(1).choice([-1.0, 0, 0, 0, 0.5], shape)
    if special:
        found = specials(dtype)[: values.size]
        values.flat[np.linspace(0, values.size - 1, len(found)).astype(int)] = found
    return values


def mask_shape(shape):
    return (*shape[:-1], 16 * -(-shape[-1] // 128))


def gate_and_slope(name, x):
    """Each smooth activation is x times its gate."""
    values, back = np.unique(x, return_inverse=True)
    if name == "gelu_erf":
        gate = np.array([math.erfc(-v / math.sqrt(2)) / 2 for v in values])
        slope = np.exp(-(values**2) / 2) / math.sqrt(2 * math.pi)
    else:
        scale, cubic = (2 * math.sqrt(2 / math.pi), 0.044715) if name == "gelu" else (1, 0)
        gate = 1 / (1 + np.exp(-scale * values * (1 + cubic * np.minimum(values**2, 1e9))))
        slope = gate * (1 - gate) * scale * (1 + 3 * cubic * np.minimum(values**2, 1e9))
    return gate[back].reshape(x.shape), slope[back].reshape(x.shape)


class Trial:
    """The arguments of one case, and what must come of them."""

    def __init__(self, lib, shape, types, options, case):
        self.lib, self.dtype, special = lib, types[1], case.special.split()
        a, b, y = operands(shape, types[0], "a" in special)
        self.a = lib.array(a, types[0])
        narrow = types[0] == E4M3  # cuBLASLt reads FP8 only along K
        self.b = lib.array(b.mT if narrow else b, types[0])
        self.b = bp.batched_transpose(self.b) if narrow else self.b
        self.arguments, self.smooth = {}, False

        alpha = self._scalar("alpha", case.alpha)
        terms = [np.zeros(y.shape) if case.alpha == 0 else alpha * y]
        if case.beta is not None:
            beta, c = self._scalar("beta", case.beta), self._addend("c", y.shape, special)
            terms += [beta * c] if beta else []
        if case.bias:
            terms.append(self._addend("bias", y.shape[-1:], special))
        self.before = self.expected = y = sum(terms)
        # Only an addend beside a subnormal makes a sum that is not exact.
        self.error = ref.rounding(self.dtype, y) * (np.abs(y) > 2 * subnormal(types[0]))
        self.error = np.where(np.isfinite(y), self.error, 0)
        self.saves = options.get("activation") if case.aux else None
        if name := options.get("activation"):
            self._activate(name)
        elif name := options.get("activation_grad"):
            self._differentiate(name, special)
        self._poison()

    def _scalar(self, name, value):
        is_array = isinstance(value, list)
        self.arguments[name] = self.lib.array(value[0], "float32") if is_array else value
        return value[0] if is_array else value

    def _addend(self, name, shape, special):
        values = addend(shape, self.dtype, name in special)
        self.arguments[name] = self.lib.array(values, self.dtype)
        return values

    def _activate(self, name):
        y = self.before
        self.expected = np.maximum(y, 0) if name == "relu" else y * gate_and_slope(name, y)[0]
        self.smooth = name != "relu"

    def _differentiate(self, name, special):
        y = self.before
        if name == "relu":
            mask = np.random.default_rng(2).integers(0, 256, mask_shape(y.shape), np.uint8)
            self.arguments["aux"] = self.lib.array(mask)
            self.expected = np.where(ref.unpack_mask(mask, y.shape), y, 0)
            return
        x = addend(y.shape, self.dtype, "aux" in special)
        padded = np.pad(x, [(0, 0), (0, 0), (0, -y.shape[-1] % 8)])
        self.arguments["aux"] = self.lib.array(padded, self.dtype)[..., : y.shape[-1]]
        gate, slope = gate_and_slope(name, x)
        self.expected, self.smooth = y * (gate + x * slope), True

    def _poison(self):
        """With a number that no result has, since NaN is often the right one."""
        *rows, n = shape = self.before.shape
        self.arguments["out"] = self.lib.array(np.full(shape, 85), self.dtype)
        if self.saves == "relu":
            self.arguments["aux"] = self.saved = self.lib.array(
                np.full(mask_shape(shape), 85, "u1")
            )
        elif self.saves:
            self.saved = self.lib.array(np.full((*rows, n + -n % 8), 85), self.dtype)
            self.arguments["aux"] = self.saved[..., :n]

    def faults(self, plan):
        self._poison()
        out = plan(self.a, self.b, **self.arguments)
        error, leeway = self.error, ref.leeway(plan)
        if self.smooth:
            unit = ref.TERM_ERROR["f64" if self.dtype == "float64" else "f32"]
            size = np.nan_to_num(np.abs(self.before), posinf=0)
            error = 1.2 * error + (unit + leeway.gelu + leeway.slope) * size
        yield from differences("out", self.lib.host(out), self.expected, error)
        if self.saves == "relu":
            mask = ref.unpack_mask(self.lib.host(self.saved), out.shape)
            faint = (self.before < 0) & (self.before > -(2.0**-126))
            wrong = (mask != (self.before >= 0)) & ~(faint & (self.dtype == "bfloat16"))
            if wrong.any():
                yield f"mask is {mask[wrong][0]:d} at {self.before[wrong][0]:.3g}"
        elif self.saves:
            found = self.lib.host(self.saved)[..., : out.shape[-1]]
            yield from differences("aux", found, self.before, self.error)


def differences(what, found, expected, error):
    dtype, found = found.dtype, ref.wide(found)
    doubtful = found != expected
    found, expected, error = (
        np.broadcast_to(x, found.shape)[doubtful] for x in (found, expected, error)
    )
    allowed = error + ref.rounding(dtype, np.where(np.isfinite(expected), expected, 0))
    right = np.abs(found - expected) <= allowed
    if found.dtype.kind == "c":
        right |= ~np.isfinite(found) & ~np.isfinite(expected)
    right |= np.isnan(found) & np.isnan(expected)
    if not right.all():
        wrong = ~right
        yield f"{what} has {found[wrong][0]:.3g} for {expected[wrong][0]:.3g} (x{wrong.sum()})"


def route(plan):
    algorithms = [step.algorithm for step in plan.steps if step.algorithm]
    return plan.strategy + "".join(f"/{x['id']}{'s' * (x['split_k'] > 1)}" for x in algorithms)


def plans(a, b, **arguments):
    """Every candidate and every pinned strategy, but none twice."""
    found = bp.plan_candidates(a, b, **arguments)
    for strategy in (*STRATEGIES, "dense"):
        if bp.supported(a, b, strategy=strategy, **arguments):
            found.append(bp.plan_matmul(a, b, strategy=strategy, **arguments))
    return {repr(plan.steps): plan for plan in found}.values()


def report(faults):
    lines = [f"{fault}: {' '.join(dict.fromkeys(routes))}" for fault, routes in faults.items()]
    if lines:
        pytest.fail("\n".join(lines), pytrace=False)


@pytest.mark.parametrize("group, shape, types", [*everything()])
def test_every_route_obeys_the_table(engine, group, shape, types):
    (options, cases), faults = GROUPS[group], {}
    with np.errstate(all="ignore"):
        for name, case in cases.items():
            trial = Trial(engine, SHAPES[shape], TYPES[types], options, case)
            for plan in plans(trial.a, trial.b, **options, **trial.arguments):
                for fault in trial.faults(plan):
                    faults.setdefault(f"[{name}] {fault}", []).append(route(plan))
    report(faults)


@pytest.mark.parametrize("shape", each(SHAPES))
def test_a_small_alpha_keeps_its_precision_when_sums_are_in_float16(engine, shape):
    a, b, y = operands(shape, "float16", False)
    a, b, faults = engine.array(64 * a, "float16"), engine.array(64 * b, "float16"), {}
    for name, alpha in ("number", 1e-7), ("array", engine.array(1e-7, "float32")):
        for plan in plans(a, b, alpha=alpha, compute="f16"):
            for fault in differences("out", engine.host(plan(a, b, alpha=alpha)), 4096e-7 * y, 0):
                faults.setdefault(f"[{name}] {fault}", []).append(route(plan))
    report(faults)


@pytest.mark.parametrize("planned", [0, 1, 0.5])
def test_a_plan_takes_a_zero_alpha_and_any_other(engine, planned):
    a, b = engine.array([[np.nan, 1], [2, 3]], "float32"), engine.array(np.eye(2) + 1, "float32")
    total = engine.poisoned((2,), "float32")
    plan = bp.plan_matmul(a, b, alpha=planned, c=b, a_sum=total)
    for alpha in 0, 2, None, -0.0, ml_dtypes.bfloat16(3):
        found = engine.host(plan(a, b, alpha=alpha, c=b, a_sum=total))
        alpha = planned if alpha is None else alpha
        product = float(alpha) * np.array([[np.nan, np.nan], [7, 8]]) if alpha else 0
        assert np.array_equal(found, product + np.eye(2) + 1, equal_nan=True)
        assert np.array_equal(engine.host(total), [np.nan, 5], equal_nan=True)


@pytest.mark.parametrize("scalars", [{"alpha": 1e-7}, {"alpha": 1e5}, {"beta": 1e-7}])
def test_a_plan_that_sums_in_float16_takes_scalars_that_float16_cannot_hold(engine, scalars):
    alpha, beta = scalars.get("alpha", 1), scalars.get("beta", 1)
    x, z = (32 if alpha < 1 else 2**-6), (0 if "alpha" in scalars else 3e4)
    a, c = (engine.array(np.full((16, 16), value), "float16") for value in (x, z))
    a = a if beta >= 1 else engine.array(np.zeros((16, 16)), "float16")
    found = engine.host(bp.plan_matmul(a, a, c=c, compute="f16")(a, a, c=c, **scalars))
    ref.assert_product(
        found,
        alpha * ref.wide(engine.host(a)),
        engine.host(a),
        plus=beta * ref.wide(engine.host(c)),
        mode="f32",
    )


@pytest.mark.parametrize("shape", each(SHAPES))
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("limit", [{"strategy": "direct"}, {"max_workspace": 0}], ids=str)
def test_what_one_call_served_is_not_refused_for_its_special_values(engine, shape, dtype, limit):
    a, b, y = operands(shape, dtype, False)
    a, b = engine.array(a, dtype), engine.array(b, dtype)
    scalar = engine.array(2, "float64" if dtype == "float64" else "float32")
    mask = engine.array(np.zeros(mask_shape(y.shape), "u1"))
    for arguments, expected in [
        ({"activation": "relu"}, np.maximum(y, 0)),
        ({"activation": "relu", "aux": mask}, np.maximum(y, 0)),
        ({"alpha": scalar, "beta": scalar, "c": engine.array(y, dtype)}, 4 * y),
    ]:
        assert np.array_equal(engine.host(bp.matmul(a, b, **arguments, **limit)), expected)


def test_an_alpha_that_float16_would_round_to_zero_is_refused_with_sums_in_float16(engine):
    a = engine.array(np.full((16, 16), 32), "float16")
    for call in functools.partial(bp.matmul, compute="f16"), bp.plan_matmul(a, a, compute="f16"):
        with pytest.raises(bp.UnsupportedError, match="compute='f32'"):
            call(a, a, alpha=-1e-8)
    assert np.all(engine.host(bp.matmul(a, a, alpha=1e-8)) == np.float16(16384e-8))


def test_the_slope_of_gelu_is_flat_where_its_square_overflows(engine):
    x = engine.array([[[3e38, -3e38, 1e20, -1e20]]], "float32")
    a, b = engine.array([[[2]]], "float32"), engine.array([[[1, 1, 1, 1]]], "float32")
    found = bp.matmul(a, b, activation_grad="gelu", aux=x, strategy="small")
    assert engine.host(found).tolist() == [[[2, 0, 2, 0]]]
