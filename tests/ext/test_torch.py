"""torch tensors as operands: what is refused, autocast, and what stays on the hot path."""

import sys

import pytest

import blasplan as bp

from ..reference import assert_product
from ..torch_helpers import Flipped, refusal, tensors, torch

TRACERS = ["fx", "jit"] if hasattr(torch.jit, "trace") else ["fx"]  # torch 2.16 has no jit.trace


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("name", ["out", "b_sum", "aux"])
def test_a_gradient_is_never_dropped(torch_lib, name, planned):
    a, b = tensors(torch_lib, "float32", (3, 4), (4, 8))
    arguments = {
        "out": {"out": a.new_zeros(3, 8)},
        "b_sum": {"b_sum": a.new_zeros(8)},
        "aux": {"aux": a.new_zeros(3, 8)},
    }[name]
    options = {"activation": "gelu"} if name == "aux" else {}
    call = bp.plan_matmul(a, b, **arguments, **options) if planned else bp.matmul
    options = {} if planned else options
    assert refusal(call, a, b, **arguments, **options) is bp.Refusal.GRADIENT
    assert not arguments[name].any()
    with torch.no_grad():
        assert not call(a, b, **arguments, **options).requires_grad


def test_out_that_requires_a_gradient_is_refused(torch_lib):
    a, b, out = tensors(torch_lib, "float32", (3, 4), (4, 8), (3, 8))
    assert refusal(bp.matmul, a.detach(), b.detach(), out=out) is bp.Refusal.GRADIENT


def test_quantized_operands_have_no_gradient(torch_lib):
    x, w = tensors(torch_lib, "float32", (3, 32), (8, 32))
    assert refusal(bp.quantize, w, bp.schemes.INT8_ROW) is bp.Refusal.GRADIENT
    q = bp.quantize(w.detach(), bp.schemes.INT8_ROW)
    assert bp.matmul(x, bp.transpose(q)).requires_grad
    q.scales.requires_grad_()
    assert refusal(bp.matmul, x.detach(), Flipped(q)) is bp.Refusal.GRADIENT


def test_a_parameter_can_be_quantized_for_inference_under_autocast(torch_lib):
    (w,) = tensors(torch_lib, "float32", (8, 32))
    expected = bp.dequantize(bp.quantize(w.detach(), bp.schemes.INT8_ROW))
    with torch.autocast(w.device.type):
        assert refusal(bp.quantize, w, bp.schemes.INT8_ROW) is bp.Refusal.GRADIENT
        with torch.no_grad():
            assert torch.equal(bp.dequantize(bp.quantize(w, bp.schemes.INT8_ROW)), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", ["matmul", "plan", "quantize"])
def test_a_tracer_that_would_miss_the_call_is_refused(torch_lib, tracer, name):
    from torch.fx.experimental.proxy_tensor import make_fx

    (x,) = tensors(torch_lib, "float32", (8, 8), requires_grad=False)
    plan = bp.plan_matmul(x, x)
    function = {
        "matmul": lambda x: bp.matmul(x, x),
        "plan": lambda x: plan(x, x),
        "quantize": lambda x: bp.quantize(x, bp.schemes.INT8_ROW).values,
    }[name]
    trace = make_fx(function) if tracer == "fx" else lambda x: torch.jit.trace(function, x)
    assert refusal(trace, x) is bp.Refusal.NO_STORAGE


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_dispatch_mode_that_only_watches_changes_nothing(torch_lib, requires_grad):
    from torch.utils.flop_counter import FlopCounterMode

    a, b = tensors(torch_lib, "float32", (3, 4), (4, 8), requires_grad=requires_grad)
    with FlopCounterMode(display=False):
        found = bp.matmul(a, b, activation="gelu")
    assert found.requires_grad == requires_grad
    assert torch.equal(found, bp.matmul(a, b, activation="gelu"))


def test_mistakes_get_the_same_errors_with_a_gradient(torch_lib):
    a, b = tensors(torch_lib, "float32", (2, 3, 4), (3, 4, 5))
    with pytest.raises(ValueError, match="do not broadcast"):
        bp.matmul(a, b, activation="gelu")
    with pytest.raises(ValueError, match="beta was given"):
        bp.matmul(a, b[0], beta=2)
    with pytest.raises(bp.PlanMismatchError):
        bp.plan_matmul(a, b[0])(a[:1], b[0])
    with pytest.raises(bp.OrientationError):
        bp.plan_matmul(a, b[0])(a, bp.transpose(b[0]))


def test_writing_a_saved_tensor_is_noticed(torch_lib):
    a, b = tensors(torch_lib, "float32", (4, 4), (4, 4))
    saved = b.detach().clone()
    loss = bp.matmul(a, saved).sum()
    bp.matmul(a.detach(), b.detach(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(torch_lib):
    a, b = tensors(torch_lib, "float32", (3, 4), (4, 8))
    with torch.inference_mode():
        out = bp.matmul(a, b, out=a.new_empty(3, 8))
    assert_product(*map(torch_lib.host, (out, a, b)))


@pytest.mark.parametrize("kind", ["meta", "sparse", "nested", "fake"])
def test_tensors_without_storage_are_refused(torch_lib, kind):
    (x,) = tensors(torch_lib, "float32", (4, 4), requires_grad=False)
    x = {
        "meta": lambda: x.to("meta"),
        "sparse": x.to_sparse,
        "nested": lambda: torch.nested.nested_tensor([x, x[1:]], layout=torch.jagged),
        "fake": lambda: torch._subclasses.FakeTensorMode().from_tensor(x),
    }[kind]()
    assert refusal(bp.matmul, x, x) is bp.Refusal.NO_STORAGE


@pytest.mark.parametrize("requires_grad", [False, True])
def test_autocast(torch_lib, requires_grad):
    shapes = (2, 8, 16), (8, 16), (8,)
    inputs = x, w, bias = tensors(torch_lib, "float32", *shapes, requires_grad=requires_grad)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = bp.matmul(x, bp.transpose(w), bias=bias)
        grads = torch.autograd.grad(y, inputs, y.detach()) if requires_grad else ()
    assert y.dtype == torch.bfloat16
    x, w, bias = (torch_lib.host(t.bfloat16()) for t in inputs)
    assert_product(torch_lib.host(y), x, w.T, plus=bias)
    if requires_grad:
        assert {grad.dtype for grad in grads} == {torch.float32}
        assert_product(torch_lib.host(grads[0].bfloat16()), torch_lib.host(y), w)


def test_autocast_leaves_plans_out_and_doubles_alone(torch_lib):
    a, b = tensors(torch_lib, "float32", (3, 4), (4, 8), requires_grad=False)
    with torch.autocast(a.device.type, torch.bfloat16):
        results = bp.plan_matmul(a, b)(a, b), bp.matmul(a, b, out=a.new_empty(3, 8))
        assert bp.matmul(a.double(), b.double()).dtype == torch.float64
    for result in results:
        assert result.dtype == torch.float32
        assert_product(*map(torch_lib.host, (result, a, b)))


def test_calls_without_a_gradient_are_not_intercepted(torch_lib):
    a, b = tensors(torch_lib, "float32", (3, 4), (4, 8))
    called = set()

    def names_called(*operands):
        called.clear()
        sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
        try:
            bp.matmul(*operands)
        finally:
            sys.setprofile(None)
        return called

    assert "intercept" in names_called(a, b)
    assert "intercept" not in names_called(a.detach(), b.detach())
    with torch.no_grad():
        assert "intercept" not in names_called(a, b)
