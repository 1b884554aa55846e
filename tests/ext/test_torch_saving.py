"""A `Quantized` through `torch.save` and `torch.load`, with their defaults."""

import copy
import io
import pickle

import pytest

import blasplan as bp
from blasplan import schemes as s

from ..backends import backend
from ..processes import python
from ..quantized_problems import SCHEMES, each
from ..stored_arrays import assert_stands_for, random_quantized
from ..torch_helpers import torch

CPU = backend("torch-cpu")


def reloaded(x, **options):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("scheme", each(SCHEMES))
def test_every_scheme(scheme):
    q, numbers = random_quantized(CPU, scheme, (2, 16, 64), zero_points="int8")
    found = reloaded({"layers": [{"weight": q, "tied": q}], "scheme": scheme})
    (layer,) = found["layers"]
    assert layer["weight"] is layer["tied"] and found["scheme"] == layer["weight"].scheme == scheme
    assert_stands_for(CPU, layer["weight"], numbers)
    assert_stands_for(CPU, copy.deepcopy(q), numbers)


def test_map_location(torch_lib):
    q, numbers = random_quantized(torch_lib, s.NVFP4, (4, 3, 16, 64), zero_points="bfloat16")
    on_host = reloaded(q, map_location="cpu")
    assert_stands_for(CPU, on_host, numbers)
    assert_stands_for(torch_lib, reloaded(on_host, map_location=torch_lib.device), numbers)
    for bare in (reloaded(q, map_location="meta"), q.to("meta")):
        assert bare.shape == q.shape and bare.values.is_meta and bare.zero_points.is_meta


def test_to_keeps_strides_and_passes_non_blocking_on():
    q, _ = random_quantized(CPU, s.Q4_0, (2, 16, 64))
    q = bp.Quantized(q.values, q.scales.mT.contiguous().mT, q.scheme, dtype=q.dtype)
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to:
                seen.append(kwargs["non_blocking"])
            return function(*args, **kwargs or {})

    with Spy():
        moved = q.to("meta", non_blocking=True)
    assert seen == [True, True] and moved.scales.stride() == q.scales.stride() == (32, 1, 16)


@pytest.mark.parametrize(
    "imports",
    [
        "import torch, blasplan",
        "import blasplan; assert 'torch' not in sys.modules; import torch",
    ],
)
def test_a_fresh_process_needs_only_the_imports(tmp_path, imports):
    q, _ = random_quantized(CPU, s.Q4_0, (2, 8, 32), zero_points="uint8")
    torch.save({"weight": q, "numbers": bp.dequantize(q)}, tmp_path / "q.pt")
    script = f"""if True:
        import sys; {imports}
        found = torch.load(sys.argv[1])
        print("blasplan_torch" in sys.modules)
        print(torch.equal(blasplan.dequantize(found["weight"][1]), found["numbers"][1]))
    """
    assert python("-c", script, tmp_path / "q.pt") == "False\nTrue\n"


def test_a_plan_is_no_weight():
    plan = bp.plan_matmul(torch.ones(2, 3), torch.ones(3, 4))
    with pytest.raises(pickle.UnpicklingError, match="not a 'plan'"):
        reloaded(plan)
    assert reloaded(plan, weights_only=False).steps == plan.steps


class Altered:
    """It is saved as `q` is, but for some fields."""

    def __init__(self, q, **changes):
        self.fields = {"shape": q.shape, **bp.stored(q)._asdict(), **changes}

    def __reduce__(self):
        return bp.pickles.load_2, ("quantized", self.fields)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scales": torch.ones(3, 8, 1)}, ValueError, r"scales of .* have shape \(3, 8, 1\)"),
        ({"values": torch.ones(2, 8, 16)}, TypeError, "values of .* are float32"),
        ({"zero_points": "none"}, TypeError, "is a str, which is not an array"),
        ({"dtype": "int8"}, TypeError, "float of 16 bits or more"),
    ],
)
def test_malformed_arrays_raise_when_they_are_used(changes, error, message):
    q = reloaded(Altered(random_quantized(CPU, s.Q4_0, (2, 8, 32))[0], **changes))
    for use in (lambda: bp.matmul(q, torch.ones(32)), lambda: bp.dequantize(q), lambda: q[0]):
        with pytest.raises(error, match=message):
            use()


def test_a_malformed_scheme_or_shape():
    q, _ = random_quantized(CPU, s.Q4_0, (2, 8, 32))
    with pytest.raises(TypeError, match="scheme is 'Q4_0'"):
        reloaded(Altered(q, scheme="Q4_0"))
    with pytest.raises(ValueError, match=r"stand for one of \(2, 8, 32\)"):
        reloaded(Altered(q, shape=(8, 2, 32)))[0]
