"""`apply_operand` runs once a call, in every way that torch has to make one."""

import contextlib
from dataclasses import dataclass

import pytest

import blasplan as bp

from ..processes import python
from ..torch_helpers import FUNCTIONS, compiled, tensors, torch

FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode
calls = []


@dataclass
class Wrapper:
    data: object


class Subclass(torch.Tensor):
    """What its hook gives is of this class again, and so are the gradients that meet it."""


class Packed(bp.Quantized):
    pass


def tripled(x, trans, name):
    calls.append(name)
    parent = bp.checked_unwrap(x, trans, name)
    if isinstance(parent, bp.Quantized):
        return Packed(parent.values, 3 * parent.scales, parent.scheme, dtype=parent.dtype)
    return 3 * parent


bp.unwrap_op.register(Wrapper, lambda x: ("N", x.data))
for cls in Wrapper, Subclass, Packed:
    bp.apply_operand.register(cls, tripled)


def gradients(function, inputs, context=contextlib.nullcontext):
    with context():
        y = function(*inputs)
        return y, torch.autograd.grad(y.sin().sum(), inputs)


def by_func(function, inputs):
    y, backward = torch.func.vjp(function, *inputs)
    return y, backward(y.cos())


def in_autocast(function, inputs):
    """It leaves float64 as it is, but the call takes its way."""
    return gradients(function, inputs, lambda: torch.autocast(inputs[0].device.type))


CPU = [torch.profiler.ProfilerActivity.CPU]
WAYS = {
    "inference": torch.no_grad()(lambda f, inputs: f(*inputs)),
    "autograd": gradients,
    "autocast": in_autocast,
    "mode": lambda f, x: gradients(f, x, lambda: FlopCounterMode(display=False)),
    "profiler": lambda f, x: gradients(f, x, lambda: torch.profiler.profile(activities=CPU)),
    "vjp": by_func,
    "jvp": lambda f, inputs: torch.func.jvp(f, inputs, inputs),
    "compiled": lambda f, inputs: gradients(compiled(f, fullgraph=False), inputs),
}


def assert_once(way, make_operand, inputs, weight=None, is_planned=False, **options):
    index = torch.tensor([2, 0, 0], device=inputs[0].device)
    arguments = {"a_index": index} if options.get("gated") else {}
    matmul = bp.matmul
    if is_planned:
        matmul = bp.plan_matmul(*inputs, **arguments, **options)

    def function(x, w=None):
        return matmul(x, make_operand(w), **arguments, **{} if is_planned else options)

    def reference(x, w=weight):
        z = (x[index] if arguments else x) @ (3 * w)
        if options.get("gated"):
            return FUNCTIONS["silu"](z[:, :4]) * z[:, 4:]
        return FUNCTIONS["silu"](z) if options else z

    calls.clear()
    found = WAYS[way](function, inputs)
    assert calls == ["b"]
    expected = WAYS["autograd" if way == "compiled" else way](reference, inputs)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


EPILOGUES = [{}, {"activation": "silu"}, {"activation": "silu", "gated": True}]


@pytest.mark.parametrize("is_planned", [False, True])
@pytest.mark.parametrize("options", EPILOGUES, ids=len)
@pytest.mark.parametrize("way", WAYS)
def test_a_wrapper(torch_lib, way, options, is_planned):
    inputs = tensors(torch_lib, "float64", (3, 32), (32, 8))
    assert_once(way, Wrapper, inputs, None, is_planned, **options)


@pytest.mark.parametrize("options", EPILOGUES, ids=len)
@pytest.mark.parametrize("way", [way for way in WAYS if way not in ("vjp", "jvp", "mode")])
def test_a_subclass_of_tensor(torch_lib, way, options):
    inputs = tensors(torch_lib, "float64", (3, 32), (32, 8))
    assert_once(way, lambda w: w.as_subclass(Subclass), inputs, **options)


@pytest.mark.parametrize("way", WAYS)
def test_a_subclass_of_quantized(torch_lib, way):
    x, w = tensors(torch_lib, "float64", (3, 32), (8, 32))
    q = bp.quantize(w.detach(), bp.schemes.INT8_ROW)
    operand = bp.transpose(Packed(q.values, q.scales, q.scheme, dtype=q.dtype))
    assert_once(way, lambda _: operand, (x,), bp.dequantize(q).T, activation="silu")


def test_a_hook_for_every_tensor():
    """A registration cannot be undone, so this needs a process of its own."""
    script = """if True:
        import torch, blasplan as bp
        from tests.ext import test_torch_hooks as t

        def second(x, trans, name):
            return t.tripled(x, trans, name) if name == "b" else bp.checked_unwrap(x, trans, name)

        bp.apply_operand.register(torch.Tensor, second)
        inputs = tuple(torch.randn(x).double().requires_grad_() for x in [(3, 32), (32, 8)])
        for way in t.WAYS:
            for options in t.EPILOGUES:
                t.assert_once(way, lambda w: w, inputs, **options)
        print("once")
    """
    assert python("-c", script) == "once\n"
