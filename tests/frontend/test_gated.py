"""A gate whose two weights lie apart, against float64."""

import contextlib

import numpy as np
import pytest

import blasplan as bp
from blasplan.frontend import gated_matmul
from blasplan.plan.cache import CACHE
from blasplan.runtime import _call

from .. import reference as ref
from ..layouts import Maker
from ..packed_weights import Weights
from ..quantized_problems import planning_for


def arrays(dtype="float32"):
    rng = np.random.default_rng(0)
    return [ref.random(rng, x, dtype) for x in ((2, 5, 32), (6, 32), (6, 32), (6,), (6,))]


@pytest.mark.parametrize("activation", ref.ACTIVATIONS)
@pytest.mark.parametrize("scheme", [None, bp.schemes.Q8_0], ids=str)
@pytest.mark.parametrize("has_biases", [False, True])
def test_it_gates(lib, activation, scheme, has_biases):
    x, gate, up, *biases = map(lib.array, arrays())
    weights = [bp.quantize(w, scheme) if scheme else w for w in (gate, up)]
    options = {"biases": tuple(biases)} if has_biases else {}
    found = gated_matmul(x, *map(bp.transpose, weights), activation=activation, **options)
    plain = [ref.wide(lib.host(bp.dequantize(w) if scheme else w)) for w in weights]
    first, second = (
        ref.wide(lib.host(x)) @ w.T + has_biases * ref.wide(lib.host(bias))
        for w, bias in zip(plain, biases, strict=True)
    )
    ref.assert_within(lib.host(found), ref.ACTIVATIONS[activation](first) * second, 1e-4)


def test_weights_of_unlike_shapes_are_refused(lib):
    x, gate, up, *_ = map(lib.array, arrays())
    with pytest.raises(bp.UnsupportedError):
        gated_matmul(x, bp.transpose(gate), bp.transpose(up[:1]), activation="silu")


def test_what_torch_must_record_or_cast_is_refused(torch_lib):
    torch, (x, gate, up, *_) = torch_lib.torch, map(torch_lib.array, arrays())

    def call(up):
        return gated_matmul(x, gate.T, up.T, activation="silu")

    expected, trained = call(up), up.clone().requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert torch.equal(call(up), expected)
        with pytest.raises(bp.UnsupportedError):
            call(trained)
    with torch.no_grad():
        assert torch.equal(call(trained), expected)
    with torch.autocast(x.device.type), pytest.raises(bp.UnsupportedError):
        call(up)


@pytest.mark.parametrize("name", [None, "Q4_0", "Q4_K", "NVFP4", "FP8_128x128", "uint4"])
@pytest.mark.parametrize("m, n", [(1, 200), (7, 203), (40, 256), (300, 136)])
def test_one_launch_reads_both_weights_where_they_lie(engine, name, m, n):
    new, k = Maker(engine), 1024
    x, *biases = (new.random(shape, "bfloat16") for shape in ((m, k), (n,), (n,)))
    if name:  # the second is less aligned
        weights = [
            Weights(engine, name, (n, k), "bfloat16", shift=4 * i * (n % 2), seed=i) for i in (0, 1)
        ]
        numbers, error = [w.numbers for w in weights], weights[0].term_error("bfloat16")
    else:
        weights = [new.random((n, k), "bfloat16", None, i * (n % 2)) for i in (0, 1)]
        numbers, error = [ref.wide(w.values) for w in weights], ref.TERM_ERROR["f32"]
    operands = x.array, *[bp.transpose(w.array) for w in weights]
    arguments = {"bias": biases[0].array, "activation": "relu", "gated": True}
    with contextlib.nullcontext() if engine.on_gpu else planning_for((9, 0)):
        found = gated_matmul(*operands, activation="relu", biases=tuple(b.array for b in biases))
        call = _call.read_halves(*operands, biases[1].array, arguments)
        assert len(CACHE.compiled(call).schedule.steps) == 1
    left = ref.wide(x.values)
    first, second = (left @ w.T + ref.wide(b.values) for w, b in zip(numbers, biases, strict=True))
    slack = [error * (abs(left) @ abs(w.T) + 1) for w in numbers]
    allowed = slack[0] * (abs(second) + slack[1]) + slack[1] * abs(first)
    ref.assert_within(engine.host(found), np.maximum(first, 0) * second, allowed)


def test_without_any_k_the_biases_are_gated(lib):
    x, gate, up, *biases = map(lib.array, arrays())
    weights = [bp.transpose(w[:, :0]) for w in (gate, up)]
    found = gated_matmul(x[..., :0], *weights, activation="relu", biases=tuple(biases))
    first, second = (ref.wide(lib.host(bias)) for bias in biases)
    ref.assert_within(lib.host(found), np.maximum(first, 0) * second + np.zeros((2, 5, 1)), 0)
