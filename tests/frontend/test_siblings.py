"""Several products of one matrix in one launch, and the end of an RMS norm, against float64."""

import functools
import math
import random

import numpy as np
import pytest

import blasplan as bp
from blasplan.frontend import estimates, siblings
from blasplan.frontend.siblings import Layer, Norm

from .. import reference as ref
from ..quantized_problems import RandomQuantized

s, EPSILON = bp.schemes, 0.03
# A scheme, the type, M, each N, K, and which of a bias, a norm and a gate there are.
CASES = [
    (s.Q4_0, "bfloat16", 1, (72, 24, 40), 512, ""),
    (s.Q4_0, "bfloat16", 1, (72, 24, 24), 1184, "bias norm"),
    (s.Q4_0, "float16", 1, (200,), 256, "norm gate"),
    (s.Q4_0, "bfloat16", 3, (136, 48, 48), 2048, "bias norm"),
    (s.Q4_0, "bfloat16", 13, (18000,), 64, "bias norm gate"),
    (s.Q8_0, "bfloat16", 1, (96, 200), 352, "norm"),
    (s.NVFP4, "bfloat16", 30, (128, 64, 64), 256, "norm"),
    (s.MXFP4, "float16", 70, (17000, 64, 800), 64, "bias"),
    (s.Q4_0, "bfloat16", 440, (4096, 2048, 2048), 128, ""),
    (s.Q4_0, "bfloat16", 2, (64,), 33 * 1024, "norm"),
    (s.INT8_ROW, "float32", 2, (64, 32), 128, ""),
    (None, "bfloat16", 5, (264, 64, 64), 1024, "bias"),
    (None, "float16", 200, (72, 520), 136, ""),
]


def close_to(value, error, other, other_error):
    return value * other, error * (np.abs(other) + other_error) + np.abs(value) * other_error


@pytest.mark.parametrize("scheme, dtype, m, widths, k, has", CASES, ids=str)
def test_each_result_is_its_own_product(engine, scheme, dtype, m, widths, k, has):
    draw, rng = random.Random(m), np.random.default_rng(k)
    a, x = ref.random(rng, (m, k), dtype), ref.random(rng, (m, k + 8), dtype)
    x = (x * np.arange(1, m + 1)[:, None] / m).astype(x.dtype)
    norm = Norm(engine.array(x)[:, :k], EPSILON) if "norm" in has else None
    rows = ref.wide(a) / (np.square(ref.wide(x[:, :k])).mean(1)[:, None] + EPSILON) ** 0.5
    rows = rows if norm else ref.wide(a)
    unit = ref.TERM_ERROR["f32"] * 2 + bool(scheme) * float(ref.rounding(a.dtype, 1.0)) * 2

    arrays = []

    def half(n):
        """The operand and the bias; and the result, with its error."""
        if scheme:
            q = RandomQuantized(draw, engine, scheme, (n, k), dtype)
            w, numbers = q.array, q.numbers
            arrays.extend(bp.stored(w).arrays.values())
        else:
            numbers = ref.random(rng, (n, k), dtype)
            w, numbers = engine.array(numbers), ref.wide(numbers)
            arrays.append(w)
        bias = ref.random(rng, (n,), dtype) * np.asarray("bias" in has, a.dtype)
        error = unit * (np.abs(rows) @ np.abs(numbers.T) + np.abs(ref.wide(bias)))
        own = engine.array(bias) if "bias" in has else None
        arrays.extend([own] * ("bias" in has))
        return bp.transpose(w), own, rows @ numbers.T + ref.wide(bias), error

    layers, expected = [], []
    for b, bias, z, error in map(half, widths):
        if "gate" in has:
            up, bias_up, *second = half(z.shape[1])
            layers.append(Layer(b, bias, "silu", None, up, bias_up))
            expected.append(close_to(ref.ACTIVATIONS["silu"](z), 1.2 * error, *second))
        else:
            layers.append(Layer(b, bias))
            expected.append((z, error))
    outs = [engine.poisoned((m, n), dtype) for n in widths]
    assert siblings.multiply(engine.array(a), arrays, lambda _: layers, norm, outs)
    for out, (z, error) in zip(outs, expected, strict=True):
        ref.assert_within(engine.host(out), z, error)


def spec(*shape, scheme=None, dtype="bfloat16", **more):
    return bp.Spec(shape, dtype, scheme=scheme, device="cpu", **more)


def packed(n, k, scheme=s.Q4_0):
    return Layer(bp.transpose(spec(n, k, scheme=scheme)))


time_of = functools.partial(siblings.time_of, machine=estimates.Machine(True))


def test_one_launch_is_expected_to_beat_three():
    a, layers = spec(1, 2048), [packed(n, 2048) for n in (2048, 512, 512)]
    apart = [time_of(a, [layer], None) for layer in layers]
    assert max(apart) < time_of(a, layers, None) < time_of(a, layers, Norm(a, 1e-5)) < sum(apart)


@pytest.mark.parametrize(
    "rows, layers, normed",
    [
        (4, [packed(64, 256), packed(64, 256, s.Q8_0)], None),
        (4, [packed(64, 256), Layer(spec(256, 64))], None),
        (4, [packed(64, 256)] * 4, None),
        (33, [packed(64, 256)], spec(33, 256)),
        (4, [Layer(spec(256, 64))], spec(4, 256)),
        (4, [packed(64, 256)], spec(4, 256, strides=(257, 1))),
        (4, [packed(64, 256)], spec(4, 256, dtype="float32")),
    ],
)
def test_what_no_one_kernel_serves_is_refused(rows, layers, normed):
    assert time_of(spec(rows, 256), layers, normed and Norm(normed, 1e-5)) == math.inf


def plain_layers(arrays):
    return [Layer(w) for w in arrays]


def test_a_known_signature_follows_its_arrays(engine):
    """The first call has one weight twice, which later ones must not inherit."""
    rng = np.random.default_rng(0)
    a, *weights = (ref.random(rng, x, "bfloat16") for x in [(5, 64), *[(64, 64)] * 2])
    given = [engine.array(w) for w in weights]
    for order in (0, 0), (0, 1), (1, 0), (1, 1):
        outs = [engine.poisoned((5, 64), "bfloat16") for _ in order]
        arrays = [given[i] for i in order]
        assert siblings.multiply(engine.array(a), arrays, plain_layers, None, outs)
        for out, w in zip(outs, [ref.wide(weights[i]) for i in order], strict=True):
            error = 2 * ref.TERM_ERROR["f32"] * np.abs(ref.wide(a)) @ np.abs(w)
            ref.assert_within(engine.host(out), ref.wide(a) @ w, error)


def test_a_refusal_writes_nothing(engine):
    a, w = (engine.array(np.ones(x, "float32")) for x in ((2, 8), (8, 4)))
    outs = [engine.poisoned((2, 4), "float32") for _ in range(2)]
    before = [engine.host(x).tobytes() for x in outs]
    assert not siblings.multiply(a, [w, w], plain_layers, None, outs)
    assert [engine.host(x).tobytes() for x in outs] == before


@pytest.mark.parametrize("capability, rows", [((8, 0), 1), ((8, 9), 8), ((9, 0), 32), ((10, 0), 4)])
def test_its_kernels_compile(capability, rows):
    pytest.importorskip("nvmath.bindings", reason="needs the extra [cu13] or [cu12]")
    from blasplan.engines.cuda import compiler

    a, machine = spec(rows, 2048), estimates.Machine(True, capability)
    step = siblings._step([packed(n, 2048).read(a) for n in (2048, 512)], Norm(a, 1e-5), machine)
    assert compiler.binary_of(step.launch().source, capability).startswith(b"\x7fELF")
