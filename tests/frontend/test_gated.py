"""A gate whose two weights lie apart, against float64."""

import numpy as np
import pytest

import blasplan as bp
from blasplan.frontend import gated_matmul

from .. import reference as ref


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
